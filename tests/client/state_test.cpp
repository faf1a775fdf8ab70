// Kernels of every signature, resources, variables and mailboxes.

#include <coterie/client/ops.hpp>

#include <atomic>

#include "support/cluster.hpp"
#include "support/gate.hpp"

namespace {

using co::Code;
using co::Lifetime;
using Names = std::vector<std::string>;

co::Async<co::Tensor> await_number(co::Call& call) {
  co_return co_await call.rendezvous().recv(client_task(), "n" + std::to_string(call.attr<int>("n")));
}

co::Async<std::tuple<co::Tensor, co::Tensor>> swap_later(const co::Tensor& a, const co::Tensor& b) {
  co_await co::sleep(1ms);
  co_return std::tuple(b, a);
}

co::Async<co::Tensor> last_later(const std::vector<co::Tensor>& inputs) {
  co_await co::sleep(1ms);
  co_return inputs.back();
}

co::Async<> leave_a_receiver(co::Mailbox mailbox) {
  co::Scope scope(co_await asio::this_coro::executor);
  scope.spawn([](co::Mailbox from) -> co::Async<> { co_await from.recv(); }(mailbox));
  co_await co::sleep(1ms);
}

co::Async<> throw_later() {
  co_await co::sleep(1ms);
  throw std::runtime_error("it went wrong");
}

Lifetime lifetime_of(const co::Call& call) { return static_cast<Lifetime>(call.attr<int>("lifetime")); }
co::Attribute lasting(Lifetime lifetime) { return co::attr("lifetime", static_cast<int>(lifetime)); }

struct Counter {
  std::atomic<int> count{0};
};

co::Registry counting_ops(const std::shared_ptr<std::atomic<int>>& made = std::make_shared<std::atomic<int>>()) {
  co::Registry ops = co::Registry::standard();
  ops.add("Count", [made](co::Call& call) {
    const auto counter = call.resource<Counter>("counter", lifetime_of(call), [&] {
      ++*made;
      std::this_thread::sleep_for(2ms);  // widens the race
      return Counter();
    });
    return number(++counter->count);
  });
  ops.add("Peek",
          [](co::Call& call) { return number(call.find_resource<Counter>("counter", lifetime_of(call))->count); });
  ops.add("Keep", [](co::Call& call, co::Tensor x) { call.set_resource("counter", lifetime_of(call), x); });
  ops.add("Kept", [](co::Call& call) { return *call.find_resource<co::Tensor>("counter", lifetime_of(call)); });
  return ops;
}

static_assert(!co::detail::FittingKernel<int (*)(co::Tensor)>);
static_assert(!co::detail::FittingKernel<void (*)(co::Tensor, co::Call&)>);
static_assert(!co::detail::FittingKernel<void (*)(std::vector<co::Tensor>, co::Tensor)>);
static_assert(!co::detail::FittingKernel<co::Async<int> (*)()>);
static_assert(!co::detail::FittingKernel<decltype([](auto x) { return x; })>);

}  // namespace

TEST_CASE("a kernel may be a coroutine, and take any number of inputs") {
  co::Registry ops;
  ops.add("Swap", swap_later).add("Last", last_later).add("Throw", throw_later);
  ops.add("CountRest",
          [](const co::Tensor&, std::span<const co::Tensor> rest) { return number(static_cast<int>(rest.size())); });
  const Cluster cluster(1, {}, {.ops = ops});
  const co::Device w = cluster.worker(0);

  const auto [first, second] = w.run<2>("Swap", number(1), number(2));
  CHECK(cluster.fetch(first) == number(2));
  CHECK(cluster.fetch(second) == number(1));
  CHECK(cluster.fetch(w.run("Last", std::vector{first, second}, number(7))) == number(7));
  CHECK(cluster.fetch(w.run("CountRest", first)) == number(0));
  CHECK(cluster.fetch(w.run("CountRest", first, second, first)) == number(2));
  check_error(error_of([&] { w.run("CountRest"); }), Code::invalid_argument, "CountRest", "given 0");
  check_error(cluster.error_of(w.run("Throw").ready()), Code::unknown, "Throw", task(0), "it went wrong");
}

