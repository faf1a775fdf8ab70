// Coterie in someone else's scheduler: futures, awaiters, callbacks, and what jobs tell.

#include <coterie/base/callback.hpp>
#include <coterie/client/step.hpp>

#include <atomic>
#include <coroutine>
#include <set>
#include <stop_token>

#include "support/cluster.hpp"

namespace {

/// A coroutine type that knows nothing of Asio. The test owns its frame.
struct Foreign {
  struct promise_type {
    Foreign get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
    std::suspend_never initial_suspend() noexcept { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }
  };

  Foreign(std::coroutine_handle<> started) : frame(started) {}
  Foreign(Foreign&& other) noexcept : frame(std::exchange(other.frame, nullptr)) {}
  Foreign& operator=(Foreign&&) = delete;
  ~Foreign() {
    if (frame) frame.destroy();
  }

  std::coroutine_handle<> frame;
};

Foreign await_into(co::Awaiter<int> awaiter, co::Result<int>* result, int times = 1) {
  try {
    for (int i = 0; i < times; ++i) *result = co_await awaiter;
  } catch (const co::Error& error) {
    *result = error;
  }
}

/// A scheduler whose only thread is the test's.
class Turnstile {
 public:
  co::Resume resume() {
    return [this](std::coroutine_handle<> waiter) {
      ++calls;
      waiter_ = waiter.address();
    };
  }
  void run_one() {
    eventually([this] { return waiter_ != nullptr; });
    std::coroutine_handle<>::from_address(waiter_.exchange(nullptr)).resume();
  }

  std::atomic<int> calls{0};

 private:
  std::atomic<void*> waiter_{nullptr};
};

struct Progress {
  std::atomic<bool> begun{false};
  std::atomic<bool> ended{false};
};

co::Async<int> give(int value) { co_return value; }

co::Async<std::unique_ptr<int>> give_pointer() { co_return std::make_unique<int>(5); }

co::Async<int> throw_not_found() {
  throw co::Error(co::Code::not_found, "nothing here");
  co_return 0;
}

co::Async<int> wait_for_ever(Progress* progress) {
  const std::shared_ptr<Progress> on_exit(progress, [](Progress* left) { left->ended = true; });
  progress->begun = true;
  co_await co::sleep(1000h);
  co_return 0;
}

template <class T>
co::Error error_in(std::future<T>& future, co::Runtime* runtime) {
  REQUIRE(future.wait_for(patience) == std::future_status::ready);
  // TSan cannot see an exception's reference count, so the I/O thread must be seen to drop its share first.
  if (runtime != nullptr) runtime->wait(give(0));
  return error_of([&] { future.get(); });
}

/// Keeps the jobs that it is given, for the test to look at and run.
class JobShelf {
 public:
  co::Compute compute() {
    return [this](co::Job job) {
      const std::lock_guard lock(mutex_);
      jobs_.push_back(std::move(job));
    };
  }
  /// Runs jobs until `handle` has ended, and gives them.
  std::vector<co::Job> run_until(const Cluster& c, const co::Handle& handle) {
    std::vector<co::Job> ran;
    Pending<> ready = c.start(handle.ready());
    eventually([&] {
      const bool done = ready.done();
      std::unique_lock lock(mutex_);
      const std::vector<co::Job> jobs = std::exchange(jobs_, {});
      lock.unlock();
      for (const co::Job& job : jobs) ran.emplace_back(job)();
      return done && jobs.empty();
    });
    ready.get();
    return ran;
  }

 private:
  std::mutex mutex_;
  std::vector<co::Job> jobs_;
};

co::Async<> nap() { co_await co::sleep(1ms); }

}  // namespace

TEST_CASE("a future starts at once, and gives the value or the error", "[embedding]") {
  Progress progress;
  co::Runtime runtime;
  CHECK(runtime.future(give(7)).get() == 7);
  CHECK(*runtime.future(give_pointer()).get() == 5);
  runtime.future(nap()).get();
  std::future<int> failed = runtime.future(throw_not_found());
  check_error(error_in(failed, &runtime), co::Code::not_found, "nothing here");
  check_error(error_of([&] { runtime.future(co::Async<int>()); }), co::Code::invalid_argument, "empty");

  runtime.future(wait_for_ever(&progress));
  eventually([&] { return progress.begun.load(); });
  CHECK_FALSE(progress.ended);
}

