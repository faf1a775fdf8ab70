// Whether the time and the memory for each thing stay the same with ten times as many.

#include <fmt/format.h>
#include <unistd.h>

#include <sstream>

#include "measure.hpp"
#include "processes.hpp"
#include "scaling_trials.hpp"

namespace bench {
namespace {

constexpr const char* task = "/job:worker/task:0";

co::Function trace_chain(const co::Context& ctx, const co::Device& worker, int count) {
  return ctx.trace("chain", [&](const co::Handle& a) {
    co::Handle total = a;
    for (int i = 0; i < count; ++i) total = worker.run("Add", total, a);
    return total;
  });
}

co::Async<Microseconds> first_call(co::Context ctx, co::Handle a, int count) {
  const Clock::time_point start = Clock::now();
  const co::Function chain = trace_chain(ctx, a.device(), count);
  const co::Tensor total = co_await chain(a).fetch();
  const Microseconds elapsed = Clock::now() - start;
  check_result(total, matrix(static_cast<float>(count + 1)));
  co_return elapsed;
}

co::Async<Microseconds> later_call(co::Context ctx, co::Handle a, int count) {
  constexpr int calls = 10;
  const co::Function chain = trace_chain(ctx, a.device(), count);
  const auto call = [&] { return chain(a).fetch(); };
  co_await call();
  Laps laps(calls);
  co_await repeat(laps, call, matrix(static_cast<float>(count + 1)));
  co_return laps.elapsed() / calls;
}

co::Async<Microseconds> handles_alive(co::Context ctx, co::Handle a, int count) {
  const co::Device worker = a.device();
  std::vector<co::Handle> handles;
  handles.reserve(count);

  const Clock::time_point start = Clock::now();
  for (int i = 0; i < count; ++i) {
    handles.push_back(worker.run("Add", i == 0 ? a : handles.back(), a));
    co_await ctx.throttle();
  }
  const co::Tensor last = co_await handles.back().fetch();
  const co::Stats full = co_await ctx.stats(task);
  handles.clear();
  co_await ctx.sync();
  const Microseconds elapsed = Clock::now() - start;

  check_result(last, matrix(static_cast<float>(count + 1)));
  require(std::cmp_greater(full.handles, count), "the handles were not all alive at once");
  co_return elapsed;
}

co::Async<Microseconds> steps_in_flight(co::Context ctx, co::Handle a, int count) {
  const co::Device worker = a.device();
  const co::DeviceName name = worker.name();
  const co::Tensor value = matrix();
  std::vector<co::Step> steps;
  steps.reserve(count);

  const Clock::time_point start = Clock::now();
  co::Handle total = a;
  for (int i = 0; i < count; ++i) {
    total = worker.run("Add", total, steps.emplace_back(ctx.step()).device(worker).run("Receive"));
  }
  co_await worker.run("Identity", a).ready();  // so the ops before it have arrived
  const co::Stats full = co_await ctx.stats(task);
  for (const co::Step& step : steps) co_await step.rendezvous().send(name, "value", value);
  const co::Tensor sum = co_await total.fetch();
  steps.resize(1);  // dropping a step ends it too
  co_await steps.front().end();
  const Microseconds elapsed = Clock::now() - start;

  check_result(sum, matrix(static_cast<float>(count + 1)));
  require(std::cmp_equal(full.steps, count), "the steps were not all in flight at once");
  const co::Stats after = co_await ctx.stats(task);
  require(after.steps == 0, "some steps did not end");
  co_return elapsed;
}

constexpr std::array op_trials{
    Trial{"trace", "ops in a function that is traced and called once", 5'000, first_call},
    Trial{"call", "ops in a function that is called again", 5'000, later_call},
    Trial{"handle", "handles alive", 10'000, handles_alive},
    Trial{"step", "steps in flight", 1'000, steps_in_flight},
};

std::vector<Trial> all_trials() {
  std::vector<Trial> all(op_trials.begin(), op_trials.end());
  std::ranges::copy(wait_trials(), std::back_inserter(all));
  return all;
}

co::Async<> time_and_weigh(const Bench& bench, Trial trial, int count, co::ClusterSpec cluster, pid_t worker) {
  // Enough to load the code and start the threads, but not to leave memory that the trial could reuse.
  constexpr int warm_up_count = 4;
  co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  const co::Handle a = place(ctx.device(task), matrix());
  co_await trial.run(ctx, a, warm_up_count);

  const double before = resident_bytes(getpid()) + resident_bytes(worker);
  const Microseconds elapsed = co_await trial.run(ctx, a, count);
  const double peak = peak_resident_bytes(getpid()) + peak_resident_bytes(worker);
  co_await ctx.close();
  fmt::print("{} {}\n", elapsed.count() / count, (peak - before) / count);
}

}  // namespace

void scaling_client(Bench& bench, const std::string& trial_and_count) {
  std::size_t trial = 0;
  int count = 0;
  std::istringstream(trial_and_count) >> trial >> count;
  require(count > 0, "a trial needs a count");
  const co::LocalWorkers workers(1, {{bench.self}});
  co::sync_wait(time_and_weigh(bench, all_trials().at(trial), count, workers.cluster(), workers.process_id(0)));
}

void scaling(Bench& bench) {
  const std::vector<Trial> all = all_trials();
  for (std::size_t i = 0; i < all.size(); ++i) {
    const int count = all[i].count / (bench.method.brief ? 100 : 1);
    const auto run = [&](int factor) {
      return play(bench, "scaling_client", fmt::format("{} {}", i, factor * count), 1);
    };
    // The two sizes take turns, so that each ratio is from one state of the machine.
    std::array<Samples, 2> each;
    std::array<Samples, 2> growth;
    for (int turn = 0; turn < bench.method.fresh_processes; ++turn) {
      const auto few = run(1);
      const auto many = run(10);
      for (std::size_t figure = 0; figure < 2; ++figure) {
        each[figure].push_back(many.at(figure).front());
        // A byte for each thing is less than can be weighed.
        growth[figure].push_back(10 * many.at(figure).front() /
                                 std::max(few.at(figure).front(), figure == 0 ? 0.0 : 1.0));
      }
    }
    const std::string workload = fmt::format("scaling_{}", all[i].name);
    const std::string note = fmt::format("for each of {} {}", 10 * count, all[i].things);
    bench.report.add({.workload = workload, .samples = each[0], .unit = "us", .note = note});
    bench.report.add({.workload = workload, .samples = each[1], .unit = "B"});
    bench.report.add(
        {.workload = workload + "_time", .samples = growth[0], .unit = "times", .note = "that of a tenth as many"});
    bench.report.add({.workload = workload + "_memory", .samples = growth[1], .unit = "times"});
  }
}

}  // namespace bench
