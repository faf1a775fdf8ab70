#include <coterie/base/runtime.hpp>

#include <coterie/base/loop.hpp>

#include <future>
#include <thread>

#include "base/baton.hpp"
#include "base/fork.hpp"
#include "base/own_loop.hpp"

namespace coterie {
using detail::Baton;
using detail::fork_depth;
using detail::OwnLoop;

namespace {

Error runtime_destroyed() { return {Code::cancelled, "the runtime was destroyed during the wait"}; }

void refuse_deadlock(const Baton& baton, const char* call) {
  if (!baton.held_here()) return;
  throw Error(Code::failed_precondition,
              std::string(call) + " would block the runtime's own I/O thread; use co_await there");
}

/// `OwnLoop::run`. Returns false if one of the host's handlers threw, after which the others must go on.
bool run_loop(OwnLoop& loop, const std::function<void()>& first = {}) noexcept {
  try {
    loop.run(first);
    return true;
  } catch (...) {
    return false;
  }
}

/// One call of `Runtime::drive`.
struct Drive {
  Baton& baton;
  OwnLoop& loop;
  const std::thread::id driver = std::this_thread::get_id();
  bool done = false;
  bool dropped = false;
  std::exception_ptr thrown{};

  /// The completion handler of the body. The loop destroys it without a call if the runtime ends first.
  struct Handler {
    struct OnDropped {
      void operator()(Drive* drive) const {
        drive->dropped = true;
        drive->baton.set(drive->done);
      }
    };

    void operator()(std::exception_ptr error) {
      Drive& ended = *drive.release();
      ended.thrown = std::move(error);
      if (ended.driver != std::this_thread::get_id()) return ended.baton.set(ended.done);
      ended.done = true;
      ended.loop.pause();
    }

    std::unique_ptr<Drive, OnDropped> drive;
  };
};

void spawn(Drive& drive, Async<> body) {
  asio::co_spawn(asio::any_io_executor(OwnLoop::Executor(drive.loop)), std::move(body), Drive::Handler{{&drive, {}}});
}

/// A coroutine that awaits one driver's body after another, because `co_spawn` costs several times a small collective.
/// Only the holder of the baton uses it.
class Runner final : public detail::LoopOwned {
 public:
  /// The body of the previous call must have ended.
  void start(OwnLoop& loop, Async<> body, Drive::Handler on_end) {
    body_.emplace(std::move(body));
    on_end_ = std::move(on_end);
    if (idle_) return take_idle()();
    asio::co_spawn(asio::any_io_executor(OwnLoop::Executor(loop)), serve(loop), [](const std::exception_ptr&) {});
  }

  void abandon() noexcept override {
    if (idle_) take_idle();
    body_.reset();
    on_end_ = {};
  }

 private:
  using Resume = asio::async_result<asio::use_awaitable_t<>, void()>::handler_type;

  Async<> serve(const OwnLoop& loop) {
    for (;;) {
      Drive::Handler on_end = std::move(on_end_);
      std::exception_ptr thrown;
      try {
        co_await take_body();
      } catch (...) {
        thrown = std::current_exception();
      }
      co_await asio::this_coro::throw_if_cancelled(true);
      // The body may have moved itself to another executor.
      if (OwnLoop::current() != &loop) co_await asio::post(co_await asio::this_coro::executor, asio::use_awaitable);
      on_end(std::move(thrown));
      asio::use_awaitable_t<> token;
      co_await asio::async_initiate<asio::use_awaitable_t<>, void()>(
          [this](Resume resume) { idle_.emplace(std::move(resume)); }, token);
    }
  }

  Resume take_idle() noexcept {
    Resume resume = std::move(*idle_);
    idle_.reset();
    return resume;
  }

  Async<> take_body() noexcept {
    Async<> body = std::move(*body_);
    body_.reset();
    return body;
  }

  std::optional<Resume> idle_;
  std::optional<Async<>> body_;
  Drive::Handler on_end_;
};

}  // namespace

void detail::run_on_this_thread(Async<> body) {
  std::exception_ptr thrown;
  {
    OwnLoop loop;
    asio::co_spawn(asio::any_io_executor(OwnLoop::Executor(loop)), std::move(body),
                   [&](const std::exception_ptr& error) {
                     thrown = error;
                     loop.stop();
                   });
    loop.run();
  }
  if (thrown) std::rethrow_exception(translate(thrown));
}

class Runtime::Thread {
 public:
  Thread() : executor_(OwnLoop::Executor(*loop_)) {
    loop_->share_by(baton_);
    loop_->loop()->unless_ended([this](auto& owned) { owned.push_back(runner_); });
    thread_ = std::thread([loop = loop_, baton = baton_] { serve(*loop, *baton); });
  }
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread() {
    loop_->stop();
    baton_->close();
    if (baton_->held_here()) {
      thread_.detach();
    } else {
      thread_.join();
    }
  }

