#include "simulation/runs.hpp"

#include <numeric>

#include "simulation/director.hpp"
#include "simulation/reference.hpp"

namespace simulation {
namespace {

co::Async<> swap_a_task(Workload& w) {
  const Plan& plan = w.cluster.plan;
  co::ClusterSpec spec = w.context.cluster();
  spec.erase("worker", 1);
  spec.set("worker", static_cast<int>(plan.workers), Wires::address_of(plan.workers));
  w.cluster.damage.retired.set(1);
  // One cut cannot fail an update: it dials again, and a task that it loses meanwhile is lost in the new view.
  co_await w.judged("update", {}, w.context.update(spec));
  w.membership.least_view = w.membership.most_view = 1;
  w.expect(w.context.cluster() == spec, "the update did not take effect");
}

/// A chunked tensor and a small one go to one worker, from there to a second, and back; a third task looks on.
co::Async<> transfer(Workload& w) {
  const co::Device second = w.context.device(task_of(2));
  for (const std::size_t length : {std::size_t{70'000}, std::size_t{3}}) {
    const Value x = w.put(w.context.device(task_of(1)), pattern(length, length));
    w.keep({second.run("Add", x.handle, x.handle), added(x.expected, x.expected), x.lineage | lineage_of(second)});
  }
  w.keep(w.put(w.context.device(task_of(3)), pattern(5, 0)));
  for (const Value& value : w.values) co_await w.verify(value);
}

std::vector<std::size_t> writes_of(const Wires& wires, const std::function<void()>& phase) {
  const auto before = static_cast<std::ptrdiff_t>(wires.writes().size());
  phase();
  return {wires.writes().begin() + before, wires.writes().end()};
}

Traffic traffic_of(const std::vector<std::size_t>& writes) {
  return {writes.size(), std::reduce(writes.begin(), writes.end())};
}

}  // namespace

Summary run_seed(std::uint64_t seed, bool trace) {
  Dice dice(seed);
  const Plan plan = Plan::draw(dice.fork());
  Director director(plan, dice.fork(), trace);
  Workload& w = director.workload();

  w.faults.arm(plan.faults);
  if (dice.one_in(5)) w.faults.strike_soon();
  director.connect();
  for (std::size_t round = 1; round <= plan.rounds; ++round) {
    const bool last = round == plan.rounds;
    director.play_round(plan.faults, last && plan.ending == Plan::Ending::close_while_busy);
    // Otherwise the context ends with its faults in force and its tensors held.
    if (w.closed || (last && dice.one_in(5))) break;
    director.mend();
    if (!last) w.faults.arm(plan.faults);
  }
  director.finish();
  const World& world = director.cluster().world;
  return {world.digest(), world.steps(), plan.tasks, w.successes, w.errors, world.taken};
}

std::vector<std::size_t> replay(Exchange exchange, std::optional<std::size_t> cut, bool trace) {
  Director director({.secret = "open sesame"}, Dice(1), trace);
  Cluster& cluster = director.cluster();
  if (exchange != Exchange::connect) director.connect();
  bool was_cut = false;
  if (cut) {
    cluster.wires.cut_after(*cut, std::nullopt, [&](Host a, Host b) {
      cluster.world.note("FAULT: the cut");
      cluster.damage.strike_link(a, b);
      was_cut = true;
    });
  }
  std::vector<std::size_t> writes = writes_of(cluster.wires, [&] {
    if (exchange == Exchange::connect) director.connect();
    if (exchange == Exchange::update) director.play("the update", swap_a_task(director.workload()));
    if (exchange == Exchange::transfer) director.play("the transfer", transfer(director.workload()));
  });
  if (was_cut != cut.has_value()) throw Violation("the exchange ended before the cut");
  director.mend();
  director.finish();
  return writes;
}

Cost cost_of_membership(std::size_t tasks) {
  Director director({.tasks = tasks, .workers = tasks + 1, .peer_timeout = 60s, .keep_alive = 60s}, Dice(1), false);
  const Wires& wires = director.cluster().wires;
  World& world = director.cluster().world;
  // What follows the call counts too, but the first heartbeat does not.
  const auto connect = [&] {
    director.connect();
    world.run_for(100ms);
  };
  const auto update = [&] {
    director.play("the update", swap_a_task(director.workload()));
    world.run_for(100ms);
  };
  Cost cost;
  cost.connect = traffic_of(writes_of(wires, connect));
  cost.update = traffic_of(writes_of(wires, update));
  return cost;
}

}  // namespace simulation
