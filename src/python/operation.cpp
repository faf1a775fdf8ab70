#include "python/operation.hpp"

#include <coterie/base/callback.hpp>

#include <algorithm>
#include <cmath>
#include <list>
#include <string>

namespace coterie::python {
namespace {

using namespace std::chrono_literals;
using Time = Deadlines::Time;

/// How long a blocked thread goes without running Python's signal handlers.
constexpr auto between_signal_checks = 40ms;

Time deadline_after(Operation::Seconds timeout) {
  if (!timeout) return Time::max();
  if (std::isnan(*timeout)) throw Error(Code::invalid_argument, "the timeout is not a number");
  const Duration century = 24h * 365 * 100;
  return Time::clock::now() +
         std::chrono::duration_cast<Time::duration>(std::clamp(Duration(*timeout), Duration::zero(), century));
}

/// As `within` would report it. A cancelled wait says after a semicolon what it was waiting for.
Error timed_out(Duration limit, const Error& cancellation) {
  const std::string& said = cancellation.message();
  return {Code::deadline_exceeded,
          "no result within " + detail::describe(limit) + said.substr(std::min(said.find(';'), said.size())),
          cancellation.task(), cancellation.op()};
}

Async<> nothing() { co_return; }

}  // namespace

struct Operation::State {
  State(Async<> work, SharedObject memory, Convert conversion)
      : kept(std::move(memory)), body(std::move(work)), convert(std::move(conversion)) {}

  static Async<> run(std::shared_ptr<State> self, Async<> body, Time deadline, Seconds timeout) {
    std::optional<Deadlines::Entry> expiry;
    if (timeout) expiry.emplace(self->process.deadlines, deadline, [&] { self->expire(*timeout); });
    try {
      co_await std::move(body);
    } catch (...) {
      self->error = detail::to_error(std::current_exception());
    }
    self->end();
  }

  /// Ends when the operation does, or at `until`.
  static Async<> watch(State* self, Time until) {
    if (self->done) co_return;
    std::optional<Deadlines::Entry> expiry;
    std::list<Callback<>>::iterator place;
    co_await from_callback([&](const Callback<>& wake) {
      place = self->watchers.insert(self->watchers.end(), wake);
      expiry.emplace(self->process.deadlines, until, [&place] { (*place)(); });
    });
    self->watchers.erase(place);
  }

  void drive(Time until) {
    process.driven = true;
    const WithoutGil released;
    process.runtime.drive(watch(this, std::min(until, Time::clock::now() + between_signal_checks)));
  }

  void expire(double timeout) {
    {
      const std::lock_guard lock(mutex);
      if (!expired_after) expired_after = Duration(std::max(timeout, 0.0));
    }
    scope.cancel();
  }

  void end() {
    std::unique_lock lock(mutex);
    if (error && error->code() == Code::cancelled && expired_after) error = timed_out(*expired_after, *error);
    done = true;
    SharedObject callback = std::move(on_done);
    lock.unlock();
    for (const Callback<>& wake : watchers) wake();
    if (callback) call_soon(std::move(callback));
  }

  void call_soon(SharedObject callback) const {
    process.callbacks.push([callback = std::move(callback)] { return nb::make_tuple(nb::handle(callback.get())); });
  }

  Process& process = Process::current();
  // Used with the GIL. `kept` is destroyed last.
  SharedObject kept;
  std::optional<Async<>> body;
  Convert convert;

  Scope scope{process.runtime.executor()};
  /// Used on the loop.
  std::list<Callback<>> watchers;
  /// Written on the loop, before `done`.
  std::optional<Error> error;
  std::atomic<bool> done{false};

  std::mutex mutex;
  std::optional<Duration> expired_after;
  SharedObject on_done;
};

Operation::Operation(Async<> body, nb::object kept, Convert convert)
    : state_(std::make_shared<State>(std::move(body), kept ? share(std::move(kept)) : nullptr, std::move(convert))) {}

void Operation::start(Seconds timeout) {
  State& state = **state_;
  const Time deadline = deadline_after(timeout);
  if (!state.body) return;
  state.scope.spawn(State::run(*state_, std::move(*state.body), deadline, timeout));
  state.body.reset();
}

bool Operation::join(Seconds timeout) {
  State& state = **state_;
  const Time deadline = deadline_after(timeout);
  for (start({}); !state.done;) {
    state.drive(deadline);
    if (state.done) break;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    state.process.check();  // a signal handler may have forked
    if (Time::clock::now() >= deadline) return false;
  }
  return true;
}

void Operation::finish(Seconds timeout) {
  try {
    if (join(timeout)) return;
    (*state_)->expire(timeout.value_or(0));
    join({});
  } catch (const nb::python_error&) {
    cancel();
    throw;
  }
}

nb::object Operation::wait(Seconds timeout) {
  finish(timeout);
  return result();
}

void Operation::notify(nb::object callback) {
  State& state = **state_;
  if (state.process.callbacks.closed()) throw Error(Code::failed_precondition, "the interpreter is exiting");
  SharedObject shared = share(std::move(callback));
  {
    const std::lock_guard lock(state.mutex);
    if (!state.done) shared.swap(state.on_done);
  }
  if (shared) return state.call_soon(std::move(shared));
  // After a drive the I/O thread stays away for a millisecond or two, but this caller will not come back to drive.
  if (!std::exchange(state.process.driven, false)) return;
  const WithoutGil released;
  state.process.runtime.wait(nothing());
}

void Operation::cancel() {
  State& state = **state_;
  start({});
  state.scope.cancel();
  if (!state.done) state.drive(Time::max());
}

bool Operation::done() const { return (*state_)->done; }

nb::object Operation::result() {
  State& state = **state_;
  if (!state.done) throw Error(Code::failed_precondition, "the operation has not ended");
  state.kept.reset();
  if (state.error) throw Error(*state.error);
  if (!value_) {
    const Convert convert = std::exchange(state.convert, {});
    const nb::object then = std::move(then_);
    nb::object value = convert ? convert() : nb::none();
    value_ = then ? then(value) : std::move(value);
  }
  return value_;
}

}  // namespace coterie::python
