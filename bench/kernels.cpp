// Built-in kernels, most of them on a million floats, with one thread.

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
  /// The bytes of the input, if not those of the million floats.
  std::size_t bytes = 0;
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

std::vector<KernelTrial> model_trials(const co::Device& device, std::uint32_t count) {
  constexpr std::size_t row = 1024;
  const co::Tensor values = scattered(0, count);
  const std::span<const float> x = values.values<float>();
  Samples sines, sorted(x.begin(), x.end()), normal;
  for (const double value : x) sines.push_back(std::sin(value));
  std::ranges::sort(sorted);
  for (std::size_t first = 0; first < count; first += row) {
    const auto line = x.subspan(first, row);
    const double mean = std::accumulate(line.begin(), line.end(), 0.0) / row;
    const double variance = (std::inner_product(line.begin(), line.end(), line.begin(), 0.0) / row) - (mean * mean);
    for (const double value : line) normal.push_back((value - mean) / std::sqrt(variance + 1e-5));
  }
  const co::Handle a = device.put(values), rows = co::ops::reshape(a, {-1, row});
  return {{"sin", [=] { return co::ops::sin(a); }, sines, 1e-6},
          {"sort", [=] { return co::ops::sort(a); }, sorted},
          {"layer_norm", [=] { return co::ops::layer_norm(rows); }, normal, 1e-5}};
}

/// A row times a matrix of small integers, whose sums every dtype holds well enough to check.
std::vector<KernelTrial> product_trials(const co::Device& device, std::uint32_t count) {
  const std::uint32_t k = count / 512, n = 4096;
  co::Tensor matrix = scattered(0, k * n).reshaped({k, n});
  for (float& value : matrix.mutable_values<float>()) value = std::trunc(value);
  Samples sums(n);
  for (std::size_t i = 0; i < matrix.size(); ++i) sums[i % n] += matrix.values<float>()[i];
  std::vector<KernelTrial> trials;
  for (const co::DType dtype : {co::DType::f32, co::DType::bf16, co::DType::f16}) {
    const co::Handle a = co::ops::fill(device, {1, k}, 1, dtype), b = co::ops::cast(device.put(matrix), dtype);
    trials.push_back({fmt::format("matvec_{}", dtype),
                      [=] { return co::ops::cast(co::ops::matmul(a, b), co::DType::f32); }, sums,
                      dtype == co::DType::bf16 ? 1.0 : 0.0, matrix.size() * size_of(dtype)});
  }
  return trials;
}

/// Each lap adds ones to other rows of a table of 250,000, and waits for that.
co::Async<> push_rows(co::Variable table, Laps& laps) {
  constexpr std::int64_t rows = 256, table_rows = 250'000;
  const co::Tensor ones = co::Tensor::adopt({rows, 64}, std::vector<float>(rows * 64, 1));
  const auto total = [&] { return co::ops::sum(co::ops::cast(table.read(), co::DType::f64)); };
  const co::Tensor before = co_await total().fetch();
  std::int64_t pushed = 0;
  while (laps.next()) {
    std::vector<std::int64_t> indices(rows);
    for (std::int64_t& index : indices) index = ++pushed * 7919 % table_rows;
    const co::Handle done = table.scatter_add(co::Tensor::adopt(std::move(indices)), ones);
    co_await done.ready();
  }
  const co::Tensor after = co_await total().fetch();
  require(after.item<double>() - before.item<double>() == static_cast<double>(pushed * 64), "wrong result");
}

co::Async<> kernels_client(Bench& bench) {
  // The loop that issues the ops runs their kernels too, so there is no second thread.
  const asio::any_io_executor loop = co_await asio::this_coro::executor;
  co::ContextOptions options;
  options.compute = [loop](co::Job job) { asio::post(loop, std::move(job)); };
  co::Context ctx = co_await co::Context::connect(co::ClusterSpec(), options);

  const std::uint32_t count = 1U << (bench.method.brief ? 14U : 20U);
  std::vector<KernelTrial> all_trials;
  for (const auto make : {kernel_trials, model_trials, product_trials})
    std::ranges::move(make(ctx.local(), count), std::back_inserter(all_trials));
  for (const KernelTrial& trial : all_trials) {
    bench.report.progress(trial.name);
    const Batch batch = std::bind_front(run_kernel, std::cref(trial));
    const Timing times = co_await measure(bench.method, batch);
    bench.report.add(
        times.in(timed("kernel_" + trial.name, trial.bytes != 0 ? trial.bytes : count * sizeof(float), 1)));
  }
  bench.report.progress("push");
  const Batch pushes =
      std::bind_front(push_rows, ctx.local().variable("table", co::ops::fill(ctx.local(), {250'000, 64}, 0.0F)));
  const Timing times = co_await measure(bench.method, pushes);
  bench.report.add(times.in(timed("kernel_push", sizeof(float) * 256 * 64, 1)));
  co_await ctx.close();
}

}  // namespace

void kernels(Bench& bench) { co::sync_wait(kernels_client(bench)); }

}  // namespace bench
