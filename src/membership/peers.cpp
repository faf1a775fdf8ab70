#include "membership/peers.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace coterie::detail {
using namespace std::chrono_literals;

Peers::Peers(Setup setup, Owner& owner) : setup_(std::move(setup)), owner_(owner) {}

bool Peers::is_gone(MemberId member) const noexcept {
  const View::Member* known = view_->find(member);
  return closed_ || (known != nullptr ? known->lost.has_value() : member < view_->next_member);
}

void Peers::apply(ViewPtr view) {
  view_ = std::move(view);
  for (auto next = peers_.begin(); next != peers_.end();) {
    auto& [member, peer] = *next;
    if (is_gone(member)) {
      forget(peer, Error(Code::unavailable, "the task has left the cluster"));
      next = peers_.erase(next);
    } else {
      if (peer.state == State::idle && !peer.waiting.empty()) start_dial(member, peer);
      ++next;
    }
  }
}

void Peers::adopt(MemberId member, std::shared_ptr<Link> link) {
  listen_to(member, *link);
  establish(member, peers_[member], std::move(link));
}

bool Peers::attach(const Attach& request, std::shared_ptr<Link> link) {
  if (request.from == client_member || request.from == setup_.self || is_gone(request.from)) {
    throw Error(Code::unavailable, "the caller is no longer a member of the cluster");
  }
  if (view_->find(request.from) == nullptr) return false;
  Peer& peer = peers_[request.from];
  // When two workers dial each other at once, the lower one's connection wins.
  const bool free = peer.state == State::idle || (peer.state == State::dialling && request.from < setup_.self);
  if (!free || request.generation != peer.generation) return false;
  if (peer.link) peer.link->cut(Error(Code::cancelled, "the peer's connection won"));
  peer.dial.reset();
  adopt(request.from, std::move(link));
  return true;
}

void Peers::reset(MemberId member, std::uint64_t generation) {
  if (member == client_member || is_gone(member)) return;
  Peer& peer = peers_[member];
  forget(peer, Error(Code::unavailable, "the link was reset"));
  peer.state = State::idle;
  peer.generation = generation;
}

void Peers::send(MemberId to, DataMessage&& message) {
  auto found = peers_.find(to);
  if (found == peers_.end()) {
    if (is_gone(to) || to == client_member || setup_.self == client_member) return;
    found = peers_.try_emplace(to).first;
  }
  Peer& peer = found->second;
  if (peer.state == State::broken) return;
  sent_bytes_ += tensor_bytes(message);
  if (peer.state == State::linked) {
    peer.link->queue(message);
    if (!std::exchange(peer.unflushed, true)) unflushed_.push_back(to);
    return;
  }
  peer.waiting.push_back(std::move(message));
  if (peer.state == State::idle) start_dial(to, peer);
}

void Peers::flush_links() {
  // NOLINTNEXTLINE(modernize-loop-convert): a flush may lead to a send.
  for (std::size_t i = 0; i < unflushed_.size(); ++i) {
    const auto found = peers_.find(unflushed_[i]);
    if (found == peers_.end()) continue;
    found->second.unflushed = false;
    if (found->second.link) found->second.link->flush();
  }
  unflushed_.clear();
}

void Peers::start_dial(MemberId member, Peer& peer) {
  if (view_->find(member) == nullptr) return;  // the view that has its address is still on its way
  peer.state = State::dialling;
  peer.dial = std::make_unique<Scope>(setup_.executor);
  peer.dial->spawn(dial(shared_from_this(), member, peer.generation));
}

Peers::Peer* Peers::dialling(MemberId member, std::uint64_t generation) noexcept {
  const auto found = peers_.find(member);
  if (found == peers_.end()) return nullptr;
  Peer& peer = found->second;
  return peer.state == State::dialling && peer.generation == generation ? &peer : nullptr;
}

Async<> Peers::dial(std::shared_ptr<Peers> self, MemberId member, std::uint64_t generation) {
  if (const Peer* peer = self->dialling(member, generation); peer != nullptr && peer->pause > Duration::zero()) {
    co_await sleep(peer->pause);
  }
  const Duration timeout = self->setup_.settings.peer_timeout;
  // A peer that is paused for less than the timeout must still be reached, so the dial gets a little longer.
  const Duration limit = timeout > Duration::zero() ? timeout * 1.05 : Duration::max();
  const Result<> result = co_await attempt(within(limit, dial_until_accepted(self, member, generation)));
  Peer* peer = self->dialling(member, generation);
  if (result || peer == nullptr) co_return;
  peer->pause = std::clamp<Duration>(2 * peer->pause, 20ms, 1s);
  const std::string text =
      fmt::format("cannot reach {}: {}", self->view_->find(member)->address, result.error().message());
  self->give_up(member, *peer, Error(Code::unavailable, text));
}

