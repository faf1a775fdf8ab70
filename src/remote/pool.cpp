#include <coterie/remote/pool.hpp>

#include <fmt/format.h>

#include "remote/scheduler.hpp"

namespace coterie {
namespace {

const std::shared_ptr<detail::Scheduler>& checked(const std::shared_ptr<detail::Scheduler>& scheduler) {
  if (!scheduler) throw Error(Code::failed_precondition, "the pool is empty: get one from Context::pool");
  return scheduler;
}

Async<> await_unfinished(std::shared_ptr<detail::Scheduler> scheduler, std::shared_ptr<detail::CallPort> /*kept*/,
                         std::size_t most) {
  const std::optional<detail::Future<>> reached = checked(scheduler)->inbox().when_unfinished(most);
  if (reached) co_await reached->get();
}

}  // namespace

void detail::fail_map(const Error& error, std::size_t item, std::vector<PendingCall>& calls) {
  calls.clear();
  throw Error(error.code(), fmt::format("item {}: {}", item, error.message()), error.task(), error.op());
}

Pool Context::pool(const DeviceName& tasks) const { return pool(tasks, {}); }

Pool Context::pool(const DeviceName& tasks, const PoolOptions& options) const {
  if (options.retries < 0 || !(options.worker_timeout >= Duration::zero()))
    throw Error(Code::invalid_argument, "retries and worker_timeout must not be negative");
  if (tasks != tasks.task_name())
    throw Error(Code::invalid_argument, fmt::format("a pool is of tasks, but '{}' names devices", tasks.str()));
  Pool pool;
  pool.port_ = detail::call_port_of(state_);
  pool.scheduler_ = detail::Scheduler::start(pool.port_->shared_from_this(), tasks, options);
  return pool;
}

detail::PendingCall Pool::submit_encoded(detail::CallPtr call, const CallOptions& options) const {
  checked(scheduler_)->submit(call, options);
  return {std::move(call), port_};
}

Async<> Pool::throttle(std::size_t unfinished) const { return await_unfinished(scheduler_, port_, unfinished); }

PoolStats Pool::stats() const { return checked(scheduler_)->inbox().stats(); }

}  // namespace coterie
