#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <utility>

namespace coterie {
namespace detail {

/// The work behind a `Job`. Its destructor deals with work that never ran.
class Work {
 public:
  Work() = default;
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  virtual ~Work() = default;

  void run_once() noexcept {
    if (!started_.exchange(true)) run();
  }

 protected:
  bool started() const noexcept { return started_.load(); }

 private:
  virtual void run() noexcept = 0;

  std::atomic<bool> started_{false};
};

}  // namespace detail

/// A kernel, or a share of one, that is ready to run. Call it on any thread. Copies share the work, which runs once.
/// A kernel whose last copy is dropped unrun fails its op with `cancelled`.
class Job {
 public:
  Job() = default;
  explicit Job(std::shared_ptr<detail::Work> work) : work_(std::move(work)) {}

  void operator()() const noexcept {
    if (work_) work_->run_once();
  }
  explicit operator bool() const noexcept { return work_ != nullptr; }

 private:
  std::shared_ptr<detail::Work> work_;
};

/// Takes jobs to run on the host's own threads. It is called from any thread, and should not block.
using Compute = std::function<void(Job)>;

}  // namespace coterie
