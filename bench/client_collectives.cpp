// A collective that a client issues over tensors on its workers.

#include <fmt/format.h>

#include "measure.hpp"

namespace bench {
namespace {

/// Small whole numbers, so that their sums are exact in any order.
co::Tensor ramp_times(int factor, std::size_t bytes) {
  co::Tensor tensor = co::Tensor::empty(co::DType::f32, {bytes / sizeof(float)});
  const std::span<float> values = tensor.mutable_values<float>();
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(((i % 251) + 1) * factor);
  return tensor;
}

co::Async<> reduce_over_workers(std::vector<co::Handle> members, co::Tensor expected, Laps& laps) {
  std::vector<co::Handle> sums;
  while (laps.next()) {
    sums.clear();
    sums = co::ops::all_reduce(members);
    std::vector<co::Async<>> waits;
    waits.reserve(sums.size());
    for (const co::Handle& sum : sums) waits.push_back(sum.ready());
    co_await co::all(std::move(waits));
  }
  require(sums.size() == members.size(), "wrong number of results");
  for (const co::Handle& sum : sums) check_result(co_await sum.fetch(), expected);
}

co::Async<> reducing_client(Bench& bench, co::ClusterSpec cluster, int workers) {
  co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  for (const std::size_t bytes : bench.sizes()) {
    bench.report.progress(fmt::format("{} workers, {}", workers, size_text(bytes)));
    std::vector<co::Handle> members;
    members.reserve(workers);
    for (int task = 0; task < workers; ++task) {
      members.push_back(place(ctx.device(co::DeviceName::of_task("worker", task)), ramp_times(task + 1, bytes)));
    }
    const Batch batch = std::bind_front(reduce_over_workers, members, ramp_times(workers * (workers + 1) / 2, bytes));
    const Timing times = co_await measure(bench.method, batch);
    const std::string note = fmt::format("over {} workers, until every result is ready", workers);
    bench.report.add(times.in(timed("client_allreduce", bytes, workers + 1, note)));
  }
  co_await ctx.close();
}

}  // namespace

void client_allreduce(Bench& bench) {
  for (const int count : bench.ranks()) {
    const Workforce workers(bench, bench.coterie, count);
    co::sync_wait(reducing_client(bench, workers.cluster(), count));
  }
}

}  // namespace bench
