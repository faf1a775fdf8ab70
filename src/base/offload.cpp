#include <coterie/base/offload.hpp>

#include <coterie/base/promise.hpp>
#include <coterie/base/threads.hpp>

#include <mutex>

#include "base/on_exit.hpp"

namespace coterie::detail {
namespace {

class OffloadService final : public asio::execution_context::service {
 public:
  using key_type = OffloadService;               // NOLINT(readability-identifier-naming): Asio's name
  static inline asio::execution_context::id id;  // Asio tells services apart by this object's address.

  explicit OffloadService(asio::execution_context& context) : service(context) {}

  Threads threads{256};

 private:
  void shutdown() override { threads.stop(); }
};

class Offloaded final : public Work, public LoopOwned {
 public:
  Offloaded(std::function<void()> function, Promise<> ended)
      : function_(std::move(function)), ended_(std::move(ended)) {}

  /// Waits for the function, or keeps it from beginning: the frames that it may use are about to be destroyed.
  void abandon() noexcept override {
    std::call_once(once_, [] {});
  }

 private:
  void run() noexcept override {
    std::exception_ptr thrown;
    std::call_once(once_, [&] {
      try {
        std::exchange(function_, nullptr)();
      } catch (...) {
        thrown = std::current_exception();
      }
    });
    thrown ? ended_.fail(std::move(thrown)) : ended_.set();
  }

  std::function<void()> function_;
  const Promise<> ended_;
  std::once_flag once_;
};

}  // namespace

Async<> run_offloaded(std::function<void()> function) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  const std::shared_ptr<Loop> loop = Loop::of(executor);
  const Future<> ended;
  const auto work = std::make_shared<Offloaded>(std::move(function), ended.promise());
  Loop::Place place;
  if (!loop->unless_ended([&](auto& owned) { place = owned.insert(owned.end(), work); })) throw loop_has_ended();
  const OnExit forget([&] { loop->unless_ended([&](auto& owned) { owned.erase(place); }); });
  asio::use_service<OffloadService>(asio::query(executor, asio::execution::context)).threads.submit(Job(work));
  std::function<void()> ignore_cancellation = [] {};
  co_await ended.wait(std::move(ignore_cancellation));
  ended.take();
}

}  // namespace coterie::detail