TEST_CASE("only a kernel registered as inline runs on the I/O thread") {
  const auto id = [] { return co::Tensor::scalar(std::hash<std::thread::id>()(std::this_thread::get_id())); };
  co::Registry ops;
  ops.add("Inline", id, {.run_inline = true}).add("Plain", id);
  ops.add("Awaiting", []() -> co::Async<co::Tensor> {
    co_await co::sleep(1ms);
    co_return co::Tensor::scalar(std::hash<std::thread::id>()(std::this_thread::get_id()));
  });
  const Cluster cluster(1, {}, {.ops = ops});
  std::promise<co::Tensor> loop_thread;
  asio::post(cluster.runtime.executor(), [&] { loop_thread.set_value(id()); });
  const co::Tensor expected = loop_thread.get_future().get();

  CHECK(cluster.fetch(cluster.worker(0).run("Inline")) == expected);
  CHECK(cluster.fetch(cluster.worker(0).run("Plain")) != expected);
  CHECK(cluster.fetch(cluster.worker(0).run("Awaiting")) != expected);
}

TEST_CASE("a thousand waiting kernels share one compute thread", "[kernel]") {
  co::ServerOptions options{.ops = co::Registry().add("Await", await_number), .threads = 1};
  SECTION("of the pool") {}
  SECTION("of a host that runs each job on the spot") {
    options.compute = [](const co::Job& job) { job(); };
  }
  const Cluster cluster(1, {}, options);
  constexpr int count = 1000;
  std::vector<co::Handle> results;
  results.reserve(count);
  for (int n = 0; n < count; ++n) results.push_back(cluster.worker(0).run("Await", co::attr("n", n)));
  cluster.await_stats(0, [](const co::Stats& stats) { return stats.channels == count; });

  for (int n = count - 1; n >= 0; --n)
    REQUIRE(cluster.ctx.rendezvous().try_send(task(0), "n" + std::to_string(n), number(n)));
  for (int n = 0; n < count; ++n) REQUIRE(cluster.fetch(results[n]) == number(n));
}

TEST_CASE("a coroutine kernel whose job is dropped fails instead of hanging") {
  const Cluster cluster(1, {}, {.ops = co::Registry().add("Throw", throw_later), .compute = [](const co::Job&) {}});
  check_error(cluster.error_of(cluster.worker(0).run("Throw").ready()), Code::cancelled, "Throw", "dropped");
}

TEST_CASE("a coroutine kernel ends whichever of its jobs is dropped") {
  const int dropped = GENERATE(1, 2, 3, 4, 5);
  const auto jobs = std::make_shared<int>();
  const co::Compute compute = [jobs, dropped](const co::Job& job) {
    if (++*jobs != dropped) job();
  };
  co::Registry ops;
  ops.add("Await", [](co::Call& call) { return co::within(patience, await_number(call)); });
  const Cluster cluster(1, {}, {.ops = ops, .compute = compute});
  const co::Handle result = cluster.worker(0).run("Await", co::attr("n", 0));
  cluster.await_stats(
      0, [](const co::Stats& stats) { return stats.channels == 1 || (stats.handles == 1 && stats.pending_ops == 0); });
  cluster.wait(cluster.ctx.rendezvous().send(task(0), "n0", number(1)));
  const co::Result<co::Tensor> ended = cluster.start(result.fetch()).result();
  if (dropped <= 2) REQUIRE_FALSE(ended.has_value());
  CHECK((ended ? *ended == number(1) : ended.error().code() == Code::cancelled));
}

TEST_CASE("racing kernels make a resource once, and share it", "[resources]") {
  const auto made = std::make_shared<std::atomic<int>>();
  const Cluster cluster(1, {}, {.ops = counting_ops(made), .threads = 4});
  for (int i = 0; i < 50; ++i) cluster.worker(0).run("Count", lasting(Lifetime::context));
  cluster.wait(cluster.ctx.sync());
  CHECK(*made == 1);
  CHECK(cluster.fetch(cluster.worker(0).run("Peek", lasting(Lifetime::context))) == number(50));
}

TEST_CASE("resources are keyed by device, lifetime, type and name", "[resources]") {
  const Cluster cluster(1, {}, {.ops = counting_ops(), .cpu_devices = 2});
  const co::Device w = cluster.worker(0);
  cluster.wait(w.run("Count", lasting(Lifetime::context)).ready());

  const co::Device other = cluster.ctx.device(task(0) + "/cpu:1");
  check_error(cluster.error_of(other.run("Peek", lasting(Lifetime::context)).ready()), Code::not_found, "counter",
              "CPU:1");
  check_error(cluster.error_of(w.run("Peek", lasting(Lifetime::server)).ready()), Code::not_found, "server lifetime");
  check_error(cluster.error_of(w.run("Kept", lasting(Lifetime::context)).ready()), Code::not_found, "of that type");
  check_error(cluster.error_of(w.run("Count", lasting(Lifetime::step)).ready()), Code::failed_precondition,
              "Step::device");

  const co::Handle kept = w.run("Keep", matrix_m(), lasting(Lifetime::context));
  CHECK(cluster.fetch(w.run("Kept", lasting(Lifetime::context), co::after(kept))) == matrix_m());
  CHECK(cluster.fetch(w.run("Peek", lasting(Lifetime::context))) == number(1));
}

