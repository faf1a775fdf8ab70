#pragma once

#include <coterie/base/async.hpp>
#include <coterie/base/promise.hpp>

#include <functional>
#include <memory>
#include <utility>

namespace coterie::detail {

/// The way from any thread to the state of one server or context, which is touched only on this strand. It may outlive
/// its loop; what is posted then is dropped.
class Strand : public std::enable_shared_from_this<Strand> {
 public:
  explicit Strand(const asio::any_io_executor& executor);
  Strand(const Strand&) = delete;
  Strand& operator=(const Strand&) = delete;
  ~Strand();

  /// False, with `f` dropped, if the loop has ended.
  template <class F>
  bool post(F f) {
    if (own_loop_ != nullptr) return push(Task(std::move(f)));
    return loop_->unless_ended([&](auto&) { asio::post(seat_->executor, std::move(f)); });
  }

  /// The same, for an `f` that resumes none of the user's coroutines. It may run while one waits in place.
  template <class F>
  void post_internal(F f) {
    if (running_here()) return push_internal(Task(std::move(f)));
    post(std::move(f));
  }

  /// Whether this thread is known to be inside one of the strand's handlers, and so may touch its state directly.
  bool running_here() const noexcept;

  /// Awaits, from any loop, the coroutine that `make()` returns on the strand. Cancellation is passed on to it.
  template <class T>
  Async<T> run(std::function<Async<T>()> make) {
    return run_typed<T>(shared_from_this(), std::move(make));
  }

  // The rest is for code that runs on the loop.

  const asio::any_io_executor& executor() const noexcept { return seat_->executor; }
  Clock& clock() const noexcept { return loop_->clock(); }
  Random& random() const noexcept { return loop_->random(); }
  /// Makes the loop the owner of `object`, in place of the one before; null for none.
  void keep(std::shared_ptr<LoopOwned> object);

 private:
  struct Seat final : LoopOwned {
    void abandon() noexcept override {
      if (const auto leaving = std::move(object)) leaving->abandon();
    }
    asio::any_io_executor executor;
    std::shared_ptr<LoopOwned> object;
  };

  bool push(Task task);
  void push_internal(Task task);
  static Async<> run_erased(std::shared_ptr<Strand> self, std::function<Async<>()> make);

  template <class T>
  static Async<T> run_typed(std::shared_ptr<Strand> self, std::function<Async<T>()> make) {
    const auto keep = make_keep<T>();
    std::function<Async<>()> erased = [make = std::move(make), keep] { return keep_result(make(), keep); };
    co_await run_erased(std::move(self), std::move(erased));
    if constexpr (!std::is_void_v<T>) co_return take_result<T>(keep);
  }

  std::shared_ptr<Loop> loop_;
  Loop::Place place_;
  Seat* seat_ = nullptr;
  OwnLoop* own_loop_ = nullptr;  // valid until `loop_` has ended
};

}  // namespace coterie::detail
