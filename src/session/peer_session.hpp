#pragma once

#include <coterie/cluster/cluster_spec.hpp>

#include "base/strand.hpp"
#include "collective/formation.hpp"
#include "membership/address_exchange.hpp"
#include "rendezvous/channel_table.hpp"
#include "session/step_leader.hpp"

namespace coterie::detail {

class PeerSession;

/// What users' `Session`s share. It may outlive the loop.
struct SessionState {
  std::shared_ptr<Strand> strand;
  std::weak_ptr<PeerSession> session;  // locked only on the strand
  std::shared_ptr<ChannelTable> channels;
  std::shared_ptr<StepIds> step_ids;
  ClusterSpec cluster;
  std::vector<DeviceName> tasks;
  DeviceName leader;
  int rank = 0;
};

/// A server's own session: its links, rendezvous, step sequences and groups, put together. It is used on its strand.
class PeerSession final : public std::enable_shared_from_this<PeerSession>,
                          private Mesh::Owner,
                          private GroupEngine::Owner,
                          private ChannelTable::Outlet {
 public:
  struct Setup {
    std::shared_ptr<Strand> strand;
    /// Its `tasks` are sorted.
    Mesh::Setup mesh;
    DeviceName leader;
    Limits limits;
    /// Whether the addresses, but for task 0's, have yet to be learnt.
    bool enrols = false;
    std::shared_ptr<Meters> meters{};
  };

  static std::shared_ptr<PeerSession> start(Setup setup);
  explicit PeerSession(Setup setup);
  PeerSession(const PeerSession&) = delete;
  PeerSession& operator=(const PeerSession&) = delete;
  ~PeerSession();

  /// Ends once every task's address is known.
  static Async<SessionState> introduce(std::shared_ptr<PeerSession> self);
  static Async<Reply> greeted(std::shared_ptr<PeerSession> self, std::shared_ptr<Link> link, Greet request);
  static Async<> get_step_ids(std::shared_ptr<PeerSession> self, std::vector<std::uint64_t> keys, bool draw);
  static Async<std::shared_ptr<GroupShared>> form(std::shared_ptr<PeerSession> self, Formation::GroupRequest request,
                                                  Duration timeout);
  /// The step has ended in the `ChannelTable` already.
  void end_step(StepId step);

  /// Sends what was accepted and says goodbye, within about two seconds.
  static Async<> stop(std::shared_ptr<PeerSession> self);
  /// The same at once, when the loop has ended.
  void abandon();
  void add_to(Stats& stats) const;
  void add_to(StatusBuilder& status_builder) const;

 private:
  /// A call that waits for other tasks to make it too. It is listed for as long as its coroutine holds it.
  struct ListedWait {
    std::string what;
    std::function<std::vector<DeviceName>()> awaited;
    Instant since = rough_now();
  };

  std::shared_ptr<ListedWait> list_wait(std::string what, std::function<std::vector<DeviceName>()> awaited);
  static Async<> keep_time(std::weak_ptr<PeerSession> weak, Duration period);
  static Async<> await_sent(std::shared_ptr<PeerSession> self);
  std::vector<std::shared_ptr<Link>> end(const Error& reason);

  void on_message(MemberId from, DataMessage&& message) override;
  void on_quiet() override { turn(); }
  Tensor place_for(MemberId from, const Piece& piece, const Payload& payload) override {
    return groups_->place_for(from, piece, payload);
  }
  void on_call(MemberId from, Request request, Promise<Reply> answer) override;
  void on_lost(MemberId member, const Error& error) override;
  void on_linked(MemberId member) override;
  void on_change() override;

  void send(MemberId to, DataMessage&& message) override { mesh_->send(to, std::move(message)); }
  void watch(MemberId member) override { mesh_->watch(member); }
  bool has_ended(StepId step) const override { return channels_->has_ended(step); }
  void turn() override;
  void write_sent() override { mesh_->flush(); }
  void turn_soon() override;
  Meters* meters() const noexcept override { return setup_.meters.get(); }

  const Setup setup_;
  std::vector<DeviceName> tasks_;
  std::shared_ptr<Mesh> mesh_;
  ViewPtr applied_;
  std::shared_ptr<ChannelTable> channels_;
  const std::shared_ptr<StepIds> step_ids_ = std::make_shared<StepIds>();
  std::optional<StepLeader> step_leader_;
  std::shared_ptr<AddressExchange> address_exchange_;
  std::shared_ptr<Groups> groups_;
  std::vector<std::weak_ptr<const ListedWait>> listed_waits_;
  Scope background_;
  bool keeping_time_ = false;
  bool turn_posted_ = false;
  bool ended_ = false;
};

}  // namespace coterie::detail
