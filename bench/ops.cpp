// The cost of small ops: one at a time, in a long chain, in a function, and as a user's own kernel.

#include <fmt/format.h>

#include <memory>

#include "measure.hpp"
#include "meter.hpp"

namespace bench {
namespace {

constexpr int chain_length = 10'000;
constexpr std::size_t matrix_bytes = 16;

Batch add_and_fetch(const co::Device& device) {
  const co::Handle a = place(device, matrix());
  const co::Handle b = place(device, matrix(2));
  return batch_of([=] { return device.run("Add", a, b).fetch(); }, matrix(3));
}

Batch chain_and_fetch(const co::Device& device) {
  const co::Handle a = place(device, matrix());
  const auto chain = [=] {
    co::Handle total = a;
    for (int i = 0; i < chain_length; ++i) total = device.run("Add", total, a);
    return total.fetch();
  };
  return batch_of(chain, matrix(chain_length + 1));
}

co::Async<> roundtrip_client(Bench& bench, co::ClusterSpec cluster) {
  co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  const Timing remote = co_await measure(bench.method, add_and_fetch(ctx.device("/job:worker/task:0")));
  bench.report.add(remote.in(timed("op_roundtrip", matrix_bytes, 2)));
  const Timing local = co_await measure(bench.method, add_and_fetch(ctx.local()));
  bench.report.add(local.in(timed("op_local", matrix_bytes, 1)));
  co_await ctx.close();
}

co::Async<> throughput_client(Bench& bench, co::ClusterSpec cluster) {
  co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  const Timing times = co_await measure(bench.method, chain_and_fetch(ctx.device("/job:worker/task:0")));
  bench.report.add({.workload = "op_throughput",
                    .samples = rates(chain_length, times.batches),
                    .unit = "ops/s",
                    .bytes = matrix_bytes});
  co_await ctx.close();
}

/// Batches with tracing off and on take turns, so that a drift of the machine's speed meets both alike.
co::Async<> tracing_client(Bench& bench, co::ClusterSpec cluster) {
  co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  const Batch batch = chain_and_fetch(ctx.device("/job:worker/task:0"));
  const std::int64_t enough = co_await size_batch(bench.method, batch);
  // An event that is dropped costs less than one that is kept, so a whole batch must fit in a worker's quota.
  const std::int64_t count = std::min<std::int64_t>(enough, 1'500'000 / chain_length);
  const auto ops = static_cast<std::size_t>(count) * chain_length;
  const co::TracingOptions room{.capacity = 2 * ops};
  Samples off, on, costs;
  // The first turn only warms the buffers.
  for (int turn = -1; turn < bench.method.batches; ++turn) {
    Laps plain(count), traced(count);
    const Microseconds without = co_await time_batch(plain, batch);
    co_await ctx.start_tracing(room);
    const Microseconds with = co_await time_batch(traced, batch);
    co_await ctx.stop_tracing();
    const co::Timeline trace = co_await ctx.collect_trace();
    require(trace.dropped == 0 && trace.events.size() >= ops, "the trace lacks some of the ops");
    if (turn < 0) continue;
    off.push_back(without.count());
    on.push_back(with.count());
    costs.push_back(100 * (1 - (without / with)));
  }
  bench.report.add({"tracing_off", rates(static_cast<double>(ops), off), "ops/s", matrix_bytes});
  bench.report.add({"tracing_on", rates(static_cast<double>(ops), on), "ops/s", matrix_bytes});
  bench.report.add({"tracing_cost", costs, "%", matrix_bytes, 2, "of op_throughput, turn by turn"});
  co_await ctx.close();
}

co::Async<Costs> costs_so_far(co::Device worker) {
  const co::Tensor tensor = co_await worker.run("Costs").fetch();
  const std::span<const double> values = tensor.values<double>();
  co_return Costs{values[0], values[1], values[2]};
}

/// The worker's count includes the two ops that ask for it.
co::Async<> count_op(Bench& bench, co::Device worker, std::string workload, Batch batch, int ops_in_lap) {
  bench.report.progress(workload);
  Meter meter;
  co_await costs_so_far(worker);
  const std::int64_t count = 2 * co_await size_batch(bench.method, batch);
  const Costs before = co_await costs_so_far(worker);
  const Costs here = co_await count_batch(meter, count, batch);
  const Costs after = co_await costs_so_far(worker);
  const std::array processes{here, difference(after, before)};
  report_costs(bench.report, timed(workload, matrix_bytes, 2), processes, count * ops_in_lap);
}

co::Async<> costs_client(Bench& bench, co::ClusterSpec cluster) {
  co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  const co::Device worker = ctx.device("/job:worker/task:0");
  co_await count_op(bench, worker, "op_roundtrip", add_and_fetch(worker), 1);
  co_await count_op(bench, worker, "op_throughput", chain_and_fetch(worker), chain_length);
  co_await ctx.close();
}

constexpr int function_ops = 100;
constexpr int calls_in_flight = 100;

/// Half of the ops on one worker and then half on the other. Each adds `matrix()`, which both workers hold.
struct Chain {
  std::array<co::Device, 2> workers;
  std::array<co::Handle, 2> addends;

