#pragma once

#include <coterie/base/async.hpp>
#include <coterie/base/promise.hpp>

#include <functional>
#include <memory>
#include <utility>

namespace coterie::detail {

class Baton;

/// Runs handlers one at a time for one server or context, whose state only those handlers may touch. Any thread may
/// post to a strand. A strand may outlive its loop, and then drops what is posted.
class Strand : public std::enable_shared_from_this<Strand> {
 public:
  explicit Strand(const asio::any_io_executor& executor);
  Strand(const Strand&) = delete;
  Strand& operator=(const Strand&) = delete;
  ~Strand();

  /// Queues `f`. Returns false, and drops `f`, if the loop has ended.
  template <class F>
  bool post(F f) {
    if (own_loop_ != nullptr) return push(Task(std::move(f)));
    return loop_->unless_ended([&](auto&) { asio::post(state_->executor, std::move(f)); });
  }

  /// Queues `f` as an internal task, which may run while a coroutine waits in place. `f` must resume no user coroutine.
  template <class F>
  void post_internal(F f) {
    if (running_here()) return push_internal(Task(std::move(f)));
    post(std::move(f));
  }

  /// Whether this thread is running the strand's `OwnLoop`, and so may touch the strand's state without posting. Always
  /// false on any other kind of executor.
  bool running_here() const noexcept;

  /// Calls `f` as the strand, on this thread, if that needs no wait: this thread is running the strand's loop, or was
  /// the last to drive it and nobody is running it now. Returns false, without calling `f`, otherwise.
  template <class F>
  bool try_run_here(F&& f) {
    if (!running_here()) return borrow_loop(std::ref(f));
    f();
    return true;
  }

  /// Awaits, from any loop, the coroutine that `make()` returns on the strand. Cancellation is passed on to it.
  template <class T>
  Async<T> run(std::function<Async<T>()> make) {
    return run_typed<T>(shared_from_this(), std::move(make));
  }

  // The rest is for code that runs on the loop.

  const asio::any_io_executor& executor() const noexcept { return state_->executor; }
  Clock& clock() const noexcept { return loop_->clock(); }
  Random& random() const noexcept { return loop_->random(); }
  /// Has the loop own `object` until the loop or the strand ends. Releases the object of the previous call.
  void keep(std::shared_ptr<LoopOwned> object);

 private:
  /// The part of a strand that must not outlive the loop.
  struct State final : LoopOwned {
    void abandon() noexcept override {
      if (const auto leaving = std::move(object)) leaving->abandon();
    }
    asio::any_io_executor executor;
    std::shared_ptr<LoopOwned> object;
  };

  bool borrow_loop(const std::function<void()>& f);
  bool push(Task task);
  void push_internal(Task task);
  static Async<> run_erased(std::shared_ptr<Strand> self, std::function<Async<>()> make);

  template <class T>
  static Async<T> run_typed(std::shared_ptr<Strand> self, std::function<Async<T>()> make) {
    const auto slot = make_result_slot<T>();
    std::function<Async<>()> erased = [make = std::move(make), slot] { return store_result(make(), slot); };
    co_await run_erased(std::move(self), std::move(erased));
    if constexpr (!std::is_void_v<T>) co_return take_result<T>(slot);
  }

  std::shared_ptr<Loop> loop_;
  Loop::Place place_;
  State* state_ = nullptr;
  OwnLoop* own_loop_ = nullptr;   // valid until `loop_` has ended
  std::shared_ptr<Baton> baton_;  // null unless the loop is a `Runtime`'s
};

}  // namespace coterie::detail
