#include <coterie/base/promise.hpp>

#include <atomic>
#include <map>
#include <random>
#include <stdexcept>

#include <asio/steady_timer.hpp>

#include "base/id_map.hpp"
#include "support/cluster.hpp"

namespace {

template <class T>
co::Async<T> give(T value, co::Duration delay = {}) {
  co_await co::sleep(delay);
  co_return value;
}

template <class Exception>
co::Async<int> throwing(Exception exception) {
  co_await co::sleep(0s);
  throw exception;  // NOLINT(misc-throw-by-value-catch-by-reference)
}

co::Error missing() { return {co::Code::not_found, "missing"}; }
co::Async<> fail(co::Error error) { co_await throwing(error); }

co::Async<> count(std::atomic<int>* counter) {
  co_await co::sleep(1ms);
  ++*counter;
}

co::Async<> for_ever() { return co::sleep(co::Duration::max()); }

co::Async<> on_asio_timer() {
  asio::steady_timer timer(co_await asio::this_coro::executor, 1h);
  co_await timer.async_wait(asio::use_awaitable);
}

co::Async<int> ignore_cancellation() {
  try {
    co_await for_ever();
  } catch (const co::Error&) {
    co_return 7;
  }
  co_return 0;
}

/// Waits for `released` whatever happens, and counts the cancellation signals that arrive meanwhile.
co::Async<> count_signals(co::detail::Future<> released, std::size_t* signals) {
  std::function<void()> on_cancel = [signals] { ++*signals; };
  co_await released.get(std::move(on_cancel));
}

co::Async<int> block_on(co::Runtime* runtime) { co_return runtime->wait(give(1)); }
co::Async<int> nest() { co_return co::sync_wait(give(1)); }

}  // namespace

TEST_CASE("sync_wait gives a value or throws", "[sync_wait]") {
  CHECK(*co::sync_wait(give(std::make_unique<int>(3))) == 3);
  CHECK(co::sync_wait(nest()) == 1);
  check_error(error_of([] { co::sync_wait(fail(missing())); }), co::Code::not_found, "missing");
  CHECK_THROWS_AS(co::sync_wait(throwing(std::domain_error("own"))), std::domain_error);
}

TEST_CASE("sleep takes any duration, and is never short", "[sleep]") {
  const auto start = std::chrono::steady_clock::now();
  co::sync_wait(co::sleep(0.02s));
  CHECK(std::chrono::steady_clock::now() - start >= 20ms);
  co::sync_wait(co::sleep(-1h));
}

TEST_CASE("within ends a wait, and hides neither value nor error", "[within]") {
  const Cluster c;
  CHECK(c.wait(co::within(1h, give(1))) == 1);
  CHECK(c.wait(co::within(std::chrono::system_clock::now() + 1h, give(1))) == 1);
  CHECK(c.wait(co::within(std::chrono::steady_clock::time_point::max(), give(1, 1ms))) == 1);
  CHECK(c.wait(co::within(1ms, ignore_cancellation())) == 7);
  check_error(c.error_of(co::within(1h, fail(missing()))), co::Code::not_found);
  check_error(c.error_of(co::within(1ms, for_ever())), co::Code::deadline_exceeded, "1 ms");
  check_error(c.error_of(co::within(-1s, for_ever())), co::Code::deadline_exceeded);
  check_error(c.error_of(co::within(1ms, on_asio_timer())), co::Code::deadline_exceeded);
  check_error(c.error_of(co::within(1ms, co::within(1h, for_ever()))), co::Code::deadline_exceeded, "1 ms");
  check_error(c.error_of(co::within(1h, co::within(1ms, for_ever()))), co::Code::deadline_exceeded, "1 ms");

  Pending outer = c.start(co::within(1h, for_ever()));
  outer.cancel();
  check_error(outer.error(), co::Code::cancelled);
}

TEST_CASE("all keeps the order of its arguments", "[all]") {
  const auto [a, nothing, b] = co::sync_wait(co::all(give(1, 5ms), co::sleep(0s), give(std::string("two"))));
  CHECK(a == 1);
  CHECK(b == "two");
  std::vector<co::Async<int>> bodies;
  bodies.reserve(3);
  for (int i = 0; i < 3; ++i) bodies.push_back(give(i, (3 - i) * 2ms));
  const std::vector<int> results = co::sync_wait(co::all(std::move(bodies)));
  CHECK(results == std::vector{0, 1, 2});
  co::sync_wait(co::all(std::vector<co::Async<>>()));
}

TEST_CASE("the first error of all cancels the rest, and waits for them", "[all]") {
  std::atomic<int> cleaned = 0;
  const Cluster c;
  check_error(c.error_of(co::all(co::finally(for_ever(), count(&cleaned)), on_asio_timer(), fail(missing()))),
              co::Code::not_found);
  CHECK(cleaned == 1);
  check_error(c.error_of(co::within(1ms, co::all(give(1), for_ever()))), co::Code::deadline_exceeded);
  check_error(c.error_of(co::all(for_ever(), fail({co::Code::cancelled, "of its own"}))), co::Code::cancelled, "own");
}

