// The cost of joining a cluster.

#include <fmt/format.h>

#include "measure.hpp"
#include "support/workers.hpp"

namespace bench {
namespace {

co::Async<double> milliseconds_to_first_result(co::ClusterSpec cluster) {
  const Clock::time_point start = Clock::now();
  co::Context ctx = co_await co::Context::connect(cluster);
  const co::Device worker = ctx.device("/job:worker/task:1");
  const co::Handle a = place(worker, matrix());
  const co::Tensor sum = co_await worker.run("Add", a, a).fetch();
  const std::chrono::duration<double, std::milli> elapsed = Clock::now() - start;
  check_result(sum, matrix(2));
  co_await ctx.close();
  co_return elapsed.count();
}

}  // namespace

void new_client(const std::string& cluster) {
  fmt::print("{}\n", co::sync_wait(milliseconds_to_first_result(co::ClusterSpec::parse(cluster))));
}

void context_create(Bench& bench) {
  const support::Workers workers(bench.coterie, 2);
  Samples samples;
  for (int i = 0; i <= bench.method.fresh_processes; ++i) {
    support::Process client({bench.self, "--role", "new_client", workers.cluster().str()});
    const std::optional<std::string> milliseconds = client.read_line();
    if (!milliseconds || client.wait() != 0) throw std::runtime_error("a new client failed");
    if (i > 0) samples.push_back(std::stod(*milliseconds));
  }
  bench.report.add({.workload = "context_create", .samples = samples, .unit = "ms", .ranks = 3});
}

}  // namespace bench