Async<> Peers::dial_until_accepted(std::shared_ptr<Peers> self, MemberId member, std::uint64_t generation) {
  Peer* peer = self->dialling(member, generation);
  if (peer == nullptr) co_return;
  const std::string address = self->view_->find(member)->address;
  const Attach request{self->setup_.settings.context, self->setup_.self, member, generation};

  for (Duration pause = 1ms;; pause = std::min<Duration>(2 * pause, 100ms)) {
    const LinkHold hold = co_await Link::dial(address, self->setup_.links);
    const std::shared_ptr<Link>& link = hold.link();
    peer = self->dialling(member, generation);
    if (peer == nullptr) co_return;
    // The callee may send data before its answer.
    peer->link = link;
    self->listen_to(member, *link);
    const Attach::Reply reply = co_await link->call(request);

    peer = self->dialling(member, generation);
    if (peer == nullptr) co_return;
    if (reply.accepted && link->open()) co_return self->establish(member, *peer, link);
    if (reply.accepted) throw Error(link->error().value_or(Error(Code::unavailable, "the link broke")));
    peer->link.reset();
    link->close(Error(Code::cancelled, "the dial will be repeated"));
    co_await sleep(pause);
  }
}

void Peers::listen_to(MemberId member, Link& link) {
  // The link is disowned before this object goes: every path that drops one cuts or releases it.
  link.own({.on_message =
                [this, member](DataMessage&& message) {
                  received_bytes_ += tensor_bytes(message);
                  owner_.on_message(member, std::move(message));
                },
            .on_drained = [this] { owner_.on_quiet(); },
            .on_broken = [this, member](const Error& error) { on_link_broken(member, error); },
            .allocator = setup_.allocator,
            .quotas = setup_.quotas});
}

void Peers::establish(MemberId member, Peer& peer, std::shared_ptr<Link> link) {
  peer.state = State::linked;
  peer.link = std::move(link);
  peer.silence = Silence(setup_.settings.peer_timeout);
  peer.pause = {};
  for (const DataMessage& message : std::exchange(peer.waiting, {})) peer.link->send(message);
  if (!std::exchange(peer.unflushed, true)) unflushed_.push_back(member);
}

void Peers::on_link_broken(MemberId member, const Error& error) {
  const auto found = peers_.find(member);
  // While it is dialling, the dial's own call fails.
  if (found != peers_.end() && found->second.state == State::linked) give_up(member, found->second, error);
}

void Peers::give_up(MemberId member, Peer& peer, const Error& error) {
  forget(peer, error);
  peer.state = State::broken;
  const auto self = shared_from_this();  // the owner may end its session
  owner_.on_broken(member, peer.generation, error);
}

void Peers::forget(Peer& peer, const Error& reason) {
  if (const auto link = std::exchange(peer.link, nullptr)) link->cut(reason);
  peer.dial.reset();
  peer.waiting = {};
}

void Peers::beat() {
  std::vector<MemberId> silent;
  for (auto& [member, peer] : peers_) {
    if (peer.state != State::linked) continue;
    const bool too_long = peer.silence.beat(peer.link->heard());
    if (member == client_member) {
      // A client is judged by its lease. It hears this task only while this task hears it, so that it also notices a
      // link that has failed in one direction.
      if (peer.silence.heard_lately()) peer.link->ping();
    } else if (too_long) {
      silent.push_back(member);
    } else {
      peer.link->ping();
    }
  }
  for (const MemberId member : silent) {
    on_link_broken(member, Error(Code::deadline_exceeded, fmt::format("it was silent for more than {} (peer_timeout)",
                                                                      describe(setup_.settings.peer_timeout))));
  }
}

bool Peers::has_unsent() const noexcept {
  return std::ranges::any_of(peers_, [](const auto& entry) {
    return !entry.second.waiting.empty() || (entry.second.link && entry.second.link->has_unsent());
  });
}

std::shared_ptr<Link> Peers::release(MemberId member) {
  const auto peer = peers_.extract(member);
  if (!peer || !peer.mapped().link) return nullptr;
  peer.mapped().link->disown();
  return peer.mapped().link;
}

std::map<MemberId, std::shared_ptr<Link>> Peers::release_all() {
  closed_ = true;
  std::map<MemberId, std::shared_ptr<Link>> links;
  while (!peers_.empty()) {
    const MemberId member = peers_.begin()->first;
    if (auto link = release(member)) links.emplace(member, std::move(link));
  }
  return links;
}

void Peers::add_to(StatusBuilder& status_builder) const {
  for (const auto& [member, peer] : peers_) {
    if (peer.state == State::linked) status_builder.add_link(member, peer.link->status());
  }
}

void Peers::add_to(Stats& stats) const {
  stats.sent_bytes += sent_bytes_;
  stats.received_bytes += received_bytes_;
  for (const auto& [member, peer] : peers_) {
    for (const DataMessage& message : peer.waiting) stats.buffered_bytes += tensor_bytes(message);
    if (peer.state == State::linked) peer.link->add_to(stats);
  }
}

}  // namespace coterie::detail
