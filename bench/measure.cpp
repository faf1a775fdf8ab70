#include "measure.hpp"

#include <fmt/format.h>

namespace bench {

Workforce::Workforce(const Bench& bench, const std::string& program, int count) {
  if (bench.cluster.empty()) {
    cluster_ = processes_.emplace(count, co::LocalWorkerOptions{{program}}).cluster();
    return;
  }
  const std::vector<co::ClusterSpec::Task> given = bench.cluster.tasks();
  if (std::ssize(given) < count) {
    throw Unfit(fmt::format("it needs {} workers, and the cluster has {}", count, given.size()));
  }
  for (int i = 0; i < count; ++i) cluster_.set("worker", i, given[i].address);
}

co::ContextOptions context_options(const Bench& bench) {
  co::ContextOptions options;
  options.transport = bench.transport;
  options.secret = bench.secret;
  options.tls = bench.tls;
  return options;
}

co::Async<std::chrono::duration<double>> time_batch(Laps& laps, Batch batch, co::Group team) {
  co_await batch(laps);
  if (!team) co_return laps.elapsed();
  // It also lets the members start the next batch together.
  const co::Tensor slowest = co_await team.all_reduce(co::Tensor::scalar(laps.elapsed().count()), co::Reduce::max);
  co_return std::chrono::duration<double>(slowest.item<double>());
}

co::Async<std::int64_t> size_batch(Method method, Batch batch, co::Group team) {
  Laps cold(1);
  co_await time_batch(cold, batch, team);
  for (std::int64_t count = 1;;) {
    Laps laps(count);
    const std::chrono::duration<double> elapsed = co_await time_batch(laps, batch, team);
    if (elapsed >= method.least_batch_time) co_return count;
    const double growth = std::min(1.15 * method.least_batch_time / elapsed, 10.0);
    count = static_cast<std::int64_t>(std::ceil(static_cast<double>(count) * growth));
  }
}

co::Async<Costs> count_batch(Meter& meter, std::int64_t count, Batch batch) {
  Costs earlier{}, later{};
  Laps laps(count);
  laps.at_both_ends([&] { earlier = std::exchange(later, meter.read()); });
  co_await batch(laps);
  co_return difference(later, earlier);
}

co::Async<Timing> measure(Method method, Batch batch, co::Group team) {
  const std::int64_t count = co_await size_batch(method, batch, team);
  Timing timing;
  for (int i = 0; i < method.batches; ++i) {
    Laps laps(count);
    const Microseconds elapsed = co_await time_batch(laps, batch, team);
    timing.batches.push_back(elapsed.count() / static_cast<double>(count));
  }

  constexpr std::int64_t most_singles = 1'000'000;
  Laps laps(std::min(2 * count, most_singles));
  laps.time_singles();
  co_await time_batch(laps, batch, team);
  timing.singles = laps.singles();
  co_return timing;
}

}  // namespace bench
