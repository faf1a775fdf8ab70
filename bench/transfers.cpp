// The cost of moving a tensor between processes.

#include "measure.hpp"
#include "support/workers.hpp"

namespace bench {
namespace {

constexpr std::array<std::size_t, 4> sizes{4, 64 << 10, 1 << 20, 64 << 20};

co::Tensor counting(std::size_t bytes) {
  co::Tensor tensor = co::Tensor::empty(co::DType::f32, {bytes / sizeof(float)});
  std::size_t count = 0;
  for (float& value : tensor.mutable_values<float>()) value = static_cast<float>(++count);
  return tensor;
}

co::Async<> pingpong_client(Bench& bench, co::ClusterSpec cluster) {
  co::Context ctx = co_await co::Context::connect(cluster);
  const co::Device worker = ctx.device("/job:worker/task:0");
  for (const std::size_t bytes : sizes) {
    const co::Tensor tensor = counting(bytes);
    const auto step = [&] { return worker.put(tensor).fetch(); };

    const co::Tensor returned = co_await step();
    if (returned.bytes().data() == tensor.bytes().data()) throw std::runtime_error("the tensor did not travel");

    const Samples times = co_await measure(bench.method, step, tensor);
    const double gigabytes = 2e-9 * static_cast<double>(bytes);
    bench.report.add({.workload = "pingpong",
                      .samples = times,
                      .unit = "us",
                      .bytes = bytes,
                      .note = "a client puts the tensor on a worker and fetches it"});
    bench.report.add({.workload = "pingpong", .samples = rates(gigabytes, times), .unit = "GB/s", .bytes = bytes});
  }
  co_await ctx.close();
}

}  // namespace

void pingpong(Bench& bench) {
  const support::Workers workers(bench.coterie, 1);
  co::sync_wait(pingpong_client(bench, workers.cluster()));
}

}  // namespace bench
