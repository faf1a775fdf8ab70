#pragma once

#include <coterie/coterie.hpp>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>

#include "laps.hpp"
#include "meter.hpp"
#include "workloads.hpp"

namespace bench {

namespace co = coterie;

/// [[1,2],[3,4]] times `factor`.
inline co::Tensor matrix(float factor = 1) {
  return co::Tensor::of<float>({2, 2}, {factor, 2 * factor, 3 * factor, 4 * factor});
}

/// `value`, computed on `device`, so that the client has no copy of it.
inline co::Handle place(const co::Device& device, const co::Tensor& value) {
  return device.run("Add", value, co::Tensor::scalar(0.F));
}

inline void require(bool condition, std::string_view otherwise) {
  if (!condition) throw std::runtime_error(std::string(otherwise));
}

inline void check_result(const co::Tensor& got, const co::Tensor& expected) {
  require(got == expected, "wrong result");
}

/// Tasks 0 to `count - 1` of the job `worker`: the first of the user's cluster, or else new processes of `program`.
class Workforce {
 public:
  Workforce(const Bench& bench, const std::string& program, int count);

  const co::ClusterSpec& cluster() const noexcept { return cluster_; }

 private:
  std::optional<co::LocalWorkers> processes_;
  co::ClusterSpec cluster_;
};

/// The defaults, but for the transport, the secret and TLS.
co::ContextOptions context_options(const Bench& bench);

/// Runs the laps, and then checks the result.
using Batch = std::function<co::Async<>(Laps&)>;

template <class Step>
co::Async<> repeat(Laps& laps, Step step, co::Tensor expected) {
  co::Tensor result;
  while (laps.next()) result = co_await step();
  check_result(result, expected);
}

/// The batch in which each lap awaits `step()`, and the last must give `expected`.
template <class Step>
Batch batch_of(Step step, co::Tensor expected) {
  return [=](Laps& laps) { return repeat(laps, step, expected); };
}

/// The time of one batch. If there is a `team`, its members start together and the slowest counts.
co::Async<std::chrono::duration<double>> time_batch(Laps& laps, Batch batch, co::Group team = {});

/// Warms up, and gives the number of laps that last `Method::least_batch_time`.
co::Async<std::int64_t> size_batch(Method method, Batch batch, co::Group team = {});

/// What `count` laps cost this process.
co::Async<Costs> count_batch(Meter& meter, std::int64_t count, Batch batch);

/// Microseconds for each lap.
struct Timing {
  /// The mean of each batch.
  Samples batches;
  /// From one more batch, twice as long, in which every lap is timed.
  Samples singles;

  /// `row`, with these times.
  Row in(Row row) const {
    row.samples = batches;
    row.singles = singles;
    return row;
  }
};

co::Async<Timing> measure(Method method, Batch batch, co::Group team = {});

/// A row of microseconds, for `Timing::in`.
inline Row timed(std::string workload, std::optional<std::size_t> bytes, int ranks, std::string note = {}) {
  return {std::move(workload), {}, "us", bytes, ranks, std::move(note)};
}

/// `amount` a second, for each time in microseconds.
inline Samples rates(double amount, Samples microseconds) {
  for (double& sample : microseconds) sample = amount / sample * 1e6;
  return microseconds;
}

/// The bandwidth of round trips that took `times`.
inline Row bandwidth(std::string workload, std::size_t bytes, const Timing& times) {
  return {std::move(workload), rates(2e-9 * static_cast<double>(bytes), times.batches), "GB/s", bytes};
}

}  // namespace bench
