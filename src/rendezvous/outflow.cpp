#include "rendezvous/outflow.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "rendezvous/channel_names.hpp"

namespace coterie::detail {

void Outflow::open(const Channel& channel) {
  if (recent_ && (*recent_)->second.used == 0) channels_.erase(*recent_);
  recent_.reset();
  if (channels_.size() >= limits_.peer_channels && !channels_.contains(channel)) {
    ask_to_ack_now();
    throw Error(Code::resource_exhausted,
                fmt::format("{} channels to this task hold values that nobody has received (the limit peer_channels)",
                            channels_.size()));
  }
  recent_ = channels_.try_emplace(channel).first;
}

bool Outflow::choose(StepId step, std::uint16_t source_device, std::uint16_t target_device, const std::string& name) {
  const Channel* last = recent_ ? &(*recent_)->first : nullptr;
  if (last == nullptr || last->step != step || last->source_device != source_device ||
      last->target_device != target_device || last->name != name) {
    open({step, target_device, name, source_device});
  }
  if (has_room((*recent_)->second)) return true;
  ask_to_ack_now();
  return false;
}

void Outflow::wait_to_send(Tensor tensor, Promise<> accepted) {
  (*recent_)->second.waiting.push_back({std::move(tensor), std::move(accepted)});
  ++waiting_;
}

void Outflow::drop_cancelled() {
  if (waiting_ == 0 || !sweeps_.due(waiting_)) return;
  for (auto& [channel, budget] : channels_) {
    std::list<Waiting>& waiting = budget.waiting;
    for (auto send = waiting.begin(); send != waiting.end();) {
      const bool cancelled = !send->accepted.wanted();
      if (cancelled) dropped_.push_back(std::move(send->tensor));
      waiting_ -= cancelled ? 1 : 0;
      send = cancelled ? waiting.erase(send) : std::next(send);
    }
  }
}

void Outflow::emit(Channels::iterator channel, Tensor&& tensor) {
  const std::size_t cost = cost_of(carried_bytes(tensor));
  const bool eager = eager_bytes_ + cost <= limits_.peer_bytes;
  DataMessage message(std::in_place_type<Value>);
  Value& value = *std::get_if<Value>(&message);
  value.stage = eager ? Value::Stage::whole : Value::Stage::offered;
  value.serial = next_serial_++;
  value.channel = channel->first;
  unacked_.insert(value.serial, {channel, cost, eager});
  (eager ? value.outcome.tensor : held_[value.serial]) = std::move(tensor);
  channel->second.used += cost;
  if (eager) eager_bytes_ += cost;
  sink_.send(peer_, std::move(message));
}

/// Keeps the rule that sends wait only on a channel with no room, which is what makes them first-in first-out.
void Outflow::admit_waiting(Channels::iterator channel) {
  Budget& budget = channel->second;
  while (!budget.waiting.empty() && has_room(budget)) {
    Waiting& send = budget.waiting.front();
    if (send.accepted.set()) {
      emit(channel, std::move(send.tensor));
    } else {
      dropped_.push_back(std::move(send.tensor));
    }
    budget.waiting.pop_front();
    --waiting_;
  }
  if (budget.used == 0 && channel != recent_) channels_.erase(channel);
}

void Outflow::ask_to_ack_now() {
  if (!std::exchange(asked_to_ack_, true)) sink_.send(peer_, Acks{.ack_now = true});
}

void Outflow::on_acks(const Acks& acks) {
  for (const std::uint64_t serial : acks.pulled) {
    const auto held = held_.extract(serial);
    if (!held) continue;
    sink_.send(peer_, Value{.stage = Value::Stage::filled,
                            .serial = serial,
                            .channel = unacked_.find(serial)->channel->first,
                            .outcome = {std::move(held.mapped())}});
  }
  for (const std::uint64_t serial : acks.taken) {
    const Unacked value = unacked_.take(serial);
    if (value.cost == 0) continue;
    if (const auto held = value.eager ? decltype(held_)::node_type() : held_.extract(serial))
      dropped_.push_back(std::move(held.mapped()));
    if (value.eager) eager_bytes_ -= value.cost;
    value.channel->second.used -= value.cost;
    admit_waiting(value.channel);
  }
  // The receiver clears `ack_now` after one acknowledgement, so ask again if sends are still blocked.
  if (acks.taken.empty() || !std::exchange(asked_to_ack_, false)) return;
  if (waiting_ != 0) ask_to_ack_now();
}

void Outflow::resend_as(const FailurePtr& failure) {
  asked_to_ack_ = false;
  drop_held(std::nullopt);
  std::vector<std::uint64_t> serials;
  unacked_.for_each([&](std::uint64_t serial, const Unacked& /*value*/) { serials.push_back(serial); });
  std::ranges::sort(serials);
  for (const std::uint64_t serial : serials) {
    sink_.send(
        peer_,
        Value{.serial = serial, .channel = unacked_.find(serial)->channel->first, .outcome = {.failure = failure}});
  }
}

void Outflow::fail(std::optional<StepId> step, const Error& error, bool drop_accepted) {
  auto channel = step ? channels_.lower_bound(Channel{.step = *step}) : channels_.begin();
  bool any = false;
  for (; channel != channels_.end() && (!step || channel->first.step == *step); ++channel) {
    for (Waiting& send : std::exchange(channel->second.waiting, {})) {
      --waiting_;
      send.accepted.fail(error);
      dropped_.push_back(std::move(send.tensor));
    }
    any = true;
  }
  // The budget of accepted values comes back when the peer, which is told too, drops and acknowledges them.
  if (any && drop_accepted) drop_held(step);
}

void Outflow::drop_held(std::optional<StepId> step) {
  for (auto held = held_.begin(); held != held_.end();) {
    const bool goes = !step || unacked_.find(held->first)->channel->first.step == *step;
    if (goes) dropped_.push_back(std::move(held->second));
    held = goes ? held_.erase(held) : std::next(held);
  }
}

void Outflow::add_to(StatusBuilder& status) const {
  for (const auto& [channel, budget] : channels_) {
    for (const Waiting& send : budget.waiting) {
      if (!send.accepted.wanted()) continue;
      status.add_wait(Wait::Kind::send, "channel '" + channel.name + "', which is full", channel.step, send.since,
                      {status.task_of(peer_)});
    }
  }
}

std::string Outflow::unacknowledged() const {
  ChannelNames names;
  for (const auto& [channel, budget] : channels_) {
    if (budget.used != 0) names.add(channel.name);
  }
  return names.str();
}

std::size_t Outflow::held_bytes() const noexcept {
  std::size_t bytes = 0;
  for (const auto& [serial, tensor] : held_) bytes += carried_bytes(tensor);
  return bytes;
}

}  // namespace coterie::detail