TEST_CASE("attempt catches all but outer cancellation", "[attempt]") {
  const Cluster c;
  CHECK(*c.wait(co::attempt(give(1))) == 1);
  check_error(c.wait(co::attempt(throwing(missing()))).error(), co::Code::not_found);
  check_error(c.wait(co::attempt(throwing(std::out_of_range("far")))).error(), co::Code::out_of_range, "far");
  check_error(c.wait(co::attempt(co::within(1ms, give(1, 1h)))).error(), co::Code::deadline_exceeded);
  check_error(c.error_of(co::within(1ms, co::attempt(give(1, 1h)))), co::Code::deadline_exceeded);
}

TEST_CASE("finally cleans up after a value, an error and cancellation", "[finally]") {
  std::atomic<int> cleaned = 0;
  const Cluster c;
  CHECK(c.wait(co::finally(give(1), count(&cleaned))) == 1);
  check_error(c.error_of(co::finally(fail(missing()), count(&cleaned))), co::Code::not_found);
  check_error(c.error_of(co::within(1ms, co::finally(on_asio_timer(), count(&cleaned)))), co::Code::deadline_exceeded);
  CHECK(cleaned == 3);
  Pending early = c.start(co::finally(for_ever(), count(&cleaned)));
  early.cancel();
  check_error(early.error(), co::Code::cancelled);
  CHECK(cleaned == 4);

  check_error(c.error_of(co::finally(give(1), fail(missing()))), co::Code::not_found);
  check_error(c.error_of(co::finally(fail(missing()), fail({co::Code::internal, "later"}))), co::Code::not_found);
}

TEST_CASE("a scope joins, cancels and reports its children", "[scope]") {
  std::atomic<int> counter = 0;
  const Cluster c;
  co::Scope scope(c.runtime.executor());
  c.wait(scope.join());
  for (int i = 0; i < 10; ++i) scope.spawn(count(&counter));
  c.wait(scope.join());
  CHECK(counter == 10);

  scope.spawn(co::finally(for_ever(), count(&counter)));
  SECTION("cancel reaches later children too") {
    scope.cancel();
    scope.spawn(on_asio_timer());
    c.wait(scope.join());
  }
  SECTION("the first error cancels the rest") {
    scope.spawn(fail(missing()));
    check_error(c.error_of(scope.join()), co::Code::not_found);
  }
  SECTION("cancelling the join cancels the children") {
    check_error(c.error_of(co::within(1ms, scope.join())), co::Code::deadline_exceeded);
  }
  CHECK(counter == 11);
}

TEST_CASE("a cancelled scope signals each late child once", "[scope]") {
  constexpr std::size_t children = 100;
  std::size_t signals = 0;
  asio::io_context io;
  co::Scope scope(io.get_executor());
  scope.cancel();
  const std::vector<co::detail::Future<>> released(children);
  for (const auto& future : released) {
    scope.spawn(count_signals(future, &signals));
    scope.spawn([]() -> co::Async<> { co_return; }());  // ends before its signal is due
  }
  io.poll();
  CHECK(signals == children);
  for (const auto& future : released) future.promise().set();
  io.run();
}

TEST_CASE("destroying a scope cancels its children", "[scope]") {
  std::atomic<int> counter = 0;
  const co::Runtime runtime;
  co::Scope(runtime.executor()).spawn(co::finally(for_ever(), count(&counter)));
  eventually([&] { return counter == 1; });
}

TEST_CASE("a runtime serves many threads, but not its own", "[runtime]") {
  co::Runtime runtime;
  std::vector<std::future<int>> sums;
  sums.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    sums.push_back(std::async(std::launch::async, [&runtime] {
      int sum = 0;
      for (int i = 1; i <= 100; ++i) sum += runtime.wait(give(i));
      return sum;
    }));
  }
  for (auto& sum : sums) CHECK(sum.get() == 5050);
  check_error(error_of([&] { runtime.wait(fail(missing())); }), co::Code::not_found);
  check_error(error_of([&] { runtime.wait(block_on(&runtime)); }), co::Code::failed_precondition, "co_await");
}

TEST_CASE("an id map agrees with std::map as it grows and shrinks", "[id_map]") {
  const std::uint64_t stride = GENERATE(std::uint64_t{1}, std::uint64_t{1} << 40U);
  std::mt19937_64 random(stride);
  co::detail::IdMap<std::uint64_t> map;
  std::map<std::uint64_t, std::uint64_t> model;
  CHECK_FALSE(map.insert(0, 1));
  for (const unsigned inserts_in_100 : {90U, 1U, 50U}) {
    std::size_t wrong = 0;
    for (std::uint64_t value = 1; value < 20'000; ++value) {
      const std::uint64_t id = (1 + (random() % 3000)) * stride;
      if (random() % 100 < inserts_in_100) {
        wrong += map.insert(id, value) != model.emplace(id, value).second ? 1 : 0;
      } else {
        const auto taken = model.extract(id);
        wrong += map.take(id) != (taken ? taken.mapped() : 0) ? 1 : 0;
      }
      wrong += (map.find(id) != nullptr) != model.contains(id) ? 1 : 0;
    }
    CHECK(wrong == 0);
    std::map<std::uint64_t, std::uint64_t> listed;
    map.for_each([&](std::uint64_t id, std::uint64_t value) { listed[id] = value; });
    CHECK((listed == model));
    CHECK(map.size() == model.size());
    CHECK(map.find(0) == nullptr);
  }
}
