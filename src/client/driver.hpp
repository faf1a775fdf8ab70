#pragma once

#include <coterie/client/context_options.hpp>

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "base/latch.hpp"
#include "client/call_table.hpp"
#include "client/join.hpp"
#include "client/outbox.hpp"
#include "client/unseen_failures.hpp"
#include "session/session_core.hpp"

namespace coterie::detail {

/// The client's side of a context, on its strand. It sends what the outbox has collected, takes the tasks' reports, and
/// decides who is a member. The client's own task runs in a `SessionCore` like any other.
class Driver final : public LoopOwned,
                     public Outbox::Collector,
                     private CallTable::Host,
                     public std::enable_shared_from_this<Driver> {
 public:
  /// Starts a context whose only task is the client's. The loop owns the driver until it is closed.
  static std::shared_ptr<Driver> start(std::shared_ptr<Strand> strand, std::shared_ptr<Outbox> outbox,
                                       std::shared_ptr<CallTable> calls, ContextOptions options);
  Driver(std::shared_ptr<Strand> strand, std::shared_ptr<Outbox> outbox, std::shared_ptr<CallTable> calls,
         ContextOptions options);

  const SessionCore& session() const noexcept { return *session_; }

  /// Makes `cluster` the membership, or applies its edits to that: see `Context::update`. The `first` change is the
  /// connect, which does not count as an update.
  static Async<> update(std::shared_ptr<Driver> self, ClusterSpec cluster, bool first);
  static Async<DeviceName> add(std::shared_ptr<Driver> self, std::string job, std::optional<int> index,
                               std::string address);
  static Async<> remove(std::shared_ptr<Driver> self, DeviceName task);
  /// The connect of `Context::follow`.
  static Async<> follow(std::shared_ptr<Driver> self, std::string head);
  /// Gives `promise` the result of a transfer that nobody waits for. Returns false if that is not under way.
  bool resume_fetch(Id transfer, const Promise<Tensor>& promise);
  static Async<> sync(std::shared_ptr<Driver> self);
  static Async<Event> next_event(std::shared_ptr<Driver> self);
  static Async<Stats> stats(std::shared_ptr<Driver> self, DeviceName task);
  static Async<TaskStatus> status(std::shared_ptr<Driver> self);
  /// Starts tracing on every task, or stops it if `options` is empty.
  static Async<> switch_tracing(std::shared_ptr<Driver> self, std::optional<TracingOptions> options);
  static Async<Timeline> collect_trace(std::shared_ptr<Driver> self, std::optional<StepId> step);
  static Async<> close(std::shared_ptr<Driver> self);
  /// Begins to close the context, and does not wait.
  void close_unattended();
  /// Ends the step in the background, and then settles `ended`.
  void end_step(StepId step, Promise<> ended);

 private:
  using Candidates = std::shared_ptr<std::vector<Candidate>>;

  /// One change of the membership.
  struct Change {
    /// Edits the present cluster, once earlier changes have ended. False if there is nothing to do.
    std::function<bool(ClusterSpec&)> edit{};
    bool first = false;
    /// If set, only the lost tasks at these addresses are taken back.
    std::optional<std::set<std::string>> lost_at{};
    /// Which tasks are waited for, and fail the change if they do not join. Any other gets one short attempt.
    enum class Required : std::uint8_t { none, new_tasks, all };
    Required required = Required::new_tasks;
  };

  /// The members that have yet to report an instruction of `ask_all`.
  struct PendingBarrier {
    Members waiting{};
    /// Notified when `waiting` becomes empty, and when a member in it is lost.
    Condition changed{};
  };
  enum class OnLoss : std::uint8_t { stop_waiting, skip_member };

  // Sending and receiving: driver.cpp.
  void collect() override;
  void collect_early() override;
  void dispatch(OutgoingBatch& outgoing);
  void fail_batch(OutgoingBatch& outgoing);
  void on_report(MemberId from, const Report& report);
  static Async<Reply> reset_link(std::weak_ptr<Driver> weak, MemberId from, Request request);
  void fail_wait(const Promise<Tensor>& wait, const FailurePtr& failure);
  void fail_with_cause(const std::shared_ptr<Member>& member, Promise<Tensor> wait);
  static Async<> ask_for_cause(std::shared_ptr<Driver> self, std::shared_ptr<Member> member);
  static Async<> shut_down(std::shared_ptr<Driver> self);
  static Async<> log_unfinished(std::shared_ptr<Driver> self);
  Links end(const Error& reason);
  void abandon() noexcept override;
  void check_open() const;
  /// Null for the client's own task, and for a worker that is lost.
  std::shared_ptr<Link> link_to(MemberId member) const { return membership_->links().link_to(member); }

  // CallTable::Host.
  const Members& members() const noexcept override { return members_; }
  UnseenFailures& unseen_failures() noexcept override { return unseen_failures_; }
  void send_withdraw(MemberId to, Withdraw request) override;
  void on_reconnect_wanted() override;

  // Workers that come and go by themselves: following.cpp.
  static Async<> watch_head(std::shared_ptr<Driver> self, std::string head, bool once);
  static Async<> keep_up(std::shared_ptr<Driver> self);
  static Async<bool> catch_up(std::shared_ptr<Driver> self, bool first);
  std::vector<Listing> absent_workers() const;
  std::vector<DeviceName> unlisted_losses() const;
  void wake_follower();

  // `sync` and the end of a step: barriers.cpp.
  Async<FailurePtr> ask_all(Instruction instruction, Members members, OnLoss on_loss);
  void on_barrier(MemberId from, Id barrier);
  static Async<> run_end_of_step(std::shared_ptr<Driver> self, StepId step, Promise<> ended);
  void cancel_step(StepId step);

  // Membership: update.cpp.
  static Async<> apply(std::shared_ptr<Driver> self, Change change);
  static Async<> ping_and_change(std::shared_ptr<Driver> self, Change change);
  static Async<> join_and_commit(std::shared_ptr<Driver> self, ClusterSpec cluster, Change change,
                                 Candidates candidates);
  int index_for(const ClusterSpec& cluster, const std::string& job, const std::string& address) const;
  void on_drain(MemberId from, Drain notice);
  std::vector<Future<Reply>> send_view_changes();
  std::shared_ptr<Member> member_named(const DeviceName& task) const;
  ViewPtr propose(const ClusterSpec& cluster, const Change& change, std::vector<Candidate>& candidates);
  void check_joined(const ClusterSpec& cluster, std::vector<Candidate>& candidates) const;
  std::vector<std::shared_ptr<Link>> commit(ClusterSpec cluster, std::vector<Candidate>& candidates,
                                            const ViewPtr& proposed);
  void add_member(Candidate& candidate, const ViewPtr& proposed);
  void on_lost(MemberId id, const Error& cause);
  void retire(Member& member, const Error& error, CallListener::Departure departure);
  void publish(ClusterSpec cluster, std::uint64_t updates);

  const std::shared_ptr<Strand> strand_;
  const std::shared_ptr<Outbox> outbox_;
  const std::shared_ptr<CallTable> calls_;
  const ContextOptions options_;
  const LinkOptions link_options_;
  const ContextSettings settings_;
  const std::shared_ptr<const DeviceSet> device_set_;
  const Instant started_ = strand_->clock().now();
  std::shared_ptr<ContextMembership> membership_;
  std::shared_ptr<SessionCore> session_;

  Members members_;
  std::map<DeviceName, std::weak_ptr<TaskSlot>> slots_;
  MemberId next_member_ = 1;
  /// How often the link between two workers has been reset, by their ids with the lower first.
  std::map<std::pair<MemberId, MemberId>, std::uint64_t> generations_;
  /// For each job, the index after the highest that it has had.
  std::map<std::string, std::int64_t> next_index_;
  /// What the head said last, and the addresses that were added because it listed them.
  ListWorkers::Reply listed_;
  std::set<std::string> followed_;
  /// The incarnations that the program has removed, which are not added again for being listed.
  std::set<std::uint64_t> dismissed_;
  /// The listed addresses that have been logged as unreachable.
  std::set<std::string> unreachable_;
  /// Notified, and set, when `keep_up` may have something to do.
  Condition follower_woken_;
  bool follower_behind_ = false;
  bool follower_started_ = false;
  /// Set while a change is in progress.
  std::shared_ptr<Latch> change_ended_;
  Scope* change_ = nullptr;

  std::vector<OutgoingBatch> taken_;
  /// Kept until the next `collect`, so that no release callback runs inside `Device::run`.
  std::vector<Tensor> sent_early_;
  bool collecting_ = false;
  /// In `Mode::sync`: the member and the barrier that the batches in `held_` wait for.
  std::optional<std::pair<MemberId, Id>> holding_for_;
  std::deque<OutgoingBatch> held_;
  /// Sent at the end of the next `collect`.
  std::vector<std::pair<MemberId, Withdraw>> withdrawals_;
  IdMap<Promise<Tensor>> fetches_;
  std::map<Id, PendingBarrier> pending_barriers_;
  /// The steps that are cancelled and have not ended, which tasks that join must be told of.
  std::set<StepId> cancelled_;
  /// Lost members that can still be asked whether they restarted, and how many timeouts each has left.
  std::map<MemberId, int> cause_unknown_;
  /// The waits that are to fail once `ask_for_cause` has ended.
  std::map<MemberId, std::vector<Promise<Tensor>>> awaiting_cause_;
  UnseenFailures unseen_failures_;

  Scope background_;
  Scope closing_;
  std::optional<Error> closed_;
  Latch shut_down_;
};

}  // namespace coterie::detail
