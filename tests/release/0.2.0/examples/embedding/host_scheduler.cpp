// A host with its own coroutine type and its own work-stealing pool, which runs every kernel.

#include <stop_token>

#include "examples.hpp"
#include "host.hpp"

namespace {

/// The other way round: Coterie awaits the host.
co::Async<int> ask_the_host(host::Pool* pool) {
  const auto start = [pool](co::Callback<int> done) { pool->push([done] { done(7); }); };
  co_return co_await co::from_callback<int>(start);
}

host::Task drive(host::Pool& pool, co::Runtime& runtime, std::ptrdiff_t threads_before) {
  const co::Resume resume = [&pool](std::coroutine_handle<> waiter) { pool.push(waiter); };

  co::ServerOptions options;
  options.threads = pool.size();
  options.compute = [&pool](co::Job job) { pool.push(job, /*urgent=*/job.op() == "MatMul"); };
  options.ops.add("OnHost", [&pool] { return co::Tensor::scalar(pool.owns_this_thread()); });
  const co::Server server = co_await runtime.awaiter(co::Server::start(options), resume);
  const co::Context ctx = co_await runtime.awaiter(co::Context::connect(cluster_of(server)), resume);
  support::check(pool.owns_this_thread(), "the coroutine is resumed on the host's threads");

  const co::Device worker = ctx.device("/job:worker");
  const co::Tensor on_host = co_await runtime.awaiter(worker.run("OnHost").fetch(), resume);
  support::check(on_host.item<bool>(), "kernels run there too");

  const co::Handle twos =
      worker.run("Fill", co::attr("shape", {512, 512}), co::attr("value", 2.0), co::attr("dtype", co::DType::f32));
  const co::Tensor product = co_await runtime.awaiter(worker.run("MatMul", twos, twos).fetch(), resume);
  support::check(product.values<float>().back() == 2048, "a large product is right");
  support::check(threads_in_process() == threads_before + 1, "Coterie has started one thread, and BLAS none");

  std::stop_source stop;
  pool.push([stop]() mutable { stop.request_stop(); });
  bool cancelled = false;
  try {
    co_await runtime.awaiter(ctx.rendezvous().recv("/job:worker", "never"), resume, stop.get_token());
  } catch (const co::Error& error) {
    cancelled = error.code() == co::Code::cancelled;
  }
  support::check(cancelled, "a stop token cancels a wait");

  const int answer = co_await runtime.awaiter(ask_the_host(&pool), resume);
  support::check(answer == 7, "Coterie awaits the host's callback");

  co_await runtime.awaiter(ctx.close(), resume);
  co_await runtime.awaiter(server.stop(), resume);
}

}  // namespace

void host_scheduler() {
  host::Pool pool(3);  // before the runtime, which calls it to the end
  const std::ptrdiff_t threads_before = threads_in_process();
  co::Runtime runtime;
  drive(pool, runtime, threads_before).ended.get();
}
