#include "rendezvous/inflow.hpp"

#include <coterie/tensor/value_codec.hpp>

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "rendezvous/outflow.hpp"

namespace coterie::detail {

Inflow::Inboxes::iterator Inflow::open(StepId step, std::uint16_t device, const std::string& name) {
  if (recent_) {
    const auto& [key, inbox] = **recent_;
    if (key.step == step && key.device == device && key.name == name) return *recent_;
    if (inbox.queues.empty() && inbox.waiters.empty()) inboxes_.erase(*recent_);
    recent_.reset();
  }
  return recent_.emplace(inboxes_.try_emplace({step, device, name}).first);
}

bool Inflow::receive(StepId step, std::uint16_t device, const std::string& name, std::optional<Place> from,
                     Promise<Delivery> promise, bool only_arrived, const Destination* destination) {
  const auto place = open(step, device, name);
  const Queues& queues = place->second.queues;
  if (only_arrived && (queues.empty() || (from && !queues.contains(*from)))) return false;
  Waiter& waiter = place->second.waiters.emplace_back();
  waiter.from = from;
  waiter.promise = std::move(promise);
  if (destination != nullptr) waiter.destination = *destination;
  if (!queues.empty()) match(place);
  return true;
}

void Inflow::drop_cancelled(const Key& key) {
  const auto place = inboxes_.find(key);
  if (place == inboxes_.end() || !place->second.sweeps.due(place->second.waiters.size())) return;
  place->second.waiters.remove_if([](const Waiter& waiter) { return !waiter.promise.wanted(); });
  match(place);
}

/// Moves `tensor` to the waiter, unless that was cancelled or has no place for it, which then fails it.
bool Inflow::offer(const Waiter& waiter, Place sender, Tensor& tensor) {
  if (waiter.destination && waiter.destination->signature != nullptr) {
    try {
      Envelope(tensor).expect(*waiter.destination->signature);
    } catch (const Error& error) {
      waiter.promise.fail(Error(error.code(), error.message() + "; it stays in the channel"));
    }
  } else if (waiter.destination) {
    const Elements& to = waiter.destination->elements;
    if (tensor.dtype() != to.dtype() && to.size() != 0) {
      waiter.promise.fail(
          Error(Code::invalid_argument, fmt::format("the value holds {}, and `to` holds {}; it stays in the channel",
                                                    to_string(tensor.dtype()), to_string(to.dtype()))));
    } else if (tensor.size_bytes() > to.bytes().size()) {
      waiter.promise.fail(
          Error(Code::out_of_range, fmt::format("the value has {} elements, and `to` has {}; it stays in the channel",
                                                tensor.size(), to.size())));
    }
  }
  Delivery delivery{sender, std::move(tensor)};
  if (waiter.promise.offer(delivery)) return true;
  tensor = std::move(delivery.tensor);
  return false;
}

Tensor Inflow::place_for(MemberId from, const Value& value, const Payload& payload) {
  constexpr std::size_t furthest = 16;
  const auto place = inboxes_.find(Key{value.channel.step, value.channel.target_device, value.channel.name});
  if (place == inboxes_.end()) return {};
  const Place sender{from, value.channel.source_device};
  std::size_t ahead = 0;
  if (const auto queue = place->second.queues.find(sender); queue != place->second.queues.end()) {
    const auto own = std::ranges::lower_bound(queue->second, value.serial, {}, &Arrival::serial);
    ahead = static_cast<std::size_t>(own - queue->second.begin());
  }
  if (ahead > furthest) return {};
  for (Waiter& waiter : place->second.waiters) {
    if ((waiter.from && waiter.from != sender) || ahead-- != 0) continue;
    if (!waiter.destination || !waiter.destination->lease) return {};
    const Elements& to = waiter.destination->elements;
    if (to.dtype() != payload.dtype || to.bytes().size() < payload.length) return {};
    Buffer view = std::exchange(waiter.destination->lease, nullptr)->view(to.bytes().first(payload.length));
    return TensorAccess::wrap(payload.dtype, payload.shape, std::move(view));
  }
  return {};
}

/// The fast path: gives a whole tensor straight to a receiver that is waiting for it.
bool Inflow::hand_over(Inboxes::iterator place, Place sender, Value& value, Source& source) {
  Inbox& inbox = place->second;
  if (value.stage != Value::Stage::whole || value.outcome.failure || !inbox.queues.empty() || inbox.waiters.empty())
    return false;
  const Waiter& waiter = inbox.waiters.front();
  if (waiter.from && *waiter.from != sender) return false;
  const std::size_t bytes = carried_bytes(value.outcome.tensor);
  if (!offer(waiter, sender, value.outcome.tensor)) return false;
  inbox.last_served = sender;
  inbox.waiters.pop_front();
  acknowledge(sender.member, source, value.serial, bytes);
  return true;
}

void Inflow::on_value(MemberId from, Value&& value, bool unwanted) {
  Source& source = sources_[from];
  const bool fresh = value.stage != Value::Stage::filled && value.serial > source.highest_serial;
  if (fresh) source.highest_serial = value.serial;

  const Place sender{from, value.channel.source_device};

  if (fresh && !unwanted) {
    const auto place = open(value.channel.step, value.channel.target_device, value.channel.name);
    if (hand_over(place, sender, value, source)) return;
    State state = State::arrived;
    if (value.stage == Value::Stage::offered) state = State::offered;
    if (value.stage == Value::Stage::announced) state = State::arriving;
    place->second.queues[sender].push_back({value.serial, state, std::move(value.outcome)});
    return match(place);
  }

  // The tensor of a known value, or the failure that a sender repeats in its place after a reset.
  const auto place = inboxes_.find(Key{value.channel.step, value.channel.target_device, std::move(value.channel.name)});
  if (place != inboxes_.end() && place->second.queues.contains(sender)) {
    auto& queue = place->second.queues[sender];
    const auto known = std::ranges::lower_bound(queue, value.serial, {}, &Arrival::serial);
    if (known != queue.end() && known->serial == value.serial) {
      if (known->state != State::arrived) *known = {value.serial, State::arrived, std::move(value.outcome)};
      return match(place);
    }
  }
  dropped_.push_back(std::move(value.outcome.tensor));
  acknowledge(from, value.serial, limits_.channel_bytes);
}

/// Whether the queue's first value is complete. If it has only been offered, this also pulls it from its sender.
bool Inflow::front_has_arrived(Queues::iterator queue) {
  Arrival& front = queue->second.front();
  if (front.state == State::offered) {
    front.state = State::arriving;
    Source& source = sources_[queue->first.member];
    source.acks.pulled.push_back(front.serial);
    send_acks(queue->first.member, source);
  }
  return front.state == State::arrived;
}

Inflow::Queues::iterator Inflow::next_for(Inbox& inbox, const Waiter& waiter) {
  Queues& queues = inbox.queues;
  if (waiter.from) {
    const auto queue = queues.find(*waiter.from);
    return queue != queues.end() && front_has_arrived(queue) ? queue : queues.end();
  }
  auto queue = queues.upper_bound(inbox.last_served);
  for (std::size_t i = 0; i < queues.size(); ++i, ++queue) {
    if (queue == queues.end()) queue = queues.begin();
    if (front_has_arrived(queue)) return queue;
  }
  return queues.end();
}

void Inflow::match(Inboxes::iterator place) {
  Inbox& inbox = place->second;
  for (auto waiter = inbox.waiters.begin(); waiter != inbox.waiters.end() && !inbox.queues.empty();) {
    const auto queue = next_for(inbox, *waiter);
    if (queue == inbox.queues.end()) {
      ++waiter;
      continue;
    }
    // A waiter that was cancelled refuses the value, which then stays for the next.
    Arrival& front = queue->second.front();
    const std::size_t bytes = carried_bytes(front.outcome.tensor);
    const FailurePtr& failure = front.outcome.failure;
    if (failure ? waiter->promise.fail(failure->error) : offer(*waiter, queue->first, front.outcome.tensor)) {
      inbox.last_served = queue->first;
      acknowledge(queue->first.member, front.serial, bytes);
      queue->second.pop_front();
      if (queue->second.empty()) inbox.queues.erase(queue);
    }
    waiter = inbox.waiters.erase(waiter);
  }
  if (inbox.queues.empty() && inbox.waiters.empty() && place != recent_) inboxes_.erase(place);
}

void Inflow::acknowledge(MemberId from, Source& source, std::uint64_t serial, std::size_t bytes) {
  constexpr std::size_t most_delayed_acks = 64;
  source.acks.taken.reserve(most_delayed_acks);
  source.acks.taken.push_back(serial);
  source.unacked_bytes += cost_of(bytes);
  if (from == self_ || source.ack_now ||
      source.unacked_bytes >= std::min(limits_.channel_bytes, limits_.peer_bytes) / 8 ||
      source.acks.taken.size() >= std::min(most_delayed_acks, limits_.peer_channels / 8)) {
    send_acks(from, source);
  }
}

void Inflow::send_acks(MemberId member, Source& source) {
  if (source.acks.taken.empty() && source.acks.pulled.empty()) return;
  if (!source.acks.taken.empty()) source.ack_now = false;
  source.unacked_bytes = 0;
  sink_.send(member, std::exchange(source.acks, {}));
}

void Inflow::on_ack_now(MemberId from) {
  Source& source = sources_[from];
  source.ack_now = true;
  send_acks(from, source);
}

void Inflow::flush_acks(std::optional<MemberId> member) {
  if (!member) {
    for (auto& [id, source] : sources_) send_acks(id, source);
  } else if (const auto found = sources_.find(*member); found != sources_.end()) {
    send_acks(*member, found->second);
  }
}

void Inflow::interrupt(MemberId member, const FailurePtr& failure) {
  for (auto place = inboxes_.begin(); place != inboxes_.end();) {
    Inbox& inbox = place->second;
    for (auto& [sender, queue] : inbox.queues) {
      for (Arrival& arrival : queue) {
        if (sender.member != member || arrival.state == State::arrived) continue;
        arrival = {arrival.serial, State::arrived, {.failure = failure}};
      }
    }
    // First serve the waiters in order, from the earlier values and these failures. Then fail the rest.
    const Key key = place->first;
    match(place);
    if (const auto left = inboxes_.find(key); left != inboxes_.end()) {
      left->second.waiters.remove_if([&](const Waiter& waiter) {
        if (waiter.from && waiter.from->member == member) waiter.promise.fail(failure->error);
        return !waiter.promise.wanted();
      });
      match(left);
    }
    place = inboxes_.upper_bound(key);
  }
}

void Inflow::forget(MemberId member) {
  sources_.erase(member);
  for (auto place = inboxes_.begin(); place != inboxes_.end();) {
    Queues& queues = place->second.queues;
    for (auto queue = queues.lower_bound(Place{member, 0}); queue != queues.end() && queue->first.member == member;) {
      for (Arrival& arrival : queue->second) dropped_.push_back(std::move(arrival.outcome.tensor));
      queue = queues.erase(queue);
    }
    match(place++);
  }
}

void Inflow::fail_any_source_waiters(const Error& error) {
  for (auto place = inboxes_.begin(); place != inboxes_.end();) {
    place->second.waiters.remove_if([&](const Waiter& waiter) { return !waiter.from && waiter.promise.fail(error); });
    match(place++);
  }
}

void Inflow::fail(std::optional<StepId> step, const Error& error) {
  auto place = step ? inboxes_.lower_bound(Key{.step = *step}) : inboxes_.begin();
  while (place != inboxes_.end() && (!step || place->first.step == *step)) {
    for (const Waiter& waiter : place->second.waiters) waiter.promise.fail(error);
    for (auto& [sender, queue] : place->second.queues) {
      for (Arrival& arrival : queue) {
        acknowledge(sender.member, arrival.serial, carried_bytes(arrival.outcome.tensor));
        dropped_.push_back(std::move(arrival.outcome.tensor));
      }
      flush_acks(sender.member);
    }
    if (place == recent_) recent_.reset();
    place = inboxes_.erase(place);
  }
}

void Inflow::add_unreceived(ChannelNames& names) const {
  for (const auto& [key, inbox] : inboxes_) {
    if (!inbox.queues.empty()) names.add(key.name);
  }
}

void Inflow::add_to(StatusBuilder& status) const {
  for (const auto& [key, inbox] : inboxes_) {
    for (const Waiter& waiter : inbox.waiters) {
      if (!waiter.promise.wanted()) continue;
      std::vector<DeviceName> awaited;
      if (waiter.from) awaited.push_back(status.task_of(waiter.from->member));
      status.add_wait(Wait::Kind::receive, "channel '" + key.name + (waiter.from ? "'" : "', from anyone"), key.step,
                      waiter.since, std::move(awaited));
    }
  }
}

void Inflow::add_to(Stats& stats) const {
  for (const auto& [key, inbox] : inboxes_) {
    std::set<std::optional<Place>> only_awaited;
    for (const Waiter& waiter : inbox.waiters) {
      if (waiter.promise.wanted() && (!waiter.from || !inbox.queues.contains(*waiter.from)))
        only_awaited.insert(waiter.from);
    }
    stats.channels += inbox.queues.size() + only_awaited.size();
    for (const auto& [sender, queue] : inbox.queues) {
      for (const Arrival& arrival : queue) stats.buffered_bytes += carried_bytes(arrival.outcome.tensor);
    }
  }
}

}  // namespace coterie::detail
