// Calls on one device.

#include "calls/farm.hpp"
#include "support/channel_ops.hpp"

namespace {

constexpr co::Procedure<void(int)> push{"push"};
constexpr co::Procedure<std::vector<int>()> pushed{"pushed"};
constexpr co::Procedure<void()> spin{"spin"};

/// `push` takes no lock, and the earlier of two calls takes longer.
co::Registry list_procedures() {
  const auto list = [](const co::Call& call) {
    return call.resource<std::vector<int>>("list", co::Lifetime::server, [] { return std::vector<int>(); });
  };
  return co::Registry()
      .add(push,
           [list](co::Call& call, int n) {
             if (n < 0) throw std::invalid_argument("it is negative");
             if (n % 50 == 0) std::this_thread::sleep_for(2ms);
             list(call)->push_back(n);
           })
      .add(pushed, [list](co::Call& call) { return *list(call); });
}

}  // namespace

TEST_CASE("a call gives its procedure's result") {
  const Farm farm(2, {.ops = procedures::all(), .transport = GENERATE(co::Transport::tcp, co::Transport::automatic)});
  for (const co::Device& device : {farm.worker(0), farm.ctx.local()}) {
    CHECK(farm.wait(device.call(procedures::score, "abc", std::vector{1.5, 2.0})) == 6.5);
    const std::vector<co::Tensor> tensors{ramp(2'000'000), number(3), ramp(0), ramp(5000)};
    CHECK(farm.wait(device.call(procedures::echo, tensors)) == tensors);
    const std::vector<co::Handle> handles{farm.worker(1).run("MatMul", matrix_m(), matrix_m()), device.put(number(1))};
    CHECK(farm.wait(device.call(procedures::echo, handles)) == std::vector{m_times_m(), number(1)});
  }
  farm.await_stats(0, holds_nothing);
  farm.await_stats(1, holds_nothing);
}

TEST_CASE("a call's errors name their cause, and sync reports those that nobody saw") {
  using enum co::Code;
  const Farm farm(1);
  const co::Device worker = farm.worker(0);
  check_error(farm.error_of(worker.call(procedures::square, -1)), invalid_argument, "square on " + task(0), "negative");
  check_error(farm.error_of(worker.call(co::Procedure<int(float)>("square"), 1.F)), invalid_argument, "(f32) -> i32",
              "(i32) -> i32");
  check_error(farm.error_of(worker.call(co::Procedure<int(int)>("sqare"), 1)), not_found, "nearest is 'square'");
  check_error(farm.error_of(worker.call(co::Procedure<void()>("Add"))), invalid_argument, "use run");
  check_error(error_of([&] { worker.run("square", number(1)); }), invalid_argument, "use call");
  check_error(farm.error_of(worker.call(procedures::where, co::Handle())), invalid_argument, "empty handle");
  check_error(farm.error_of(worker.call(procedures::where, worker.run("MatMul", matrix_m(), number(1)))),
              invalid_argument, "MatMul");
  farm.wait(farm.ctx.sync());

  std::ignore = worker.call(procedures::square, -2);
  check_error(farm.error_of(farm.ctx.sync()), invalid_argument, "negative");
  farm.wait(farm.ctx.sync());

  Pending<procedures::Ran> held = farm.start(worker.call(procedures::hold, "a"));
  farm.await_begun("a");
  farm.wait(farm.servers[0].stop());
  check_error(held.error(), unavailable, task(0));
}

TEST_CASE("a deadline and a cancellation reach the kernel") {
  std::atomic<int> began = 0;
  std::atomic<int> ended = 0;
  std::atomic<bool> has_deadline = false;
  co::Registry ops = procedures::all();
  ops.add(spin, [&](co::Call& call) {
    has_deadline = call.time_left().has_value();
    ++began;
    while (!call.stop_requested()) std::this_thread::sleep_for(1ms);
    ++ended;
  });
  const Cluster cluster(1, {}, {.ops = ops, .threads = 1});
  const co::Device worker = cluster.worker(0);

  Pending<> running = cluster.start(worker.call(spin));
  eventually([&] { return began == 1; });
  CHECK_FALSE(has_deadline);
  check_error(cluster.error_of(worker.call({.timeout = 20ms}, spin)), co::Code::deadline_exceeded, "spin", "20 ms");
  running.cancel();
  CHECK(running.error().code() == co::Code::cancelled);
  cluster.await_stats(0, holds_nothing);
  CHECK(began == 1);
  CHECK(ended == 1);

  for (co::Duration limit = 50ms; began == 1; limit *= 2)
    CHECK(cluster.error_of(cluster.ctx.pool().submit({limit}, spin)).code() == co::Code::deadline_exceeded);
  CHECK(has_deadline);
  CHECK(cluster.error_of(worker.call({.timeout = 50ms}, procedures::hold, "never")).code() ==
        co::Code::deadline_exceeded);
  cluster.await_stats(0, holds_nothing);
  CHECK(ended == began);
}

TEST_CASE("ordered calls run in the order of their issue, past one that fails") {
  const Cluster cluster(1, {}, {.ops = list_procedures(), .threads = 4});
  const co::Device actor = cluster.worker(0).ordered("list");
  for (int n = 0; n < 1000; ++n) std::ignore = actor.call(push, n);
  co::Async<> failing = actor.call(push, -1);
  CHECK(cluster.wait(cluster.worker(0).ordered("list").call(pushed)) == numbers_below(1000));
  const co::Error error = cluster.error_of(std::move(failing));
  CHECK(error.code() == co::Code::invalid_argument);
}

TEST_CASE("an ordered call that waits for its turn, or is given up, holds up no other") {
  const Cluster cluster(1, {}, {.ops = with_channel_ops(procedures::all())});
  const co::Device actor = cluster.worker(0).ordered("actor", co::Lifetime::server);
  Pending<procedures::Ran> first = cluster.start(actor.call(procedures::hold, "a"));
  Pending<> synced = cluster.start(cluster.ctx.sync());
  cluster.wait(cluster.ctx.store().get("a/began"));
  const co::Handle never = recv_on(cluster.worker(0), client_task(), "never");
  Pending<int> second = cluster.start(actor.call(procedures::square, 2));
  Pending<procedures::Ran> stuck = cluster.start(actor.call(procedures::where, never));
  Pending<int> last = cluster.start(actor.call(procedures::square, 3));
  cluster.wait(cluster.ctx.store().set("a/go", ""));
  synced.get();
  CHECK(second.get() == 4);
  stuck.cancel();
  CHECK(last.get() == 9);
}

TEST_CASE("two clients take turns at what the server keeps") {
  const Cluster cluster(1, {}, {.ops = list_procedures(), .threads = 4});
  const co::Context other = cluster.wait(co::Context::connect(cluster.spec));
  const std::array actors{cluster.worker(0).ordered("list", co::Lifetime::server),
                          other.device(task(0)).ordered("list", co::Lifetime::server)};
  for (int n = 0; n < 600; ++n) std::ignore = actors[n % 2].call(push, n);
  cluster.wait(other.sync());
  const std::vector<int> all = cluster.wait(actors[0].call(pushed));
  std::array next{0, 1};
  for (const int n : all) next[n % 2] += n == next[n % 2] ? 2 : 0;
  CHECK(all.size() == 600);
  CHECK(next == std::array{600, 601});
}
