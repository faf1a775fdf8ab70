#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/client/context.hpp>
#include <coterie/client/typed_call.hpp>

#include <cstddef>
#include <iterator>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace coterie {

/// For `Context::pool`.
struct PoolOptions {
  /// How often a call runs again after its worker was lost. With zero, no call ever runs twice.
  int retries = 3;
  /// The most calls that one worker has at a time. Zero means one for each of its threads and, while calls are so short
  /// that it would otherwise wait for the next, up to 256 more. Set it for procedures that wait as coroutines.
  std::size_t in_flight = 0;
  /// Once calls have waited this long in a pool that has no worker, all that wait fail with `unavailable`. Zero means
  /// never.
  Duration worker_timeout = std::chrono::seconds(30);
  /// Takes a lost worker back once its address answers again, as `Context::add` would.
  bool reconnect = true;
};

/// A pool's counts since it was made.
struct PoolStats {
  std::size_t submitted = 0;
  std::size_t succeeded = 0;
  /// Those that were cancelled too.
  std::size_t failed = 0;
  /// How often a call was run again because its worker was lost.
  std::size_t retried = 0;
  /// The workers that take calls now.
  std::size_t workers = 0;

  std::size_t unfinished() const noexcept { return submitted - succeeded - failed; }
};

namespace detail {

class Scheduler;

/// Throws `error` with the item's place in front, and cancels all of `calls`.
[[noreturn]] void fail_map(const Error& error, std::size_t item, std::vector<PendingCall>& calls);

template <class R>
using Mapped = std::conditional_t<std::is_void_v<R>, void, std::vector<Stored<R>>>;

template <class R>
Async<Mapped<R>> results_of(std::vector<PendingCall> calls) {
  std::vector<Stored<R>> results;
  results.reserve(calls.size());
  for (PendingCall& call : calls) call.ready();  // so that a cancelled wait cancels them all
  for (PendingCall& call : calls) {
    if (!call.ready()) co_await call.wait();
    try {
      results.push_back(decode_result<R>(call));
    } catch (const Error& error) {
      fail_map(error, results.size(), calls);
    }
  }
  if constexpr (!std::is_void_v<R>) co_return results;
}

template <class Range>
using ItemOf = std::iter_value_t<decltype(std::begin(std::declval<const Range&>()))>;

}  // namespace detail

/// Runs calls of procedures on whichever of its workers is free, and prefers one that holds a call's handles. It
/// follows the context's cluster as tasks come, go and drain. Copies share it, keep the context open, and may be used
/// from any thread.
///
/// **A call runs at least once, and may run more than once.** If its worker is lost, nobody knows how far it got, so it
/// runs again elsewhere, up to `PoolOptions::retries` times. A kernel whose effects must not repeat can tell by
/// `Call::id` and `Call::attempt`. A call that throws is not run again. Each call ends exactly once for its caller.
///
/// A call that was lost with its worker may have killed it, so it runs again apart from other calls, at least for
/// its first second. If it is lost once more, it is not given the pool's last worker. It fails with `aborted` if it had
/// the lost worker to itself, and otherwise with `unavailable`; the error shows its arguments, and names the workers.
class Pool {
 public:
  Pool() = default;

  /// Queues a call, which starts as soon as a worker is free, even if the `Async` is dropped. Its arguments and errors
  /// are those of `Device::call`, but its handles are copied whatever the `Placement`, and `Context::sync` knows
  /// nothing of it. Cancelling the wait cancels the call.
  template <class R, class... Parameters, class... Args>
  Async<R> submit(const Procedure<R(Parameters...)>& procedure, const Args&... arguments) const {
    return submit(CallOptions(), procedure, arguments...);
  }
  template <class R, class... Parameters, class... Args>
  Async<R> submit(const CallOptions& options, const Procedure<R(Parameters...)>& procedure,
                  const Args&... arguments) const {
    return detail::result_of<R>(submit_encoded(detail::encode_call(procedure, arguments...), options));
  }

  /// Submits a call for each place in `ranges`, which has one range for each parameter, and gives the results in that
  /// order. The first error in that order cancels the calls that are left, and is thrown with its place. Throws
  /// `invalid_argument` at once, with nothing submitted, if the ranges differ in length.
  template <class R, class... Parameters, class... Ranges>
  Async<detail::Mapped<R>> map(const Procedure<R(Parameters...)>& procedure, const Ranges&... ranges) const {
    static_assert(sizeof...(Ranges) != 0, "map takes one range for each parameter, and so needs at least one");
    std::vector<detail::CallPtr> calls;
    std::tuple places{std::begin(ranges)...};
    std::apply(
        [&](auto&... next) {
          for (; ((next != std::end(ranges)) && ...); (++next, ...))
            calls.push_back(detail::encode_call(procedure, static_cast<const detail::ItemOf<Ranges>&>(*next)...));
          if (((next != std::end(ranges)) || ...))
            throw Error(Code::invalid_argument, "the ranges differ in length", {}, std::string(procedure.name()));
        },
        places);
    std::vector<detail::PendingCall> pending;
    pending.reserve(calls.size());
    for (detail::CallPtr& call : calls) pending.push_back(submit_encoded(std::move(call), {}));
    return detail::results_of<R>(std::move(pending));
  }

  /// Waits until at most `unfinished` calls have not ended. The queue itself has no bound, so a producer that could
  /// outrun the workers awaits this between its calls.
  Async<> throttle(std::size_t unfinished) const;
  /// Waits until every call has ended. It throws none of their errors.
  Async<> join() const { return throttle(0); }
  /// It does not wait.
  PoolStats stats() const;

  /// For the library: `submit`, with the types erased.
  detail::PendingCall submit_encoded(detail::CallPtr call, const CallOptions& options) const;

  explicit operator bool() const noexcept { return scheduler_ != nullptr; }

 private:
  friend class Context;

  std::shared_ptr<detail::Scheduler> scheduler_;
  std::shared_ptr<detail::CallPort> port_;
};

}  // namespace coterie
