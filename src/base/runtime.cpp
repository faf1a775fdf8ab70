#include <coterie/base/runtime.hpp>

#include <coterie/base/loop.hpp>

#include <future>
#include <thread>

#include "base/baton.hpp"
#include "base/own_loop.hpp"

namespace coterie {
using detail::Baton;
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
    loop_->on_remote_push([baton = baton_] { baton->summon_unless_last_holder(); });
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

  const asio::any_io_executor& executor() const noexcept { return executor_; }
  const std::shared_ptr<Baton>& baton() const noexcept { return baton_; }
  OwnLoop& loop() const noexcept { return *loop_; }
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

  std::shared_ptr<Baton> baton_ = std::make_shared<Baton>();
  std::shared_ptr<OwnLoop> loop_ = std::make_shared<OwnLoop>();
  asio::any_io_executor executor_;
  std::thread thread_;
};

Runtime::Runtime() : thread_(std::make_unique<Thread>()) {}

Runtime::~Runtime() = default;

asio::any_io_executor Runtime::executor() const { return thread_->executor(); }

void Runtime::run(Async<> body) {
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
  // Once the body has begun, it or another thread may destroy the runtime.
  const std::shared_ptr<Baton> baton = thread_->baton();
  refuse_deadlock(*baton, "Runtime::drive");
  OwnLoop& loop = thread_->loop();
  Drive drive{*baton, loop};
  const auto spawn = [&drive, &body] {
    if (!body.valid()) return;
    asio::co_spawn(asio::any_io_executor(OwnLoop::Executor(drive.loop)), std::move(body), Drive::Handler{{&drive, {}}});
  };

  bool holds = baton->try_take();
  if (!holds) {
    baton->join_queue();
    loop.push(detail::Task([&loop, &baton = *baton, io_thread = thread_->id()] {
      if (baton.wanted() && std::this_thread::get_id() == io_thread) loop.pause();
    }));
    spawn();
    holds = baton->take_unless(drive.done);
  }
  if (holds) {
    const std::function<void()> first = spawn;
    do {
      run_loop(loop, first);
    } while (!drive.done && !loop.stopped());
    const bool done = drive.done;
    baton->put_down(loop.has_tasks());
    if (!done) baton->await(drive.done);
  }
  if (drive.dropped) throw runtime_destroyed();
  if (drive.thrown) std::rethrow_exception(detail::translate(drive.thrown));
}

}  // namespace coterie
