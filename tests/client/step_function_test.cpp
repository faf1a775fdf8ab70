// Steps, and traced functions.

#include <coterie/client/ops.hpp>

#include "support/cluster.hpp"
#include "support/gate.hpp"

namespace {

using co::Code;
using co::Handle;
using co::Lifetime;

co::Async<co::Tensor> await_value(co::Call& call) {
  co_return co_await call.rendezvous().recv(call.attr<std::string>("from"), "value");
}

co::Async<> send_value(co::Call& call, co::Tensor x) {
  co_await call.rendezvous().send(call.attr<std::string>("to"), "value", x);
}

co::ServerOptions worker_options(const Gate& gate = {}) {
  co::Registry ops = gate.added_to();
  ops.add("Await", await_value).add("Send", send_value);
  ops.add("StepId", [](const co::Call& call) { return co::Tensor::scalar(call.step_id()); });
  return {.ops = ops, .threads = 2};
}

bool is_clean(const co::Stats& stats) {
  return holds_nothing(stats) && stats.steps + stats.resources + stats.functions == 0;
}

}  // namespace

TEST_CASE("each step has its own id, rendezvous and resources", "[step][channel]") {
  const Cluster cluster(2, {}, worker_options());
  const co::Step a = cluster.ctx.step();
  const co::Step b = cluster.ctx.step();
  CHECK(a.id() != b.id());
  CHECK(cluster.fetch(b.device(task(0)).run("StepId")).item<std::uint64_t>() == b.id());
  CHECK(cluster.fetch(cluster.worker(0).run("StepId")).item<std::uint64_t>() == 0);

  a.device(task(0)).run("Send", number(1), co::attr("to", task(1)));
  b.device(task(0)).run("Send", number(2), co::attr("to", task(1)));
  CHECK(cluster.fetch(b.device(task(1)).run("Await", co::attr("from", task(0)))) == number(2));
  const Handle from_a = a.device(task(1)).run("Await", co::attr("from", task(0)));

  a.device(task(0)).variable("v", number(10), Lifetime::step);
  const co::Variable of_b = b.device(task(0)).variable("v", number(20), Lifetime::step);
  cluster.wait(a.end());
  CHECK(cluster.fetch(of_b.read()) == number(20));
  CHECK(cluster.stats(0).resources == 1);
  CHECK(cluster.fetch(co::ops::add(from_a, from_a)) == number(2));
  check_error(error_of([&] { a.device(task(0)).run("StepId"); }), Code::aborted, "has ended");
}

TEST_CASE("a step ends with its last copy, after its ops, and leaves nothing", "[step]") {
  const Gate gate;
  const Cluster cluster(2, {}, worker_options(gate));
  co::Step step = cluster.ctx.step();
  const co::Step copy = step;  // NOLINT(performance-unnecessary-copy-initialization): copies are counted
  const co::Rendezvous rendezvous = step.rendezvous();
  step.device(task(0)).variable("v", number(1), Lifetime::step);
  step.device(task(0)).run("Send", step.device(task(0)).run("Hold", ramp(1 << 20)), co::attr("to", task(1)));
  cluster.wait(rendezvous.send(task(1), "never received", ramp(1 << 20)));
  Pending waiter = cluster.start(rendezvous.recv(task(1), "never sent"));

  cluster.wait(step.end());
  cluster.wait(step.end());
  CHECK(cluster.fetch(copy.device(task(0)).variable("v", Lifetime::step).read()) == number(1));
  Pending ending = cluster.start(copy.end());
  CHECK(cluster.fetch(cluster.worker(0).run("Neg", number(1))) == number(-1));
  CHECK_FALSE(ending.done());

  gate.open();
  ending.get();
  check_error(waiter.error(), Code::aborted, "has ended");
  check_error(cluster.error_of(rendezvous.send(task(1), "late", number(1))), Code::aborted, "has ended");
  for (const std::size_t server : {0, 1}) cluster.await_stats(server, is_clean);
}

