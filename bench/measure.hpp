#pragma once

#include <coterie/coterie.hpp>

#include <chrono>
#include <cstdint>
#include <stdexcept>

#include "workloads.hpp"

namespace bench {

namespace co = coterie;
using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;
using Microseconds = std::chrono::duration<double, std::micro>;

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

/// The time of `count` steps. A step gives an `Async<Tensor>`; the last result is checked, outside the time.
template <class Step>
co::Async<std::chrono::duration<double>> time_batch(std::int64_t count, Step step, co::Tensor expected) {
  co::Tensor result;
  const Clock::time_point start = Clock::now();
  for (std::int64_t i = 0; i < count; ++i) result = co_await step();
  const Clock::duration elapsed = Clock::now() - start;
  check_result(result, expected);
  co_return elapsed;
}

/// Microseconds a step, once for each batch. Finding the size of a batch is the warm-up.
template <class Step>
co::Async<Samples> measure(Method method, Step step, co::Tensor expected) {
  co_await time_batch(1, step, expected);
  std::int64_t count = 1;
  while (co_await time_batch(count, step, expected) < method.least_batch_time) count *= 2;

  Samples samples;
  for (int i = 0; i < method.batches; ++i) {
    const Microseconds elapsed = co_await time_batch(count, step, expected);
    samples.push_back(elapsed.count() / static_cast<double>(count));
  }
  co_return samples;
}

/// `amount` a second, for each time in microseconds.
inline Samples rates(double amount, Samples microseconds) {
  for (double& sample : microseconds) sample = amount / sample * 1e6;
  return microseconds;
}

}  // namespace bench
