#include <coterie/base/promise.hpp>

#include "base/own_loop.hpp"

namespace coterie::detail {

bool Signal::settles_soon() const {
  OwnLoop* loop = OwnLoop::current();
  return loop != nullptr && loop->wait_in_place(settled_);
}

void Signal::cancel() { fail(Error(Code::cancelled, "the wait was cancelled")); }

void Signal::drop_promise() {
  if (--promises == 0) fail(loop_has_ended());
}

Async<> Signal::wait(std::function<void()> on_cancel) {
  on_cancel_ = std::move(on_cancel);
  const auto suspend = [this](Handler handler) {
    if (auto slot = asio::get_associated_cancellation_slot(handler); slot.is_connected()) {
      // Asio clears the slot before it resumes the coroutine, whose frame keeps this signal alive until then.
      slot.assign([this](asio::cancellation_type /*type*/) {
        if (on_cancel_) {
          on_cancel_();
        } else {
          cancel();
        }
      });
    }
    const asio::any_io_executor executor = handler.get_executor();
    own_loop_ = OwnLoop::behind(executor);
    std::shared_ptr<Loop> loop = own_loop_ != nullptr ? own_loop_->loop() : Loop::of(executor);
    const bool registered = loop->unless_ended([&](auto& /*owned*/) {
      handler_.emplace(std::move(handler));
      loop->suspended().push_back(this);
    });
    if (!registered) return;
    std::unique_lock lock(mutex_);
    loop_ = std::move(loop);
    if (settled()) wake(lock);
  };
  asio::use_awaitable_t<> token;
  return asio::async_initiate<asio::use_awaitable_t<>, void()>(suspend, token);
}

void Signal::wake(std::unique_lock<std::mutex>& lock) {
  settled_.store(true, std::memory_order_release);
  if (!loop_) return;
  const std::shared_ptr<Loop> loop = std::move(loop_);
  lock.unlock();
  loop->unless_ended([&](auto& /*owned*/) {
    loop->suspended().erase(this);
    Handler handler = take_handler();
    if (own_loop_ != nullptr) return own_loop_->push(Task(std::move(handler)));
    const asio::any_io_executor executor = handler.get_executor();
    asio::post(executor, std::move(handler));
  });
}

Signal::Handler Signal::take_handler() noexcept {
  Handler handler = std::move(*handler_);
  handler_.reset();
  return handler;
}

/// Fails the signal, so that a queue on another loop does not give its next value to a coroutine that never resumes.
void Signal::abandon() noexcept { fail(loop_has_ended()); }

void Signal::destroy() noexcept {
  const Handler handler = take_handler();
  on_cancel_ = nullptr;
}

void Signal::check() {
  on_cancel_ = nullptr;  // `on_cancel_` may own this signal, which would be a cycle
  if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
  if (error_) throw Error(*error_);
}

}  // namespace coterie::detail
