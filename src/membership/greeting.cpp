// How two peers come to share one link, whichever of them dials and whichever has restarted.

#include <coterie/base/async.hpp>

#include <algorithm>

#include <fmt/format.h>

#include "membership/peer_membership.hpp"

namespace coterie::detail {

std::optional<LinkTable::Target> PeerMembership::target_of(MemberId member) const {
  const Peer& peer = *find(member);
  const bool seen = peer.contact.incarnation != 0 || peer.lost;
  return LinkTable::Target{
      .address = peer.contact.address,
      .may_be_starting = peer.contact.address.empty() ? !peer.lost : !seen,
      .timeout = connect_timeout_,
      .timeout_name = "connect_timeout",
      .connect_limit = std::max(std::min(links().handshake_limit(), connect_timeout_), Duration(1.0)),
      // Either side may compute on its loop's thread for so long that the other drops a half-made connection.
      .tries = 3};
}

Async<> PeerMembership::open(LinkTable::Dial dial, std::shared_ptr<Link> link) {
  Peer& peer = *find(dial.member());
  while (!dial.given_up()) {
    // The callee accepts only a caller that knows its incarnation, so a first greeting may merely ask for that.
    const bool acceptable = peer.contact.incarnation != 0 && (!peer.lost || peer.rejoin);
    Greet request{find(self())->contact,
                  peer.contact.task,
                  acceptable ? peer.contact.incarnation : 0,
                  peer.rejoin,
                  peer_timeout_,
                  link->stream().own_host(),
                  any_order_};
    if (acceptable) links().propose(dial, link);
    const Greet::Reply reply = co_await link->call(std::move(request));
    if (dial.has_made(*link)) links().ping_for(peer.id, reply.timeout);
    if (dial.given_up()) break;
    if (!link->open()) throw Error(Code::unavailable, link->error()->message());
    if (reply.accepted && acceptable) {
      links().ping_for(peer.id, reply.timeout);
      co_return links().establish(dial);
    }
    links().propose(dial, nullptr);
    if (!reply.instead.empty() && any_order_) {
      if (const auto other = peers_.find(reply.instead.front().task); other != peers_.end())
        move_to(other->second, reply.instead.front().address);
      break;
    }
    if (reply.incarnation == 0 || reply.accepted) {
      link->cut(Error(Code::unavailable, "the peer broke the protocol"));
      throw Error(*link->error());
    }
    if (reply.incarnation != peer.contact.incarnation) {
      replace(peer, reply.incarnation);
      links().dial_if_needed(peer.id);
    } else if (acceptable) {
      break;
    } else if (peer.lost && !peer.rejoin) {
      lose(peer, peer.lost->error);
    }
  }
}

Async<Reply> PeerMembership::serve_greeting(std::shared_ptr<Link> link, Greet request) {
  const auto kept = shared_from_this();
  const Contact me = find(self())->contact;
  const DeviceName& task = request.from.task;
  const Greet::Reply try_again{me.incarnation, false};
  if (const auto caller = peers_.find(task); any_order_ && request.any_order && task != me.task &&
                                             caller != peers_.end() && caller->second.contact.incarnation == 0)
    move_to(caller->second, request.from.address);
  if (request.to != me.task) {
    if (request.any_order) co_return Greet::Reply{.incarnation = me.incarnation, .instead = std::vector(1, me)};
    throw Error(Code::failed_precondition, fmt::format("{} listens there: the tasks' clusters differ", me.task.str()));
  }
  const auto claimed_twice = [&](const Contact& holder) {
    return Error(Code::already_exists,
                 fmt::format("two processes claim the task {}; the other listens at {}", task.str(), holder.address));
  };
  if (task == me.task) throw claimed_twice(me);
  if (request.incarnation != me.incarnation) co_return try_again;

  // If another process has the task's place, either the task has restarted unnoticed, or two processes claim it.
  if (const auto known = peers_.find(task); known != peers_.end()) {
    Peer& present = known->second;
    const Contact holder = present.contact;
    if (holder.incarnation != 0 && holder.incarnation != request.from.incarnation && !present.lost) {
      if (!links().link_to(present.id)) co_await attempt(within(Duration(2.0), await_link(&present, false)));
      const std::shared_ptr<Link> held = links().link_to(present.id);
      if (held && present.contact.incarnation == holder.incarnation) {
        const Result<Done> alive = co_await attempt(within(Duration(2.0), held->call(Ping{})));
        if (alive) throw claimed_twice(holder);
      }
    }
  }
  if (closed() || !link->open()) throw Error(Code::unavailable, "the task is stopping");
  if (link->ever_owned()) throw Error(Code::failed_precondition, "this connection is in use already");

  // A proxy on this host passes connections on from loopback, and then the caller knows better where it is.
  Address origin = Address::parse(link->peer());
  if (const Address source{request.source}; origin.is_loopback() && !source.host.empty() && !source.is_loopback())
    origin = source;
  request.from.address = Address::parse(request.from.address).seen_through(origin).str();
  if (!peers_.contains(task)) {
    add(request.from);
    publish_peers();
  }
  Peer& peer = peers_.at(task);
  const bool same = peer.contact.incarnation == request.from.incarnation;
  const bool counts_as_lost =
      same ? peer.lost != nullptr : std::ranges::count(peer.replaced, request.from.incarnation) != 0;
  if (counts_as_lost && !request.rejoin) throw Error(Code::aborted, "it counts this task as lost, until both regroup");
  if (const auto earlier = links().link_to(peer.id); same && earlier) {
    earlier->ping();  // if the caller has seen that link break, the ping makes it break here too
    co_return try_again;
  }
  if (same && links().loses_crossed_dial(peer.id, task < me.task)) co_return try_again;
  if (!same) {
    replace(peer, request.from.incarnation);
    move_to(peer, request.from.address);
  }
  links().ping_for(peer.id, request.timeout);
  links().adopt(peer.id, link);
  co_return Greet::Reply{me.incarnation, true, peer_timeout_};
}

/// With `any_order_` the address may be that of a task that has exited, so each of the unconfirmed ones gets its turn.
void PeerMembership::on_refused(MemberId member) {
  Peer& peer = *find(member);
  if (!any_order_ || peer.contact.incarnation != 0) return;
  std::vector<std::string> addresses;
  for (const auto& [task, other] : peers_) {
    if (other.contact.incarnation == 0) addresses.push_back(other.contact.address);
  }
  std::ranges::sort(addresses);
  move_to(peer, addresses[(member + peer.refusals++) % addresses.size()]);
}

void PeerMembership::on_established(MemberId member) {
  Peer& peer = *find(member);
  peer.rejoin = false;
  if (peer.lost) take_back(peer);
}

void PeerMembership::on_broken(MemberId member, const Error& cause, bool was_linked) {
  if (!was_linked && cause.code() == Code::resource_exhausted)
    return lose(*find(member), Error(cause.code(), "it " + cause.message(), own_task().str()));
  lose(*find(member), was_linked ? Error(Code::unavailable, cause.message()) : cause);
}

LinkTable::Heartbeat PeerMembership::heartbeat_for(MemberId /*member*/) const {
  // Without a timeout, TCP's keep-alive finds a dead host. An unacknowledged ping would keep that from starting.
  return peer_timeout_ > Duration::zero() ? LinkTable::Heartbeat::ping_and_judge : LinkTable::Heartbeat::none;
}

}  // namespace coterie::detail
