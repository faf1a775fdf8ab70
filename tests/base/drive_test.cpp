// `Runtime::drive`.

#include <coterie/base/runtime.hpp>

#include <atomic>
#include <latch>
#include <thread>

#include <asio/bind_executor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <asio/system_executor.hpp>

#include "support/catch.hpp"

namespace {

using namespace std::chrono_literals;

co::Async<std::thread::id> running_thread() { co_return std::this_thread::get_id(); }

co::Async<std::thread::id> thread_after(co::Duration pause) {
  co_await co::sleep(pause);
  co_return std::this_thread::get_id();
}

co::Async<> fail() {
  co_await co::sleep(1ms);
  throw co::Error(co::Code::not_found, "as asked");
}

/// `count` is no atomic: the loop runs on one thread at a time, and each sees what the last one wrote.
co::Async<> increment(int* count, bool sleeps) {
  if (sleeps) co_await co::sleep(50us);
  ++*count;
}

co::Async<> block_on(co::Runtime* runtime, bool drives) {
  drives ? runtime->drive(running_thread()) : runtime->wait(running_thread());
  co_return;
}

co::Async<> sleep_long(std::latch* begun) {
  begun->count_down();
  co_await co::sleep(1h);
}

co::Async<> end_elsewhere(bool throws) {
  co_await asio::post(asio::bind_executor(asio::system_executor(), asio::use_awaitable));
  if (throws) throw co::Error(co::Code::not_found, "as asked");
}

co::Async<> destroy(std::optional<co::Runtime>* runtime) {
  runtime->reset();
  co_await co::sleep(1h);
}

}  // namespace

TEST_CASE("drive runs the body on the calling thread, and wait on the runtime's", "[drive]") {
  co::Runtime runtime;
  const std::thread::id caller = std::this_thread::get_id();
  for (int round = 0; round < 20; ++round) {
    CHECK(runtime.drive(running_thread()) == caller);
    CHECK(runtime.drive(thread_after(round % 4 * 1ms)) == caller);
    if (round % 2 == 0) CHECK(runtime.wait(running_thread()) != caller);
    if (round % 3 == 0) std::this_thread::sleep_for(3ms);
  }
  check_error(error_of([&] { runtime.drive(fail()); }), co::Code::not_found, "as asked");
}

TEST_CASE("the runtime's thread takes over what a driver leaves", "[drive]") {
  co::Runtime runtime;
  std::future<std::thread::id> earlier = runtime.future(thread_after(200ms));
  runtime.drive(running_thread());
  std::future<std::thread::id> later = runtime.future(running_thread());
  CHECK(later.get() != std::this_thread::get_id());
  earlier.get();
}

TEST_CASE("short drives in a row do not starve timers", "[drive]") {
  co::Runtime runtime;
  // Without a turn for timers, only a stall of this thread would let the runtime's thread see one.
  const std::thread::id caller = std::this_thread::get_id();
  bool fired_in_a_drive = false;
  for (int round = 0; round < 50 && !fired_in_a_drive; ++round) {
    std::atomic<bool> fired = false;
    asio::steady_timer timer(runtime.executor(), 2ms);
    timer.async_wait(asio::bind_executor(asio::system_executor(), [&](const std::error_code& /*error*/) {
      fired_in_a_drive = std::this_thread::get_id() == caller;
      fired = true;
    }));
    while (!fired) runtime.drive(running_thread());
  }
  CHECK(fired_in_a_drive);
}

TEST_CASE("what a thread has posted runs before what it then drives", "[drive]") {
  co::Runtime runtime;
  int count = 0;
  for (int round = 0; round < 1000; ++round) {
    int seen = -1;
    asio::post(runtime.executor(), [&] { seen = count; });
    runtime.drive(increment(&count, false));
    REQUIRE(seen == round);
  }
}

TEST_CASE("any number of threads may drive and wait at once", "[drive]") {
  co::Runtime runtime;
  int count = 0;
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&, thread] {
        for (int round = 0; round < 1000; ++round) {
          co::Async<> body = increment(&count, round % 7 == thread);
          thread == 0 ? runtime.wait(std::move(body)) : runtime.drive(std::move(body));
          if (round % 250 == 0) std::this_thread::sleep_for(2ms);
        }
      });
    }
  }
  CHECK(count == 4000);
}

TEST_CASE("blocking on a runtime from its own loop is refused", "[drive]") {
  co::Runtime runtime;
  const bool drives = GENERATE(false, true);
  check_error(error_of([&] { runtime.drive(block_on(&runtime, drives)); }), co::Code::failed_precondition, "co_await");
  check_error(error_of([&] { runtime.wait(block_on(&runtime, drives)); }), co::Code::failed_precondition, "co_await");
}

TEST_CASE("a handler that throws does not end a drive", "[drive]") {
  co::Runtime runtime;
  runtime.drive(running_thread());
  asio::post(runtime.executor(), [] { throw std::runtime_error("the host's"); });
  CHECK(runtime.drive(thread_after(1ms)) == std::this_thread::get_id());
}

TEST_CASE("a drive ends although its body has moved to another thread", "[drive]") {
  co::Runtime runtime;
  for (int round = 0; round < 20; ++round) {
    runtime.drive(end_elsewhere(false));
    CHECK_THROWS_AS(runtime.drive(end_elsewhere(true)), co::Error);
    CHECK(runtime.drive(running_thread()) == std::this_thread::get_id());
  }
}

TEST_CASE("destroying a runtime cancels its drives", "[drive]") {
  std::optional<co::Runtime> runtime(std::in_place);
  SECTION("from another thread") {
    std::latch begun(2);
    const auto drive = [&begun, target = &*runtime] { target->drive(sleep_long(&begun)); };
    std::array drives{std::async(std::launch::async, drive), std::async(std::launch::async, drive)};
    begun.wait();
    runtime.reset();
    for (std::future<void>& ended : drives)
      check_error(error_of([&] { ended.get(); }), co::Code::cancelled, "destroyed");
  }
  SECTION("from the body") {
    check_error(error_of([&] { runtime->drive(destroy(&runtime)); }), co::Code::cancelled, "destroyed");
  }
}
