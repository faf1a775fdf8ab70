#pragma once

#include <coterie/base/promise.hpp>

#include <utility>
#include <vector>

namespace coterie::detail {

/// A one-shot event for any number of waiters. Use it on one strand only.
class Latch {
 public:
  bool is_open() const noexcept { return open_; }

  void open() {
    open_ = true;
    for (const Promise<>& waiter : std::exchange(waiters_, {})) waiter.set();
  }

  Async<> wait() {
    const Future<> opened;
    std::erase_if(waiters_, [](const Promise<>& waiter) { return !waiter.wanted(); });
    waiters_.push_back(opened.promise());
    if (open_) open();
    return opened.get();
  }

 private:
  bool open_ = false;
  std::vector<Promise<>> waiters_;
};

}  // namespace coterie::detail
