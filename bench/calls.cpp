// Calls of procedures through a pool of two workers: one at a time, many at once, and a million that wait.

#include <malloc.h>
#include <unistd.h>

#include "measure.hpp"
#include "processes.hpp"

namespace bench {
namespace {

constexpr co::Procedure<void()> nothing{"nothing"};
constexpr co::Procedure<co::Tensor(co::Tensor)> echo{"echo"};

/// How many calls are submitted before the first is awaited.
int calls_at_once(std::size_t bytes) { return bytes > (1U << 20U) ? 16 : 2000; }

/// Each lap submits `count` calls, and then awaits them all.
template <class Submit>
co::Async<> submit_and_await(Laps& laps, int count, Submit submit, co::Tensor expected) {
  std::vector<decltype(submit())> pending;
  co::Tensor last;
  while (laps.next()) {
    for (int i = 0; i < count; ++i) pending.push_back(submit());
    for (auto& call : pending) {
      if constexpr (std::is_same_v<decltype(submit()), co::Async<>>) {
        co_await std::move(call);
      } else {
        last = co_await std::move(call);
      }
    }
    pending.clear();
  }
  if (expected) check_result(last, expected);
}

template <class Submit>
co::Async<> report_pool(Bench& bench, std::string suffix, std::size_t bytes, Submit submit, co::Tensor expected) {
  const auto batch = [&](int count) -> Batch {
    return [&, count](Laps& laps) { return submit_and_await(laps, count, submit, expected); };
  };
  const Timing alone = co_await measure(bench.method, batch(1));
  bench.report.add(alone.in(timed("call_roundtrip" + suffix, bytes, 3)));
  const int count = calls_at_once(bytes);
  const Timing many = co_await measure(bench.method, batch(count));
  bench.report.add({"call_rate" + suffix, rates(count, many.batches), "ops/s", bytes, 3});
}

/// The pool has no worker, so all of its calls stay queued. The caller's `Async`s count too.
co::Async<> report_queue(Bench& bench, co::Context ctx) {
  const std::size_t count = bench.method.brief ? 10'000 : 1'000'000;
  const co::Pool pool = ctx.pool("/job:absent");
  malloc_trim(0);
  const double before = resident_bytes(getpid());
  std::vector<co::Async<>> pending;
  pending.reserve(count);
  for (std::size_t i = 0; i < count; ++i) pending.push_back(pool.submit(nothing));
  const double each = (resident_bytes(getpid()) - before) / static_cast<double>(count);
  require(pool.stats().unfinished() == count, "a call has ended without a worker");
  bench.report.add({.workload = "call_queued", .samples = {each}, .unit = "B", .ranks = 1});
  co_await ctx.close();
  require(pool.stats().failed == count, "a queued call has outlived its context");
}

co::Async<> calls_client(Bench& bench, co::ClusterSpec cluster) {
  const co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  const co::Pool pool = ctx.pool();
  const auto empty = [&] { return pool.submit(nothing); };
  co_await report_pool(bench, "", 0, empty, {});
  for (const std::size_t bytes : {std::size_t{1} << 10U, std::size_t{10} << 20U}) {
    const std::vector<std::uint8_t> own(bytes, 7);
    const auto copy = [&] { return co::Tensor::of<std::uint8_t>({bytes}, own); };
    const co::Tensor tensor = copy();
    const auto shared = [&] { return pool.submit(echo, tensor); };
    const auto copied = [&] { return pool.submit(echo, copy()); };
    co_await report_pool(bench, "", bytes, shared, tensor);
    co_await report_pool(bench, "_copied", bytes, copied, tensor);
  }
  require(pool.stats().succeeded == pool.stats().submitted, "a call has failed");
  co_await report_queue(bench, ctx);
}

}  // namespace

void add_procedures(co::Registry& ops) {
  ops.add(nothing, [] {});
  ops.add(echo, [](co::Tensor tensor) { return tensor; });
}

void calls(Bench& bench) {
  const co::LocalWorkers workers(2, {.program = {bench.self}, .flags = {"--threads", "1"}});
  co::sync_wait(calls_client(bench, workers.cluster()));
}

}  // namespace bench