  bool is_parents() const noexcept { return fork_depth() != fork_depth_; }
  void refuse_child() const {
    if (!is_parents()) return;
    throw Error(Code::failed_precondition,
                "the runtime belongs to the process that forked this one: start another here");
  }
  const asio::any_io_executor& executor() const noexcept { return executor_; }
  const std::shared_ptr<Baton>& baton() const noexcept { return baton_; }
  OwnLoop& loop() const noexcept { return *loop_; }
  Runner& runner() const noexcept { return *runner_; }
  std::thread::id id() const noexcept { return thread_.get_id(); }

 private:
  /// It ends with the baton in hand, so no driver is in the loop when that is destroyed.
  static void serve(OwnLoop& loop, Baton& baton) noexcept {
    for (baton.take_when_idle(); !loop.stopped();) {
      if (!run_loop(loop) || loop.stopped()) continue;
      baton.put_down(loop.has_tasks());
      baton.take_when_idle();
    }
  }

  const std::uint32_t fork_depth_ = fork_depth();
  std::shared_ptr<Baton> baton_ = std::make_shared<Baton>();
  std::shared_ptr<OwnLoop> loop_ = std::make_shared<OwnLoop>();
  std::shared_ptr<Runner> runner_ = std::make_shared<Runner>();
  asio::any_io_executor executor_;
  std::thread thread_;
};

Runtime::Runtime() : thread_(std::make_unique<Thread>()) {}

Runtime::~Runtime() {
  // A forked child has no I/O thread to join, and shares the loop's timers and rings with its parent.
  if (thread_->is_parents()) std::ignore = thread_.release();
}

asio::any_io_executor Runtime::executor() const {
  thread_->refuse_child();
  return thread_->executor();
}

void Runtime::run(Async<> body) {
  thread_->refuse_child();
  refuse_deadlock(*thread_->baton(), "Runtime::wait");
  thread_->baton()->summon();
  auto promise = std::make_shared<std::promise<std::exception_ptr>>();
  std::future<std::exception_ptr> ended = promise->get_future();
  asio::co_spawn(executor(), std::move(body),
                 [promise = std::move(promise)](std::exception_ptr thrown) { promise->set_value(std::move(thrown)); });
  std::exception_ptr thrown;
  try {
    thrown = ended.get();
  } catch (const std::future_error&) {
    throw runtime_destroyed();
  }
  if (thrown) std::rethrow_exception(detail::translate(thrown));
}

void Runtime::run_here(Async<> body) {
  thread_->refuse_child();
  // Once the body has begun, it or another thread may destroy the runtime.
  const std::shared_ptr<Baton> baton = thread_->baton();
  refuse_deadlock(*baton, "Runtime::drive");
  OwnLoop& loop = thread_->loop();
  Runner& runner = thread_->runner();
  Drive drive{*baton, loop};

  bool holds = baton->try_take();
  if (!holds) {
    baton->join_queue();
    loop.push(detail::Task([&loop, &baton = *baton, io_thread = thread_->id()] {
      if (baton.wanted() && std::this_thread::get_id() == io_thread) loop.pause();
    }));
    spawn(drive, std::move(body));
    holds = baton->take_unless(drive.done);
  }
  if (holds) {
    // NOLINTNEXTLINE(bugprone-use-after-move): a body that has been spawned is no longer valid
    auto first = [&drive, &body, &runner] {
      if (!body.valid()) return;
      if (!drive.loop.only_internal_tasks())
        return spawn(drive, std::move(body));  // what was posted earlier goes first
      runner.start(drive.loop, std::move(body), Drive::Handler{{&drive, {}}});
    };
    do {
      run_loop(loop, std::ref(first));
    } while (!drive.done && !loop.stopped());
    const bool done = drive.done;
    baton->put_down(loop.has_tasks());
    if (!done) baton->await(drive.done);
  }
  if (drive.dropped) throw runtime_destroyed();
  if (drive.thrown) std::rethrow_exception(detail::translate(drive.thrown));
}

}  // namespace coterie