TEST_CASE("steps that are dropped end by themselves", "[step]") {
  const Cluster cluster(2);
  for (int i = 0; i < 200; ++i) cluster.ctx.step().device(task(i % 2)).variable("v", number(i), Lifetime::step);
  cluster.wait(cluster.ctx.sync());
  for (const std::size_t server : {0, 1}) cluster.await_stats(server, is_clean);
}

TEST_CASE("the end of a step does not wait for a lost task", "[step]") {
  const Cluster cluster(2, {}, worker_options());
  const co::Step step = cluster.ctx.step();
  step.device(task(0)).variable("v", number(1), Lifetime::step);
  step.device(task(1)).run("Await", co::attr("from", client_task()));
  Pending ending = cluster.start(step.end());
  cluster.await_stats(1, [](const co::Stats& stats) { return stats.pending_ops == 2; });
  cluster.wait(cluster.servers[1].stop());
  ending.get();
  cluster.await_stats(0, is_clean);
}

TEST_CASE("cancelling a step reaches its running, waiting and queued ops, and no others", "[cancel]") {
  const Gate gate;
  const Cluster cluster(2, {.mode = GENERATE(co::Mode::async, co::Mode::sync)}, worker_options(gate));
  const co::Step step = cluster.ctx.step();
  const co::Device w = step.device(task(0));
  const Handle finished = w.run("Neg", number(1));
  const Handle running = w.run("Hold", number(1));
  const Handle waiting = step.device(task(1)).run("Await", co::attr("from", client_task()));
  const Handle queued = w.run("Hold", running);
  const Handle outside = cluster.worker(1).run("Await", co::attr("from", client_task()));
  eventually([&] { return gate.entered() == 1; });
  Pending receiver = cluster.start(step.rendezvous().recv(task(0), "never"));

  step.cancel();
  const Handle later = w.run("Hold", number(2));
  cluster.wait(cluster.ctx.rendezvous().send(task(1), "value", number(5)));
  for (const Handle& handle : {running, waiting, queued, later})
    check_error(cluster.error_of(handle.ready()), Code::cancelled);
  check_error(receiver.error(), Code::cancelled);
  CHECK(gate.entered() == 1);
  CHECK(gate.left() == 1);
  CHECK(cluster.fetch(finished) == number(-1));
  CHECK(cluster.fetch(outside) == number(5));
  cluster.wait(step.end());
  cluster.wait(cluster.ctx.sync());
}

TEST_CASE("a function spans tasks, is registered once, and takes one message a call", "[function]") {
  const Cluster cluster(3);
  const co::Device w0 = cluster.worker(0), w1 = cluster.worker(1);
  {
    const co::Variable w = cluster.worker(2).variable("w", matrix_m());
    const co::Function layer =
        cluster.ctx.trace("layer", [&](Handle x) { return w1.run("Relu", w0.run("MatMul", x, w.read())); });
    const Handle input = w0.put(matrix_m());
    const Handle out = layer(input);
    CHECK(out.device() == w1);
    CHECK(cluster.fetch(out) == m_times_m());
    CHECK(cluster.fetch(layer(matrix_m())) == m_times_m());

    cluster.wait(cluster.ctx.sync());
    const co::Stats before = cluster.wait(cluster.ctx.stats(task(2)));
    const Handle again = layer(input);
    const co::Stats after = cluster.wait(cluster.ctx.stats(task(2)));
    CHECK(after.batches == before.batches + 1);
    CHECK(after.functions == 1);
    cluster.wait(again.ready());
    w.device().drop_resource("w", Lifetime::context);
  }
  for (const std::size_t server : {0, 1, 2}) cluster.await_stats(server, is_clean);
}

