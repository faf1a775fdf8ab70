#pragma once

#include <coterie/base/scope.hpp>
#include <coterie/cluster/stats.hpp>

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "cluster/status_builder.hpp"
#include "link/link.hpp"
#include "link/liveness.hpp"

namespace coterie::detail {

/// The links of a server's own session, one for each peer and dialled on first use, and what they say of who is alive.
///
/// With no client to arbitrate, the rule is simple: when a link breaks, each end counts the other as lost. A task comes
/// back as a new member, by restarting or by asking to `rejoin`. Member numbers are this task's own, and never travel.
/// It is used on one strand.
class Mesh : public std::enable_shared_from_this<Mesh> {
 public:
  class Owner {
   public:
    virtual void on_message(MemberId from, DataMessage&& message) = 0;
    virtual void on_quiet() = 0;
    /// See `Link::Owner::place`.
    virtual Tensor place_for(MemberId from, const Piece& piece, const Payload& payload) = 0;
    /// The owner keeps `answer` until it can give it. One that is no longer `wanted` has been withdrawn.
    virtual void on_call(MemberId from, Request request, Promise<Reply> answer) = 0;
    /// Called before the `view` shows it.
    virtual void on_lost(MemberId member, const Error& error) = 0;
    virtual void on_linked(MemberId member) = 0;
    /// The `view`, an address, or the set of calls that are wanted has changed.
    virtual void on_change() = 0;

   protected:
    ~Owner() = default;
  };

  struct Setup {
    asio::any_io_executor executor;
    Contact self;
    /// The cluster, this task included.
    std::vector<Contact> tasks;
    LinkOptions links;
    std::shared_ptr<Allocator> allocator;
    Duration peer_timeout{};
    Duration connect_timeout{};
    Quotas quotas{};
  };

  /// `owner` is used until `release_all`.
  Mesh(Setup setup, Owner& owner);

  const ViewPtr& view() const noexcept { return view_; }
  MemberId self() const noexcept { return self_; }
  /// The member in that task's place now, lost or not.
  MemberId member_of(const DeviceName& task) const { return peers_.at(task).id; }
  /// Null if the member has been replaced.
  const Contact* contact_of(MemberId member) const noexcept;
  /// Why the member is lost or replaced, unless it is neither.
  std::optional<Error> failure_of(MemberId member) const;
  bool linked(MemberId member) const noexcept;

  /// Fills in the address of a task that has none. Addresses are as `told_by` sees them.
  void learn(const Contact& contact, MemberId told_by);
  /// The member for exactly that process, which is taken back if it was lost; no member if it has been replaced.
  MemberId meet(const Contact& contact, MemberId told_by);
  /// The same for a contact that may be stale: it takes nobody back, and replaces no process that answers. False if
  /// another process has the place.
  static Async<bool> introduce(std::shared_ptr<Mesh> self, Contact contact, MemberId told_by);

  /// Dropped if the member is lost.
  void send(MemberId to, DataMessage&& message);
  /// Opens the link, so that the member's loss is noticed.
  void watch(MemberId member);
  void flush() {
    if (!unflushed_.empty()) flush_links();
  }

  /// The member in that task's place, once it is linked. A lost task is dialled once more, and comes back if it has
  /// restarted or, with `rejoin`, if it answers at all. Throws why the task is lost.
  static Async<MemberId> reach(std::shared_ptr<Mesh> self, DeviceName task, bool rejoin);
  /// A call to a linked member, or to this one. Cancelling withdraws it.
  template <class Call>
  Async<typename Call::Reply> call(MemberId to, Call request) {
    if (const Peer* peer = find(to); peer != nullptr && peer->link)
      return typed<typename Call::Reply>(
          call_erased(shared_from_this(), to, erased(peer->link->call(std::move(request))), {}));
    return typed<typename Call::Reply>(call_erased(shared_from_this(), to, {}, std::move(request)));
  }

  /// Answers a call on a link that another task dialled.
  static Async<Reply> greeted(std::shared_ptr<Mesh> self, std::shared_ptr<Link> link, Greet request);

  /// Pings, and gives up on peers that have been silent for too long. Call it every `Silence::beat_for`.
  void beat();
  /// Whether something that its peer may be waiting for is not on the wire yet.
  bool has_unsent() const noexcept;
  /// Gives up every link, for good, and for the caller to say goodbye on.
  std::vector<std::shared_ptr<Link>> release_all(const Error& reason);
  void add_to(Stats& stats) const;
  void add_to(StatusBuilder& status_builder) const;

 private:
  struct Peer {
    Contact contact;
    MemberId id = 0;
    std::optional<Error> lost;
    bool rejoin = false;
    std::shared_ptr<Link> link;
    std::vector<DataMessage> waiting;
    bool unflushed = false;
    Silence silence;

    std::unique_ptr<Scope> dial;
    /// Counts dials, so that one that was given up changes nothing.
    std::uint64_t dials = 0;
    /// The dial's connection, while a greeting that the peer may accept is on its way.
    std::shared_ptr<Link> greeting;

    std::vector<Promise<>> reaching;
    std::vector<Promise<Reply>> calls;  // from the peer
    /// The latest processes to have had this place.
    std::deque<std::uint64_t> retired;
  };

  template <class T>
  static Async<T> typed(Async<Reply> call) {
    Reply reply = co_await std::move(call);
    co_return std::get<T>(std::move(reply));
  }
  static Async<Reply> call_erased(std::shared_ptr<Mesh> self, MemberId to, Async<Reply> answer, Request request);
  template <class T>
  static Async<Reply> erased(Async<T> answer) {
    co_return co_await std::move(answer);
  }
  static Async<Reply> await_answer(std::weak_ptr<Mesh> weak, Future<Reply> answer);

  // Making links: mesh_dial.cpp.
  struct Dial;
  static Async<> dial(Dial dial);
  static Async<bool> greet(Dial dial, std::unique_ptr<Stream> stream);
  void start_dial(Peer& peer);
  static void end_dial(Peer& peer);
  void listen_to(Peer& peer, const std::shared_ptr<Link>& link);
  void establish(Peer& peer, std::shared_ptr<Link> link);

  Peer* find(MemberId member) const noexcept;
  Peer& add(const Contact& contact);
  void renew(Peer& peer);
  void replace(Peer& peer, std::uint64_t incarnation);
  void lose(Peer& peer, const Error& cause);
  void flush_links();
  void publish();
  Async<Reply> take_call(Peer& peer, Request request);
  std::string as_seen_here(const std::string& address, MemberId told_by) const;

  const Setup setup_;
  Owner& owner_;
  std::map<DeviceName, Peer> peers_;  // never erased
  std::map<MemberId, Peer*> members_;
  MemberId self_ = 0;
  MemberId next_member_ = 1;
  ViewPtr view_;
  std::vector<Peer*> unflushed_;
  std::optional<Error> closed_;
  std::uint64_t sent_bytes_ = 0;
  std::uint64_t received_bytes_ = 0;
};

}  // namespace coterie::detail
