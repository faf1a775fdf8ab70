#pragma once

#include <coterie/base/async.hpp>

#include <memory>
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
  const auto keep = detail::make_keep<T>();
  detail::run_on_this_thread(detail::keep_result(std::move(body), keep));
  if constexpr (!std::is_void_v<T>) return detail::take_result<T>(keep);
}

/// Owns one I/O thread, for programs with no Asio loop of their own. Leases stay alive between its calls.
/// Destroying it ends the contexts and servers that were started on it.
class Runtime {
 public:
  Runtime();
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  /// Runs `body` on the I/O thread and blocks until it ends. Any number of threads may wait at once, but not the I/O
  /// thread itself, which gets `failed_precondition` instead of a deadlock.
  template <class T>
  T wait(Async<T> body) {
    const auto keep = detail::make_keep<T>();
    run(detail::keep_result(std::move(body), keep));
    if constexpr (!std::is_void_v<T>) return detail::take_result<T>(keep);
  }

  /// For a `Scope`, or Asio objects of your own. They must not outlive the runtime.
  asio::any_io_executor executor() const;

 private:
  class Thread;

  void run(Async<> body);

  std::unique_ptr<Thread> thread_;
};

}  // namespace coterie
