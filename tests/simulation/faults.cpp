#include "simulation/faults.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace simulation {
namespace {

constexpr Time until_healed = 1000h;

Time whole_slack(const Plan& plan) {
  const Time shortest =
      plan.keep_alive == Time::zero() ? plan.peer_timeout : std::min(plan.peer_timeout, plan.keep_alive);
  return shortest * 8 / 10;
}

}  // namespace

void Faults::arm(std::size_t count) {
  left_ = count;
  slack_ = whole_slack(cluster_.plan);
}

void Faults::strike_soon() {
  if (left_ == 0) return;
  --left_;
  cluster_.world.after(up_to(dice_, 20 * cluster_.plan.weather.latency + 50us), [this, heals = heals_] {
    if (heals == heals_) strike();
  });
}

void Faults::heal() {
  cluster_.world.note("healing");
  ++heals_;
  left_ = 0;
  cluster_.wires.forget_cuts();
  for (const auto& [number, undo] : std::exchange(undos_, {})) undo();
}

void Faults::strike() {
  const Host host = dice_.between(1, cluster_.plan.workers);
  const auto fault = dice_.pick({&Faults::cut, &Faults::cut, &Faults::cut, &Faults::cut, &Faults::partition,
                                 &Faults::partition, &Faults::pause, &Faults::pause, &Faults::stall_client,
                                 &Faults::crash, &Faults::crash, &Faults::vanish, &Faults::stop});
  (this->*fault)(host);
}

void Faults::cut(Host host) {
  const std::size_t bytes = dice_.any_scale(dice_.pick<std::size_t>({2000, 20'000, 400'000}));
  cluster_.wires.cut_after(bytes, host, [&cluster = cluster_](Host a, Host b) {
    cluster.world.note(fmt::format("FAULT: cut between hosts {} and {}", a, b));
    cluster.damage.strike_link(a, b);
  });
}

void Faults::partition(Host host) {
  Host other = dice_.one_in(3) ? client_host : dice_.below(cluster_.plan.workers + 1);
  if (other == host) other = client_host;
  if (dice_.one_in(2)) std::swap(host, other);
  const bool harms = dice_.one_in(2);
  const Time time = harms ? harmful() : harmless();
  if (harms) cluster_.damage.strike_link(host, other);
  if (harms) cluster_.damage.partitions.insert(std::minmax(host, other));
  cluster_.world.note(fmt::format("FAULT: nothing gets from host {} to {} for {} us", host, other, time / 1us));
  cluster_.wires.block(host, other);
  undo_after(time, [this, host, other] { cluster_.wires.unblock(host, other); });
}

void Faults::pause(Host host) {
  const bool harms = dice_.one_in(2);
  const Time time = harms ? harmful() : harmless();
  if (harms) cluster_.damage.struck.set(host);
  cluster_.world.note(fmt::format("FAULT: host {} pauses for {} us", host, time / 1us));
  cluster_.process(host)->pause();
  undo_after(time, [process = cluster_.process(host)] { process->resume(); });
}

void Faults::stall_client(Host /*host*/) {
  const Plan& plan = cluster_.plan;
  const bool long_lease = plan.keep_alive == Time::zero() || plan.keep_alive >= 2 * plan.peer_timeout;
  Time time{};
  if (long_lease && slack_ == whole_slack(plan) && plan.peer_timeout <= 2s) {
    // A task must not hold its own stall against its peers.
    time = plan.peer_timeout * 13 / 10;
    slack_ = {};
  } else if (dice_.one_in(2)) {
    time = harmless();
  } else {
    time = std::max(plan.keep_alive, plan.peer_timeout) * dice_.pick({10, 11, 15}) / 10;
    cluster_.damage.struck.set();
  }
  cluster_.world.note(fmt::format("FAULT: the client pauses for {} us", time / 1us));
  cluster_.process(client_host)->pause();
  undo_after(time, [process = cluster_.process(client_host)] { process->resume(); });
}

void Faults::crash(Host host) {
  cluster_.world.note(fmt::format("FAULT: host {} crashes", host));
  cluster_.damage.struck.set(host);
  cluster_.crash(host);
  restart_later(host);
}

/// The whole machine goes, so nobody is told.
void Faults::vanish(Host host) {
  const Time time = harmful();
  cluster_.world.note(fmt::format("FAULT: host {} is off the network for {} us", host, time / 1us));
  for (Host other = 0; other <= cluster_.plan.workers; ++other) {
    cluster_.wires.block(host, other);
    undo_after(time, [this, host, other] { cluster_.wires.unblock(host, other); });
  }
  crash(host);
}

void Faults::stop(Host host) {
  cluster_.world.note(fmt::format("FAULT: host {} is stopped", host));
  cluster_.damage.struck.set(host);
  cluster_.stop(host, dice_.one_in(2) ? std::optional(up_to(dice_, cluster_.plan.peer_timeout)) : std::nullopt);
  restart_later(host);
}

Time Faults::harmless() {
  const Time time = dice_.one_in(4) ? slack_ : up_to(dice_, slack_);
  slack_ -= time;
  return time;
}

Time Faults::harmful() {
  if (dice_.one_in(3)) return until_healed;
  return cluster_.plan.peer_timeout * static_cast<int>(dice_.between(90, 130)) / 100;
}

void Faults::restart_later(Host host) {
  const Time time = dice_.one_in(4) ? until_healed : up_to(dice_, cluster_.plan.peer_timeout);
  undo_after(time, [this, host] {
    if (cluster_.serving(host)) return;
    cluster_.world.note(fmt::format("host {} restarts", host));
    cluster_.start(host);
  });
}

void Faults::undo_after(Time time, std::function<void()> undo) {
  undos_.emplace(next_undo_, std::move(undo));
  cluster_.world.after(time, [this, number = next_undo_++] {
    if (const auto due = undos_.extract(number)) due.mapped()();
  });
}

}  // namespace simulation
