// Moving a tensor between a client and a worker, and what that does to a small call beside it.

#include <fmt/format.h>

#include "measure.hpp"
#include "sweep.h"

namespace bench {
namespace {

co::Tensor counting(std::size_t bytes) {
  co::Tensor tensor = co::Tensor::empty(co::DType::u32, {bytes / sizeof(std::uint32_t)});
  sweep_write(tensor.mutable_values<std::uint32_t>().data(), tensor.size(), 1);
  return tensor;
}

co::Async<> put_fetch_client(Bench& bench, co::ClusterSpec cluster) {
  co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  const co::Device worker = ctx.device("/job:worker/task:0");
  const co::Stats own = co_await ctx.stats(ctx.local().name());
  for (const std::size_t bytes : bench.sizes()) {
    bench.report.progress(size_text(bytes));
    const co::Tensor tensor = counting(bytes);
    const auto step = [&] { return worker.put(tensor).fetch(); };

    const co::Stats before = co_await ctx.stats("/job:worker/task:0");
    co_await step();
    const co::Stats after = co_await ctx.stats("/job:worker/task:0");
    require(after.received_bytes >= before.received_bytes + bytes && after.sent_bytes >= before.sent_bytes + bytes,
            "the tensor did not travel");

    const Timing times = co_await measure(bench.method, batch_of(step, tensor));
    bench.report.add(times.in(timed("put_fetch", bytes, 2, "neither side reads it")));
    // A hand-over by reference has no bandwidth.
    if (own.shared_memory_links == 0) bench.report.add(bandwidth("put_fetch", bytes, times));
  }
  co_await ctx.close();
}

/// The small calls that were made during transfers in one direction, and the times of those transfers.
struct Crossing {
  Samples calls{}, transfers{};
};

co::Async<> call_until(const bool& ended, co::Handle a, Samples& calls) {
  const co::Device worker = a.device();
  const co::Tensor expected = matrix(2);
  do {
    const Clock::time_point start = Clock::now();
    const co::Tensor sum = co_await worker.run("Add", a, a).fetch();
    calls.push_back(Microseconds(Clock::now() - start).count());
    check_result(sum, expected);
  } while (!ended);
}

co::Async<> time_transfer(co::Async<> transfer, Samples& transfers, bool& ended) {
  const Clock::time_point start = Clock::now();
  co_await std::move(transfer);
  transfers.push_back(Microseconds(Clock::now() - start).count());
  ended = true;
}

/// One call follows another from before `transfer` starts until it has ended, so no stall goes unseen.
co::Async<> call_during(co::Async<> transfer, co::Handle a, Crossing& crossing) {
  bool ended = false;
  co_await co::all(call_until(ended, a, crossing.calls), time_transfer(std::move(transfer), crossing.transfers, ended));
}

co::Async<> put_into(co::Handle& handle, co::Device worker, co::Tensor tensor) {
  handle = worker.put(std::move(tensor));
  co_await handle.ready();
}

co::Async<> fetch_into(co::Tensor& tensor, co::Handle handle) { tensor = co_await handle.fetch(); }

co::Async<> loaded_client(Bench& bench, co::ClusterSpec cluster, co::Tensor load) {
  co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  const co::Device worker = ctx.device("/job:worker/task:0");
  const co::Handle a = place(worker, matrix());
  const std::size_t bytes = load.size_bytes();

  const auto call = [&] { return worker.run("Add", a, a).fetch(); };
  const Timing idle = co_await measure(bench.method, batch_of(call, matrix(2)));
  bench.report.add({"call_under_load_idle", idle.singles, "us", bytes, 2, "with no transfer", idle.singles});

  Crossing out, back;
  for (int round = 0; round < (bench.method.batches + 1) / 2; ++round) {
    bench.report.progress(fmt::format("{}, transfer {}", size_text(bytes), round + 1));
    co::Handle there;
    co::Tensor returned;
    co_await call_during(put_into(there, worker, load), a, out);
    co_await call_during(fetch_into(returned, there), a, back);
    check_result(returned, load);
  }
  for (const auto& [name, crossing] : {std::pair{"put", &out}, std::pair{"fetch", &back}}) {
    const std::string note = fmt::format("each {} took {:.4g} ms", name, median(crossing->transfers) / 1e3);
    bench.report.add({fmt::format("call_under_load_{}", name), crossing->calls, "us", bytes, 2, note, crossing->calls});
  }
  co_await ctx.close();
}

}  // namespace

void put_fetch(Bench& bench) {
  const Workforce workers(bench, bench.coterie, 1);
  co::sync_wait(put_fetch_client(bench, workers.cluster()));
}

void call_under_load(Bench& bench) {
  const Workforce workers(bench, bench.coterie, 1);
  const std::size_t usual = bench.method.brief ? 8 << 20 : 1 << 30;
  for (const std::size_t bytes : bench.chosen_sizes.empty() ? std::vector{usual} : bench.chosen_sizes) {
    // It is made before there is a link, so that not even shared memory can pass it by reference.
    co::sync_wait(loaded_client(bench, workers.cluster(), counting(bytes)));
  }
}

}  // namespace bench
