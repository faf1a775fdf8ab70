// The cost of small ops: one at a time, in a long chain, in a function, and as a user's own kernel.

#include <fmt/format.h>

#include "measure.hpp"
#include "support/workers.hpp"

namespace bench {
namespace {

constexpr int chain_length = 10'000;
constexpr std::size_t matrix_bytes = 16;

co::Async<Samples> add_and_fetch(Method method, co::Device device) {
  const co::Handle a = place(device, matrix());
  const co::Handle b = place(device, matrix(2));
  const auto step = [&] { return device.run("Add", a, b).fetch(); };
  co_return co_await measure(method, step, matrix(3));
}

co::Async<> roundtrip_client(Bench& bench, co::ClusterSpec cluster) {
  co::Context ctx = co_await co::Context::connect(cluster);
  const Samples remote = co_await add_and_fetch(bench.method, ctx.device("/job:worker/task:0"));
  bench.report.add({.workload = "op_roundtrip", .samples = remote, .unit = "us", .bytes = matrix_bytes});
  const Samples local = co_await add_and_fetch(bench.method, ctx.local());
  bench.report.add({.workload = "op_local", .samples = local, .unit = "us", .bytes = matrix_bytes, .ranks = 1});
  co_await ctx.close();
}

co::Async<> throughput_client(Bench& bench, co::ClusterSpec cluster) {
  co::Context ctx = co_await co::Context::connect(cluster);
  const co::Device worker = ctx.device("/job:worker/task:0");
  const co::Handle a = place(worker, matrix());
  const auto chain = [&] {
    co::Handle total = a;
    for (int i = 0; i < chain_length; ++i) total = worker.run("Add", total, a);
    return total.fetch();
  };
  const Samples times = co_await measure(bench.method, chain, matrix(chain_length + 1));
  bench.report.add(
      {.workload = "op_throughput", .samples = rates(chain_length, times), .unit = "ops/s", .bytes = matrix_bytes});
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
  const Samples alone = co_await measure(bench.method, one, expected);
  add("", alone, "us", fmt::format("{} ops and a fetch", function_ops));

  const int calls = bench.method.brief ? 10 : 1'000;
  const Samples before = co_await count_messages(ctx);
  co_await time_batch(calls, one, expected);
  Samples messages = co_await count_messages(ctx);
  for (std::size_t i = 0; i < messages.size(); ++i) messages[i] = (messages[i] - before[i]) / calls;
  add("_messages", messages, "msgs", "to each worker, for one call at a time");

  const auto many = [&] { return overlap(call, expected); };
  Samples overlapped = co_await measure(bench.method, many, expected);
  for (double& sample : overlapped) sample /= calls_in_flight;
  add("_in_flight", overlapped, "us", fmt::format("for each of {} calls at a time", calls_in_flight));
}

co::Async<> function_client(Bench& bench, co::ClusterSpec cluster) {
  co::Context ctx = co_await co::Context::connect(cluster);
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
  co::Context ctx = co_await co::Context::connect(cluster);
  const co::Device worker = ctx.device("/job:worker/task:0");
  const co::Handle a = place(worker, matrix());
  const auto step = [&] { return worker.run("Empty", a).fetch(); };
  const Samples times = co_await measure(bench.method, step, matrix());
  bench.report.add({.workload = "user_op", .samples = times, .unit = "us", .bytes = matrix_bytes});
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
  return co::worker_main(argc, argv, std::move(ops));
}

void op_roundtrip(Bench& bench) {
  const support::Workers workers(bench.coterie, 1);
  co::sync_wait(roundtrip_client(bench, workers.cluster()));
}

void op_throughput(Bench& bench) {
  const support::Workers workers(bench.coterie, 1);
  co::sync_wait(throughput_client(bench, workers.cluster()));
}

void function_call(Bench& bench) {
  const support::Workers workers(bench.coterie, 2);
  co::sync_wait(function_client(bench, workers.cluster()));
}

void user_op(Bench& bench) {
  const support::Workers workers(bench.self, 1);
  co::sync_wait(user_op_client(bench, workers.cluster()));
}

}  // namespace bench
