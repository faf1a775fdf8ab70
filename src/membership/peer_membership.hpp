#pragma once

#include <deque>
#include <map>
#include <vector>

#include "membership/membership.hpp"

namespace coterie::detail {

/// Membership among peers, where each end decides: when a link breaks, each end counts the other as lost. A task comes
/// back as a new member, by restarting or by asking to rejoin. Member ids are this task's own, and never travel; a
/// `Contact` names a process to other tasks.
class PeerMembership final : public Membership {
 public:
  /// `tasks` is the cluster, sorted, and includes the task of `self`.
  PeerMembership(const Contact& self, const std::vector<Contact>& tasks, Duration peer_timeout,
                 Duration connect_timeout, bool any_order);

  /// The member in that task's place now, lost or not.
  MemberId member_of(const DeviceName& task) const { return peers_.at(task).id; }
  /// Fills in the address of a task that has none. The address is as `told_by` sees it.
  void learn_address(const Contact& contact, MemberId told_by);
  /// Serves the first call on a link that another task has dialled.
  Async<Reply> serve_greeting(std::shared_ptr<Link> link, Greet request);

  FailurePtr failure_of(MemberId member) const override;
  void watch(MemberId member) override {
    if (member != self()) links().connect(member);
  }
  bool relays_abort_to(MemberId /*member*/, bool made_here) const override { return made_here; }
  std::optional<Contact> contact_of(MemberId member) const override;
  /// It takes the process back if it was lost in `before`.
  MemberId member_for(const Contact& contact, MemberId told_by, const View& before) override;
  /// A lost task is dialled once more, and comes back if it has restarted or, with `rejoin`, if it answers at all.
  Async<MemberId> reach(Contact contact, MemberId told_by, bool rejoin) override;

 private:
  /// One task's place. It is never erased.
  struct Peer {
    Contact contact;
    MemberId id = 0;
    FailurePtr lost;
    /// Whether the next greeting asks the task to take this one back.
    bool rejoin = false;
    std::size_t refusals = 0;
    /// The incarnations of the latest processes to have been replaced in this place.
    std::deque<std::uint64_t> replaced;
  };

  /// Ids start at one, so this is no peer's.
  static constexpr MemberId nobody = 0;

  // Making links: greeting.cpp.
  bool accepts_messages(MemberId member) const override { return !failure_of(member); }
  std::optional<LinkTable::Target> target_of(MemberId member) const override;
  Async<> open(LinkTable::Dial dial, std::shared_ptr<Link> link) override;
  void on_refused(MemberId member) override;
  void on_established(MemberId member) override;
  void on_broken(MemberId member, const Error& cause, bool was_linked) override;
  LinkTable::Heartbeat heartbeat_for(MemberId member) const override;
  bool retires_links() const noexcept override { return true; }

  Async<MemberId> await_link(Peer* peer, bool rejoin);
  Peer* find(MemberId member) const noexcept;
  Peer& add(const Contact& contact);
  void lose(Peer& peer, const Error& cause, bool keep_waiters = false);
  void move_to(Peer& peer, const std::string& address);
  void take_back(Peer& peer);
  void replace(Peer& peer, std::uint64_t incarnation);
  void publish_peers();
  std::string as_seen_here(const std::string& address, MemberId told_by) const;

  const Duration peer_timeout_;
  const Duration connect_timeout_;
  /// See `ServerOptions::cluster_in_any_order`.
  const bool any_order_;
  std::map<DeviceName, Peer> peers_;
  std::map<MemberId, Peer*> members_;
  MemberId next_member_ = 1;
};

}  // namespace coterie::detail
