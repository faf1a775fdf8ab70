#include <coterie/base/runtime.hpp>

#include <coterie/base/loop.hpp>

#include <algorithm>
#include <future>
#include <thread>

#include <asio/executor_work_guard.hpp>

namespace coterie {
namespace {

using namespace std::chrono_literals;
using Steady = std::chrono::steady_clock;

/// A loop that Coterie owns. Waking a parked thread costs several times a round trip on loopback, so after any
/// activity it polls for a moment before it parks.
class PollingLoop {
 public:
  PollingLoop() { detail::Loop::of(io_)->promise_one_thread(); }

  asio::io_context& io() noexcept { return io_; }

  /// Returns when the `io_context` is stopped.
  void run() {
    while (io_.run_one() != 0) poll();
  }

 private:
  static constexpr Steady::duration window = 200us;
  static constexpr Steady::duration between_yields = 20us;
  static constexpr Steady::duration slow_yield = 250us;
  static constexpr Steady::duration shortest_rest = 1ms;
  static constexpr Steady::duration longest_rest = 64ms;

  void poll() {
    Steady::time_point active = Steady::now();
    if (active < rest_until_) return;
    for (Steady::time_point yielded = active; !io_.stopped();) {
      const bool worked = io_.poll() != 0;
      const Steady::time_point now = Steady::now();
      if (worked) {
        active = yielded = now;
      } else if (now - active > window) {
        return;
      } else if (now - yielded > between_yields) {
        std::this_thread::yield();
        yielded = Steady::now();
        if (yielded - now > slow_yield) return rest(yielded);
      }
    }
  }

  /// A yield that took long means that another thread needs this core. A parked loop gets the core back at once when
  /// it has work, and a polling one only after that thread's time slice, so polling stops for a while.
  void rest(Steady::time_point now) {
    rest_ = now - rest_until_ < longest_rest ? std::min(2 * rest_, longest_rest) : shortest_rest;
    rest_until_ = now + rest_;
  }

  asio::io_context io_{1};
  asio::executor_work_guard<asio::io_context::executor_type> work_{io_.get_executor()};
  Steady::duration rest_ = shortest_rest;
  Steady::time_point rest_until_;
};

}  // namespace

void detail::run_on_this_thread(Async<> body) {
  std::exception_ptr thrown;
  {
    PollingLoop loop;
    asio::co_spawn(loop.io(), std::move(body), [&](const std::exception_ptr& error) {
      thrown = error;
      loop.io().stop();
    });
    loop.run();
  }
  if (thrown) std::rethrow_exception(translate(thrown));
}

class Runtime::Thread {
 public:
  Thread() : executor_(loop_->io().get_executor()), thread_([loop = loop_] { serve(*loop); }) {}
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread() {
    loop_->io().stop();
    if (is_this_thread()) {
      thread_.detach();
    } else {
      thread_.join();
    }
  }

  const asio::any_io_executor& executor() const noexcept { return executor_; }
  bool is_this_thread() const noexcept { return thread_.get_id() == std::this_thread::get_id(); }

 private:
  static void serve(PollingLoop& loop) noexcept {
    while (!loop.io().stopped()) {
      try {
        loop.run();
      } catch (...) {  // NOLINT(bugprone-empty-catch): a handler of the host's threw; everyone else's must go on.
      }
    }
  }

  std::shared_ptr<PollingLoop> loop_ = std::make_shared<PollingLoop>();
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
