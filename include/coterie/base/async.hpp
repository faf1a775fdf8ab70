#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/asio.hpp>
#include <coterie/base/clock.hpp>
#include <coterie/base/result.hpp>
#include <coterie/base/scope.hpp>

#include <chrono>
#include <cstddef>
#include <exception>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace coterie {
namespace detail {

/// Holds a coroutine's result. The slot is shared, because a child can outlive its parent's frame when their loop is
/// destroyed.
template <class T>
using ResultSlot = std::shared_ptr<std::optional<Stored<T>>>;

template <class T>
ResultSlot<T> make_result_slot() {
  return std::make_shared<std::optional<Stored<T>>>();
}

/// Stores the result of `body` in `keep`. This erases `T`, so that the `run_` functions below are compiled once.
template <class T>
Async<> store_result(Async<T> body, ResultSlot<T> slot) {
  if constexpr (std::is_void_v<T>) {
    co_await std::move(body);
    slot->emplace();
  } else {
    slot->emplace(co_await std::move(body));
  }
}

template <class T>
Stored<T> take_result(const ResultSlot<T>& slot) {
  return std::move(slot->value());  // NOLINT(bugprone-unchecked-optional-access)
}

/// Returns `thrown`, with Asio's own exception for cancellation turned into an `Error`.
std::exception_ptr translate(const std::exception_ptr& thrown);

Async<> run_within(Duration limit, Async<> body);
Async<> run_all(std::vector<Async<>> bodies);
Async<std::optional<Error>> run_attempt(Async<> body);
/// Runs `body` shielded from cancellation. A caller that may be cancelled already must first turn `throw_if_cancelled`
/// off.
Async<> shielded(Async<> body);
Async<> run_finally(Async<> body, Async<> cleanup);
Async<> run_unless(Async<> failure, Async<> body);

/// Runs `body` beside `failure`, which can only throw. The first to end cancels the other.
template <class T>
Async<T> unless(Async<> failure, Async<T> body) {
  const auto slot = make_result_slot<T>();
  try {
    co_await run_unless(std::move(failure), store_result(std::move(body), slot));
  } catch (const Error&) {
    if (!slot->has_value()) throw;
  }
  if constexpr (!std::is_void_v<T>) co_return take_result<T>(slot);
}

template <class... T, std::size_t... I>
Async<std::tuple<Stored<T>...>> all_of(std::index_sequence<I...> /*places*/, Async<T>... bodies) {
  const std::tuple<ResultSlot<T>...> slots{make_result_slot<T>()...};
  std::vector<Async<>> erased;
  (erased.push_back(store_result(std::move(bodies), std::get<I>(slots))), ...);
  co_await run_all(std::move(erased));
  co_return std::tuple<Stored<T>...>(take_result<T>(std::get<I>(slots))...);
}

/// Paces a periodic job. After a stall `beat` does not catch up, so that the loop reads its sockets between any two
/// beats.
class Ticker {
 public:
  explicit Ticker(Duration period) : period_(period) {}
  Async<> tick();

 private:
  Duration period_;
  std::optional<Instant> due_;
};

}  // namespace detail

/// Waits for `duration`. Throws `cancelled` if the coroutine is cancelled first.
Async<> sleep(Duration duration);

/// Runs `body`; once `limit` has passed, cancels it, waits for it to end and throws `deadline_exceeded`. A value that
/// `body` got before it noticed is returned, never lost.
template <class T>
Async<T> within(Duration limit, Async<T> body) {
  const auto slot = detail::make_result_slot<T>();
  co_await detail::run_within(limit, detail::store_result(std::move(body), slot));
  if constexpr (!std::is_void_v<T>) co_return detail::take_result<T>(slot);
}

/// `within` with a deadline, which is turned into a duration when the wait begins.
template <class Clock, class Unit, class T>
Async<T> within(std::chrono::time_point<Clock, Unit> deadline, Async<T> body) {
  const Duration left = Duration(deadline.time_since_epoch()) - Duration(Clock::now().time_since_epoch());
  co_return co_await within(left, std::move(body));
}

/// Runs all of `bodies` side by side. The first error cancels the rest, and is thrown once they have ended.
/// An `Async<>` gives `std::monostate`.
template <class... T>
Async<std::tuple<detail::Stored<T>...>> all(Async<T>... bodies) {
  return detail::all_of<T...>(std::index_sequence_for<T...>(), std::move(bodies)...);
}

/// `all` for any number of bodies of one type, whose results keep their order.
template <class T>
Async<std::vector<T>> all(std::vector<Async<T>> bodies) {
  std::vector<detail::ResultSlot<T>> slots;
  std::vector<Async<>> erased;
  for (Async<T>& body : bodies) {
    slots.push_back(detail::make_result_slot<T>());
    erased.push_back(detail::store_result(std::move(body), slots.back()));
  }
  co_await detail::run_all(std::move(erased));
  std::vector<T> results;
  results.reserve(slots.size());
  for (const auto& slot : slots) results.push_back(detail::take_result<T>(slot));
  co_return results;
}

/// `all` for any number of bodies that return nothing.
inline Async<> all(std::vector<Async<>> bodies) { return detail::run_all(std::move(bodies)); }

/// Returns the value of `body`, or what it threw as an `Error`. Cancellation of the awaiting coroutine is still thrown.
template <class T>
Async<Result<T>> attempt(Async<T> body) {
  const auto slot = detail::make_result_slot<T>();
  const std::optional<Error> error = co_await detail::run_attempt(detail::store_result(std::move(body), slot));
  if (error) co_return Result<T>(*error);
  co_return Result<T>(detail::take_result<T>(slot));
}

/// Runs `body` and then `cleanup`, which no cancellation reaches. If both throw, the error of `body` wins.
template <class T>
Async<T> finally(Async<T> body, Async<> cleanup) {
  const auto slot = detail::make_result_slot<T>();
  co_await detail::run_finally(detail::store_result(std::move(body), slot), std::move(cleanup));
  if constexpr (!std::is_void_v<T>) co_return detail::take_result<T>(slot);
}

}  // namespace coterie
