#pragma once

#include <coterie/base/promise.hpp>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

namespace coterie::detail {

/// A condition variable for the coroutines of one strand: `while (!ready()) co_await condition.wait();`.
class Condition {
 public:
  /// Ends at the next `notify`. Throws the error given to `close`, or `cancelled`.
  Async<> wait() {
    const Future<> notified;
    // Dropping cancelled waiters only before the vector would grow keeps N waits at O(N).
    if (waiters_.size() == waiters_.capacity())
      std::erase_if(waiters_, [](const Promise<>& waiter) { return !waiter.wanted(); });
    waiters_.push_back(notified.promise());
    if (closed_) fail(*closed_);
    return notified.get();
  }

  void notify() {
    if (waiters_.empty()) return;
    for (const Promise<>& waiter : std::exchange(waiters_, {})) waiter.set();
  }

  /// Makes the present waits throw `error`.
  void fail(const Error& error) {
    for (const Promise<>& waiter : std::exchange(waiters_, {})) waiter.fail(error);
  }

  /// Makes the present and all later waits throw `error`.
  void close(const Error& error) { fail(closed_.emplace(error)); }

  bool has_waiters() const noexcept {
    return std::ranges::any_of(waiters_, [](const Promise<>& waiter) { return waiter.wanted(); });
  }

 private:
  std::vector<Promise<>> waiters_;
  std::optional<Error> closed_;
};

}  // namespace coterie::detail
