#include "membership/peer_membership.hpp"

#include <coterie/base/async.hpp>

#include <algorithm>

namespace coterie::detail {
namespace {

Error has_restarted(const std::string& task = {}) { return {Code::unavailable, "the task has restarted", task}; }

}  // namespace

PeerMembership::PeerMembership(const Contact& self, const std::vector<Contact>& tasks, Duration peer_timeout,
                               Duration connect_timeout, bool any_order)
    : Membership(static_cast<MemberId>(std::ranges::find(tasks, self.task, &Contact::task) - tasks.begin()) + 1,
                 self.task),
      peer_timeout_(peer_timeout),
      connect_timeout_(connect_timeout),
      any_order_(any_order) {
  for (const Contact& task : tasks) add(task.task == self.task ? self : task);
  publish_peers();
}

PeerMembership::Peer* PeerMembership::find(MemberId member) const noexcept {
  const auto found = members_.find(member);
  return found != members_.end() ? found->second : nullptr;
}

PeerMembership::Peer& PeerMembership::add(const Contact& contact) {
  Peer& peer = peers_[contact.task];
  peer.contact = contact;
  peer.id = next_member_++;
  members_.emplace(peer.id, &peer);
  return peer;
}

void PeerMembership::publish_peers() {
  View next{.next_member = next_member_};
  for (const auto& [id, peer] : members_) {
    next.members.push_back({.id = id, .task = peer->contact.task, .devices = 1});
    if (peer->lost) next.members.back().lost = peer->lost->error;
  }
  publish(std::make_shared<const View>(std::move(next)));
}

std::optional<Contact> PeerMembership::contact_of(MemberId member) const {
  const Peer* peer = find(member);
  return peer != nullptr ? std::optional(peer->contact) : std::nullopt;
}

FailurePtr PeerMembership::failure_of(MemberId member) const {
  const Peer* peer = find(member);
  return peer != nullptr ? peer->lost : make_failure(has_restarted());
}

void PeerMembership::lose(Peer& peer, const Error& cause, bool keep_waiters) {
  if (closed()) return;
  const auto kept = shared_from_this();
  const bool misconfigured = cause.code() == Code::unauthenticated || cause.code() == Code::failed_precondition ||
                             cause.code() == Code::already_exists;
  const bool was_live = !peer.lost;
  if (was_live) {
    const bool own_fault = cause.code() == Code::resource_exhausted && cause.task() == own_task().str();
    peer.lost = make_failure(Error(misconfigured ? cause.code() : Code::unavailable, cause.message(),
                                   own_fault ? cause.task() : peer.contact.task.str()));
  }
  peer.rejoin = peer.rejoin && keep_waiters;
  links().drop(peer.id, peer.lost->error, keep_waiters);
  if (was_live) publish_peers();
}

/// With `any_order_`, a task that was only supposed to be at that address gets the one that this frees.
void PeerMembership::move_to(Peer& peer, const std::string& address) {
  if (peer.id == self() || peer.contact.address == address) return;
  for (auto other = peers_.begin(); any_order_ && other != peers_.end(); ++other) {
    Contact& supposed = other->second.contact;
    if (supposed.address == address && supposed.incarnation == 0) supposed.address = peer.contact.address;
  }
  peer.contact.address = address;
}

/// Gives a lost task a new member id, so that nothing meant for the old one reaches it.
void PeerMembership::take_back(Peer& peer) {
  const MemberId old = std::exchange(peer.id, next_member_++);
  members_.erase(old);
  members_.emplace(peer.id, &peer);
  links().renumber(old, peer.id);
  peer.lost.reset();
  publish_peers();
}

/// Another process has the task's place. Calls of `reach` go on waiting, now for that process.
void PeerMembership::replace(Peer& peer, std::uint64_t incarnation) {
  if (peer.contact.incarnation != 0) {
    lose(peer, has_restarted(), true);
    constexpr std::size_t remembered = 16;
    if (peer.replaced.size() == remembered) peer.replaced.pop_front();
    peer.replaced.push_back(peer.contact.incarnation);
  }
  std::erase(peer.replaced, incarnation);
  peer.contact.incarnation = incarnation;
  if (peer.lost) take_back(peer);
}

std::string PeerMembership::as_seen_here(const std::string& address, MemberId told_by) const {
  const Peer* teller = find(told_by);
  if (teller == nullptr || told_by == self() || address.empty() || teller->contact.address.empty()) return address;
  return Address::parse(address).seen_through(Address::parse(teller->contact.address)).str();
}

void PeerMembership::learn_address(const Contact& contact, MemberId told_by) {
  const auto found = peers_.find(contact.task);
  if (found == peers_.end() || contact.address.empty()) return;
  Peer& peer = found->second;
  if (peer.id == self()) {
    if (Address::parse(peer.contact.address).is_wildcard())
      peer.contact.address = as_seen_here(contact.address, told_by);
  } else if (peer.contact.address.empty()) {
    peer.contact = {contact.task, as_seen_here(contact.address, told_by), contact.incarnation};
  }
}

MemberId PeerMembership::member_for(const Contact& contact, MemberId told_by, const View& before) {
  const Contact seen{contact.task, as_seen_here(contact.address, told_by), contact.incarnation};
  const auto found = peers_.find(contact.task);
  if (found == peers_.end()) {
    const MemberId added = add(seen).id;
    publish_peers();
    return added;
  }
  Peer& peer = found->second;
  const bool known = peer.contact.incarnation == contact.incarnation;
  // Incarnations have no order, and news of them can come late. So only a live process outranks one that it replaced.
  const bool superseded = !peer.lost && std::ranges::count(peer.replaced, contact.incarnation) != 0;
  if (!known && (peer.id == self() || superseded)) return nobody;
  if (peer.id == self() || closed()) return peer.id;
  // The news may be older than a later loss, and taking the task back would drop the last values that it sent.
  if (const View::Member* was = before.find(peer.id); known && peer.lost && (was == nullptr || !was->lost))
    return peer.id;
  if (!known) {
    links().give_up_dial(peer.id);
    move_to(peer, seen.address);
    replace(peer, contact.incarnation);
  }
  if (peer.lost) take_back(peer);
  peer.rejoin = !links().link_to(peer.id);
  links().dial_if_needed(peer.id);
  return peer.id;
}

Async<MemberId> PeerMembership::reach(Contact contact, MemberId told_by, bool rejoin) {
  const auto kept = shared_from_this();
  const DeviceName& task = contact.task;
  const auto is_there = [&] {
    return peers_.contains(task) && peers_.at(task).contact.incarnation == contact.incarnation;
  };
  if (contact.incarnation != 0 && !is_there()) {
    // The contact may be stale, so it replaces no process that still answers.
    Peer* present = peers_.contains(task) ? &peers_.at(task) : nullptr;
    if (present != nullptr && present->contact.incarnation != 0 && !present->lost)
      co_await attempt(await_link(present, false));
    const bool answers = present != nullptr && links().link_to(present->id);
    if (!is_there() && (answers || member_for(contact, told_by, *view()) == nobody)) throw has_restarted(task.str());
  }
  const MemberId member = co_await await_link(&peers_.at(task), rejoin);
  if (contact.incarnation != 0 && !is_there()) throw has_restarted(task.str());
  co_return member;
}

Async<MemberId> PeerMembership::await_link(Peer* peer, bool rejoin) {
  for (check_open(); peer->id != self() && !links().link_to(peer->id); check_open()) {
    peer->rejoin = peer->rejoin || rejoin;
    co_await links().await_link(peer->id);
    if (peer->lost) throw Error(peer->lost->error);
  }
  co_return peer->id;
}

}  // namespace coterie::detail
