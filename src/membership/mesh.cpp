#include "membership/mesh.hpp"

#include <coterie/base/async.hpp>

#include <algorithm>

#include <fmt/format.h>

namespace coterie::detail {

Mesh::Mesh(Setup setup, Owner& owner) : setup_(std::move(setup)), owner_(owner) {
  for (const Contact& task : setup_.tasks) add(task);
  Peer& self = peers_.at(setup_.self.task);
  self.contact = setup_.self;
  self_ = self.id;
  publish();
}

Mesh::Peer* Mesh::find(MemberId member) const noexcept {
  const auto found = members_.find(member);
  return found != members_.end() ? found->second : nullptr;
}

Mesh::Peer& Mesh::add(const Contact& contact) {
  Peer& peer = peers_[contact.task];
  peer.contact = contact;
  peer.id = next_member_++;
  members_.emplace(peer.id, &peer);
  return peer;
}

void Mesh::publish() {
  View view{.revision = view_ ? view_->revision + 1 : 0, .next_member = next_member_};
  for (const auto& [id, peer] : members_) {
    view.members.push_back({.id = id, .task = peer->contact.task, .devices = 1, .lost = peer->lost});
  }
  if (std::exchange(view_, std::make_shared<const View>(std::move(view))) && !closed_) owner_.on_change();
}

const Contact* Mesh::contact_of(MemberId member) const noexcept {
  const Peer* peer = find(member);
  return peer != nullptr ? &peer->contact : nullptr;
}

std::optional<Error> Mesh::failure_of(MemberId member) const {
  if (closed_) return closed_;
  const Peer* peer = find(member);
  return peer != nullptr ? peer->lost : Error(Code::unavailable, "the task has restarted");
}

bool Mesh::linked(MemberId member) const noexcept {
  const Peer* peer = find(member);
  return peer != nullptr && (peer->link || member == self_);
}

void Mesh::lose(Peer& peer, const Error& cause) {
  if (closed_) return;
  const auto self = shared_from_this();
  const bool misconfigured = cause.code() == Code::unauthenticated || cause.code() == Code::failed_precondition ||
                             cause.code() == Code::already_exists;
  const Error error(misconfigured ? cause.code() : Code::unavailable, cause.message(), peer.contact.task.str());
  end_dial(peer);
  if (const auto link = std::exchange(peer.link, nullptr)) link->cut(error);
  peer.waiting = {};
  peer.rejoin = false;
  for (const Promise<>& waiter : std::exchange(peer.reaching, {})) waiter.fail(peer.lost.value_or(error));
  for (const auto& answer : std::exchange(peer.calls, {})) answer.fail(error);
  if (peer.lost) return;
  peer.lost = error;
  owner_.on_lost(peer.id, error);
  publish();
}

/// Gives a lost task a new member number, so that nothing meant for the old one reaches it.
void Mesh::renew(Peer& peer) {
  members_.erase(peer.id);
  peer.id = next_member_++;
  members_.emplace(peer.id, &peer);
  peer.lost.reset();
  publish();
}

/// Another process has the task's place. Those who wait to reach the task go on waiting.
void Mesh::replace(Peer& peer, std::uint64_t incarnation) {
  if (peer.contact.incarnation != 0) {
    std::vector<Promise<>> reaching = std::exchange(peer.reaching, {});
    const bool rejoin = peer.rejoin;
    lose(peer, Error(Code::unavailable, "the task has restarted"));
    peer.reaching = std::move(reaching);
    peer.rejoin = rejoin;
    constexpr std::size_t remembered = 16;
    if (peer.retired.size() == remembered) peer.retired.pop_front();
    peer.retired.push_back(peer.contact.incarnation);
  }
  std::erase(peer.retired, incarnation);
  peer.contact.incarnation = incarnation;
  if (peer.lost) renew(peer);
}

std::string Mesh::as_seen_here(const std::string& address, MemberId told_by) const {
  const Peer* teller = find(told_by);
  if (teller == nullptr || told_by == self_ || address.empty() || teller->contact.address.empty()) return address;
  return Address::parse(address).seen_through(Address::parse(teller->contact.address)).str();
}

void Mesh::learn(const Contact& contact, MemberId told_by) {
  const auto found = peers_.find(contact.task);
  if (found == peers_.end() || contact.address.empty()) return;
  Peer& peer = found->second;
  if (peer.id == self_) {
    if (Address::parse(peer.contact.address).is_wildcard())
      peer.contact.address = as_seen_here(contact.address, told_by);
  } else if (peer.contact.address.empty()) {
    peer.contact = {contact.task, as_seen_here(contact.address, told_by), contact.incarnation};
  }
}

MemberId Mesh::meet(const Contact& contact, MemberId told_by) {
  const Contact seen{contact.task, as_seen_here(contact.address, told_by), contact.incarnation};
  const auto found = peers_.find(contact.task);
  if (found == peers_.end()) {
    const MemberId added = add(seen).id;
    publish();
    return added;
  }
  Peer& peer = found->second;
  const bool known = peer.contact.incarnation == contact.incarnation;
  // Incarnations have no order, and news of them can come late, so one that is lost speaks against no other.
  const bool superseded = !peer.lost && std::ranges::count(peer.retired, contact.incarnation) != 0;
  if (!known && (peer.id == self_ || superseded)) return client_member;
  if (peer.id == self_ || closed_) return peer.id;
  if (!known) {
    end_dial(peer);
    peer.contact.address = seen.address;
    replace(peer, contact.incarnation);
  }
  if (peer.lost) renew(peer);
  peer.rejoin = !peer.link;
  if (!peer.waiting.empty() || !peer.reaching.empty()) start_dial(peer);
  return peer.id;
}

Async<bool> Mesh::introduce(std::shared_ptr<Mesh> self, Contact contact, MemberId told_by) {
  if (const auto found = self->peers_.find(contact.task); found != self->peers_.end()) {
    const Peer& peer = found->second;
    const std::uint64_t& present = peer.contact.incarnation;
    if (present != contact.incarnation && present != 0 && !peer.lost)
      co_await attempt(reach(self, contact.task, false));
    if (present == contact.incarnation || peer.link) co_return present == contact.incarnation;
  }
  co_return self->meet(contact, told_by) != client_member;
}

void Mesh::send(MemberId to, DataMessage&& message) {
  Peer* peer = find(to);
  if (peer == nullptr || peer->lost || closed_) return;
  sent_bytes_ += tensor_bytes(message);
  if (!peer->link) {
    peer->waiting.push_back(std::move(message));
    return start_dial(*peer);
  }
  peer->link->queue(message);
  if (!std::exchange(peer->unflushed, true)) unflushed_.push_back(peer);
}

void Mesh::watch(MemberId member) {
  const Peer* peer = find(member);
  // As a message that says nothing, so that the wish outlasts a dial that is given up for a better address.
  if (peer != nullptr && member != self_ && !peer->link && peer->waiting.empty()) send(member, Acks{});
}

void Mesh::flush_links() {
  // NOLINTNEXTLINE(modernize-loop-convert): a flush may lead to a send.
  for (std::size_t i = 0; i < unflushed_.size(); ++i) {
    Peer* peer = unflushed_[i];
    peer->unflushed = false;
    if (peer->link) peer->link->flush();
  }
  unflushed_.clear();
}

Async<MemberId> Mesh::reach(std::shared_ptr<Mesh> self, DeviceName task, bool rejoin) {
  Peer& peer = self->peers_.at(task);
  while (!self->closed_ && !peer.link && peer.id != self->self_) {
    const Future<> linked;
    std::erase_if(peer.reaching, [](const Promise<>& waiter) { return !waiter.wanted(); });
    peer.reaching.push_back(linked.promise());
    peer.rejoin = peer.rejoin || rejoin;
    self->start_dial(peer);
    co_await linked.get();
    if (peer.lost) throw Error(*peer.lost);
  }
  if (self->closed_) throw Error(*self->closed_);
  co_return peer.id;
}

Async<Reply> Mesh::call_erased(std::shared_ptr<Mesh> self, MemberId to, Async<Reply> answer, Request request) {
  if (const std::optional<Error> failure = self->failure_of(to)) throw Error(*failure);
  Peer& peer = *self->find(to);
  const std::shared_ptr<Link> link = peer.link;
  if (!link && to != self->self_) throw Error(Code::internal, "a call to a task that was not reached first");
  if (!answer.valid()) answer = self->take_call(peer, std::move(request));
  try {
    co_return co_await std::move(answer);
  } catch (const Error& error) {
    if (error.code() == Code::cancelled && !self->closed_) self->owner_.on_change();
    throw error.code() == Code::cancelled || !link || link->open() ? error : self->failure_of(to).value_or(error);
  }
}

Async<Reply> Mesh::take_call(Peer& peer, Request request) {
  const Future<Reply> answer;
  std::erase_if(peer.calls, [](const auto& call) { return !call.wanted(); });
  peer.calls.push_back(answer.promise());
  owner_.on_call(peer.id, std::move(request), peer.calls.back());
  return await_answer(weak_from_this(), answer);
}

Async<Reply> Mesh::await_answer(std::weak_ptr<Mesh> weak, Future<Reply> answer) {
  try {
    co_return co_await answer.get();
  } catch (const Error& error) {
    const auto self = weak.lock();
    if (error.code() == Code::cancelled && self && !self->closed_) self->owner_.on_change();
    throw;
  }
}

void Mesh::beat() {
  if (setup_.peer_timeout <= Duration::zero()) return;  // a ping on its way would keep TCP's own keep-alive off
  for (auto& [task, peer] : peers_) {
    if (!peer.link) continue;
    if (peer.silence.beat(peer.link->heard())) {
      lose(peer, Error(Code::unavailable,
                       fmt::format("it was silent for more than {} (peer_timeout)", describe(setup_.peer_timeout))));
    } else {
      peer.link->ping();
    }
  }
}

bool Mesh::has_unsent() const noexcept {
  const auto matters = [](const DataMessage& message) { return !std::holds_alternative<Acks>(message); };
  return std::ranges::any_of(peers_, [&](const auto& entry) {
    const Peer& peer = entry.second;
    return std::ranges::any_of(peer.waiting, matters) || (peer.link && peer.link->has_unsent());
  });
}

std::vector<std::shared_ptr<Link>> Mesh::release_all(const Error& reason) {
  closed_ = reason;
  std::vector<std::shared_ptr<Link>> links;
  for (auto& [task, peer] : peers_) {
    end_dial(peer);
    peer.waiting = {};
    for (const Promise<>& waiter : std::exchange(peer.reaching, {})) waiter.fail(reason);
    for (const auto& answer : std::exchange(peer.calls, {})) {
      answer.fail(peer.id == self_ ? reason : Error(Code::unavailable, reason.message(), setup_.self.task.str()));
    }
    if (peer.link) links.emplace_back(std::exchange(peer.link, nullptr))->disown();
  }
  return links;
}

void Mesh::add_to(StatusBuilder& status_builder) const {
  for (const auto& [task, peer] : peers_) {
    if (peer.link) status_builder.add_link(peer.id, peer.link->status());
  }
}

void Mesh::add_to(Stats& stats) const {
  stats.sent_bytes += sent_bytes_;
  stats.received_bytes += received_bytes_;
  for (const auto& [task, peer] : peers_) {
    for (const DataMessage& message : peer.waiting) stats.buffered_bytes += tensor_bytes(message);
    if (peer.link) peer.link->add_to(stats);
  }
}

}  // namespace coterie::detail
