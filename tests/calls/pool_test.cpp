#include <set>

#include "calls/farm.hpp"

using procedures::Ran;

TEST_CASE("map gives results in order, and stops at the first error") {
  const Farm farm(3);
  const co::Pool pool = farm.ctx.pool("/job:worker");
  const std::vector<int> squares = farm.wait(pool.map(procedures::square, numbers_below(600)));
  CHECK(std::ranges::equal(squares, numbers_below(600), {}, {}, [](int n) { return n * n; }));
  const std::vector<std::string> names{"a", "bb"};
  const std::vector<std::vector<double>> lists{{1}, {2, 3}};
  CHECK(farm.wait(pool.map(procedures::score, names, lists)) == std::vector{2.0, 7.0});
  CHECK(farm.wait(pool.map(procedures::square, std::vector<int>())).empty());
  check_error(error_of([&] { std::ignore = pool.map(procedures::score, names, std::vector<std::vector<double>>(3)); }),
              co::Code::invalid_argument, "differ in length");

  check_error(farm.error_of(pool.map(procedures::square, std::array{1, -1, 2})), co::Code::invalid_argument, "item 1",
              "negative");
  farm.wait(pool.join());
  CHECK(pool.stats().submitted == 605);
  CHECK(pool.stats().retried == 0);
  farm.wait(farm.ctx.sync());
}

TEST_CASE("short calls pass a long one, even those that were sent to its worker") {
  std::atomic<bool> go = false;
  constexpr co::Procedure<void()> block{"block"};
  co::Registry ops = procedures::all();
  ops.add(block, [&](co::Call& call) {
    while (!go && !call.stop_requested()) std::this_thread::sleep_for(1ms);
  });
  const Cluster cluster(2, {}, {.ops = ops, .threads = 1});
  const co::Pool pool = cluster.ctx.pool();
  cluster.wait(pool.map(procedures::square, numbers_below(600)));  // which opens the windows
  Pending<> blocked = cluster.start(pool.submit(block));
  CHECK(cluster.wait(pool.map(procedures::square, numbers_below(600))).back() == 599 * 599);
  CHECK_FALSE(blocked.done());
  go = true;
  blocked.get();
  CHECK(pool.stats().retried == 0);
}

TEST_CASE("results come as they complete, and any takes the first success") {
  const Farm farm(3);
  const co::Pool pool = farm.ctx.pool();
  co::Completions<Ran> results;
  for (const char* key : {"a", "b", "c"}) results.add(pool.submit(procedures::hold, key));
  for (const auto& [key, index] : {std::pair("c", 2U), std::pair("a", 0U), std::pair("b", 1U)}) {
    CHECK(farm.error_of(co::within(5ms, results.next())).code() == co::Code::deadline_exceeded);
    farm.release(key);
    CHECK(farm.wait(results.next()).value_or(decltype(results)::Item{9, Ran()}).index == index);
  }
  CHECK_FALSE(farm.wait(results.next()));

  const co::CallOptions hurried{.timeout = 1ms};
  CHECK(farm.wait(co::any(pool.submit(procedures::hold, "x"), pool.submit(hurried, procedures::hold, "y"),
                          pool.submit(procedures::hold, "a")))
            .index == 2);
  farm.wait(pool.join());
  for (const std::size_t worker : {0U, 1U, 2U}) farm.await_stats(worker, holds_nothing);
  check_error(farm.error_of(co::any(pool.submit(procedures::square, -1), pool.submit(procedures::square, -2))),
              co::Code::invalid_argument, "negative");
}

TEST_CASE("a call goes to the worker that holds its handles, unless that is busy") {
  const Farm farm(3);
  const co::Pool pool = farm.ctx.pool();
  for (const int holder : {2, 0, 1, 2}) {
    const co::Handle x = farm.worker(holder).put(matrix_m());
    CHECK(farm.wait(pool.submit(procedures::where, x)).device.starts_with(task(holder)));
  }
  const co::Pool narrow = farm.ctx.pool({}, {.in_flight = 1});
  const co::Handle stuck = farm.worker(1).put(matrix_m());
  std::vector<Pending<Ran>> held;
  for (const char* key : {"a", "b", "c"}) held.push_back(farm.start(narrow.submit(procedures::hold, key)));
  farm.await_begun("c");
  Pending<Ran> late = farm.start(narrow.submit(procedures::where, stuck));
  farm.release("a");
  const std::string freed = held[0].get().device;
  CHECK(late.get().device == freed);
}

