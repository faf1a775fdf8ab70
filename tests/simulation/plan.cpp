#include "simulation/plan.hpp"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

namespace simulation {
namespace {

/// A large cluster takes as long as ten small ones, and seldom shows what they do not.
std::size_t draw_tasks(Dice& dice) {
  if (const char* tasks = std::getenv("COTERIE_TASKS")) return std::stoul(tasks);
  const std::size_t percent = dice.below(100);
  if (percent < 95) return dice.between(1, 5);
  if (percent < 98) return dice.between(6, 16);
  if (percent < 99) return dice.between(17, 63);
  return dice.one_in(50) ? dice.pick<std::size_t>({128, 256, 1024}) : 64;
}

Weather draw_weather(Dice& dice, std::size_t tasks) {
  Weather weather;
  weather.buffer = dice.pick<std::size_t>({200, 4096, 65'536, 1U << 20U, 1U << 20U});
  if (tasks > 5) weather.buffer = std::max<std::size_t>(weather.buffer, 4096);
  // A network so slow that a connect times out is a fault, not weather.
  weather.latency = dice.pick<Time>({1us, 50us, weather.buffer < 4096 ? 100us : 2ms});
  weather.choppy = dice.one_in(3);
  return weather;
}

/// Empty tensors, both sides of the largest that travels with its header, and now and then one of several chunks.
std::vector<std::size_t> draw_lengths(Dice& dice, const Weather& weather) {
  std::vector<std::size_t> lengths{dice.between(1, 16)};
  lengths.push_back(dice.pick<std::size_t>({0, 1, 100}));
  lengths.push_back(dice.pick<std::size_t>({300, 1024, 1025, 1500}));
  if (weather.buffer >= 65'536 && dice.one_in(6)) lengths.push_back(dice.pick<std::size_t>({65'536, 65'537, 140'000}));
  return lengths;
}

void draw_limits(Dice& dice, Plan& plan) {
  co::Limits& limits = plan.limits;
  if (dice.one_in(3)) limits.throttle_ops = 1 + dice.any_scale(32);
  if (dice.one_in(3)) limits.throttle_bytes = 1 + dice.any_scale(20'000);
  if (dice.one_in(2)) limits.channel_bytes = 1 + dice.any_scale(20'000);
  if (dice.one_in(3)) limits.peer_bytes = 1 + dice.any_scale(20'000);
  plan.tight = dice.one_in(10);
  if (plan.tight) {
    limits.pending_ops = dice.between(8, 32);
    limits.pending_bytes = dice.between(1000, 20'000);
    limits.peer_channels = dice.between(1, 3);
  }
  if (dice.one_in(8)) {
    plan.budgeted.set(dice.between(1, plan.tasks));
    plan.max_memory = dice.between(2000, 40'000);
  }
}

}  // namespace

Plan Plan::draw(Dice dice) {
  Plan plan;
  plan.tasks = draw_tasks(dice);
  plan.workers = std::min(plan.tasks + dice.below(3), std::max<std::size_t>(plan.tasks, 64));
  plan.devices = dice.pick({1, 1, 2});
  plan.weather = draw_weather(dice, plan.tasks);

  plan.peer_timeout = dice.pick<Time>({500ms, 2s, 10s, 10s});
  plan.keep_alive = plan.peer_timeout * dice.pick({0, 1, 2, 4, 6}) / 2;
  plan.allow_missing = dice.one_in(4);
  if (dice.one_in(8)) plan.mode = co::Mode::sync;
  if (dice.one_in(5)) plan.secret = "open sesame";
  draw_limits(dice, plan);

  plan.lengths = draw_lengths(dice, plan.weather);
  plan.rounds = dice.pick<std::size_t>({1, 1, 1, 2});
  plan.actors = dice.between(1, 4);
  plan.activities = dice.between(3, 14) + (plan.tasks / 4);
  plan.faults = dice.pick<std::size_t>({0, 1, 1, 2, 2, 4});
  plan.pace = dice.pick<Time>({1us, 200us, 5ms, plan.peer_timeout / 8});
  using enum Ending;
  plan.ending = dice.pick({close, close, close, close, close_while_busy, close_while_busy, drop, client_crash});
  if (plan.keep_alive != Time::zero() && dice.one_in(16)) plan.ending = client_vanishes;

  plan.fast_paths = FastPathPlan::draw(dice);
  // Only a tensor of at least 32 KiB is lent. The length is listed twice, so that it is drawn more often.
  if (plan.fast_paths.lending_percent != 0 && plan.weather.buffer >= 4096) {
    plan.lengths.insert(plan.lengths.end(), 2, dice.pick<std::size_t>({8192, 9000}));
  }
  return plan;
}

std::string Plan::str() const {
  return fmt::format(
      "{} of {} workers, {} device(s); latency {} ns, buffer {}, choppy {}; peer_timeout {} ms, keep_alive {} ms, "
      "allow_missing {}, sync mode {}; throttle {} ops, {} bytes; channel {}, peer {}; tight {}, max_memory {}; "
      "{} round(s) of {} x {} activities and {} fault(s); ending {}; {}",
      tasks, workers, devices, weather.latency.count(), weather.buffer, weather.choppy, peer_timeout / 1ms,
      keep_alive / 1ms, allow_missing, mode == co::Mode::sync, limits.throttle_ops, limits.throttle_bytes,
      limits.channel_bytes, limits.peer_bytes, tight, max_memory, rounds, actors, activities, faults,
      static_cast<int>(ending), fast_paths.str());
}

}  // namespace simulation
