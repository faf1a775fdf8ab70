// The faults that strike peer programs, and when.

#include <algorithm>

#include <fmt/format.h>

#include "simulation/troupe.hpp"

namespace simulation::peers {
namespace {

constexpr Time for_good = 1000h;

}  // namespace

void Troupe::lay_ambush(bool first) {
  if (faults_left_ == 0) return;
  --faults_left_;
  using enum Cue;
  const Cue moment = first ? dice_.pick({start, regrouping, regrouped, act, act, act, act})
                           : dice_.pick({regrouping, regrouping, regrouping, regrouped, regrouped, act});
  const std::size_t chances = moment == act ? casting.founders * casting.acts : (casting.founders + 1) / 2;
  ambush_ = {moment, dice_.one_in(3) ? 0 : dice_.below(chances)};
}

void Troupe::cue(Cue moment, const Player& player) {
  if (!ambush_ || ambush_->moment != moment || ambush_->countdown-- != 0) return;
  ambush_.reset();
  const Time wait = dice_.one_in(3) ? Time::zero() : up_to(dice_, 12 * casting.weather.latency + 20us);
  world.after(wait, [this, task = player.task] { strike(task); });
}

void Troupe::strike(std::size_t cued) {
  if (healed_) return;
  std::vector<std::size_t> live;
  for (const auto& player : players_) {
    if (player && player->live()) live.push_back(player->task);
  }
  if (live.empty()) return;
  const std::size_t anyone = dice_.pick_from(live);
  std::size_t task = dice_.pick({cued, cued, live.front(), live.front(), casting.leader, anyone, anyone});
  if (std::ranges::count(live, task) == 0) task = anyone;

  std::vector faults{&Troupe::crash,         &Troupe::crash, &Troupe::crash,
                     &Troupe::crash_several, &Troupe::stop,  &Troupe::delay};
  if (casting.breaks_links) faults.insert(faults.end(), 4, &Troupe::cut);
  if (casting.breaks_links && casting.peer_timeout != Time::zero()) {
    faults.insert(faults.end(), 5, &Troupe::isolate);
    faults.push_back(&Troupe::vanish);
  }
  last_fault_ = world.now();
  (this->*dice_.pick_from(faults))(task);
  if (faults_left_ != 0 && dice_.one_in(4)) {
    --faults_left_;
    world.after(up_to(dice_, 20 * casting.weather.latency + 2ms), [this, cued] { strike(cued); });
  } else {
    lay_ambush(false);
  }
}

void Troupe::crash(std::size_t task) {
  world.note(fmt::format("FAULT: task {} crashes", task));
  harmed_.insert(task);
  kill(task);
  restart_later(task);
}

/// They come back at about the same time, with stale knowledge of each other.
void Troupe::crash_several(std::size_t task) {
  const std::size_t rarity = dice_.between(1, 4);
  const Time outage = up_to(dice_, 5ms);
  for (const auto& player : players_) {
    if (!player || !player->live() || (player->task != task && !dice_.one_in(rarity))) continue;
    world.note(fmt::format("FAULT: task {} crashes among others", player->task));
    harmed_.insert(player->task);
    kill(player->task);
    undo_after(outage + up_to(dice_, 20 * casting.weather.latency), [this, task = player->task] { start(task, true); });
  }
}

void Troupe::stop(std::size_t task) {
  const std::shared_ptr<Player> player = players_[task];
  if (!player->server) return crash(task);
  world.note(fmt::format("FAULT: task {} is stopped", task));
  harmed_.insert(task);
  player->stopping = true;
  const auto stopped = player->process->spawn(player->server.stop());
  // The process exits once both `stop` and its program have ended.
  for (Time wait = 2ms; wait < 10s; wait *= 2) {
    world.after(wait, [this, player, stopped, wait] {
      if (!player->process->alive()) return;
      expect(*player, wait < 8s || player->process->time_paused() > 1s || player->process->paused(),
             "its stop, or its wait for " + player->awaited + ", does not end");
      if (wait < 8s && !(*stopped && player->ended)) return;
      kill(player->task);
      restart_later(player->task);
    });
  }
}

/// The whole machine goes, so nobody is told.
void Troupe::vanish(std::size_t task) {
  const Time time = harmful();
  world.note(fmt::format("FAULT: task {} is off the network for {} us", task, time / 1us));
  for (const Host other : hosts_) {
    block(hosts_[task], other, time);
    harmed_.insert(other % hosts_apart);  // its next process cannot reach them
  }
  crash(task);
}

void Troupe::cut(std::size_t task) {
  const std::size_t bytes = dice_.any_scale(dice_.pick<std::size_t>({200, 2000, 20'000}));
  wires_.cut_after(bytes, hosts_[task], [this](Host a, Host b) {
    world.note(fmt::format("FAULT: cut between hosts {} and {}", a, b));
    harmed_.insert({a % hosts_apart, b % hosts_apart});
    last_fault_ = world.now();
  });
}

/// Within the timeouts, so it excuses nothing.
void Troupe::delay(std::size_t task) {
  const Time time = up_to(dice_, slack_);
  slack_ -= time;
  if (dice_.one_in(2)) return pause(task, time);
  const Host other = hosts_[(task + 1 + dice_.below(std::max<std::size_t>(casting.tasks - 1, 1))) % casting.tasks];
  world.note(fmt::format("FAULT: nothing gets from host {} to {} for {} us", hosts_[task], other, time / 1us));
  block(hosts_[task], other, time);
}

void Troupe::isolate(std::size_t task) {
  const Time time = harmful();
  harmed_.insert(task);
  if (dice_.one_in(3)) {
    // It will find that every other task has dropped it.
    for (std::size_t other = 0; other < casting.tasks; ++other) harmed_.insert(other);
    return pause(task, time);
  }
  // One other task, in one direction, or else a whole side.
  const bool whole = dice_.one_in(2);
  std::set<std::size_t> side{task};
  while (whole && dice_.one_in(2)) side.insert(dice_.below(casting.tasks));
  const std::size_t chosen = dice_.below(casting.tasks);
  for (const std::size_t inside : side) {
    for (std::size_t outside = 0; outside < casting.tasks; ++outside) {
      if (side.contains(outside) || (!whole && outside != chosen)) continue;
      world.note(fmt::format("FAULT: tasks {} and {} are parted for {} us", inside, outside, time / 1us));
      harmed_.insert({inside, outside});
      block(hosts_[inside], hosts_[outside], time);
      if (whole) block(hosts_[outside], hosts_[inside], time);
    }
  }
}

void Troupe::block(Host from, Host to, Time time) {
  wires_.block(from, to);
  undo_after(time, [this, from, to] { wires_.unblock(from, to); });
}

void Troupe::pause(std::size_t task, Time time) {
  world.note(fmt::format("FAULT: task {} pauses for {} us", task, time / 1us));
  players_[task]->process->pause();
  undo_after(time, [this, player = players_[task]] {
    player->process->resume();
    player->waiting_since = world.now();
  });
}

Time Troupe::harmful() {
  return dice_.one_in(3) ? for_good : casting.peer_timeout * static_cast<int>(dice_.between(90, 250)) / 100;
}

void Troupe::restart_later(std::size_t task) {
  const Time soon = up_to(dice_, dice_.pick<Time>({20 * casting.weather.latency, 20ms, 4s}));
  undo_after(dice_.one_in(3) && !healed_ ? for_good : soon, [this, task] { start(task, true); });
}

void Troupe::undo_after(Time time, std::function<void()> undo) {
  undos_.emplace(next_undo_, std::move(undo));
  world.after(time, [this, number = next_undo_++] {
    if (const auto due = undos_.extract(number)) due.mapped()();
  });
}

}  // namespace simulation::peers
