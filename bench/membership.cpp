// The cost of joining a cluster and of changing it, and the time that it takes to notice a loss.

#include <fmt/format.h>

#include <csignal>
#include <future>
#include <thread>

#include "measure.hpp"
#include "processes.hpp"

namespace bench {
namespace {

using namespace std::chrono_literals;

co::Async<co::Tensor> first_result(const co::Device& worker) {
  const co::Handle a = place(worker, matrix());
  return worker.run("Add", a, a).fetch();
}

co::Async<double> milliseconds_to_first_result(const Bench& bench, co::ClusterSpec cluster) {
  const Clock::time_point start = Clock::now();
  co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  const co::Tensor sum = co_await first_result(ctx.device("/job:worker/task:1"));
  const Milliseconds elapsed = Clock::now() - start;
  check_result(sum, matrix(2));
  co_await ctx.close();
  co_return elapsed.count();
}

co::Async<> time_update(const Bench& bench, co::ClusterSpec three) {
  co::ClusterSpec two = three;
  two.erase("worker", 2);
  co::Context ctx = co_await co::Context::connect(two, context_options(bench));
  check_result(co_await first_result(ctx.device("/job:worker/task:1")), matrix(2));

  const Clock::time_point start = Clock::now();
  co_await ctx.update(three);
  const Milliseconds to_return = Clock::now() - start;
  const co::Tensor sum = co_await first_result(ctx.device("/job:worker/task:2"));
  const Milliseconds to_result = Clock::now() - start;
  check_result(sum, matrix(2));
  co_await ctx.close();
  fmt::print("{} {}\n", to_return.count(), to_result.count());
}

struct RoundTrips {
  Timing usual{};
  /// Warm-up included, since a median would hide one stall.
  Microseconds longest{};
};

co::Async<co::Tensor> add_and_keep_longest(co::Handle a, Microseconds& longest) {
  const Clock::time_point start = Clock::now();
  co::Tensor sum = co_await a.device().run("Add", a, a).fetch();
  longest = std::max<Microseconds>(longest, Clock::now() - start);
  co_return sum;
}

co::Async<RoundTrips> round_trips(Method method, co::Handle a) {
  RoundTrips trips;
  const auto step = [&] { return add_and_keep_longest(a, trips.longest); };
  trips.usual = co_await measure(method, batch_of(step, matrix(2)));
  co_return trips;
}

co::Async<> waiting_update_client(Bench& bench, co::ClusterSpec cluster) {
  co::Context ctx = co_await co::Context::connect(cluster, context_options(bench));
  const co::Handle a = place(ctx.device("/job:worker/task:0"), matrix());
  const RoundTrips before = co_await round_trips(bench.method, a);

  const ReservedAddress late;
  cluster.set("worker", 2, late.str());
  co::Scope update(co_await asio::this_coro::executor);
  update.spawn(ctx.update(cluster));
  const RoundTrips during = co_await round_trips(bench.method, a);
  require(ctx.view_id() == 0, "the update did not wait for its worker");

  const support::Process worker = late.start_worker(bench.coterie);
  co_await update.join();
  check_result(co_await first_result(ctx.device("/job:worker/task:2")), matrix(2));
  co_await ctx.close();

  bench.report.add({.workload = "cluster_update_op",
                    .samples = during.usual.batches,
                    .unit = "us",
                    .ranks = 3,
                    .note = fmt::format("a round trip while an update waits for another worker; {:.1f} before it",
                                        median(before.usual.batches)),
                    .singles = during.usual.singles});
  bench.report.add({.workload = "cluster_update_op_longest",
                    .samples = {during.longest.count()},
                    .unit = "us",
                    .ranks = 3,
                    .note = fmt::format("{:.1f} before the update", before.longest.count())});
}

co::Async<double> milliseconds_to_error(const Bench& bench, co::ClusterSpec cluster, pid_t victim, int signal) {
  const Method method = bench.method;
  co::ContextOptions options = context_options(bench);
  if (method.brief && signal == SIGSTOP) options.peer_timeout = 3s;
  co::Context ctx = co_await co::Context::connect(cluster, options);
  const co::Device worker = ctx.device("/job:worker/task:0");
  check_result(co_await first_result(worker), matrix(2));

  // From another thread, so that the signal finds the client's loop asleep.
  std::future<Clock::time_point> signalled = std::async(std::launch::async, [=] {
    std::this_thread::sleep_for(method.idle_time);
    const Clock::time_point now = Clock::now();
    kill(victim, signal);
    return now;
  });
  const co::Result<co::Tensor> result = co_await co::attempt(co::within(60s, worker.run("Receive").fetch()));
  const Clock::time_point failed = Clock::now();
  const Milliseconds elapsed = failed - signalled.get();

  require(!result, "the wait ended without an error");
  if (result.error().code() != co::Code::unavailable || elapsed < 0ms) throw co::Error(result.error());
  require(result.error().task() == ctx.tasks("worker").at(0).str(), "the error does not name the lost task");
  co_await ctx.close();
  co_return elapsed.count();
}

void failure(Bench& bench, const std::string& workload, int signal, int runs) {
  const Samples samples = play(bench, "bereft_client", std::to_string(signal), runs).at(0);
  bench.report.add({.workload = workload, .samples = samples, .unit = "ms"});
}

}  // namespace

void new_client(Bench& bench, const std::string& cluster) {
  fmt::print("{}\n", co::sync_wait(milliseconds_to_first_result(bench, co::ClusterSpec::parse(cluster))));
}

void updating_client(Bench& bench, const std::string& cluster) {
  co::sync_wait(time_update(bench, co::ClusterSpec::parse(cluster)));
}

void bereft_client(Bench& bench, const std::string& signal) {
  const co::LocalWorkers workers(1, {{bench.self}});
  const pid_t victim = workers.process_id(0);
  fmt::print("{}\n", co::sync_wait(milliseconds_to_error(bench, workers.cluster(), victim, std::stoi(signal))));
}

void context_create(Bench& bench) {
  const Workforce workers(bench, bench.coterie, 2);
  const Samples samples = play(bench, "new_client", workers.cluster().str(), bench.method.fresh_processes, 1).at(0);
  bench.report.add({.workload = "context_create", .samples = samples, .unit = "ms", .ranks = 3});
}

void cluster_update(Bench& bench) {
  {
    const Workforce workers(bench, bench.coterie, 3);
    const auto figures = play(bench, "updating_client", workers.cluster().str(), bench.method.fresh_processes, 1);
    bench.report.add({.workload = "cluster_update", .samples = figures.at(0), .unit = "ms", .ranks = 4});
    bench.report.add({.workload = "cluster_update_to_result", .samples = figures.at(1), .unit = "ms", .ranks = 4});
  }
  if (!bench.cluster.empty()) return;  // The rest starts a worker late.
  const co::LocalWorkers workers(2, {{bench.coterie}});
  co::sync_wait(waiting_update_client(bench, workers.cluster()));
}

void failure_kill(Bench& bench) { failure(bench, "failure_kill", SIGKILL, bench.method.fresh_processes); }

void failure_stop(Bench& bench) { failure(bench, "failure_stop", SIGSTOP, 1); }

}  // namespace bench
