#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/job.hpp>

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>

namespace coterie::detail {

/// The number of cores that this process may run on, or that its control group's quota pays for if those are fewer.
std::size_t usable_cores() noexcept;

/// Where kernels run: the host's scheduler if it gave one, else a pool that starts threads as it needs them.
class Threads {
 public:
  /// A `count` of zero means one for each usable core.
  explicit Threads(std::size_t count = 0, Compute host = {});
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads() { stop(); }

  std::size_t count() const noexcept { return count_; }
  bool hosted() const noexcept { return static_cast<bool>(host_); }
  /// A `brief` job is likely to take less time than waking a thread does: see `SharedLoop`.
  void submit(Job job, bool brief = false);

  /// Calls `body(begin, end)` for disjoint pieces of `[0, size)`, none shorter than `grain` unless `size` is, and
  /// rethrows what the first of them threw. The caller runs pieces too and waits only for pieces that have started, so
  /// a busy pool cannot cause a deadlock.
  void parallel_for(std::size_t size, std::size_t grain, const std::function<void(std::size_t, std::size_t)>& body,
                    const JobLabelPtr& label = {});

  /// Drops queued and later jobs, and joins idle threads. A thread that is inside a kernel ends when the kernel does.
  void stop() noexcept;

 private:
  class Pool;

  std::size_t count_;
  Compute host_;
  std::atomic<bool> stopped_{false};
  std::shared_ptr<Pool> pool_;
};

}  // namespace coterie::detail
