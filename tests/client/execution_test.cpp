#include <atomic>
#include <stdexcept>

#include "support/cluster.hpp"
#include "support/gate.hpp"

TEST_CASE("M times M runs on a worker, in both modes", "[ops]") {
  const Cluster c(3, {.mode = GENERATE(co::Mode::async, co::Mode::sync)});
  CHECK(c.fetch(c.worker(0).run("MatMul", matrix_m(), matrix_m())) == m_times_m());

  const co::Handle here = c.ctx.local().put(matrix_m());
  const co::Handle there = c.worker(2).put(matrix_m());
  for (int use = 0; use < 5; ++use) CHECK(c.fetch(c.worker(1).run("MatMul", here, there)) == m_times_m());

  const std::size_t once = matrix_m().size_bytes();
  CHECK(c.stats(2).sent_bytes == once);
  CHECK(c.stats(1).received_bytes == 2 * once);
  CHECK(c.wait(c.ctx.stats(client_task())).received_bytes == 6 * once);  // the products alone
  CHECK(c.fetch(c.ctx.local().run("MatMul", here, there)) == m_times_m());
}

TEST_CASE("ops take ranges, attributes and several outputs", "[ops]") {
  const Cluster c(2);
  const std::vector parts{c.worker(0).put(ramp(8)), c.worker(1).put(ramp(8, 2)), c.ctx.local().put(ramp(8, 4))};
  const co::Handle whole = c.worker(1).run("Concat", parts, co::attr("axis", 0));
  CHECK(c.fetch(whole) == ramp(24));
  const auto [best, where] = c.worker(0).run<2>("TopK", whole, co::attr("k", 1));
  CHECK(c.fetch(best).item<int>() == 5);
  CHECK(c.fetch(where.to(c.worker(1))).size() == 1);
  CHECK(best.device() == c.worker(0));
  CHECK(c.worker(0).run_all("TopK", whole, co::attr("k", 1)).size() == 2);
}

TEST_CASE("strict placement refuses a silent copy", "[placement]") {
  const Cluster c(3, {.placement = co::Placement::strict});
  const co::Handle a = c.worker(1).put(matrix_m());
  const co::Handle b = c.worker(2).put(matrix_m());
  check_error(error_of([&] { c.worker(1).run("MatMul", a, b); }), co::Code::invalid_argument, "input 1",
              task(1) + "/device:CPU:0", task(2) + "/device:CPU:0");
  CHECK(c.fetch(c.worker(1).run("MatMul", a, b.to(c.worker(1)))) == m_times_m());
}

TEST_CASE("placements and silent copies can be logged", "[placement]") {
  const Log log;
  const bool logged = GENERATE(true, false);
  const Cluster c(2, {.log_placement = logged, .log = log.sink()});
  const co::Handle x = c.worker(0).put(matrix_m());
  c.worker(1).run("MatMul", x, x);
  CHECK(log.count("running MatMul on " + task(1)) == (logged ? 1U : 0U));
  CHECK(log.count("from " + task(0) + "/device:CPU:0 to " + task(1)) == (logged ? 1U : 0U));
}

TEST_CASE("a wrong call throws at once and harms nothing", "[errors]") {
  const Cluster c(2, {.ops = {}}, {.cpu_devices = 2});
  const co::Device w = c.worker(0);
  const co::Handle x = w.put(matrix_m());
  check_error(error_of([&] { w.run("matmull", x, x); }), co::Code::not_found, "matmull", "'MatMul'", task(0));
  check_error(error_of([&] { w.run("MatMul", x); }), co::Code::invalid_argument, "MatMul", "2 inputs");
  check_error(error_of([&] { w.run("TopK", x); }), co::Code::invalid_argument, "run<2>");
  check_error(error_of([&] { w.run("Add", matrix_m(), co::Handle()); }), co::Code::invalid_argument, "input 1");
  check_error(error_of([&] { w.put({}); }), co::Code::invalid_argument);
  check_error(error_of([&] { c.ctx.device(task(10)); }), co::Code::not_found, "task:10");
  check_error(error_of([&] { c.ctx.device(task(0) + "/cpu:2"); }), co::Code::not_found);
  check_error(error_of([&] { c.ctx.device("/job:worker"); }), co::Code::invalid_argument);
  check_error(error_of([&] { c.ctx.local().run("MatMul", x, x); }), co::Code::not_found);

  CHECK(w.name().str() == task(0) + "/device:CPU:0");
  CHECK(c.ctx.device("/task:1") == c.ctx.device(task(1) + "/cpu:0"));
  c.wait(c.ctx.sync());
  CHECK(c.stats(0).handles == 1);
  CHECK(c.fetch(c.ctx.device(task(0) + "/cpu:1").run("MatMul", x, x)) == m_times_m());
}