TEST_CASE("a stop token cancels a future, before or after it has begun", "[embedding]") {
  co::Runtime runtime;
  std::stop_source stop;
  Progress running;
  std::future<int> future = runtime.future(wait_for_ever(&running), stop.get_token());
  eventually([&] { return running.begun.load(); });
  stop.request_stop();
  check_error(error_in(future, &runtime), co::Code::cancelled);
  CHECK(running.ended);

  Progress late;
  future = runtime.future(wait_for_ever(&late), stop.get_token());
  check_error(error_in(future, &runtime), co::Code::cancelled);
  CHECK_FALSE(late.begun);
}

TEST_CASE("stop requests may race with the ends of their waits", "[embedding]") {
  co::Runtime runtime;
  for (int i = 0; i < 300; ++i) {
    std::stop_source stop;
    Turnstile scheduler;
    co::Result<int> result;
    const Foreign task = await_into(runtime.awaiter(give(i), scheduler.resume(), stop.get_token()), &result);
    for (int pause = 0; pause < i % 8; ++pause) std::this_thread::yield();
    stop.request_stop();
    scheduler.run_one();
    REQUIRE((result ? *result == i : result.error().code() == co::Code::cancelled));
    REQUIRE(scheduler.calls == 1);
  }
}

TEST_CASE("destroying a runtime ends its futures and awaiters", "[embedding]") {
  std::stop_source stop;
  std::array<Progress, 2> progress;
  Turnstile scheduler;
  std::array<co::Result<int>, 2> results;
  auto runtime = std::make_unique<co::Runtime>();
  std::future<int> future = runtime->future(wait_for_ever(&progress[0]), stop.get_token());
  const Foreign task = await_into(runtime->awaiter(wait_for_ever(&progress[1]), scheduler.resume()), &results[0]);
  co::Awaiter<int> unawaited = runtime->awaiter(give(1), scheduler.resume());
  if (GENERATE(true, false)) eventually([&] { return progress[0].begun && progress[1].begun; });
  runtime.reset();
  stop.request_stop();

  check_error(error_in(future, nullptr), co::Code::cancelled, "runtime was destroyed");
  scheduler.run_one();
  const Foreign late = await_into(std::move(unawaited), &results[1]);
  scheduler.run_one();
  for (const co::Result<int>& result : results)
    check_error(result.error(), co::Code::cancelled, "runtime was destroyed");
}

TEST_CASE("an awaiter resumes its coroutine only through the host's scheduler", "[embedding]") {
  Turnstile scheduler;
  co::Runtime runtime;
  co::Result<int> result;
  const Foreign task = await_into(runtime.awaiter(give(7), scheduler.resume()), &result);
  eventually([&] { return scheduler.calls == 1; });
  CHECK_FALSE(task.frame.done());
  scheduler.run_one();
  CHECK(result.value() == 7);

  const Foreign failing = await_into(runtime.awaiter(throw_not_found(), scheduler.resume()), &result);
  scheduler.run_one();
  check_error(result.error(), co::Code::not_found, "nothing here");

  const Foreign twice = await_into(runtime.awaiter(give(1), scheduler.resume()), &result, 2);
  scheduler.run_one();
  check_error(result.error(), co::Code::failed_precondition, "only once");
  check_error(error_of([&] { (void)runtime.awaiter(give(1), nullptr); }), co::Code::invalid_argument, "resumes");
}

TEST_CASE("an awaiter is cancelled by its token, or by the end of its coroutine", "[embedding]") {
  Turnstile scheduler;
  Progress progress;
  co::Runtime runtime;
  std::stop_source stop;
  co::Result<int> result;
  std::optional<Foreign> task(
      await_into(runtime.awaiter(wait_for_ever(&progress), scheduler.resume(), stop.get_token()), &result));
  eventually([&] { return progress.begun.load(); });
  if (GENERATE(true, false)) {
    stop.request_stop();
    scheduler.run_one();
    CHECK(progress.ended);
    check_error(result.error(), co::Code::cancelled);
  } else {
    task.reset();
    eventually([&] { return progress.ended.load(); });
    runtime.wait(nap());
    CHECK(scheduler.calls == 0);
  }
}

