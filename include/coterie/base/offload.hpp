#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/async.hpp>

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

namespace coterie {
namespace detail {

Async<> run_offloaded(std::function<void()> function);

/// Takes a `std::function` for the reason that `await_callback` does.
template <class T>
Async<T> await_offloaded(std::function<T()> function) {
  if constexpr (std::is_void_v<T>) {
    co_await run_offloaded(std::move(function));
  } else {
    const auto slot = make_result_slot<T>();
    std::function<void()> store = [slot, function = std::move(function)] { slot->emplace(function()); };
    co_await run_offloaded(std::move(store));
    co_return take_result<T>(slot);
  }
}

}  // namespace detail

/// Calls `function()` on another thread, and gives its result or throws what it threw. Meanwhile the loop goes on, and
/// so do ops, sends, collectives and heartbeats. The coroutine resumes on its own executor.
///
/// The function may use the coroutine's variables: once it has begun, neither cancellation nor the end of the loop goes
/// on without it. So it must not itself wait for that loop, if the loop may end meanwhile. Each loop keeps its threads
/// for the next call, and has as many as run at once, up to 256.
template <class Function, class T = std::remove_cvref_t<std::invoke_result_t<Function&>>>
Async<T> offload(Function function) {
  return detail::await_offloaded<T>(
      [function = std::make_shared<Function>(std::move(function))]() -> T { return (*function)(); });
}

}  // namespace coterie
