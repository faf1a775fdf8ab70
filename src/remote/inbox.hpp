#pragma once

#include <coterie/remote/pool.hpp>

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "base/sweeps.hpp"

namespace coterie::detail {

/// The part of a pool that any thread may use: the calls that its strand has yet to take, and its counts.
class PoolInbox {
 public:
  /// Counts a call as submitted. With `call` it also keeps that, and returns true if it is the first that is kept.
  /// Throws if the pool is closed.
  bool add(const CallPtr* call) {
    const std::lock_guard lock(mutex_);
    if (closed_) throw Error(*closed_);
    ++stats_.submitted;
    if (call != nullptr) calls_.push_back(*call);
    return call != nullptr && calls_.size() == 1;
  }
  std::vector<CallPtr> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(calls_, {});
  }
  void close(const Error& reason) {
    const std::lock_guard lock(mutex_);
    closed_ = reason;
  }

  void count_end(bool failed) {
    const std::lock_guard lock(mutex_);
    ++(failed ? stats_.failed : stats_.succeeded);
    while (!waiters_.empty() && waiters_.begin()->first >= stats_.unfinished())
      waiters_.extract(waiters_.begin()).mapped().set();
  }
  void count_retry() {
    const std::lock_guard lock(mutex_);
    ++stats_.retried;
  }
  void set_workers(std::size_t count) {
    const std::lock_guard lock(mutex_);
    stats_.workers = count;
  }
  PoolStats stats() const {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

  /// Nothing if no more than `most` calls are unfinished already.
  std::optional<Future<>> when_unfinished(std::size_t most) {
    const std::lock_guard lock(mutex_);
    if (stats_.unfinished() <= most) return std::nullopt;
    if (sweeps_.due(waiters_.size())) std::erase_if(waiters_, [](const auto& entry) { return !entry.second.wanted(); });
    Future<> reached;
    waiters_.emplace(most, reached.promise());
    return reached;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<CallPtr> calls_;
  PoolStats stats_;
  std::multimap<std::size_t, Promise<>, std::greater<>> waiters_;
  Sweeps sweeps_;
  std::optional<Error> closed_;
};

}  // namespace coterie::detail
