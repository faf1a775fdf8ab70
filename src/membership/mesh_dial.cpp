// How two sessions come to share one link, whichever dials, and whoever has restarted.

#include <coterie/base/async.hpp>

#include <algorithm>

#include <fmt/format.h>

#include "membership/mesh.hpp"

namespace coterie::detail {

using namespace std::chrono_literals;

struct Mesh::Dial {
  std::shared_ptr<Mesh> mesh;
  Peer* peer;
  std::uint64_t number;

  bool given_up() const noexcept { return peer->dials != number; }
};

void Mesh::start_dial(Peer& peer) {
  if (peer.dial || peer.link || closed_) return;
  peer.dial = std::make_unique<Scope>(setup_.executor);
  peer.dial->spawn(dial({shared_from_this(), &peer, peer.dials}));
}

void Mesh::end_dial(Peer& peer) {
  ++peer.dials;
  peer.dial.reset();
  if (const auto link = std::exchange(peer.greeting, nullptr))
    link->cut(Error(Code::cancelled, "the dial was given up"));
}

Async<> Mesh::dial(Dial dial) {
  const Setup& setup = dial.mesh->setup_;
  const Peer& peer = *dial.peer;
  const std::shared_ptr<Network> network = Network::of(setup.executor);
  const Clock& clock = Loop::of(setup.executor)->clock();
  const Instant deadline = later(clock.now(), setup.connect_timeout);
  // A peer that is paused for less than the timeout must still be reached, so it gets a little longer.
  const Duration patience = setup.peer_timeout > Duration::zero() ? setup.peer_timeout * 1.05 : Duration::max();
  // Either side may compute on its loop's thread for so long that the other drops a connection that is half made.
  constexpr int least_tries = 3;

  Error cause(Code::unavailable, "it has not registered its address");
  int breaks = 0;
  Duration pause = 1ms;
  for (int tries = 1; !dial.given_up(); ++tries, pause = std::min<Duration>(2 * pause, 100ms)) {
    // Only a task that has never been seen may still be starting.
    const bool seen = peer.contact.incarnation != 0 || peer.lost;
    bool hopeless = peer.contact.address.empty() && peer.lost;
    if (!peer.contact.address.empty()) {
      const Duration limit =
          std::max<Duration>(seen ? std::min(patience, setup.connect_timeout) : deadline - clock.now(), 1s);
      Result<std::unique_ptr<Stream>> stream =
          co_await attempt(within(limit, network->dial(Address::parse(peer.contact.address))));
      if (dial.given_up()) co_return;
      if (stream) {
        const Result<bool> accepted = co_await attempt(within(patience, greet(dial, std::move(*stream))));
        if (dial.given_up()) co_return;
        if (const auto link = std::exchange(dial.peer->greeting, nullptr)) link->cut(cause);
        cause = accepted ? Error(Code::unavailable, "it keeps an earlier link") : accepted.error();
        hopeless = !accepted && (cause.code() != Code::unavailable || (seen && ++breaks == least_tries));
      } else {
        cause = stream.error();
        hopeless = seen;
      }
    }
    const bool late = tries >= least_tries && clock.now() >= deadline;
    if (hopeless || late) {
      const std::string waited =
          hopeless ? "" : fmt::format(" within {} (connect_timeout)", describe(setup.connect_timeout));
      const std::string place = peer.contact.address.empty() ? "it" : peer.contact.address;
      co_return dial.mesh->lose(
          *dial.peer, Error(cause.code(), fmt::format("cannot reach {}{}: {}", place, waited, cause.message())));
    }
    co_await sleep(pause);
  }
}

/// False if the peer wants the dial repeated.
Async<bool> Mesh::greet(Dial dial, std::unique_ptr<Stream> stream) {
  Mesh& mesh = *dial.mesh;
  Peer& peer = *dial.peer;
  LinkOptions options = mesh.setup_.links;
  options.host = Address::parse(peer.contact.address).host;
  const LinkHold hold = co_await Link::dial(std::move(stream), std::move(options));
  const std::shared_ptr<Link>& link = hold.link();
  while (!dial.given_up()) {
    // The peer accepts only a caller that knows its incarnation, and may then send before its answer.
    const bool acceptable = peer.contact.incarnation != 0 && (!peer.lost || peer.rejoin);
    Greet request{*mesh.contact_of(mesh.self_), peer.contact.task, acceptable ? peer.contact.incarnation : 0,
                  peer.rejoin};
    if (acceptable) {
      peer.greeting = link;
      mesh.listen_to(peer, link);
    }
    const Greet::Reply reply = co_await link->call(std::move(request));
    if (dial.given_up()) break;
    if (reply.accepted && acceptable && link->open()) {
      mesh.establish(peer, link);
      co_return true;
    }
    if (!link->open()) throw Error(Code::unavailable, link->error()->message());
    peer.greeting.reset();
    link->disown();
    if (reply.incarnation == 0 || reply.accepted) {
      link->cut(Error(Code::unavailable, "the peer broke the protocol"));
      throw Error(*link->error());
    }
    if (reply.incarnation != peer.contact.incarnation) {
      mesh.replace(peer, reply.incarnation);
      if (!peer.reaching.empty()) mesh.start_dial(peer);
    } else if (acceptable) {
      break;
    } else if (peer.lost && !peer.rejoin) {
      mesh.lose(peer, *peer.lost);
    }
  }
  if (peer.link != link) link->close(Error(Code::cancelled, "the dial will be repeated"));
  co_return false;
}

Async<Reply> Mesh::greeted(std::shared_ptr<Mesh> self, std::shared_ptr<Link> link, Greet request) {
  const Contact& me = self->setup_.self;
  const DeviceName& task = request.from.task;
  if (request.to != me.task) {
    throw Error(Code::failed_precondition, fmt::format("{} listens there: the tasks' clusters differ", me.task.str()));
  }
  const auto claimed_twice = [&](const Contact& holder) {
    return Error(Code::already_exists,
                 fmt::format("two processes claim the task {}; the other listens at {}", task.str(), holder.address));
  };
  if (task == me.task) throw claimed_twice(me);
  if (request.incarnation != me.incarnation) co_return Greet::Reply{me.incarnation, false};

  // Either the task has restarted and its old link has yet to break, or two processes claim it.
  if (const auto known = self->peers_.find(task); known != self->peers_.end() && known->second.link &&
                                                  known->second.contact.incarnation != request.from.incarnation) {
    const Contact holder = known->second.contact;
    const Result<Done> alive = co_await attempt(within(2s, known->second.link->call(Ping{})));
    if (alive) throw claimed_twice(holder);
  }
  if (self->closed_ || !link->open()) throw Error(Code::unavailable, "the task is stopping");
  if (link->ever_owned()) throw Error(Code::failed_precondition, "this connection is in use already");

  request.from.address = Address::parse(request.from.address).seen_through(Address::parse(link->peer())).str();
  if (!self->peers_.contains(task)) {
    self->add(request.from);
    self->publish();
  }
  Peer& peer = self->peers_.at(task);
  const bool same = peer.contact.incarnation == request.from.incarnation;
  const bool written_off =
      same ? peer.lost.has_value() : std::ranges::count(peer.retired, request.from.incarnation) != 0;
  if (written_off && !request.rejoin) throw Error(Code::aborted, "it counts this task as lost, until both regroup");
  if (same && peer.link) {
    peer.link->ping();  // if the caller has seen that link break, this makes it break here too
    co_return Greet::Reply{me.incarnation, false};
  }
  // When two tasks dial each other at once, the lower one's connection wins.
  if (same && peer.greeting && me.task < task) co_return Greet::Reply{me.incarnation, false};
  if (!same) {
    self->replace(peer, request.from.incarnation);
    peer.contact.address = request.from.address;
  }
  self->listen_to(peer, link);
  self->establish(peer, link);
  co_return Greet::Reply{me.incarnation, true};
}

void Mesh::listen_to(Peer& peer, const std::shared_ptr<Link>& link) {
  // The link is disowned before this object goes: every path that drops one cuts or releases it.
  const auto member = [this, &peer] {
    if (peer.greeting) establish(peer, peer.greeting);
    return peer.id;
  };
  link->own({.on_message =
                 [this, member](DataMessage&& message) {
                   received_bytes_ += tensor_bytes(message);
                   owner_.on_message(member(), std::move(message));
                 },
             .on_drained = [this] { owner_.on_quiet(); },
             // While it is dialling, the dial's own call fails.
             .on_broken =
                 [this, &peer](const Error& error) {
                   if (peer.link) lose(peer, Error(Code::unavailable, error.message()));
                 },
             .allocator = setup_.allocator,
             .place = [this, member](const Piece& piece,
                                     const Payload& payload) { return owner_.place_for(member(), piece, payload); },
             .on_call =
                 [this, member, &peer](Request request) {
                   member();
                   return take_call(peer, std::move(request));
                 },
             .quotas = setup_.quotas});
}

void Mesh::establish(Peer& peer, std::shared_ptr<Link> link) {
  if (peer.greeting == link) peer.greeting.reset();
  end_dial(peer);
  peer.link = std::move(link);
  peer.silence = Silence(setup_.peer_timeout);
  peer.rejoin = false;
  if (peer.lost) renew(peer);
  for (const DataMessage& message : std::exchange(peer.waiting, {})) peer.link->send(message);
  for (const Promise<>& waiter : std::exchange(peer.reaching, {})) waiter.set();
  owner_.on_linked(peer.id);
}

}  // namespace coterie::detail
