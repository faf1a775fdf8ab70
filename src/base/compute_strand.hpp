#pragma once

#include <coterie/base/asio.hpp>
#include <coterie/base/job.hpp>
#include <coterie/base/task.hpp>

#include <functional>
#include <memory>
#include <utility>

namespace coterie::detail {

/// An Asio executor that runs its handlers one at a time as `Job`s, on compute threads. Timers and sockets made with
/// it belong to `context`, whose destruction waits for the running handler and drops the rest.
class ComputeStrand {
 public:
  /// `submit` must neither throw nor run the job inline. If a job is dropped unrun, the strand runs nothing more, and
  /// calls `on_dropped`.
  ComputeStrand(asio::execution_context& context, Compute submit, std::function<void()> on_dropped,
                JobLabelPtr label = {});

  asio::execution_context& query(asio::execution::context_t /*property*/) const noexcept { return *context_; }
  static constexpr asio::execution::blocking_t query(asio::execution::blocking_t /*property*/) noexcept {
    return asio::execution::blocking_t::never;
  }
  ComputeStrand require(asio::execution::blocking_t::never_t /*property*/) const { return *this; }

  template <class F>
  void execute(F f) const {
    push(Task(std::move(f)));
  }

  friend bool operator==(const ComputeStrand& a, const ComputeStrand& b) noexcept { return a.queue_ == b.queue_; }

 private:
  class Queue;

  void push(Task handler) const;

  asio::execution_context* context_;
  std::shared_ptr<Queue> queue_;
};

}  // namespace coterie::detail
