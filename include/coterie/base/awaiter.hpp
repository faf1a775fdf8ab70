#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// Lets code outside Asio start a coroutine on a loop, and learn when the coroutine ends.

#include <coterie/base/async.hpp>

#include <coroutine>
#include <exception>
#include <functional>
#include <memory>
#include <stop_token>
#include <type_traits>
#include <utility>

namespace coterie {

/// Puts a suspended coroutine back on your scheduler. The function is called once, usually on the I/O thread, so it
/// should only queue the handle. It must not throw.
using Resume = std::function<void(std::coroutine_handle<>)>;

namespace detail {

template <class T>
Async<T> valid(Async<T> body) {
  if (!body.valid()) throw Error(Code::invalid_argument, "the coroutine is empty, or has been moved from");
  return body;
}

/// Starts `body` on `executor`. Calls `done` exactly once with what `body` threw, if anything, even if the loop ends
/// first.
void spawn_with_callback(const asio::any_io_executor& executor, Async<> body, std::stop_token stop,
                         std::function<void(std::exception_ptr)> done);

/// The part of `Awaiter` that does not depend on the result's type.
class ErasedAwaiter {
 public:
  ErasedAwaiter(const asio::any_io_executor& executor, Async<> body, Resume resume, std::stop_token stop);
  ErasedAwaiter(ErasedAwaiter&&) noexcept = default;
  ErasedAwaiter& operator=(ErasedAwaiter&&) = delete;
  ~ErasedAwaiter();

  void suspend(std::coroutine_handle<> waiter);
  /// Throws what the body threw.
  void check();

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace detail

/// The standard awaiter that `Runtime::awaiter` returns, for one `co_await` in any coroutine type. Nothing starts until
/// then. Destroying a coroutine that is suspended in it cancels the body.
template <class T>
class [[nodiscard]] Awaiter {
 public:
  /// The awaiter interface, which `co_await` calls.
  bool await_ready() const noexcept { return false; }
  void await_suspend(std::coroutine_handle<> waiter) { erased_.suspend(waiter); }
  T await_resume() {
    erased_.check();
    if constexpr (!std::is_void_v<T>) return detail::take_result<T>(slot_);
  }

 private:
  friend class Runtime;

  Awaiter(const asio::any_io_executor& executor, Async<T> body, Resume resume, std::stop_token stop)
      : erased_(executor, detail::store_result(detail::valid(std::move(body)), slot_), std::move(resume),
                std::move(stop)) {}

  detail::ResultSlot<T> slot_ = detail::make_result_slot<T>();
  detail::ErasedAwaiter erased_;
};

}  // namespace coterie
