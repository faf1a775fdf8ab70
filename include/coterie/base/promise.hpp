#pragma once

#include <coterie/base/loop.hpp>
#include <coterie/base/recycler.hpp>
#include <coterie/base/result.hpp>

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

namespace coterie::detail {

/// Wakes one coroutine once, from any thread. Settling and cancelling race under one lock, so the side that settles
/// always knows whether the waiter will see its result.
class Signal : private Sleeper {
 public:
  Signal() = default;
  Signal(const Signal&) = delete;
  Signal& operator=(const Signal&) = delete;

  /// Runs `store` and wakes the waiter, unless the signal is settled or cancelled already.
  template <class Store>
  bool settle(Store&& store) {
    std::unique_lock lock(mutex_);
    if (settled()) return false;
    std::forward<Store>(store)();
    wake(lock);
    return true;
  }
  bool fail(const Error& error) {
    return settle([&] { error_ = error; });
  }
  bool fail(std::exception_ptr thrown) {
    return settle([&] { thrown_ = std::move(thrown); });
  }
  bool settled() const noexcept { return settled_.load(std::memory_order_acquire); }

  /// `settled`, after a moment of polling in place if this thread runs a loop of Coterie's that has nothing else to do.
  bool settles_soon() const;
  /// Always suspends. Cancellation ends the wait, unless there is an `on_cancel` to be told instead.
  Async<> wait(std::function<void()> on_cancel);
  /// Throws what the signal failed with. It ends the wait.
  void check();

  std::atomic<int> promises{0};

 protected:
  ~Signal() = default;

 private:
  using Handler = asio::async_result<asio::use_awaitable_t<>, void()>::handler_type;

  void wake(std::unique_lock<std::mutex>& lock);
  Handler take_handler() noexcept;
  void abandon() noexcept override;
  void destroy() noexcept override;

  std::mutex mutex_;
  std::atomic<bool> settled_{false};
  std::optional<Error> error_;
  std::exception_ptr thrown_;
  // The suspended coroutine belongs to its own loop, which destroys it if it ends first.
  std::shared_ptr<Loop> loop_;
  OwnLoop* own_loop_ = nullptr;
  std::optional<Handler> handler_;
  std::function<void()> on_cancel_;
};

template <class T>
struct Box final : Signal {
  std::optional<Stored<T>> value;
};

/// The giving end of a `Future`. Dropping the last copy fails the future, so a wait cannot be forgotten.
template <class T = void>
class Promise {
 public:
  Promise() = default;
  explicit Promise(std::shared_ptr<Box<T>> box) noexcept : box_(std::move(box)) {
    if (box_) ++box_->promises;
  }
  Promise(const Promise& other) noexcept : Promise(other.box_) {}
  Promise(Promise&&) noexcept = default;
  Promise& operator=(Promise other) noexcept {
    box_.swap(other.box_);
    return *this;
  }
  ~Promise() {
    if (box_ && --box_->promises == 0 && !box_->settled()) box_->fail(loop_has_ended());
  }

  /// False if nobody will see the value.
  bool set(Stored<T> value = {}) const { return offer(value); }
  /// The same, but `value` is moved from only if it is taken.
  bool offer(Stored<T>& value) const {
    return box_ && box_->settle([&] { box_->value.emplace(std::move(value)); });
  }
  bool fail(const Error& error) const { return box_ && box_->fail(error); }
  bool fail(std::exception_ptr thrown) const { return box_ && box_->fail(std::move(thrown)); }
  bool wanted() const { return box_ && !box_->settled(); }

  /// Whether they are ends of one future.
  friend bool operator==(const Promise&, const Promise&) = default;

 private:
  std::shared_ptr<Box<T>> box_;
};

/// A value that one coroutine waits for, and that any thread may give.
template <class T = void>
class Future {
 public:
  Promise<T> promise() const { return Promise<T>(box_); }
  /// Throws `cancelled` if the coroutine is cancelled first; see `Signal::wait` for `on_cancel`.
  Async<T> get(std::function<void()> on_cancel = {}) const { return await(box_, std::move(on_cancel)); }

  // The same in parts, for a hot path that keeps the future in its own frame: `wait` unless it is `ready`, then `take`.
  bool ready() const { return box_->settled(); }
  /// The same, for a coroutine that is about to wait for another task: see `Signal::settles_soon`.
  bool ready_soon() const { return box_->settled() || box_->settles_soon(); }
  Async<> wait(std::function<void()> on_cancel = {}) const { return box_->wait(std::move(on_cancel)); }
  Stored<T> take() const {
    box_->check();
    return std::move(*box_->value);
  }

 private:
  static Async<T> await(std::shared_ptr<Box<T>> box, std::function<void()> on_cancel) {
    co_await box->wait(std::move(on_cancel));
    box->check();
    if constexpr (!std::is_void_v<T>) co_return std::move(*box->value);  // NOLINT(bugprone-unchecked-optional-access)
  }

  std::shared_ptr<Box<T>> box_ = std::allocate_shared<Box<T>>(Recycled<Box<T>>());
};

}  // namespace coterie::detail
