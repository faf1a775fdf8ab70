#include <coterie/base/offload.hpp>

#include <coterie/base/promise.hpp>
#include <coterie/base/threads.hpp>

#include <condition_variable>
#include <mutex>

#include <asio/steady_timer.hpp>

namespace coterie::detail {
namespace {

/// Counts the functions that are running.
class Gate {
 public:
  bool enter() {
    const std::lock_guard lock(mutex_);
    inside_ += closed_ ? 0 : 1;
    return !closed_;
  }
  void leave() {
    const std::lock_guard lock(mutex_);
    if (--inside_ == 0) empty_.notify_all();
  }
  void close_and_wait() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    empty_.wait(lock, [this] { return inside_ == 0; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable empty_;
  int inside_ = 0;
  bool closed_ = false;
};

class OffloadService final : public asio::execution_context::service {
 public:
  using key_type = OffloadService;               // NOLINT(readability-identifier-naming): Asio's name
  static inline asio::execution_context::id id;  // Asio tells services apart by this object's address.

  explicit OffloadService(asio::execution_context& context) : service(context) {}

  /// Services shut down from the newest to the oldest. The functions must have ended before any frame is destroyed, so
  /// the services that own suspended coroutines are made first.
  static OffloadService& of(const asio::any_io_executor& executor) {
    asio::execution_context& context = asio::query(executor, asio::execution::context);
    if (!asio::has_service<OffloadService>(context)) {
      Loop::of(context);
      const asio::steady_timer timer(asio::make_strand(executor));
    }
    return asio::use_service<OffloadService>(context);
  }

  const std::shared_ptr<Gate> gate = std::make_shared<Gate>();
  Threads threads{256};

 private:
  void shutdown() override {
    gate->close_and_wait();
    threads.stop();
  }
};

class Offloaded final : public Work {
 public:
  Offloaded(std::function<void()> function, Promise<> ended, std::shared_ptr<Gate> gate)
      : function_(std::move(function)), ended_(std::move(ended)), gate_(std::move(gate)) {}

 private:
  void run() noexcept override {
    if (!gate_->enter()) return;
    std::exception_ptr thrown;
    try {
      std::exchange(function_, nullptr)();
    } catch (...) {
      thrown = std::current_exception();
    }
    thrown ? ended_.fail(std::move(thrown)) : ended_.set();
    gate_->leave();
  }

  std::function<void()> function_;
  const Promise<> ended_;
  const std::shared_ptr<Gate> gate_;
};

}  // namespace

Async<> run_offloaded(std::function<void()> function) {
  OffloadService& service = OffloadService::of(co_await asio::this_coro::executor);
  const Future<> ended;
  service.threads.submit(Job(std::make_shared<Offloaded>(std::move(function), ended.promise(), service.gate)));
  std::function<void()> ignore_cancellation = [] {};
  co_await ended.wait(std::move(ignore_cancellation));
  ended.take();
}

}  // namespace coterie::detail
