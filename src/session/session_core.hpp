#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "dataflow/executor.hpp"
#include "membership/peers.hpp"
#include "rendezvous/channel_table.hpp"
#include "rendezvous/transfers.hpp"

namespace coterie::detail {

/// One context's state on one task, a worker or the client itself: handles, rendezvous and links, put together and
/// updated in place. It is used on its strand.
class SessionCore final : public std::enable_shared_from_this<SessionCore>,
                          private Peers::Owner,
                          private ChannelTable::Outlet,
                          public Executor::Host {
 public:
  struct Setup {
    std::shared_ptr<Strand> strand;
    std::shared_ptr<const DeviceSet> device_set;
    ContextSettings settings;
    MemberId self = 0;
    ViewPtr view;
    LinkOptions links;
    /// A link between the client and a worker has broken. The code is `deadline_exceeded` if the peer fell silent.
    std::function<void(MemberId peer, const Error& error)> on_broken;
    /// For the client's own session: a task's report, its own included.
    std::function<void(MemberId from, Report report)> on_report;
  };

  static std::shared_ptr<SessionCore> start(Setup setup);
  explicit SessionCore(Setup setup);
  SessionCore(const SessionCore&) = delete;
  SessionCore& operator=(const SessionCore&) = delete;
  ~SessionCore();

  const ViewPtr& view() const noexcept { return view_; }
  const std::shared_ptr<ChannelTable>& channels() const noexcept { return channels_; }
  Transfers& transfers() noexcept { return transfers_; }
  Peers& peers() noexcept { return *peers_; }

  /// Ignores a view that is not newer than the present one.
  void apply(ViewPtr view);
  /// To another member or, for the client's batches and puts, to this one. It is written in the next `turn`.
  void send(MemberId to, DataMessage&& message) override;
  FailurePtr failure_of(MemberId member) override;
  /// Runs what is ready, and writes what that and everything before it has to say.
  void turn();
  /// The same, and tells the client exactly how far this task has got.
  void report_now();

  /// Waits, for a second at most, until accepted sends are on the wire.
  Async<> flush();
  /// Fails all waits with `reason` and frees everything. The caller gets the links, to say goodbye on.
  std::map<MemberId, std::shared_ptr<Link>> end(const Error& reason);

  void add_to(Stats& stats);
  void add_to(StatusBuilder& status_builder) const;
  Tracing::Reply trace(const Tracing& request) { return executor_->trace(request); }

 private:
  static Async<> keep_time(std::weak_ptr<SessionCore> weak, Duration period);
  static Async<> await_sent(std::shared_ptr<SessionCore> self);

  void on_message(MemberId from, DataMessage&& message) override;
  void on_quiet() override { turn(); }
  void write_sent() override { peers_->flush(); }
  void on_broken(MemberId peer, std::uint64_t generation, const Error& error) override;
  void on_reset(MemberId member, std::uint64_t generation, const std::string& reason) override;
  void on_progress() override { turn(); }

  void on_value(MemberId from, Value&& value);
  void note_departure(const View::Member& member);
  void turn_soon();
  void report();
  std::string task_of(MemberId member) const;

  const Setup setup_;
  ViewPtr view_;
  /// Members that are lost, and the latest to have left.
  std::map<MemberId, FailurePtr> failures_;
  Transfers transfers_;
  std::shared_ptr<ChannelTable> channels_;
  std::shared_ptr<Executor> executor_;
  std::shared_ptr<Peers> peers_;
  Scope background_;

  std::vector<Report::Cut> cuts_;
  std::uint64_t reported_ended_ = 0;
  std::int64_t reported_drained_ = 0;
  bool report_exactly_ = false;
  bool turn_posted_ = false;
  bool ended_ = false;
};

}  // namespace coterie::detail
