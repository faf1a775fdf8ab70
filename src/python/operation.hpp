#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "python/process.hpp"

namespace coterie::python {

/// One wait of the library. Each is bound once, as a function that gives an `Operation`, and the package makes its
/// blocking form and its asyncio form from that. All methods need the GIL.
class Operation {
 public:
  /// Gives the result to Python, once the body has ended without an error.
  using Convert = std::function<nb::object()>;
  using Seconds = std::optional<double>;

  /// `kept` owns the memory that `body` uses, and stays alive for as long as that runs.
  explicit Operation(Async<> body, nb::object kept = {}, Convert convert = {});

  template <class T, class F>
  static Operation of(Async<T> body, F to_python, nb::object kept = {}) {
    const auto slot = detail::make_result_slot<T>();
    return Operation(detail::store_result(std::move(body), slot), std::move(kept),
                     [slot, to_python] { return nb::cast(to_python(detail::take_result<T>(slot))); });
  }

  /// Has `result` give `function(value)` in place of the value.
  void then(nb::object function) { then_ = std::move(function); }
  /// Runs it in the background, where it is cancelled after `timeout`. Does nothing if it has started.
  void start(Seconds timeout);
  /// Runs the loop on this thread until it has ended or `timeout` has passed, and says whether it has ended.
  bool join(Seconds timeout);
  /// `join`, but the timeout, or the exception of a signal handler, cancels it.
  void finish(Seconds timeout);
  /// `finish`, and then `result`.
  nb::object wait(Seconds timeout);
  /// Has a thread of `Process::callbacks` call `callback` once it has ended. There is at most one.
  void notify(nb::object callback);
  /// Cancels it, and waits a moment for it to end.
  void cancel();
  bool done() const;
  /// Its value or its error, once it is `done`. No two threads may make the first call at once.
  nb::object result();

 private:
  struct State;

  Owned<std::shared_ptr<State>> state_;
  nb::object then_;
  nb::object value_;
};

}  // namespace coterie::python