TEST_CASE("a callback ends its wait from any thread, once", "[embedding]") {
  const Cluster c;
  std::jthread caller;
  CHECK(c.wait(co::from_callback<int>([&](std::function<void(int)> done) { caller = std::jthread(done, 7); })) == 7);
  CHECK(c.wait(co::from_callback<int>([](auto done) {
    done(1);
    done(2);
  })) == 1);
  c.wait(co::from_callback([](auto done) { done(); }));
  CHECK(*c.wait(co::from_callback<std::unique_ptr<int>>([](auto done) { done(std::make_unique<int>(3)); })) == 3);

  const co::Error refusal(co::Code::unavailable, "the host says no");
  check_error(c.error_of(co::from_callback<int>([&](auto done) { done.fail(refusal); })), co::Code::unavailable);
  check_error(c.error_of(co::from_callback<int>([&](auto) { throw co::Error(refusal); })), co::Code::unavailable);
  check_error(c.error_of(co::from_callback<int>([](auto) {})), co::Code::aborted, "dropped");
}

TEST_CASE("a callback may outlive its wait and its loop", "[embedding]") {
  std::function<void(int)> kept;
  const auto wait = [&] { co::sync_wait(co::within(1ms, co::from_callback<int>([&](auto done) { kept = done; }))); };
  check_error(error_of(wait), co::Code::deadline_exceeded);
  CHECK_NOTHROW(kept(1));
}

TEST_CASE("a job tells its op, its device and its step, also after it has run", "[embedding]") {
  JobShelf shelf;
  co::ServerOptions options{.cpu_devices = 2, .compute = shelf.compute(), .threads = 3};
  options.ops.add("Plain", [](co::Tensor x) { return x; });
  options.ops.add("Nap", nap);
  options.ops.add("Spread", [](co::Call& call) { call.parallel_for(100, 1, [](std::size_t, std::size_t) {}); });
  const Cluster c(1, {}, options);
  const std::string device = task(0) + "/device:CPU:1";
  co::Step step = c.ctx.step();

  const auto check_jobs = [&](const co::Handle& handle, const char* op, std::uint64_t id, std::size_t at_least) {
    const std::vector<co::Job> jobs = shelf.run_until(c, handle);
    CHECK(jobs.size() >= at_least);
    for (const co::Job& job : jobs) {
      CHECK(job.op() == op);
      CHECK(job.device() == device);
      CHECK(job.step() == id);
    }
  };
  check_jobs(c.ctx.device(device).run("Plain", number(1)), "Plain", 0, 1);
  check_jobs(step.device(device).run("Plain", number(1)), "Plain", step.id(), 1);
  check_jobs(step.device(device).run("Spread"), "Spread", step.id(), 3);
  check_jobs(step.device(device).run("Neg", ramp(4U << 20U)), "Neg", step.id(), 2);
  check_jobs(step.device(device).run("Nap"), "Nap", step.id(), 1);
  c.wait(step.end());
  CHECK(co::Job().op().empty());
}

TEST_CASE("no op reuses wrapped memory for its result", "[embedding][wrap]") {
  const std::vector<int> mine{1, 2, 3, 4};
  std::atomic<int> releases = 0;
  co::ContextOptions options;
  options.ops.add("Lend", [&] { return co::Tensor::wrap<int>({4}, mine, [&] { ++releases; }); });
  const Cluster c(0, options);
  // Within a function, each op holds the only reference to its input.
  const co::Function negate = c.ctx.trace("negate", [&] {
    const co::Device here = c.ctx.local();
    return here.run("Neg", here.run("Reshape", here.run("Lend"), co::attr("shape", {2, 2})));
  });
  CHECK(c.fetch(negate()) == co::Tensor::of<int>({2, 2}, {-1, -2, -3, -4}));
  CHECK(mine == std::vector{1, 2, 3, 4});
  eventually([&] { return releases == 1; });
}
