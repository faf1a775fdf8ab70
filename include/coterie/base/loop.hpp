#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/asio.hpp>
#include <coterie/base/clock.hpp>
#include <coterie/base/error.hpp>
#include <coterie/base/intrusive_list.hpp>
#include <coterie/base/recycler.hpp>
#include <coterie/base/task.hpp>

#include <list>
#include <memory>
#include <mutex>
#include <utility>

namespace coterie::detail {

/// An object that uses a loop's sockets, timers or executors, and so must not outlive it.
class LoopOwned {
 public:
  virtual ~LoopOwned() = default;
  /// Called when the loop ends and will run nothing more. Fails the object's promises and releases what it holds.
  virtual void abandon() noexcept {}
};

/// A suspended coroutine, which its loop owns. When the loop ends, it calls `abandon` on all of them, then `destroy`.
class Suspended {
 public:
  virtual void abandon() noexcept = 0;
  virtual void destroy() noexcept = 0;

  ListHook<Suspended> hook;

 protected:
  ~Suspended() = default;
};

class OwnLoop;

/// What Coterie attaches to an Asio execution context. It outlives the context, so that handles, kernels and other
/// threads can find out safely that their loop has ended.
class Loop {
 public:
  using Owned = std::list<std::shared_ptr<LoopOwned>, Recycled<std::shared_ptr<LoopOwned>>>;
  using Place = Owned::iterator;

  static std::shared_ptr<Loop> of(asio::execution_context& context);
  static std::shared_ptr<Loop> of(const asio::any_io_executor& executor);

  Clock& clock() const noexcept { return *clock_; }
  Random& random() const noexcept { return *random_; }

  // The loop's owner may call these two before anything runs on the loop.
  void replace_sources(std::shared_ptr<Clock> clock, std::shared_ptr<Random> random) noexcept {
    clock_ = std::move(clock);
    random_ = std::move(random);
  }
  void promise_one_thread() noexcept { one_thread_ = true; }

  /// Returns `executor` if it is known to run one handler at a time, and otherwise a strand of it.
  asio::any_io_executor serialised(const asio::any_io_executor& executor) const;

  /// Calls `f` with the list of `LoopOwned` objects, and keeps the loop from ending meanwhile. Returns false, without
  /// calling `f`, if the loop has ended. Any thread may call it.
  template <class F>
  bool unless_ended(F&& f) {
    const std::lock_guard lock(mutex_);
    if (!ended_) std::forward<F>(f)(owned_);
    return !ended_;
  }

  void end() noexcept;

  /// The loop's suspended coroutines. Use the list only inside `unless_ended`.
  auto& suspended() noexcept { return suspended_; }

 private:
  // Recursive, because posting to a strand that Asio has shut down destroys the handler on the spot.
  std::recursive_mutex mutex_;
  bool ended_ = false;
  Owned owned_;
  IntrusiveList<Suspended, &Suspended::hook> suspended_;
  std::shared_ptr<Clock> clock_ = system_clock();
  std::shared_ptr<Random> random_ = system_random();
  bool one_thread_ = false;
};

/// The error for using an object whose loop has ended.
Error loop_has_ended();

}  // namespace coterie::detail
