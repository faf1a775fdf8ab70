// Calls of procedures, on a device and through pools, and the store.

#include <coterie/base/completions.hpp>
#include <coterie/remote/pool.hpp>

#include <numeric>

#include <fmt/format.h>

#include "simulation/director.hpp"
#include "simulation/reference.hpp"
#include "simulation/runs.hpp"

namespace simulation {
namespace {

struct Worked {
  std::uint64_t id = 0;
  std::uint32_t attempt = 0;
  co::Tensor doubled;
};

/// It takes so many nanoseconds, or throws if they are negative.
constexpr co::Procedure<Worked(co::Tensor, std::int64_t)> work{"work"};
constexpr co::Procedure<std::int64_t(std::string, std::int64_t)> take_number{"take_number"};
constexpr co::Procedure<int(int)> successor{"successor"};

/// The cluster whose client last made a call. Kernels belong to no run, and so find its records here.
Cluster* calling_cluster = nullptr;

co::Async<Worked> do_work(co::Call& call, co::Tensor x, std::int64_t nanoseconds) {
  if (!calling_cluster->runs[call.id()].insert(call.attempt()).second)
    calling_cluster->world.fail("an attempt ran twice");
  if (nanoseconds < 0) throw co::Error(co::Code::out_of_range, "as it should");
  co_await co::sleep(Time(nanoseconds));
  co_return Worked{call.id(), call.attempt(), added(x, x)};
}

co::Async<std::int64_t> do_take_number(co::Call& call, std::string key, std::int64_t nanoseconds) {
  co_await co::sleep(Time(nanoseconds));
  co_return co_await call.store().add(std::move(key), 1);
}

/// What any call of a pool may meet. The loss of all workers is no single task's fault.
Lineage of_pool(const Workload& w) {
  const Damage& damage = w.cluster.damage;
  const Lineage anywhere{.hosts = Hosts().set()};
  return (damage.struck | damage.retired).any() ? anywhere.allowing(co::Code::unavailable) : anywhere;
}

/// Submits calls of every kind, and checks that each ends once, and runs no more often than it may.
co::Async<> submit_and_check(Workload& w, co::Pool pool, std::size_t count, int retries, Time longest, bool plain) {
  calling_cluster = &w.cluster;
  std::vector<Value> inputs;
  co::Completions<Worked> results;
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t kind = plain ? 3 : w.dice.below(8);
    Value& input = inputs.emplace_back(kind == 0 ? w.any_value() : Value{.expected = w.any_tensor()});
    const std::int64_t nanoseconds = kind == 1 ? -1 : up_to(w.dice, longest).count();
    const co::CallOptions options{kind == 2 ? w.short_time() + 1ns : 0ns};
    if (kind == 1) input.lineage = Lineage{.doomed = true}.allowing(co::Code::out_of_range);
    if (kind == 2) input.lineage = input.lineage.allowing(co::Code::deadline_exceeded);
    results.add(kind == 0 ? pool.submit(work, input.handle, nanoseconds)
                          : pool.submit(options, work, input.expected, nanoseconds));
    if (w.dice.one_in(8)) w.faults.strike_soon();
    if (w.dice.one_in(4)) co_await co::sleep(up_to(w.dice, longest));
  }

