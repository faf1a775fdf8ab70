#include <coterie/step/outflow.hpp>

#include <fmt/format.h>

namespace coterie::detail {

bool Outflow::try_send(const Channel& channel, Tensor&& tensor) {
  auto found = channels_.find(channel);
  if (found == channels_.end()) {
    if (channels_.size() >= limits_.peer_channels) {
      ask_to_hurry();
      throw Error(Code::resource_exhausted,
                  fmt::format("{} channels to this task hold values that nobody has received (the limit peer_channels)",
                              channels_.size()));
    }
    found = channels_.try_emplace(channel).first;
  }
  if (!has_room(found->second)) {
    ask_to_hurry();
    return false;
  }
  emit(found, std::move(tensor));
  return true;
}

void Outflow::wait_to_send(const Channel& channel, Tensor tensor, Promise<> accepted) {
  channels_.at(channel).waiting.push_back({std::move(tensor), std::move(accepted)});
  has_waited_ = true;
}

void Outflow::sweep(StepId step) {
  if (!has_waited_) return;
  for (auto channel = channels_.lower_bound(Channel{.step = step});
       channel != channels_.end() && channel->first.step == step; ++channel) {
    std::erase_if(channel->second.waiting, [](const Waiting& send) { return !send.accepted.wanted(); });
  }
}

void Outflow::emit(Channels::iterator channel, Tensor&& tensor) {
  const std::size_t cost = cost_of(tensor.size_bytes());
  const bool eager = eager_bytes_ + cost <= limits_.peer_bytes;
  Value value{.stage = eager ? Value::Stage::whole : Value::Stage::offered,
              .serial = next_serial_++,
              .channel = channel->first};
  Unclaimed& unclaimed =
      unclaimed_.emplace_hint(unclaimed_.end(), value.serial, Unclaimed{channel, cost, eager})->second;
  (eager ? value.outcome.tensor : unclaimed.held) = std::move(tensor);
  channel->second.used += cost;
  if (eager) eager_bytes_ += cost;
  courier_.send(peer_, std::move(value));
}

/// Keeps the rule that sends wait only on a channel with no room, which is what makes them first-in first-out.
void Outflow::admit_waiting(Channels::iterator channel) {
  Budget& budget = channel->second;
  while (!budget.waiting.empty() && has_room(budget)) {
    if (budget.waiting.front().accepted.set()) emit(channel, std::move(budget.waiting.front().tensor));
    budget.waiting.pop_front();
  }
  if (budget.used == 0) channels_.erase(channel);
}

void Outflow::ask_to_hurry() {
  if (!std::exchange(hurrying_, true)) courier_.send(peer_, Claims{.hurry = true});
}

void Outflow::on_claims(const Claims& claims) {
  for (const std::uint64_t serial : claims.pulled) {
    const auto found = unclaimed_.find(serial);
    if (found == unclaimed_.end() || !found->second.held) continue;
    courier_.send(peer_, Value{.stage = Value::Stage::filled,
                               .serial = serial,
                               .channel = found->second.channel->first,
                               .outcome = {std::exchange(found->second.held, {})}});
  }
  for (const std::uint64_t serial : claims.taken) {
    const auto taken = unclaimed_.extract(serial);
    if (!taken) continue;
    const Unclaimed& value = taken.mapped();
    if (value.eager) eager_bytes_ -= value.cost;
    value.channel->second.used -= value.cost;
    admit_waiting(value.channel);
  }
  // A peer hurries once for each request.
  if (claims.taken.empty() || !std::exchange(hurrying_, false)) return;
  if (std::ranges::any_of(channels_, [](const auto& channel) { return !channel.second.waiting.empty(); }))
    ask_to_hurry();
}

void Outflow::resend_as(const FailurePtr& failure) {
  hurrying_ = false;
  for (auto& [serial, value] : unclaimed_) {
    value.held = {};
    courier_.send(peer_, Value{.serial = serial, .channel = value.channel->first, .outcome = {.failure = failure}});
  }
}

void Outflow::fail(std::optional<StepId> step, const Error& error, bool drop_accepted) {
  auto channel = step ? channels_.lower_bound(Channel{.step = *step}) : channels_.begin();
  bool any = false;
  for (; channel != channels_.end() && (!step || channel->first.step == *step); ++channel) {
    for (const Waiting& send : std::exchange(channel->second.waiting, {})) send.accepted.fail(error);
    any = true;
  }
  if (!any || !drop_accepted) return;
  // Their budget comes back when the peer, which is told too, drops and claims them.
  for (auto& [serial, value] : unclaimed_) {
    if (!step || value.channel->first.step == *step) value.held = {};
  }
}

void Outflow::add_to(Survey& survey) const {
  for (const auto& [channel, budget] : channels_) {
    for (const Waiting& send : budget.waiting) {
      if (!send.accepted.wanted()) continue;
      survey.add_wait(Wait::Kind::send, "channel '" + channel.name + "', which is full", channel.step, send.since,
                      {survey.task_of(peer_)});
    }
  }
}

std::size_t Outflow::held_bytes() const noexcept {
  std::size_t bytes = 0;
  for (const auto& [serial, value] : unclaimed_) bytes += value.held.size_bytes();
  return bytes;
}

}  // namespace coterie::detail
