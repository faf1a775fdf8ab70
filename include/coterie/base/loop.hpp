#pragma once

#include <coterie/base/asio.hpp>
#include <coterie/base/chain.hpp>
#include <coterie/base/clock.hpp>
#include <coterie/base/error.hpp>
#include <coterie/base/task.hpp>

#include <list>
#include <memory>
#include <mutex>
#include <utility>

namespace coterie::detail {

/// Something that uses a loop's sockets, timers or executors, and so must not outlive it.
class LoopOwned {
 public:
  virtual ~LoopOwned() = default;
  /// The loop is being destroyed and runs nothing more: fail what others wait for, and let go.
  virtual void abandon() noexcept {}
};

/// A suspended coroutine, which belongs to its loop. If that ends, it is abandoned and then destroyed.
class Sleeper {
 public:
  virtual void abandon() noexcept = 0;
  virtual void destroy() noexcept = 0;

  Hook<Sleeper> among_sleepers;

 protected:
  ~Sleeper() = default;
};

class OwnLoop;

/// What Coterie attaches to an Asio execution context. It outlives the context, so that handles, kernels and other
/// threads can find out safely that their loop has ended.
class Loop {
 public:
  using Place = std::list<std::shared_ptr<LoopOwned>>::iterator;

  static std::shared_ptr<Loop> of(asio::execution_context& context);
  static std::shared_ptr<Loop> of(const asio::any_io_executor& executor);

  Clock& clock() const noexcept { return *clock_; }
  Random& random() const noexcept { return *random_; }

  // Both are for the loop's owner, before anything runs on it.
  void replace_sources(std::shared_ptr<Clock> clock, std::shared_ptr<Random> random) noexcept {
    clock_ = std::move(clock);
    random_ = std::move(random);
  }
  void promise_one_thread() noexcept { one_thread_ = true; }

  /// An executor that runs one handler at a time: `executor` itself where that is known to, else a strand of it.
  asio::any_io_executor serialised(const asio::any_io_executor& executor) const;

  /// Calls `f(owned)` unless the loop has ended, and keeps it from ending meanwhile. From any thread.
  template <class F>
  bool unless_ended(F&& f) {
    const std::lock_guard lock(mutex_);
    if (!ended_) std::forward<F>(f)(owned_);
    return !ended_;
  }

  void end() noexcept;

  /// Only inside `unless_ended`.
  auto& sleepers() noexcept { return sleepers_; }

 private:
  // Recursive, because posting to a strand that Asio has shut down destroys the handler on the spot.
  std::recursive_mutex mutex_;
  bool ended_ = false;
  std::list<std::shared_ptr<LoopOwned>> owned_;
  Chain<Sleeper, &Sleeper::among_sleepers> sleepers_;
  std::shared_ptr<Clock> clock_ = system_clock();
  std::shared_ptr<Random> random_ = system_random();
  bool one_thread_ = false;
};

/// What using something whose loop has ended gives.
Error loop_has_ended();

}  // namespace coterie::detail
