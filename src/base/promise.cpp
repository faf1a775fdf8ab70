#include <coterie/base/promise.hpp>

namespace coterie::detail {

class Signal::Sleeper final : public Resident {
 public:
  using Handler = asio::async_result<asio::use_awaitable_t<>, void()>::handler_type;

  Sleeper(Signal& signal, Handler handler) : signal_(signal), handler_(std::move(handler)) {}

  /// So that a queue on another loop does not give its next value to a coroutine that will never resume.
  void abandon() noexcept override { signal_.fail(loop_has_ended()); }

  void resume() {
    const asio::any_io_executor executor = handler_.get_executor();
    asio::post(executor, std::move(handler_));
  }

 private:
  Signal& signal_;  // kept alive by the frame that the handler owns
  Handler handler_;
};

Async<> Signal::wait(std::function<void()> on_cancel) {
  const auto suspend = [this](Sleeper::Handler handler, std::function<void()> told) {
    if (auto slot = asio::get_associated_cancellation_slot(handler); slot.is_connected()) {
      // Asio clears the slot before it resumes the coroutine, whose frame keeps this signal alive until then.
      slot.assign([this, told = std::move(told)](asio::cancellation_type /*type*/) {
        if (told) {
          told();
        } else {
          fail(Error(Code::cancelled, "the wait was cancelled"));
        }
      });
    }
    std::shared_ptr<Loop> loop = Loop::of(handler.get_executor());
    auto sleeper = std::make_shared<Sleeper>(*this, std::move(handler));
    Loop::Place place;
    if (!loop->unless_ended([&](auto& residents) { place = residents.insert(residents.end(), std::move(sleeper)); })) {
      return;
    }
    std::unique_lock lock(mutex_);
    loop_ = std::move(loop);
    sleeper_ = place;
    if (settled_) wake(lock);
  };
  asio::use_awaitable_t<> token;
  return asio::async_initiate<asio::use_awaitable_t<>, void()>(suspend, token, std::move(on_cancel));
}

void Signal::wake(std::unique_lock<std::mutex>& lock) {
  settled_ = true;
  const std::shared_ptr<Loop> loop = std::move(loop_);
  const Loop::Place place = sleeper_;
  lock.unlock();
  if (!loop) return;
  loop->unless_ended([&](auto& residents) {
    const std::shared_ptr<Resident> sleeper = std::move(*place);
    residents.erase(place);
    static_cast<Sleeper&>(*sleeper).resume();
  });
}

void Signal::check() {
  if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
  if (error_) throw Error(*error_);
}

}  // namespace coterie::detail
