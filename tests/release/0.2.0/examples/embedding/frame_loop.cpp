// A frame loop that polls once a tick and runs kernels between frames. The process never has a second thread.

#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>

#include "examples.hpp"

namespace {

co::Async<float> simulate(co::Compute compute) {
  co::ServerOptions options;
  options.compute = std::move(compute);
  options.threads = 1;
  options.ops.add("Fall", [](co::Tensor heights) {
    for (float& height : heights.mutable_values<float>()) height -= 1;
    return heights;
  });
  const co::Server server = co_await co::Server::start(options);
  const co::Context ctx = co_await co::Context::connect(cluster_of(server));

  const co::Device worker = ctx.device("/job:worker");
  co::Handle heights = worker.put(co::Tensor::zeros(co::DType::f32, {100'000}));
  for (int i = 0; i < 20; ++i) heights = worker.run("Fall", heights);
  const co::Tensor lowest = co_await worker.run("Min", heights).fetch();

  co_await ctx.close();
  co_await server.stop();
  co_return lowest.item<float>();
}

void draw_frame() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

}  // namespace

void frame_loop() {
  const std::ptrdiff_t threads_before = threads_in_process();
  std::ptrdiff_t most_threads = 0;
  int jobs_run = 0;

  std::deque<co::Job> jobs;  // needs no lock, since there is one thread
  asio::io_context io;
  std::optional<float> lowest;
  asio::co_spawn(io, simulate([&](co::Job job) { jobs.push_back(std::move(job)); }),
                 [&](const std::exception_ptr& thrown, float result) {
                   if (thrown) std::rethrow_exception(thrown);
                   lowest = result;
                 });
  while (!lowest) {
    io.poll();
    for (const co::Job& job : std::exchange(jobs, {})) {
      job();
      ++jobs_run;
    }
    draw_frame();
    most_threads = std::max(most_threads, threads_in_process());
  }

  support::check(lowest == -20.F && jobs_run >= 20, "the kernels ran between frames");
  support::check(most_threads == threads_before, "no thread was started");
}
