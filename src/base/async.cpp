#include <coterie/base/async.hpp>

#include <coterie/base/promise.hpp>

#include <algorithm>

namespace coterie {
namespace detail {
namespace {

constexpr std::string_view cancelled_prefix = "the wait was cancelled; ";

Async<> sleep_until(Instant when) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  const Future<> fired;
  const Clock::Alarm alarm =
      Loop::of(executor)->clock().set_alarm(executor, when, [promise = fired.promise()] { promise.set(); });
  co_await fired.get();
}

/// The state that the body and the deadline of a `within` share. Both run on the strand of `scope`.
struct TimedCall {
  explicit TimedCall(const asio::any_io_executor& executor) : scope(executor) {}
  Scope scope;
  bool finished = false;
  bool expired = false;
  std::optional<Error> explanation;
};

Async<> run_body(std::shared_ptr<TimedCall> call, Async<> body) {
  try {
    co_await std::move(body);
  } catch (const Error& error) {
    if (error.message().starts_with(cancelled_prefix)) call->explanation = error;
    throw;
  }
  call->finished = true;
  call->scope.cancel();
}

Async<> run_deadline(std::shared_ptr<TimedCall> call, Instant deadline) {
  co_await sleep_until(deadline);
  call->expired = true;
  call->scope.cancel();
}

Async<> report_to(Promise<> promise, Async<> body) {
  try {
    co_await std::move(body);
    promise.set();
  } catch (...) {
    promise.fail(std::current_exception());
  }
}

}  // namespace

std::exception_ptr translate(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const asio::system_error& error) {
    if (error.code() == asio::error::operation_aborted) return std::make_exception_ptr(to_error(thrown));
    return thrown;
  } catch (...) {
    return thrown;
  }
}

Async<> run_within(Duration limit, Async<> body) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  const auto call = std::make_shared<TimedCall>(executor);
  call->scope.spawn(run_body(call, std::move(body)));
  call->scope.spawn(run_deadline(call, later(Loop::of(executor)->clock().now(), limit)));
  try {
    co_await call->scope.join();
  } catch (const Error&) {
    if (!call->finished) throw;
  }
  if (call->finished) co_return;
  const std::optional<Error>& why = call->explanation;
  if (!call->expired) throw why.value_or(Error(Code::cancelled, "the wait was cancelled"));
  const std::string text = "no result within " + describe(std::max(limit, Duration::zero()));
  if (!why) throw Error(Code::deadline_exceeded, text);
  throw Error(Code::deadline_exceeded, text + "; " + why->message().substr(cancelled_prefix.size()), why->task(),
              why->op());
}

Error cancelled_while(const std::string& state, std::string task, std::string op) {
  return {Code::cancelled, std::string(cancelled_prefix) + state, std::move(task), std::move(op)};
}

Async<> run_all(std::vector<Async<>> bodies) {
  Scope scope(co_await asio::this_coro::executor);
  for (Async<>& body : bodies) scope.spawn(std::move(body));
  co_await scope.join();
}

Async<> run_unless(Async<> failure, Async<> body) {
  Scope scope(co_await asio::this_coro::executor);
  const auto run_and_cancel = [](Async<> first, Scope* both) -> Async<> {
    co_await std::move(first);
    both->cancel();
  };
  scope.spawn(run_and_cancel(std::move(body), &scope));
  scope.spawn(std::move(failure));
  co_await scope.join();
}

Async<std::optional<Error>> run_attempt(Async<> body) {
  std::optional<Error> error;
  try {
    co_await std::move(body);
  } catch (const std::exception&) {
    error = to_error(std::current_exception());
  }
  const asio::cancellation_state state = co_await asio::this_coro::cancellation_state;
  if (error && state.cancelled() != asio::cancellation_type::none)
    throw Error(Code::cancelled, "the wait was cancelled");
  co_return error;
}

Async<> shielded(Async<> body) {
  const Future<> ended;
  Scope scope(co_await asio::this_coro::executor);
  scope.spawn(report_to(ended.promise(), std::move(body)));
  std::function<void()> ignore_cancellation = [] {};
  co_await ended.get(std::move(ignore_cancellation));
}

Async<> run_finally(Async<> body, Async<> cleanup) {
  std::exception_ptr thrown;
  try {
    co_await std::move(body);
  } catch (...) {
    thrown = translate(std::current_exception());
  }
  const bool throws = co_await asio::this_coro::throw_if_cancelled();
  co_await asio::this_coro::throw_if_cancelled(false);
  try {
    co_await shielded(std::move(cleanup));
  } catch (...) {
    if (!thrown) thrown = translate(std::current_exception());
  }
  co_await asio::this_coro::throw_if_cancelled(throws);
  if (thrown) std::rethrow_exception(thrown);
}

Async<> Ticker::tick() {
  const Instant now = Loop::of(co_await asio::this_coro::executor)->clock().now();
  due_ = std::max(later(due_.value_or(now), period_), later(now, period_ / 2));
  co_await sleep_until(*due_);
}

}  // namespace detail

Async<> sleep(Duration duration) {
  const detail::Instant now = detail::Loop::of(co_await asio::this_coro::executor)->clock().now();
  co_await detail::sleep_until(detail::later(now, duration));
}

}  // namespace coterie
