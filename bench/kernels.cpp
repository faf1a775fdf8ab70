// Built-in kernels on a million floats, with one thread.

#include <fmt/format.h>

#include <numeric>

#include <asio/post.hpp>

#include "measure.hpp"

namespace bench {
namespace {

constexpr int top = 10;

/// Values from -4 to 4, in no order.
co::Tensor scattered(std::uint32_t first, std::uint32_t count) {
  co::Tensor tensor = co::Tensor::empty(co::DType::f32, {count});
  for (float& value : tensor.mutable_values<float>()) {
    std::uint32_t bits = first++ * 0x9E3779B1U;
    bits = (bits ^ (bits >> 15U)) * 0x85EBCA6BU;
    value = (static_cast<float>(bits >> 8U) / (1U << 21U)) - 4;
  }
  return tensor;
}

struct KernelTrial {
  std::string name;
  std::function<co::Handle()> run;
  Samples expected;
  /// The error that is allowed besides one part in ten thousand.
  double slack = 0;
};

co::Async<> run_kernel(const KernelTrial& trial, Laps& laps) {
  co::Tensor result;
  while (laps.next()) result = co_await trial.run().fetch();
  const auto close = [&](double got, double expected) {
    return std::abs(got - expected) <= trial.slack + (1e-4 * std::abs(expected));
  };
  require(std::ranges::equal(result.values<float>(), trial.expected, close), "wrong result");
}

std::vector<KernelTrial> kernel_trials(const co::Device& device, std::uint32_t count) {
  const co::Tensor first = scattered(0, count), second = scattered(count, count);
  const std::span<const float> x = first.values<float>(), y = second.values<float>();
  Samples sums(count), powers(count), greatest(top);
  for (std::size_t i = 0; i < count; ++i) {
    sums[i] = static_cast<double>(x[i]) + y[i];
    powers[i] = std::exp(static_cast<double>(x[i]));
  }
  const double all_powers = std::accumulate(powers.begin(), powers.end(), 0.0);
  Samples shares = powers;
  for (double& share : shares) share /= all_powers;
  std::partial_sort_copy(x.begin(), x.end(), greatest.begin(), greatest.end(), std::greater());

  const co::Handle a = device.put(first), b = device.put(second);
  return {{"add", [=] { return device.run("Add", a, b); }, sums},
          {"exp", [=] { return device.run("Exp", a); }, powers},
          {"sum", [=] { return device.run("Sum", a); }, {std::accumulate(x.begin(), x.end(), 0.0)}, 0.1},
          {"softmax", [=] { return device.run("Softmax", a); }, shares},
          {"topk", [=] { return device.run<2>("TopK", a, co::attr("k", top))[0]; }, greatest}};
}

co::Async<> kernels_client(Bench& bench) {
  // The loop that issues the ops runs their kernels too, so there is no second thread.
  const asio::any_io_executor loop = co_await asio::this_coro::executor;
  co::ContextOptions options;
  options.compute = [loop](co::Job job) { asio::post(loop, std::move(job)); };
  co::Context ctx = co_await co::Context::connect(co::ClusterSpec(), options);

  const std::uint32_t count = 1U << (bench.method.brief ? 14U : 20U);
  const std::vector<KernelTrial> all_trials = kernel_trials(ctx.local(), count);
  for (const KernelTrial& trial : all_trials) {
    bench.report.progress(trial.name);
    const Batch batch = std::bind_front(run_kernel, std::cref(trial));
    const Timing times = co_await measure(bench.method, batch);
    bench.report.add(times.in(timed("kernel_" + trial.name, count * sizeof(float), 1)));
  }
  co_await ctx.close();
}

}  // namespace

void kernels(Bench& bench) { co::sync_wait(kernels_client(bench)); }

}  // namespace bench