TEST_CASE("what has the server's lifetime outlives its client, and can be listed and dropped", "[resources]") {
  Cluster cluster(1, {}, {.ops = counting_ops()});
  cluster.worker(0).run("Count", lasting(Lifetime::server));
  cluster.worker(0).run("Count", lasting(Lifetime::context));
  cluster.worker(0).variable("w", number(1), Lifetime::server).add(number(10));
  cluster.worker(0).variable("mine", number(1));
  cluster.wait(cluster.ctx.sync());
  CHECK(cluster.stats(0).resources == 4);
  cluster.wait(cluster.ctx.close());
  CHECK(cluster.stats(0).resources == 2);

  cluster.connect();
  const co::Device w = cluster.worker(0);
  CHECK(cluster.fetch(w.variable("w", Lifetime::server).read()) == number(11));
  CHECK(cluster.fetch(w.variable("w", number(0), Lifetime::server).read()) == number(11));
  check_error(cluster.error_of(w.variable("mine").read().ready()), Code::not_found, "'mine'");
  CHECK(cluster.wait(w.resources(Lifetime::server)) == Names{"counter", "w"});
  CHECK(cluster.wait(w.resources(Lifetime::context)).empty());

  cluster.wait(w.drop_resource("w", Lifetime::server).ready());
  CHECK(cluster.wait(w.resources(Lifetime::server)) == Names{"counter"});
  check_error(cluster.error_of(w.drop_resource("w", Lifetime::server).ready()), Code::not_found, "'w'");
}

TEST_CASE("ops on a variable keep their order, and a value once read never changes", "[variable][placement]") {
  const Gate gate;
  const Cluster cluster(2, {}, {.ops = gate.added_to()});
  const co::Variable v = cluster.worker(0).variable("v", ramp(1 << 20));
  const co::Handle before = v.read();
  v.assign(cluster.worker(1).run("Hold", ramp(1 << 20, 5)));
  const co::Handle assigned = v.read();
  v.add(number(2));
  const co::Handle added = v.read();

  CHECK(cluster.fetch(before) == ramp(1 << 20));
  CHECK(cluster.fetch(cluster.worker(0).variable("other", number(3)).read()) == number(3));
  gate.open();
  CHECK(cluster.fetch(added) == ramp(1 << 20, 7));
  CHECK(cluster.fetch(assigned) == ramp(1 << 20, 5));
  CHECK(cluster.fetch(before) == ramp(1 << 20));
  CHECK(added.device() == cluster.worker(0));
}

TEST_CASE("an op that fails or is cancelled gives up its turn on a variable", "[variable]") {
  const Gate gate;
  const Cluster cluster(2, {}, {.ops = gate.added_to()});
  const co::Device w = cluster.worker(0);
  const co::Variable v = w.variable("v", number(1));

  const co::Step step = cluster.ctx.step();
  const co::Handle cancelled = step.device(w).variable("v").assign(cluster.worker(1).run("Hold", number(100)));
  const co::Handle bad_input = v.assign(w.run("Div", number(1), number(0)));
  const co::Handle bad_shape = v.add(ramp(8));
  const co::Handle bad_dtype = v.assign(matrix_m());
  v.add(number(1));
  const co::Handle result = v.read();
  cluster.await_stats(0, [](const co::Stats& stats) { return stats.steps == 1; });
  step.cancel();

  CHECK(cluster.fetch(result) == number(2));
  check_error(cluster.error_of(cancelled.ready()), Code::cancelled);
  check_error(cluster.error_of(bad_input.ready()), Code::invalid_argument, "Div");
  check_error(cluster.error_of(bad_shape.ready()), Code::invalid_argument, "'v'", "[2]");
  check_error(cluster.error_of(bad_dtype.ready()), Code::invalid_argument, "i32", "f32");
}

