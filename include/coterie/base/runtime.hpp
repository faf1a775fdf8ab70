#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/async.hpp>
#include <coterie/base/awaiter.hpp>

#include <exception>
#include <future>
#include <memory>
#include <stop_token>
#include <type_traits>
#include <utility>

namespace coterie {
namespace detail {
void run_on_this_thread(Async<> body);
}

/// Runs a new loop on this thread until `body` ends, and returns its value or throws its error: for `main` and tests.
/// Contexts and servers that were started on the loop end with it. To keep them between blocking calls, use `Runtime`.
template <class T>
T sync_wait(Async<T> body) {
  const auto slot = detail::make_result_slot<T>();
  detail::run_on_this_thread(detail::store_result(std::move(body), slot));
  if constexpr (!std::is_void_v<T>) return detail::take_result<T>(slot);
}

/// Owns one I/O thread, for programs with no Asio loop of their own. Leases stay alive between its calls. Destroying
/// the runtime ends the contexts and servers that were started on it.
class Runtime {
 public:
  /// Starts the thread.
  Runtime();
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  /// Runs `body` on the I/O thread and blocks until it ends. Any number of threads may wait at once, but not one that
  /// is running the loop, which gets `failed_precondition` instead of a deadlock.
  template <class T>
  T wait(Async<T> body) {
    const auto slot = detail::make_result_slot<T>();
    run(detail::store_result(std::move(body), slot));
    if constexpr (!std::is_void_v<T>) return detail::take_result<T>(slot);
  }

  /// Like `wait`, but this thread runs the loop meanwhile, in the I/O thread's place: so it also runs the runtime's
  /// other coroutines and handlers, including the bodies of other threads' calls. Calls that follow each other closely
  /// wake no thread. The I/O thread takes over one or two milliseconds after the last. If several threads drive at
  /// once, one of them runs the loop until its own body has ended.
  template <class T>
  T drive(Async<T> body) {
    if constexpr (std::is_void_v<T>) {
      run_here(detail::valid(std::move(body)));
    } else {
      const auto slot = detail::make_result_slot<T>();
      run_here(detail::store_result(detail::valid(std::move(body)), slot));
      return detail::take_result<T>(slot);
    }
  }

  /// Starts `body` on the I/O thread at once. Dropping the future neither waits nor cancels. A request on `stop`
  /// cancels `body`, and the future then holds `cancelled`, as it does if the runtime is destroyed first. Do not block
  /// on the future on the I/O thread.
  template <class T>
  std::future<T> future(Async<T> body, std::stop_token stop = {}) {
    const auto slot = detail::make_result_slot<T>();
    const auto promise = std::make_shared<std::promise<T>>();
    std::future<T> result = promise->get_future();
    detail::spawn_with_callback(executor(), detail::store_result(detail::valid(std::move(body)), slot), std::move(stop),
                                [slot, promise](std::exception_ptr thrown) {
                                  if (thrown) {
                                    promise->set_exception(std::move(thrown));
                                  } else if constexpr (std::is_void_v<T>) {
                                    promise->set_value();
                                  } else {
                                    promise->set_value(detail::take_result<T>(slot));
                                  }
                                });
    return result;
  }

  /// Lets a coroutine of your own type await `body`, which runs on the I/O thread. When `body` has ended, `resume` is
  /// given the waiting coroutine. A request on `stop` cancels `body`, and the `co_await` then throws `cancelled`, as it
  /// does if the runtime is destroyed first.
  template <class T>
  Awaiter<T> awaiter(Async<T> body, Resume resume, std::stop_token stop = {}) {
    return {executor(), std::move(body), std::move(resume), std::move(stop)};
  }

  /// The I/O thread's executor, for a `Scope` or for Asio objects of your own. Those must not outlive the runtime.
  asio::any_io_executor executor() const;

 private:
  class Thread;

  void run(Async<> body);
  void run_here(Async<> body);

  std::unique_ptr<Thread> thread_;
};

}  // namespace coterie
