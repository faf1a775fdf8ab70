#pragma once

#include <coterie/client/context_options.hpp>
#include <coterie/cluster/timeline.hpp>

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "base/latch.hpp"
#include "client/join.hpp"
#include "client/outbox.hpp"
#include "client/unseen_failures.hpp"
#include "membership/event_queue.hpp"
#include "session/session_core.hpp"

namespace coterie::detail {

/// A context's side on its strand: it sends what the outbox has collected, hears the tasks' reports, and is the one
/// judge of who is a member. The client's own task is served by a session like any other.
class Driver final : public LoopOwned, public Outbox::Collector, public std::enable_shared_from_this<Driver> {
 public:
  /// A context with no task but its own. The loop owns it until it is closed.
  static std::shared_ptr<Driver> start(std::shared_ptr<Strand> strand, std::shared_ptr<Outbox> outbox,
                                       ContextOptions options);
  Driver(std::shared_ptr<Strand> strand, std::shared_ptr<Outbox> outbox, ContextOptions options);

  const std::shared_ptr<ChannelTable>& channels() const noexcept { return session_->channels(); }

  /// Makes `cluster` the membership. The `first` change is the connect, and raises no view id.
  static Async<> change(std::shared_ptr<Driver> self, ClusterSpec cluster, bool first);
  static Async<Stats> stats(std::shared_ptr<Driver> self, DeviceName task);
  static Async<TaskStatus> status(std::shared_ptr<Driver> self);
  /// Off, with no options.
  static Async<> switch_tracing(std::shared_ptr<Driver> self, std::optional<TracingOptions> options);
  static Async<Timeline> collect_trace(std::shared_ptr<Driver> self, std::optional<StepId> step);
  static Async<> close(std::shared_ptr<Driver> self);
  /// The same, for when nobody is left to wait.
  void close_unattended();
  void sync(Promise<> promise);
  void next_event(Promise<Event> promise);
  void end_step(StepId step, Promise<> promise);

 private:
  using Candidates = std::shared_ptr<std::vector<Candidate>>;

  /// One instruction to every live task, and the wait for all their answers.
  struct Roll {
    Instruction instruction;
    Promise<> promise;
    std::set<MemberId> waiting{};
  };

  // Sending and hearing: driver.cpp.
  void collect() override;
  void collect_early() override;
  void dispatch(OutgoingBatch& outgoing);
  void refuse(OutgoingBatch& outgoing);
  void on_report(MemberId from, const Report& report);
  void on_barrier(MemberId from, Id barrier);
  void call_roll(Instruction instruction, Promise<> promise);
  void on_all_answered(const Roll& roll);
  void cancel_step(StepId step);
  void on_cut(MemberId from, const Report::Cut& cut);
  void fail_wait(const Promise<Tensor>& wait, const FailurePtr& failure);
  void fail_with_cause(const std::shared_ptr<Member>& member, Promise<Tensor> wait);
  static Async<> inquire(std::shared_ptr<Driver> self, std::shared_ptr<Member> member);
  static Async<> wind_down(std::shared_ptr<Driver> self);
  std::map<MemberId, std::shared_ptr<Link>> end(const Error& reason);
  void abandon() noexcept override;

  // Membership: update.cpp.
  static Async<> change_in_turn(std::shared_ptr<Driver> self, ClusterSpec cluster, bool first);
  static Async<> join_and_commit(std::shared_ptr<Driver> self, ClusterSpec cluster, bool first, Candidates candidates);
  Async<> call_everyone(const Request& request);
  std::shared_ptr<Member> member_named(const DeviceName& task) const;
  ViewPtr propose(const ClusterSpec& cluster, std::vector<Candidate>& candidates);
  void check_joined(const ClusterSpec& cluster, std::vector<Candidate>& candidates) const;
  std::vector<std::shared_ptr<Link>> commit(ClusterSpec cluster, std::vector<Candidate>& candidates, bool first);
  void enrol(Candidate& candidate, bool first, bool replaces);
  void on_lost(MemberId id, const Error& cause);
  void retire(Member& member, const Error& error);
  void publish(ClusterSpec cluster, std::uint64_t view_id);

  // Tracing: tracing.cpp.
  struct Harvest;
  /// In nanoseconds: when, by the client's clock, a task's clock was how far ahead of it, give or take how much.
  struct ClockReading {
    double at = 0;
    double offset = 0;
    double error = 0;
  };
  static Async<Tracing::Reply> ask_recorder(std::shared_ptr<Driver> self, MemberId member, Tracing request);
  static Async<ClockReading> read_clock(std::shared_ptr<Driver> self, std::shared_ptr<Member> member);
  static Async<> switch_recorder(std::shared_ptr<Driver> self, std::shared_ptr<Member> member, Tracing request);
  static Async<> harvest(std::shared_ptr<Driver> self, std::shared_ptr<Harvest> harvest, std::optional<StepId> step);

  const std::shared_ptr<Strand> strand_;
  const std::shared_ptr<Outbox> outbox_;
  const ContextOptions options_;
  const LinkOptions link_options_;
  const ContextSettings settings_;
  const std::shared_ptr<const DeviceSet> device_set_;
  std::shared_ptr<SessionCore> session_;

  std::map<MemberId, std::shared_ptr<Member>> members_;
  std::map<MemberId, std::shared_ptr<Link>> links_;  // of the workers that are not lost
  std::map<DeviceName, std::weak_ptr<TaskSlot>> slots_;
  MemberId next_member_ = 1;
  std::uint64_t revision_ = 0;
  std::map<std::pair<MemberId, MemberId>, std::uint64_t> generations_;  // of links between workers, lower id first
  std::shared_ptr<Latch> change_ended_;
  Scope* change_ = nullptr;

  std::vector<OutgoingBatch> taken_;
  bool collecting_ = false;
  std::deque<OutgoingBatch> held_;
  IdMap<Promise<Tensor>> fetches_;
  std::optional<std::pair<MemberId, Id>> holding_for_;
  std::map<Id, Roll> rolls_;
  std::set<StepId> cancelled_;          // and not yet ended, for tasks that join meanwhile
  std::map<MemberId, int> explicable_;  // lost members whose address may yet say why, and the patience left for each
  std::map<MemberId, std::vector<Promise<Tensor>>> inquiries_;
  UnseenFailures unseen_failures_;
  EventQueue events_;

  const Instant started_ = strand_->clock().now();
  Tracing tracing_;  // the latest switch, for tasks that join
  std::optional<Instant> traced_since_;
  std::uint64_t most_marks_ = 0;
  std::map<MemberId, ClockReading> first_readings_;

  Scope background_;
  Scope closing_;
  std::optional<Error> closed_;
  Latch gone_;
};

}  // namespace coterie::detail
