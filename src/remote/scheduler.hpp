#pragma once

#include <coterie/remote/pool.hpp>

#include <deque>
#include <memory>

#include "remote/inbox.hpp"
#include "remote/workers.hpp"

namespace coterie::detail {

/// Decides which of a pool's calls runs where, and which runs again, without I/O. Its calls keep it alive. All but
/// `submit` and `inbox` is for the context's strand.
///
/// A call waits in one of three places: the `queue_`, the `preferred` calls of the worker that holds its handles, or
/// the `suspects_` if it was lost with a worker. One that has ended meanwhile stays there, and is skipped.
class Scheduler final : public CallListener, public std::enable_shared_from_this<Scheduler> {
 public:
  static std::shared_ptr<Scheduler> start(std::shared_ptr<CallPort> port, DeviceName tasks, const PoolOptions& options);
  Scheduler(std::shared_ptr<CallPort> port, DeviceName tasks, const PoolOptions& options)
      : port_(std::move(port)), tasks_(std::move(tasks)), options_(options), workers_(options.in_flight) {}

  /// A fault ends the call, and is not thrown.
  void submit(const CallPtr& call, const CallOptions& options);
  PoolInbox& inbox() noexcept { return inbox_; }

 private:
  using Worker = PoolWorkers::Worker;
  using Load = PoolWorkers::Load;

  struct Suspect {
    CallPtr call;
    Instant since;
    /// The id of the last call that was queued when this one was lost.
    std::uint64_t queued_through = 0;
  };

  void on_answer(std::uint32_t number, const CallPtr& call, bool declined, Duration ran) override;
  void on_ended(const RemoteCall& call) override { inbox_.count_end(call.rare && call.rare->error); }
  void on_departure(std::uint32_t number, Departure departure, const Error& error) override;
  void on_workers_changed() override;
  void on_closed(const Error& reason) override;

  void take_inbox();
  void enqueue(CallPtr call);
  void requeue(std::deque<CallPtr>& calls);
  void requeue(CallPtr call);
  void dispatch(Worker* freed);
  bool dispatch_suspects();
  Worker* without_suspect();
  void feed(Worker& worker);
  CallPtr next_for(Worker& worker);
  void send(Worker& worker, const CallPtr& call, bool isolated = false);
  void fail_lost(const CallPtr& call, const Error& cause, std::string_view why_not_again);
  void plan_review();
  void review();
  void fail_waiting(const Error& error);

  const std::shared_ptr<CallPort> port_;
  const DeviceName tasks_;
  const PoolOptions options_;
  PoolInbox inbox_;
  PoolWorkers workers_;
  std::deque<CallPtr> queue_;
  std::deque<Suspect> suspects_;
  std::size_t preferred_ = 0;
  /// A worker whose `preferred` calls go to any that has a free thread.
  std::optional<std::uint32_t> overloaded_;
  std::uint64_t last_queued_ = 0;
  /// Whether the queue is held up, so that a worker becomes idle for a suspect.
  bool held_ = false;
  /// Whether a worker with several threads may be kept for a call that has been lost only once.
  bool on_probation_ = false;
  /// Since when calls have waited in a pool without workers, and why the last one went.
  std::optional<Instant> stranded_since_;
  std::optional<Error> last_loss_;
  Clock::Alarm review_;
  /// Set while the scheduler works, since ending a call may run the user's code, which may submit another.
  bool busy_ = false;
  bool subscribed_ = false;
  /// Whether `inbox_` may have calls. A later call of the same thread must not overtake them.
  std::atomic<bool> has_mail_{false};
};

}  // namespace coterie::detail