TEST_CASE("a variable whose initial value failed says why") {
  const Cluster cluster(1);
  const co::Variable v = cluster.worker(0).variable("v", cluster.worker(0).run("Div", number(1), number(0)));
  check_error(cluster.error_of(v.read().ready()), Code::invalid_argument, "Div");
}

TEST_CASE("clients that share a variable lose none of each other's additions", "[resources]") {
  Cluster cluster(1, {}, {.threads = 2});
  const co::Context first = cluster.ctx;
  cluster.connect();
  constexpr int rounds = 100;
  for (int i = 0; i < rounds; ++i) {
    for (const co::Context& ctx : {first, cluster.ctx}) {
      ctx.device(task(0)).variable("w", ramp(1 << 16), Lifetime::server).add(number(1));
    }
  }
  cluster.wait(co::all(first.sync(), cluster.ctx.sync()));
  CHECK(cluster.fetch(cluster.worker(0).variable("w", Lifetime::server).read()) == ramp(1 << 16, 2 * rounds));
}

TEST_CASE("a mailbox is bounded, and its clients come and go", "[mailbox]") {
  Cluster cluster(1);
  cluster.wait(cluster.worker(0).post("in", number(1)));  // before its reader has named it
  const co::Mailbox mailbox = cluster.servers[0].mailbox("in", co::MailboxCapacity{.messages = 2});
  cluster.wait(cluster.ctx.close());

  cluster.connect();
  CHECK(cluster.wait(cluster.worker(0).try_post("in", ramp(1 << 20))));
  CHECK_FALSE(cluster.wait(cluster.worker(0).try_post("in", number(-1))));
  Pending waiting = cluster.start(cluster.worker(0).post("in", number(3)));
  CHECK(cluster.wait(cluster.worker(0).try_post("elsewhere", number(0))));
  CHECK_FALSE(waiting.done());

  const co::Message first = cluster.wait(mailbox.recv());
  CHECK(first.tensor == number(1));
  CHECK(first.from == cluster.ctx.local().name());
  waiting.get();

  // A post that is still waiting goes with its client.
  Pending abandoned = cluster.start(cluster.worker(0).post("in", number(-2)));
  cluster.await_stats(0, [](const co::Stats& stats) { return stats.pending_ops == 2; });
  cluster.wait(cluster.ctx.close());
  check_error(abandoned.error(), Code::aborted, "closed");

  CHECK(cluster.wait(mailbox.recv()).tensor == ramp(1 << 20));
  CHECK(cluster.wait(mailbox.recv()).tensor == number(3));
  CHECK_FALSE(mailbox.try_recv().has_value());
}

TEST_CASE("a mailbox loses nothing to a timeout, or to its server's stop", "[mailbox]") {
  const Cluster cluster(1);
  const co::Mailbox mailbox = cluster.servers[0].mailbox("in");
  check_error(cluster.error_of(co::within(1ms, mailbox.recv())), Code::deadline_exceeded);
  Pending never = cluster.start(cluster.servers[0].mailbox("silent").recv());
  cluster.wait(cluster.worker(0).post("in", number(1)));
  cluster.wait(cluster.servers[0].stop());

  check_error(never.error(), Code::aborted, "stopped");
  CHECK(cluster.wait(mailbox.recv()).tensor == number(1));
  check_error(cluster.error_of(mailbox.recv()), Code::aborted, "stopped");
}

TEST_CASE("a receiver whose loop has ended takes no message", "[cancel][mailbox]") {
  const Cluster cluster(1);
  const co::Mailbox mailbox = cluster.servers[0].mailbox("in");
  co::sync_wait(leave_a_receiver(mailbox));
  cluster.wait(cluster.worker(0).post("in", number(1)));
  CHECK(mailbox.size() == 1);
}

TEST_CASE("a restarted worker does not keep sync from the others", "[errors][lease]") {
  Cluster cluster(2);
  const co::Handle old = cluster.worker(1).put(number(1));
  cluster.wait(cluster.ctx.sync());
  cluster.wait(cluster.servers[1].stop());
  cluster.wait(cluster.ctx.next_event());
  cluster.add_server({.listen = cluster.servers[1].address()});
  eventually([&] { return cluster.error_of(old.fetch()).code() == Code::aborted; });

  cluster.worker(0).run("Div", number(1), number(0));
  check_error(cluster.error_of(cluster.ctx.sync()), Code::invalid_argument, "Div");
  cluster.wait(cluster.ctx.sync());
}