  co::Handle operator()(co::Handle total) const {
    for (std::size_t half = 0; half < workers.size(); ++half) {
      for (int i = 0; i < function_ops / 2; ++i) total = workers[half].run("Add", total, addends[half]);
    }
    return total;
  }
};

template <class Call>
co::Async<co::Tensor> overlap(Call call, co::Tensor expected) {
  std::vector<co::Async<co::Tensor>> fetches;
  fetches.reserve(calls_in_flight);
  for (int i = 0; i < calls_in_flight; ++i) fetches.push_back(call().fetch());
  const std::vector<co::Tensor> results = co_await co::all(std::move(fetches));
  for (const co::Tensor& result : results) check_result(result, expected);
  co_return results.back();
}

/// How many messages each worker has had from the client.
co::Async<Samples> count_messages(co::Context ctx) {
  Samples counts;
  for (const co::DeviceName& task : ctx.tasks("worker")) {
    const co::Stats stats = co_await ctx.stats(task);
    counts.push_back(static_cast<double>(stats.batches));
  }
  co_return counts;
}

/// `call` issues the ops of a `Chain` on `matrix()`, one way or another.
template <class Call>
co::Async<> report_calls(Bench& bench, co::Context ctx, std::string workload, Call call) {
  const auto add = [&](const char* suffix, const Samples& samples, const char* unit, const std::string& note) {
    bench.report.add({.workload = workload + suffix,
                      .samples = samples,
                      .unit = unit,
                      .bytes = matrix_bytes,
                      .ranks = 3,
                      .note = note});
  };
  const co::Tensor expected = matrix(function_ops + 1);
  const auto one = [&] { return call().fetch(); };
  const Timing alone = co_await measure(bench.method, batch_of(one, expected));
  bench.report.add(alone.in(timed(workload, matrix_bytes, 3, fmt::format("{} ops and a fetch", function_ops))));

  const int calls = bench.method.brief ? 10 : 1'000;
  const Samples before = co_await count_messages(ctx);
  Laps laps(calls);
  co_await repeat(laps, one, expected);
  Samples messages = co_await count_messages(ctx);
  for (std::size_t i = 0; i < messages.size(); ++i) messages[i] = (messages[i] - before[i]) / calls;
  add("_messages", messages, "msgs", "to each worker, for one call at a time");

  const auto many = [&] { return overlap(call, expected); };
  Timing overlapped = co_await measure(bench.method, batch_of(many, expected));
  for (double& sample : overlapped.batches) sample /= calls_in_flight;
  add("_in_flight", overlapped.batches, "us", fmt::format("for each of {} calls at a time", calls_in_flight));
}

co::Async<> function_client(Bench& bench, co::ClusterSpec cluster) {
  co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  const co::Device first = ctx.device("/job:worker/task:0");
  const co::Device second = ctx.device("/job:worker/task:1");
  const Chain chain{{first, second}, {place(first, matrix()), place(second, matrix())}};
  const co::Function function = ctx.trace("chain", chain);
  const co::Handle input = place(first, matrix());

  const auto traced = [&] { return function(input); };
  const auto one_by_one = [&] { return chain(input); };
  co_await report_calls(bench, ctx, "function_call", traced);
  co_await report_calls(bench, ctx, "function_untraced", one_by_one);
  co_await ctx.close();
}

co::Async<> user_op_client(Bench& bench, co::ClusterSpec cluster) {
  co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  const co::Device worker = ctx.device("/job:worker/task:0");
  const co::Handle a = place(worker, matrix());
  const auto step = [&] { return worker.run("Empty", a).fetch(); };
  try {
    worker.run("Empty", a);
  } catch (const co::Error& error) {
    if (error.code() != co::Code::not_found) throw;
    throw Unfit("it needs a worker that was started as `coterie-bench worker`");
  }
  const Timing times = co_await measure(bench.method, batch_of(step, matrix()));
  bench.report.add(times.in(timed("user_op", matrix_bytes, 2)));
  co_await ctx.close();
}

co::Async<co::Tensor> receive(co::Call& call) {
  co_return co_await call.rendezvous().recv("/job:client/task:0", "value");
}

}  // namespace

int worker_with_own_ops(int argc, char** argv) {
  co::Registry ops = co::Registry::standard();
  ops.add("Empty", [](co::Tensor x) { return x; });
  ops.add("Receive", receive);
  add_procedures(ops);
  ops.add("Costs", [meter = std::make_shared<std::optional<Meter>>()] {
    const Costs costs = (*meter ? **meter : meter->emplace()).read();
    return co::Tensor::of<double>({costs.size()}, costs);
  });
  return co::worker_main(argc, argv, std::move(ops));
}

void op_roundtrip(Bench& bench) {
  const Workforce workers(bench, bench.coterie, 1);
  co::sync_wait(roundtrip_client(bench, workers.cluster()));
}

void op_throughput(Bench& bench) {
  const Workforce workers(bench, bench.coterie, 1);
  co::sync_wait(throughput_client(bench, workers.cluster()));
}

void tracing(Bench& bench) {
  const Workforce workers(bench, bench.coterie, 1);
  co::sync_wait(tracing_client(bench, workers.cluster()));
}

void costs(Bench& bench) {
  {
    const Workforce workers(bench, bench.self, 1);
    co::sync_wait(costs_client(bench, workers.cluster()));
  }
  team_costs(bench);
}

void function_call(Bench& bench) {
  const Workforce workers(bench, bench.coterie, 2);
  co::sync_wait(function_client(bench, workers.cluster()));
}

void user_op(Bench& bench) {
  const Workforce workers(bench, bench.self, 1);
  co::sync_wait(user_op_client(bench, workers.cluster()));
}

}  // namespace bench