TEST_CASE("empty objects say so", "[errors]") {
  const Cluster c;
  check_error(error_of([] { co::Context().local(); }), co::Code::failed_precondition);
  check_error(error_of([] { co::Device().put(number(1)); }), co::Code::failed_precondition);
  check_error(c.error_of(co::Context().sync()), co::Code::failed_precondition);
  check_error(c.error_of(co::Context().close()), co::Code::failed_precondition);
  check_error(c.error_of(co::Handle().fetch()), co::Code::failed_precondition);
  check_error(c.error_of(co::Server().stop()), co::Code::failed_precondition);
  check_error(c.error_of(co::Rendezvous().recv_any("x")), co::Code::failed_precondition);
}

TEST_CASE("a chain is issued behind an op that waits, which holds up no other", "[ops]") {
  const Gate gate;
  const Cluster c(2, {}, {.ops = gate.added_to()});
  const co::Device w = c.worker(0);
  const co::Handle one = w.put(number(1));
  co::Handle sum = w.run("Hold", number(0));
  for (int i = 0; i < 10'000; ++i) sum = w.run("Add", sum, one);
  Pending total = c.start(sum.to(c.worker(1)).fetch());
  Pending ordered = c.start(c.worker(1).run("Neg", one, co::after(sum)).fetch());

  c.await_stats(0, [](const co::Stats& stats) { return stats.pending_ops > 10'000; });
  CHECK(c.fetch(w.run("Add", one, one).to(c.worker(1))) == number(2));
  CHECK_FALSE(ordered.done());
  gate.open();
  CHECK(total.get() == number(10'000));
  CHECK(ordered.get() == number(-1));
}

TEST_CASE("in sync mode an op starts only when the one before it has ended", "[ops]") {
  const Gate gate;
  const Cluster c(2, {.mode = co::Mode::sync}, {.ops = gate.added_to(), .threads = 2});
  c.worker(0).run("Hold", number(0));
  const co::Handle second = c.worker(1).run("Hold", number(1));
  eventually([&] { return gate.entered() == 1; });
  check_error(c.error_of(co::within(50ms, second.ready())), co::Code::deadline_exceeded);
  CHECK(gate.entered() == 1);
  gate.open();
  CHECK(c.fetch(second) == number(1));
}

TEST_CASE("an op runs even if its handle is dropped", "[ops]") {
  const auto runs = std::make_shared<std::atomic<int>>();
  co::Registry ops;
  ops.add("Count", [runs] { ++*runs; });
  const Cluster c(1, {}, {.ops = ops});
  for (int i = 0; i < 100; ++i) c.worker(0).run("Count");
  c.wait(c.ctx.sync());
  CHECK(*runs == 100);
}

TEST_CASE("an error reaches only what depends on it", "[errors]") {
  const Cluster c(2, {.mode = GENERATE(co::Mode::async, co::Mode::sync)});
  const co::Handle m = c.worker(0).put(matrix_m());
  std::vector<co::Handle> results;
  for (int i = 0; i < 100; ++i) {
    const co::Device w = c.worker(i % 2);
    if (i == 2) {
      results.push_back(w.run("MatMul", m, co::Tensor::zeros(co::DType::f32, {3, 2})));
    } else if (i % 3 == 2) {
      results.push_back(i < 50 ? w.run("Neg", results[i - 3]) : w.run("Neg", m, co::after(results[i - 3])));
    } else {
      results.push_back(w.run("MatMul", m, m));
    }
  }
  for (int i = 99; i >= 0; --i) {
    if (i % 3 != 2) {
      CHECK(c.fetch(results[i]) == m_times_m());
      continue;
    }
    const co::Error error = c.error_of(results[i].fetch());
    check_error(error, co::Code::invalid_argument, "[2,2]", "[3,2]");
    CHECK(error.op() == "MatMul");
    CHECK(error.task() == task(0));
  }
  c.wait(c.ctx.sync());
}

TEST_CASE("sync reports each unseen error once", "[errors]") {
  const Cluster c(2);
  c.worker(0).run("Neg", c.worker(1).run("Div", number(1), number(0)));
  c.worker(0).run("Add", ramp(8), ramp(12));
  check_error(c.error_of(c.ctx.sync()), co::Code::invalid_argument, "Div", task(1), "division by zero");
  check_error(c.error_of(c.ctx.sync()), co::Code::invalid_argument, "Add", task(0));
  c.wait(c.ctx.sync());
}

TEST_CASE("whatever a kernel throws is its op's error", "[errors]") {
  co::Registry ops = co::Registry::standard();
  ops.add("Own", [] { throw co::Error(co::Code::permission_denied, "not you"); });
  ops.add("Standard", [] { throw std::runtime_error("went wrong"); });
  ops.add("Memory", [] { throw std::bad_alloc(); });
  ops.add("Odd", [] { throw 7; });
  ops.add("Nothing", [] { return co::Tensor(); });
  ops.add("Wordy", [] { throw std::runtime_error(std::string(16U << 20U, 'x')); });
  const Cluster c(1, {}, {.ops = ops});
  const co::Device w = c.worker(0);
  check_error(c.error_of(w.run("Own").ready()), co::Code::permission_denied, "Own on " + task(0) + ": not you");
  check_error(c.error_of(w.run("Standard").ready()), co::Code::unknown, "went wrong");
  check_error(c.error_of(w.run("Memory").ready()), co::Code::resource_exhausted);
  check_error(c.error_of(w.run("Odd").ready()), co::Code::unknown);
  CHECK(c.error_of(w.run("Nothing").fetch()).op() == "Nothing");
  CHECK(c.error_of(w.run("Wordy").ready()).op() == "Wordy");
  CHECK(c.error_of(w.run("Gather", ramp(8), ramp(4, 2)).fetch()).op() == "Gather");
  CHECK(c.fetch(w.run("MatMul", matrix_m(), matrix_m())) == m_times_m());
}

TEST_CASE("dropping the last handle frees the tensor and its silent copies", "[handles]") {
  const Cluster c(2);
  co::Handle x = c.worker(0).put(ramp(1U << 20U));
  co::Handle copy = x;
  c.wait(c.worker(1).run("Neg", x).ready());
  x = {};
  CHECK(c.wait(c.ctx.stats(task(0))).bytes == 1U << 20U);
  CHECK(c.wait(c.ctx.stats(task(1))).handles == 1);
  copy = {};
  for (const std::size_t server : {0, 1}) {
    c.await_stats(server, [](const co::Stats& stats) { return holds_nothing(stats) && stats.allocated_bytes == 0; });
  }
}

TEST_CASE("after 100,000 rounds nothing is held", "[handles]") {
  const Cluster c(2);
  const std::array workers{c.worker(0), c.worker(1)};
  {
    const co::Handle x = workers[0].put(number(1));
    for (int round = 0; round < 100'000; ++round) {
      const co::Handle y = workers[round % 100 == 0 ? 1 : 0].run("Identity", x);
      if (round % 1000 == 0) CHECK(c.fetch(y.to(workers[1])) == number(1));
    }
  }
  for (const std::string& name : {task(0), task(1), client_task()}) {
    c.await_stats(name, [](const co::Stats& stats) { return holds_nothing(stats) && stats.allocated_bytes == 0; });
  }
}

TEST_CASE("a cancelled wait leaves its op and its link alone", "[cancel]") {
  const Gate gate;
  const Cluster c(1, {}, {.ops = gate.added_to()});
  const co::Handle held = c.worker(0).run("Hold", ramp(1U << 20U));
  check_error(c.error_of(co::within(10ms, held.fetch())), co::Code::deadline_exceeded);
  check_error(c.error_of(co::within(10ms, held.ready())), co::Code::deadline_exceeded);
  check_error(c.error_of(co::within(10ms, c.ctx.sync())), co::Code::deadline_exceeded);
  check_error(c.error_of(co::within(10ms, c.ctx.next_event())), co::Code::deadline_exceeded);
  Pending fetch = c.start(held.fetch());
  fetch.cancel();
  check_error(fetch.error(), co::Code::cancelled);

  CHECK(c.fetch(c.worker(0).run("Neg", number(1))) == number(-1));
  gate.open();
  CHECK(c.fetch(held) == ramp(1U << 20U));
  c.await_stats(client_task(), holds_nothing);
}

TEST_CASE("an error that only a cancelled wait was sent is still unseen", "[errors][cancel]") {
  const Gate gate;
  const Cluster c(1, {}, {.ops = gate.added_to()});
  const co::Handle bad = c.worker(0).run("Div", c.worker(0).run("Hold", number(1)), number(0));
  check_error(c.error_of(co::within(10ms, bad.fetch())), co::Code::deadline_exceeded);
  gate.open();
  check_error(c.error_of(c.ctx.sync()), co::Code::invalid_argument, "Div");
}

TEST_CASE("throttle holds a producer back, and the hard limit refuses it", "[budget]") {
  const Gate gate;
  const bool by_bytes = GENERATE(false, true);
  const co::Limits limits = by_bytes ? co::Limits{.throttle_bytes = 1U << 20U, .pending_bytes = 4U << 20U}
                                     : co::Limits{.throttle_ops = 16, .pending_ops = 64};
  const Cluster c(1, {.limits = limits}, {.ops = gate.added_to()});
  const co::Device w = c.worker(0);
  const co::Handle held = w.run("Hold", number(0));
  c.wait(c.ctx.throttle());
  const co::Error full = error_of([&] {
    for (int i = 0; i < 1000; ++i) w.run("Identity", ramp(by_bytes ? 64U << 10U : 4), co::after(held));
  });
  check_error(full, co::Code::resource_exhausted, task(0), by_bytes ? "pending_bytes" : "pending_ops");
  check_error(c.error_of(co::within(50ms, c.ctx.throttle())), co::Code::deadline_exceeded);

  Pending room = c.start(c.ctx.throttle());
  gate.open();
  room.get();
  for (int i = 0; i < 300; ++i) {
    c.wait(c.ctx.throttle());
    w.run("Identity", ramp(64U << 10U));
  }
  c.wait(c.ctx.sync());
}

TEST_CASE("past its memory budget a worker refuses, and serves the next call", "[budget]") {
  const Cluster c(2, {}, {.max_memory = 1U << 20U});
  const co::Device w = c.worker(0);
  check_error(c.error_of(w.put(ramp(2U << 20U)).ready()), co::Code::resource_exhausted, task(0));
  check_error(c.error_of(w.run("Fill", co::attr("shape", {1 << 20}), co::attr("value", 1.0)).ready()),
              co::Code::resource_exhausted, "Fill", task(0));

  const co::Handle far = c.worker(1).put(ramp(600U << 10U));
  co::Handle ballast = w.put(ramp(600U << 10U));
  c.wait(ballast.ready());
  check_error(c.error_of(w.run("Max", far).fetch()), co::Code::resource_exhausted, task(0));
  ballast = {};
  c.await_stats(0, [](const co::Stats& stats) { return stats.allocated_bytes == 0; });
  CHECK(c.fetch(w.run("Max", far)) == number((150 << 10) - 1));
}