TEST_CASE("functions call functions, overlap, and have any number of outputs", "[function]") {
  const Cluster cluster(2, {.mode = GENERATE(co::Mode::async, co::Mode::sync)});
  const co::Device w0 = cluster.worker(0), w1 = cluster.worker(1);
  const Handle hundred = w1.put(number(100));
  const co::Function inner =
      cluster.ctx.trace("inner", [&](const Handle& x) { return w1.run("Add", w0.run("Mul", x, number(2)), hundred); });
  const co::Function outer = cluster.ctx.trace("outer", [&](auto x, auto y) {
    const Handle sum = w0.run("Add", inner(inner(x)), y);
    return std::tuple(sum, sum, sum.to(w1), y, hundred, w0.put(number(9)));
  });

  std::vector<std::vector<Handle>> calls;
  calls.reserve(50);
  for (int i = 0; i < 50; ++i) calls.push_back(outer.call_all(number(i), w1.put(number(-i))));
  for (int i = 0; i < 50; ++i) {
    const std::array expected{(3 * i) + 300, (3 * i) + 300, (3 * i) + 300, -i, 100, 9};
    for (std::size_t k = 0; k < expected.size(); ++k) REQUIRE(cluster.fetch(calls[i].at(k)) == number(expected[k]));
  }
  CHECK(calls[0][2].device() == w1);
  check_error(error_of([&] { outer(hundred, hundred); }), Code::invalid_argument, "outer", "call<6>");
  check_error(error_of([&] { inner(hundred, hundred); }), Code::invalid_argument, "inner", "takes 1 input");
}

TEST_CASE("a function's caller gets the first error, and its other outputs", "[function]") {
  const Cluster cluster(2);
  const co::Device w0 = cluster.worker(0), w1 = cluster.worker(1);
  const co::Function f = cluster.ctx.trace("f", [&](Handle x) {
    return std::array{w0.run("Neg", w1.run("Neg", w0.run("Div", number(6), x))), w1.run("Neg", x)};
  });
  {
    const auto [failed, fine] = f.call<2>(number(0));
    check_error(cluster.error_of(failed.fetch()), Code::invalid_argument, "Div", task(0));
    CHECK(cluster.fetch(fine) == number(0));
  }
  CHECK(cluster.fetch(f.call<2>(number(3))[0]) == number(2));
  cluster.wait(cluster.ctx.sync());
  for (const std::size_t server : {0, 1}) CHECK(cluster.stats(server).pending_ops == 0);
}

TEST_CASE("a run of standard ops in a function gives what they give one by one", "[function]") {
  const Gate gate;
  const Cluster cluster(1, {}, worker_options(gate));
  const co::Device w = cluster.worker(0);
  const auto body = [&](Handle x, Handle divisor) {
    const Handle early = w.run("Neg", x);
    Handle total = w.run("Add", x, x);
    const Handle shared = total;
    for (int i = 0; i < 100; ++i) total = w.run(i % 2 == 0 ? "Add" : "Sub", total, i % 3 == 0 ? shared : x);
    const auto [values, places] = w.run<2>("TopK", w.run("Div", total, divisor), co::attr("k", 2));
    return std::array{w.run("Add", values, w.run("Cast", places, co::attr("dtype", "i32"))), early};
  };
  const co::Function f = cluster.ctx.trace("f", body);

  // From what runs on the strand, through what turns out too large half-way, to what never would.
  const Handle x = w.put(ramp(GENERATE(64, 16 << 10, 4 << 20), 1));
  const co::Tensor before = cluster.fetch(x);
  const Handle three = w.put(number(3));
  CHECK(cluster.fetch(f.call<2>(x, three)[0]) == cluster.fetch(body(x, three)[0]));
  CHECK(cluster.fetch(x) == before);

  const auto [failed, early] = f.call<2>(x, w.run("Hold", number(0)));
  CHECK(cluster.fetch(early) == cluster.fetch(w.run("Neg", x)));
  gate.open();
  const co::Error error = cluster.error_of(failed.fetch());
  CHECK(error.op() == "Div");
  CHECK(error.task() == task(0));
}