TEST_CASE("a pool bounds what is in flight, and throttles its producer") {
  const Farm farm(2);
  const co::Pool pool = farm.ctx.pool({}, {.in_flight = 3});
  for (int i = 0; i < 20; ++i) std::ignore = pool.submit(procedures::hold, "a");
  farm.await_begun("a", 6);
  Pending<> throttled = farm.start(pool.throttle(19));
  farm.wait(pool.throttle(20));
  farm.wait(co::sleep(30ms));
  CHECK(farm.counter("a/began") == 6);
  CHECK_FALSE(throttled.done());
  farm.release("a");
  throttled.get();
  farm.wait(pool.join());
  CHECK(pool.stats().succeeded == 20);
}

TEST_CASE("a call whose worker is lost runs again, under the same id, unless retries is zero") {
  const int retries = GENERATE(0, 1);
  const Farm farm(1);
  const co::Pool pool = farm.ctx.pool({}, {.retries = retries});
  const std::uint64_t id_before = farm.wait(pool.submit(procedures::where, number(0))).id;
  Pending<Ran> call = farm.start(pool.submit(procedures::hold, "a"));
  farm.await_begun("a");
  const co::Server spare = farm.wait(co::Server::start(Farm::worker_options()));
  CHECK(farm.wait(farm.ctx.add("worker", spare.address())) == co::DeviceName(task(1)));
  farm.wait(farm.servers[0].stop());
  if (retries == 0) return check_error(call.error(), co::Code::unavailable, "hold('a')", "retries is 0", task(0));

  farm.await_begun("a", 2);
  farm.release("a");
  const Ran ran = call.get();
  CHECK(ran.attempt == 2);
  CHECK(ran.id == id_before + 1);
  CHECK(pool.stats().retried == 1);
  farm.wait(farm.ctx.sync());
}

TEST_CASE("long calls that were lost together run side by side again") {
  const Farm farm(4);
  const co::Pool pool = farm.ctx.pool({}, {.in_flight = 20});
  for (int i = 0; i < 40; ++i) std::ignore = pool.submit(procedures::hold, "a");
  farm.await_begun("a", 40);
  farm.wait(farm.servers[0].stop());
  farm.await_begun("a", 50);
  CHECK(farm.wait(pool.submit(procedures::square, 3)) == 9);
  farm.release("a");
  farm.wait(pool.join());
  CHECK(pool.stats().failed == 0);
}

TEST_CASE("sync reports the failed op behind a call that nobody awaits") {
  const Farm farm(1);
  const co::Pool pool = farm.ctx.pool();
  std::ignore = pool.submit(procedures::where, farm.worker(0).run("MatMul", matrix_m(), number(1)));
  farm.wait(pool.join());
  check_error(farm.error_of(farm.ctx.sync()), co::Code::invalid_argument, "MatMul");
}

TEST_CASE("calls wait for a worker, but not for ever, nor past their context") {
  const Farm farm(1);
  const co::Pool hurried = farm.ctx.pool("/job:late", {.worker_timeout = 20ms});
  check_error(farm.error_of(hurried.submit(procedures::square, 1)), co::Code::unavailable, "/job:late",
              "worker_timeout");

  const co::Pool patient = farm.ctx.pool("/job:late");
  Pending<int> waiting = farm.start(patient.submit(procedures::square, 3));
  const co::Server late = farm.wait(co::Server::start(Farm::worker_options()));
  farm.wait(farm.ctx.add("late", 5, late.address()));
  CHECK(waiting.get() == 9);

  farm.wait(farm.ctx.remove("/job:late"));
  waiting = farm.start(patient.submit(procedures::square, 3));
  farm.wait(farm.ctx.close());
  CHECK(waiting.error().code() == co::Code::aborted);
  CHECK(farm.error_of(patient.submit(procedures::square, 3)).code() == co::Code::aborted);
}

TEST_CASE("threads share a pool") {
  const Farm farm(2);
  const co::Pool pool = farm.ctx.pool();
  std::vector<std::future<int>> lasts;
  lasts.reserve(4);
  for (int i = 0; i < 4; ++i)
    lasts.push_back(std::async(std::launch::async,
                               [&] { return co::sync_wait(pool.map(procedures::square, numbers_below(500))).back(); }));
  for (std::future<int>& last : lasts) CHECK(last.get() == 499 * 499);
  CHECK(pool.stats().succeeded == 2000);
}
