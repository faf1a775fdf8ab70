#pragma once

#include <coterie/cluster/cluster_spec.hpp>

#include <memory>
#include <optional>
#include <vector>

#include "membership/address_exchange.hpp"
#include "session/session_core.hpp"
#include "session/step_leader.hpp"

namespace coterie::detail {

class PeerSession;

/// What users' `Session`s share. It may outlive the loop.
struct SessionState {
  std::shared_ptr<Strand> strand;
  std::weak_ptr<PeerSession> session;  // locked only on the strand
  std::shared_ptr<ChannelTable> channels;
  std::shared_ptr<StepTable> steps;
  std::shared_ptr<StepIds> step_ids;
  std::shared_ptr<const StoreState> store;
  ClusterSpec cluster;
  std::vector<DeviceName> tasks;
  DeviceName leader;
  int rank = 0;
};

/// A server's own session: a `SessionCore` with a `PeerMembership`, and the two protocols that stand in for a client,
/// the exchange of addresses and step sequences. Used on the server's strand.
class PeerSession final : public std::enable_shared_from_this<PeerSession> {
 public:
  struct Setup {
    /// It needs no `membership` or `on_call`.
    SessionCore::Setup core;
    Contact self;
    /// Sorted, and with this task.
    std::vector<Contact> tasks;
    DeviceName leader;
    Duration connect_timeout{};
    /// Whether the addresses, but for task 0's, have yet to be learnt.
    bool exchanges_addresses = false;
    bool any_order = false;
    Duration stop_timeout{};
    LogSink log{};
    /// Where the server listens, for errors.
    Address bound{};
  };

  static std::shared_ptr<PeerSession> start(Setup setup);
  explicit PeerSession(const Setup& setup);

  const std::shared_ptr<SessionCore>& core() const noexcept { return core_; }

  /// Ends once every task's address is known.
  static Async<SessionState> await_cluster(std::shared_ptr<PeerSession> self);
  static Async<Reply> serve_greeting(std::shared_ptr<PeerSession> self, std::shared_ptr<Link> link, Greet request);
  static Async<> get_step_ids(std::shared_ptr<PeerSession> self, std::vector<std::uint64_t> keys, bool draw);

  /// See `Server::flush` and `Server::stop`.
  static Async<> flush(std::shared_ptr<PeerSession> self);
  static Async<> stop(std::shared_ptr<PeerSession> self);

 private:
  static Async<Reply> serve(std::weak_ptr<PeerSession> weak, MemberId from, Request request);
  std::vector<Error> unsent() const;
  static Async<> stay_registered(std::shared_ptr<AddressExchange> exchange);

  const std::shared_ptr<PeerMembership> membership_;
  const DeviceName leader_;
  const Duration stop_timeout_;
  const LogSink log_;
  std::vector<DeviceName> tasks_;
  const std::shared_ptr<StepIds> step_ids_ = std::make_shared<StepIds>();
  std::optional<StepLeader> step_leader_;
  std::shared_ptr<AddressExchange> address_exchange_;
  /// As the cluster gave them, if there is no `address_exchange_`.
  const std::vector<Contact> contacts_;
  std::shared_ptr<SessionCore> core_;
  Scope background_;
};

}  // namespace coterie::detail