TEST_CASE("a variable's turns are reserved in the order of the calls, whichever task feeds them", "[variable]") {
  const Gate gate;
  const Cluster cluster(3, {}, worker_options(gate));
  const co::Variable v = cluster.worker(2).variable("v", number(1));
  const auto update_on = [&](int index, const char* op, int operand) {
    return cluster.ctx.trace(op, [&] {
      const Handle value = index == 0 ? cluster.worker(0).run("Hold", v.read()) : v.read();
      v.assign(cluster.worker(index).run(op, value, number(operand)));
    });
  };
  const co::Function slow_add = update_on(0, "Add", 4), quick_mul = update_on(1, "Mul", 10);
  const Handle first = slow_add();
  quick_mul();
  slow_add();
  const Handle result = v.read();
  eventually([&] { return gate.entered() == 1; });
  gate.open();
  cluster.wait(first.ready());
  CHECK(cluster.fetch(result) == number(54));
}

TEST_CASE("functions run on tasks that join or are replaced", "[update]") {
  Cluster cluster(1);
  const co::Device w0 = cluster.worker(0);
  const co::Function follows = cluster.ctx.trace("follows", [](Handle x) { return co::ops::matmul(x, x); });
  const co::Function fixed = cluster.ctx.trace("fixed", [&](Handle x) { return w0.run("MatMul", x, matrix_m()); });
  CHECK(cluster.fetch(follows(w0.put(matrix_m()))) == m_times_m());
  CHECK(cluster.fetch(fixed(matrix_m())) == m_times_m());

  cluster.spec.set("worker", 0, cluster.add_server().address());
  cluster.spec.set("worker", 1, cluster.add_server().address());
  cluster.wait(cluster.ctx.update(cluster.spec));
  const Handle on_new = follows(cluster.worker(1).put(matrix_m()));
  CHECK(on_new.device() == cluster.worker(1));
  CHECK(cluster.fetch(on_new) == m_times_m());
  CHECK(cluster.fetch(fixed(matrix_m())) == m_times_m());
}

TEST_CASE("a call in a step is cancelled with it", "[cancel][function]") {
  const Cluster cluster(2, {}, worker_options());
  const co::Function f = cluster.ctx.trace("f", [&] {
    return cluster.worker(1).run("Neg", cluster.worker(0).run("Await", co::attr("from", client_task())));
  });
  const co::Step a = cluster.ctx.step(), b = cluster.ctx.step();
  const Handle in_a = f.in(a)(), in_b = f.in(b)();
  cluster.await_stats(0, [](const co::Stats& stats) { return stats.steps == 2; });
  a.cancel();
  cluster.wait(b.rendezvous().send(task(0), "value", number(4)));
  check_error(cluster.error_of(in_a.fetch()), Code::cancelled);
  CHECK(cluster.fetch(in_b) == number(-4));
  cluster.wait(b.end());
  check_error(error_of([&] { f.in(b)(); }), Code::aborted, "has ended");
}

TEST_CASE("misusing a trace is a clear error") {
  const Cluster cluster(2, {.placement = co::Placement::strict});
  const co::Device w0 = cluster.worker(0), w1 = cluster.worker(1);
  Handle escaped;
  const co::Function f = cluster.ctx.trace("leaky", [&](Handle x) { return escaped = w0.run("Neg", x); });
  check_error(error_of([&] { w0.run("Neg", escaped); }), Code::failed_precondition, "leaky", "outside its trace");
  check_error(error_of([&] { f(escaped); }), Code::failed_precondition, "leaky");
  check_error(cluster.error_of(escaped.fetch()), Code::failed_precondition, "leaky");
  check_error(error_of([&] { cluster.ctx.trace("g", [&] { return w0.run("Neg", escaped); }); }),
              Code::failed_precondition, "leaky");
  check_error(error_of([&] { cluster.ctx.trace("g", [](Handle x) { (void)x.fetch(); }); }), Code::failed_precondition,
              "inside a trace");
  check_error(error_of([&] { cluster.ctx.trace("g", [&](Handle x) { return w0.run("Nag", x); }); }), Code::not_found,
              "Neg");
  check_error(error_of([&] { f(w1.put(number(1))); }), Code::invalid_argument, "input 0", "task:1", "task:0");

  // A trace that threw has ended, and another thread's calls are never part of one.
  Handle real;
  cluster.ctx.trace("h", [&](Handle x) {
    std::thread([&] { real = f(number(3)); }).join();
    return x;
  });
  CHECK(cluster.fetch(real) == number(-3));
}