  std::set<std::size_t> ended;
  std::size_t succeeded = 0;
  while (const auto result = co_await results.next()) {
    const Value& input = inputs[result->index];
    w.expect(ended.insert(result->index).second, "a call ended twice");
    ++(result->value ? w.successes : w.errors);
    if (!result->value) {
      w.judge("a call of a pool", input.lineage | of_pool(w), result->value.error());
      continue;
    }
    ++succeeded;
    w.expect(!input.lineage.doomed, "a call succeeded, though it must fail");
    w.compare(result->value->doubled, added(input.expected, input.expected));
    w.expect(std::cmp_less_equal(result->value->attempt, retries + 1), "a call ran more often than retries allows");
    w.expect(*w.cluster.runs.at(result->value->id).rbegin() == result->value->attempt,
             "a call ran on after its result");
  }
  const co::PoolStats stats = pool.stats();
  w.expect(ended.size() == count && stats.succeeded == succeeded && stats.unfinished() == 0,
           "the pool's counts are wrong");
  w.expect(stats.retried == 0 || of_pool(w).allows(co::Code::unavailable),
           "a call ran again, though no worker was lost");
}

/// It takes no worker back, since the director counts the updates.
co::Async<> use_pool(Workload& w) {
  const int retries = w.dice.pick({0, 1, 3});
  const auto in_flight = w.dice.pick<std::size_t>({0, 0, 1, 4});
  const std::size_t count = w.dice.between(1, 12);
  const co::PoolOptions options{retries, in_flight, w.cluster.plan.peer_timeout, false};
  co_await submit_and_check(w, w.context.pool("/job:worker", options), count, retries,
                            w.dice.pick<Time>({1us, 1ms, 50ms}), false);
}

/// Calls that would end in any order take their numbers from the store in the order of their issue.
co::Async<> call_in_order(Workload& w) {
  const std::string key = w.fresh_name();
  const co::Device device = w.any_device().ordered(key, w.dice.pick({co::Lifetime::context, co::Lifetime::server}));
  std::vector<co::Async<std::int64_t>> calls;
  for (std::size_t left = w.dice.between(1, 4); left > 0; --left)
    calls.push_back(device.call(take_number, key, w.short_time().count()));
  std::int64_t last = 0;
  for (co::Async<std::int64_t>& call : calls) {
    const Lineage lineage = lineage_of(device);
    const co::Result<std::int64_t> number = co_await w.judged("an ordered call", lineage, std::move(call));
    if (number) w.expect(*number > std::exchange(last, *number), "ordered calls ran out of order");
  }
  const co::Result<std::int64_t> total = co_await w.judged("reading the store", {}, w.context.store().add(key, 0));
  if (total) w.expect(*total >= last && *total <= std::ssize(calls), "the store has miscounted");
}

/// Drains and restarts each worker in turn, and waits until the pool has taken it back.
co::Async<> restart_each(Workload& w, co::Pool pool) {
  Cluster& cluster = w.cluster;
  for (Host host = 1; host <= cluster.plan.tasks; ++host) {
    co_await co::sleep(up_to(w.dice, 20ms));
    cluster.damage.struck.set(host);
    const std::uint64_t view = w.context.view_id();
    cluster.world.after({}, [&cluster, host] { cluster.stop(host, 60s); });
    while (cluster.process(host)->alive()) co_await co::sleep(1ms);
    cluster.world.after(up_to(w.dice, 50ms), [&cluster, host] { cluster.start(host); });
    while (w.context.view_id() == view || pool.stats().workers != cluster.plan.tasks) co_await co::sleep(1ms);
  }
}

co::Async<> run_farm_client(Workload& w, bool rolling) {
  const co::Pool pool =
      w.context.pool("/job:worker", {.retries = rolling ? 0 : 3, .worker_timeout = 3 * w.cluster.plan.peer_timeout});
  const Time longest = w.dice.pick<Time>({1us, 2ms, 40ms});
  std::vector<co::Async<>> parts;
  parts.push_back(submit_and_check(w, pool, 100, rolling ? 0 : 3, longest, rolling));
  if (rolling) parts.push_back(restart_each(w, pool));
  co_await co::all(std::move(parts));
  if (!rolling) co_return;
  w.expect(w.errors == 0, "a rolling restart has failed a call");
  w.expect(w.cluster.runs.size() == 100, "not every call has run");
}

co::Async<> count_up(co::Pool pool, std::size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 1 << 20);
  const std::vector<int> results = co_await pool.map(successor, numbers);
  if (results.back() != numbers.back() + 1) throw Violation("a wrong result");
}

}  // namespace

void add_calls(Repertoire& repertoire) {
  repertoire.ops.add(work, do_work).add(take_number, do_take_number).add(successor, [](int n) { return n + 1; });
  repertoire.activities.push_back({"pool", 4, use_pool});
  repertoire.activities.push_back({"ordered calls", 2, call_in_order});
}

Summary run_farm(std::uint64_t seed, bool trace) {
  Dice dice(seed);
  Plan plan = Plan::draw(dice.fork());
  plan.workers = plan.tasks = std::min<std::size_t>(plan.tasks, 6);
  plan.activities = 20;
  plan.budgeted.reset();
  plan.tight = false;
  plan.limits = {};
  if (plan.ending == Plan::Ending::drop) plan.ending = Plan::Ending::close;
  Director director(plan, dice.fork(), trace);
  Workload& w = director.workload();
  director.connect();
  const bool rolling = dice.one_in(2);
  w.faults.arm(rolling ? 0 : dice.between(1, 6));
  director.play("the farm", run_farm_client(w, rolling));
  director.finish();
  const World& world = director.cluster().world;
  return {world.digest(), world.steps(), plan.tasks, w.successes, w.errors, world.taken};
}

CallCost cost_of_calls(std::size_t workers) {
  constexpr std::size_t count = 2048;
  Director director({.tasks = workers, .workers = workers, .peer_timeout = 60s, .keep_alive = 60s}, Dice(1), false);
  director.connect();
  const co::Pool pool = director.workload().context.pool("/job:worker", {.in_flight = 1});
  director.play("warming up", count_up(pool, count));

  const Process& client = *director.cluster().process(client_host);
  const std::vector<std::size_t>& writes = director.cluster().wires.writes();
  const auto earlier = std::ssize(writes);
  const std::uint64_t turns = client.turns();
  const auto start = std::chrono::steady_clock::now();
  director.play("the calls", count_up(pool, count));
  const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
  const auto each = [](auto total) { return static_cast<double>(total) / count; };
  return {each(std::ssize(writes) - earlier), each(std::reduce(writes.begin() + earlier, writes.end())),
          each(client.turns() - turns), each(took.count())};
}

}  // namespace simulation
