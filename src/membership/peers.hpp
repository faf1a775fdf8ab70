#pragma once

#include <coterie/base/log.hpp>
#include <coterie/base/scope.hpp>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cluster/status_builder.hpp"
#include "link/link.hpp"
#include "link/liveness.hpp"

namespace coterie::detail {

/// A session's links, one for each peer. A worker dials another on first use. When such a link breaks or cannot be
/// made, what is sent to that peer is dropped until the client calls for a `reset` at both ends.
class Peers : public std::enable_shared_from_this<Peers> {
 public:
  class Owner {
   public:
    virtual void on_message(MemberId from, DataMessage&& message) = 0;
    virtual void on_quiet() = 0;
    /// The code is `deadline_exceeded` if the peer fell silent.
    virtual void on_broken(MemberId peer, std::uint64_t generation, const Error& error) = 0;

   protected:
    ~Owner() = default;
  };

  struct Setup {
    asio::any_io_executor executor;
    ContextSettings settings;
    MemberId self;
    LinkOptions links;
    std::shared_ptr<Allocator> allocator;
    Quotas quotas{};
  };

  /// `owner` is used until `release_all`.
  Peers(Setup setup, Owner& owner);

  /// Drops the links to members that are lost or gone, and dials those that messages were waiting for.
  void apply(ViewPtr view);
  /// Takes the link between the client and a worker.
  void adopt(MemberId member, std::shared_ptr<Link> link);
  /// Takes a link that another worker dialled, unless that worker should try again.
  bool attach(const Attach& request, std::shared_ptr<Link> link);
  void reset(MemberId member, std::uint64_t generation);

  /// It goes out with the next `flush`.
  void send(MemberId to, DataMessage&& message);
  void flush() {
    if (!unflushed_.empty()) flush_links();
  }
  /// Pings, and breaks the links to peers that have been silent for too long. Call it every `Silence::beat_for`.
  void beat();

  /// Whether a message is still waiting for its link, or in it.
  bool has_unsent() const noexcept;
  /// Gives up the link to a member that is leaving, if there is one, for the caller to say goodbye on.
  std::shared_ptr<Link> release(MemberId member);
  /// Gives up every link, for good.
  std::map<MemberId, std::shared_ptr<Link>> release_all();

  void add_to(Stats& stats) const;
  void add_to(StatusBuilder& status_builder) const;

 private:
  enum class State : std::uint8_t { idle, dialling, linked, broken };

  struct Peer {
    State state = State::idle;
    std::uint64_t generation = 0;
    std::shared_ptr<Link> link;
    std::vector<DataMessage> waiting;
    std::unique_ptr<Scope> dial;
    Silence silence;
    /// Before the next dial. A refused one fails at once, and the reset that follows may bring another.
    Duration pause{};
    bool unflushed = false;
  };

  static Async<> dial(std::shared_ptr<Peers> self, MemberId member, std::uint64_t generation);
  static Async<> dial_until_accepted(std::shared_ptr<Peers> self, MemberId member, std::uint64_t generation);

  bool is_gone(MemberId member) const noexcept;
  Peer* dialling(MemberId member, std::uint64_t generation) noexcept;
  void flush_links();
  void start_dial(MemberId member, Peer& peer);
  void listen_to(MemberId member, Link& link);
  void establish(MemberId member, Peer& peer, std::shared_ptr<Link> link);
  void on_link_broken(MemberId member, const Error& error);
  void give_up(MemberId member, Peer& peer, const Error& error);
  static void forget(Peer& peer, const Error& reason);

  const Setup setup_;
  Owner& owner_;
  ViewPtr view_ = std::make_shared<View>();
  std::map<MemberId, Peer> peers_;
  std::vector<MemberId> unflushed_;
  bool closed_ = false;
  std::uint64_t sent_bytes_ = 0;
  std::uint64_t received_bytes_ = 0;
};

}  // namespace coterie::detail
