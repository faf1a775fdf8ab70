#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/promise.hpp>

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

namespace coterie {

/// Ends the wait of a `from_callback`. Copy it freely and call it from any thread; the first call counts, and one that
/// comes after the wait was cancelled does nothing. If the last copy is dropped uncalled, the wait throws `aborted`.
template <class T = void>
class Callback {
 public:
  /// Only the library constructs a `Callback`; `from_callback` gives you one.
  explicit Callback(detail::Promise<T> promise) : completion_(std::make_shared<const Completion>(std::move(promise))) {}

  /// Ends the wait with `value`.
  void operator()(detail::Stored<T> value) const {
    if (const auto completion = completion_) completion->promise.set(std::move(value));
  }
  /// Ends a wait that gives nothing.
  void operator()() const
    requires std::is_void_v<T>
  {
    (*this)({});
  }
  /// Makes the wait throw `error`.
  void fail(const Error& error) const {
    if (const auto completion = completion_) completion->promise.fail(error);
  }

 private:
  struct Completion {
    explicit Completion(detail::Promise<T> given) : promise(std::move(given)) {}
    Completion(const Completion&) = delete;
    Completion& operator=(const Completion&) = delete;
    ~Completion() {
      if (promise.wanted()) promise.fail(Error(Code::aborted, "the callback was dropped without being called"));
    }
    detail::Promise<T> promise;
  };

  std::shared_ptr<const Completion> completion_;
};

namespace detail {

/// Takes a `std::function` and not the caller's lambda type, because GCC warns about a coroutine whose frame holds a
/// type with no linkage.
template <class T>
Async<T> await_callback(std::function<void(Callback<T>)> start) {
  const Future<T> result;
  start(Callback<T>(result.promise()));
  co_return co_await result.get();
}

}  // namespace detail

/// Awaits an operation that reports by callback: calls `start(done)` with a `Callback<T>`, and gives what `done` is
/// called with. The coroutine resumes on its own executor. Cancellation ends the wait, not the operation.
template <class T = void, class Start>
Async<T> from_callback(Start start) {
  return detail::await_callback<T>(
      [start = std::make_shared<Start>(std::move(start))](Callback<T> done) { (*start)(std::move(done)); });
}

}  // namespace coterie
