// Work that a client has started and does not wait for.

#include <coterie/client/ops.hpp>

#include "support/cluster.hpp"
#include "support/gate.hpp"

namespace {

co::Async<> issue_and_compute(co::ClusterSpec cluster, const Gate* gate) {
  const co::Context ctx = co_await co::Context::connect(cluster);
  const co::Device worker = ctx.device(task(0));
  // After the first round, whose turn of the loop came late, more than the first op leave.
  for (const int ops : {1, 3, 3}) {
    const int expected = gate->entered() + ops;
    co::Handle last;
    for (int op = 0; op < ops; ++op) last = worker.run("Hold", number(op));
    eventually([&] { return gate->entered() == expected; });
    std::this_thread::sleep_for(2ms);
    co_await last.ready();
  }
}

}  // namespace

TEST_CASE("two updates that began from the same cluster keep each other's changes", "[update]") {
  Cluster c(2);
  const co::ClusterSpec before = c.ctx.cluster();
  co::ClusterSpec first = before;
  co::ClusterSpec second = before;
  first.set("worker", 2, c.add_server().address());
  second.set("worker", 3, c.add_server().address());
  second.erase("worker", 0);
  SECTION("at once") { c.wait(co::all(c.ctx.update(first), c.ctx.update(c.ctx.cluster()), c.ctx.update(second))); }
  SECTION("one after the other") {
    c.wait(c.ctx.update(first));
    c.wait(c.ctx.update(second));
  }
  CHECK(c.ctx.tasks() == std::vector<co::DeviceName>{task(1), task(2), task(3)});

  first.erase("worker", 2);
  c.wait(c.ctx.update(first));
  CHECK(c.ctx.tasks() == std::vector<co::DeviceName>{task(1), task(3)});
  c.wait(c.ctx.update(before));
  CHECK(c.ctx.cluster() == before);
}

TEST_CASE("close logs the errors that nobody saw, and the ops that it cuts short", "[close]") {
  const Log log;
  const Gate gate;
  const Cluster c(1, {.log = log.sink()}, {.ops = gate.added_to()});
  const co::Handle seen = c.worker(0).run("Div", number(1), number(0));
  check_error(c.error_of(seen.fetch()), co::Code::invalid_argument);
  const bool tidy = GENERATE(true, false);
  if (!tidy) {
    c.worker(0).run("MatMul", number(1), number(1));
    c.worker(0).run("Hold", number(1));
    eventually([&] { return gate.entered() == 1; });
  }
  c.wait(c.ctx.close());
  CHECK(log.count("close: ") == (tidy ? 0 : 2));
  CHECK(log.count("nobody saw this error: MatMul on " + task(0)) == (tidy ? 0 : 1));
  CHECK(log.count(task(0) + " had not ended 1 of its ops") == (tidy ? 0 : 1));
}

TEST_CASE("a fetch that follows a timeout takes over the transfer", "[cancel]") {
  const Gate gate;
  const Cluster c(1, {.transport = co::Transport::tcp}, {.ops = gate.added_to()});
  constexpr std::size_t bytes = 1U << 20U;
  const co::Handle late = c.worker(0).run("Hold", ramp(bytes));
  for (int tries = 0; tries < 10; ++tries)
    check_error(c.error_of(co::within(1ms, late.fetch())), co::Code::deadline_exceeded);
  Pending<co::Tensor> fetched = c.start(late.fetch());
  c.wait(c.ctx.stats(task(0)));
  gate.open();
  CHECK(fetched.get() == ramp(bytes));
  c.wait(c.ctx.sync());
  CHECK(c.stats(0).sent_bytes == bytes);
  CHECK(c.fetch(late) == ramp(bytes));
}

TEST_CASE("ops leave although their caller then holds the loop's thread", "[progress]") {
  const Gate gate;
  Cluster workers;
  workers.spec.set("worker", 0, workers.add_server({.ops = gate.added_to()}).address());
  gate.open();
  co::sync_wait(issue_and_compute(workers.spec, &gate));
  CHECK(gate.entered() == 7);
}
