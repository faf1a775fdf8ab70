// The cost of small ops: one at a time, and in a long chain.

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

}  // namespace

void op_roundtrip(Bench& bench) {
  const support::Workers workers(bench.coterie, 1);
  co::sync_wait(roundtrip_client(bench, workers.cluster()));
}

void op_throughput(Bench& bench) {
  const support::Workers workers(bench.coterie, 1);
  co::sync_wait(throughput_client(bench, workers.cluster()));
}

}  // namespace bench
