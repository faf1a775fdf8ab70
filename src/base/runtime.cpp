#include <coterie/base/runtime.hpp>

#include <coterie/base/loop.hpp>

#include <future>
#include <thread>

#include "base/own_loop.hpp"

namespace coterie {
using detail::OwnLoop;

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
  Thread() : executor_(OwnLoop::Executor(*loop_)), thread_([loop = loop_] { serve(*loop); }) {}
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread() {
    loop_->stop();
    if (is_this_thread()) {
      thread_.detach();
    } else {
      thread_.join();
    }
  }

  const asio::any_io_executor& executor() const noexcept { return executor_; }
  bool is_this_thread() const noexcept { return thread_.get_id() == std::this_thread::get_id(); }

 private:
  static void serve(OwnLoop& loop) noexcept {
    while (!loop.stopped()) {
      try {
        loop.run();
      } catch (...) {  // NOLINT(bugprone-empty-catch): a host's handler threw; other handlers must go on.
      }
    }
  }

  std::shared_ptr<OwnLoop> loop_ = std::make_shared<OwnLoop>();
  asio::any_io_executor executor_;
  std::thread thread_;
};

Runtime::Runtime() : thread_(std::make_unique<Thread>()) {}

Runtime::~Runtime() = default;

asio::any_io_executor Runtime::executor() const { return thread_->executor(); }

void Runtime::run(Async<> body) {
  if (thread_->is_this_thread()) {
    throw Error(Code::failed_precondition,
                "Runtime::wait would block the runtime's own I/O thread; use co_await there");
  }
  auto promise = std::make_shared<std::promise<std::exception_ptr>>();
  std::future<std::exception_ptr> ended = promise->get_future();
  asio::co_spawn(executor(), std::move(body),
                 [promise = std::move(promise)](std::exception_ptr thrown) { promise->set_value(std::move(thrown)); });
  std::exception_ptr thrown;
  try {
    thrown = ended.get();
  } catch (const std::future_error&) {
    throw Error(Code::cancelled, "the runtime was destroyed during the wait");
  }
  if (thrown) std::rethrow_exception(detail::translate(thrown));
}

}  // namespace coterie
