#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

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
class Signal : private Suspended {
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
  void cancel();
  bool settled() const noexcept { return settled_.load(std::memory_order_acquire); }

  /// Waits in place, if this thread runs an idle `OwnLoop`. Returns true if the signal has settled and the caller need
  /// not suspend.
  bool settles_soon() const;
  /// Suspends, even if the signal has settled. Cancellation calls `on_cancel` if given, and otherwise fails the signal.
  Async<> wait(std::function<void()> on_cancel);
  /// Call it once after the wait: releases `on_cancel`, and throws if the signal has failed.
  void check();

  /// Counts the promises until the signal has settled.
  std::atomic<int> promises{0};
  void drop_promise();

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
struct FutureState final : Signal {
  std::optional<Stored<T>> value;
};

/// The producer's end of a `Future`. Dropping the last copy fails the future, so a wait cannot be forgotten.
template <class T = void>
class Promise {
 public:
  Promise() = default;
  explicit Promise(std::shared_ptr<FutureState<T>> state) noexcept : state_(std::move(state)) {
    if (state_) ++state_->promises;
  }
  Promise(const Promise& other) noexcept : Promise(other.state_) {}
  Promise(Promise&&) noexcept = default;
  Promise& operator=(Promise other) noexcept {
    state_.swap(other.state_);
    return *this;
  }
  ~Promise() {
    if (state_ && !state_->settled()) state_->drop_promise();
  }

  /// Returns false if nobody will see the value, because the future has settled or was cancelled.
  bool set(Stored<T> value = {}) const { return offer(value); }
  /// Like `set`, but moves from `value` only if it returns true.
  bool offer(Stored<T>& value) const {
    return state_ && state_->settle([&] { state_->value.emplace(std::move(value)); });
  }
  /// Like `set`, with a default value that `fill` completes. That runs under the lock that cancellation takes.
  template <class F>
  bool set_with(F&& fill) const {
    return state_ && state_->settle([&] { std::forward<F>(fill)(state_->value.emplace()); });
  }
  bool fail(const Error& error) const { return state_ && state_->fail(error); }
  bool fail(std::exception_ptr thrown) const { return state_ && state_->fail(std::move(thrown)); }
  bool wanted() const { return state_ && !state_->settled(); }

  /// Whether both promises belong to the same future.
  friend bool operator==(const Promise&, const Promise&) = default;

 private:
  std::shared_ptr<FutureState<T>> state_;
};

/// A value that one coroutine waits for, and that any thread may set.
template <class T = void>
class Future {
 public:
  Promise<T> promise() const { return Promise<T>(state_); }
  /// Throws `cancelled` if the coroutine is cancelled first; see `Signal::wait` for `on_cancel`.
  Async<T> get(std::function<void()> on_cancel = {}) const { return await(state_, std::move(on_cancel)); }

  /// Says that nobody will wait. From its return on, no promise runs the function given to `set_with`.
  void abandon() const {
    if (state_ && !state_->settled()) state_->cancel();
  }

  // `get` in parts, which saves a hot path one coroutine frame: `wait` unless the future is `ready`, then `take`.
  bool ready() const { return state_->settled(); }
  /// Like `ready`, but first waits in place for a reply from another task: see `Signal::settles_soon`.
  bool ready_soon() const { return state_->settled() || state_->settles_soon(); }
  Async<> wait(std::function<void()> on_cancel = {}) const { return state_->wait(std::move(on_cancel)); }
  Stored<T> take() const { return std::move(value()); }
  /// `take`, with the value left in place.
  Stored<T>& value() const {
    state_->check();
    return *state_->value;
  }

 private:
  static Async<T> await(std::shared_ptr<FutureState<T>> state, std::function<void()> on_cancel) {
    co_await state->wait(std::move(on_cancel));
    state->check();
    if constexpr (!std::is_void_v<T>) co_return std::move(*state->value);  // NOLINT(bugprone-unchecked-optional-access)
  }

  std::shared_ptr<FutureState<T>> state_ = std::allocate_shared<FutureState<T>>(Recycled<FutureState<T>>());
};

}  // namespace coterie::detail
