#pragma once

#include <coterie/base/asio.hpp>
#include <coterie/base/loop.hpp>
#include <coterie/base/recycler.hpp>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <asio/executor_work_guard.hpp>

#include "base/checked_mutex.hpp"

namespace coterie::detail {

class Baton;

/// A source of events, such as a link's stream, that an `OwnLoop` can poll faster than the kernel could wake it.
class Poller {
 public:
  /// Handles the events that are ready, and returns whether there were any. The call may destroy the poller.
  virtual bool poll() = 0;
  /// The loop no longer calls `poll`, so the poller must have the kernel report its next event. Must run no callback.
  virtual void on_polling_stopped() = 0;

 protected:
  ~Poller() = default;
};

/// Freed memory that an `OwnLoop` keeps for reuse by the code that runs on it.
class LoopCache {
 public:
  virtual ~LoopCache() = default;
  /// Frees what has not been reused lately. The loop calls it about once a second, from a call of `OwnLoop::cache`
  /// until it returns false.
  virtual bool trim() noexcept = 0;
};

/// The event loop behind `sync_wait` and `Runtime`, which one thread at a time runs. Waking a parked thread costs
/// several round trips on loopback, so after any activity the loop polls for a moment before it parks. It has its own
/// queue of tasks, because each poll of Asio's queue costs a system call. Timers and sockets stay with Asio's reactor.
class OwnLoop {
 public:
  class Executor {
   public:
    explicit Executor(OwnLoop& loop) noexcept : loop_(&loop) {}

    OwnLoop& loop() const noexcept { return *loop_; }
    asio::io_context& query(asio::execution::context_t /*property*/) const noexcept { return *loop_->io_; }
    static constexpr asio::execution::blocking_t query(asio::execution::blocking_t /*property*/) noexcept {
      return asio::execution::blocking_t::never;
    }
    Executor require(asio::execution::blocking_t::never_t /*property*/) const noexcept { return *this; }
    template <class F>
    void execute(F f) const {
      loop_->push(Task(std::move(f)));
    }

    friend bool operator==(const Executor&, const Executor&) = default;

   private:
    OwnLoop* loop_;
  };

  /// Makes `loop`, which may be null, this thread's `current` loop until the end of the scope.
  class Current {
   public:
    explicit Current(OwnLoop* loop) noexcept;
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    OwnLoop* outer_;
  };

  /// Makes this thread the one that runs `loop`, until the end of the scope. No other thread may be running it.
  class Running {
   public:
    explicit Running(OwnLoop& loop) noexcept : current_(&loop), blocks_(loop.blocks_) {}

   private:
    Current current_;
    BlockCache::Use blocks_;
  };

  /// The owner of a loop that is run by `step`. It takes the place of the system's clock in `wait_in_place`.
  class Stepper {
   public:
    /// A poll in `wait_in_place` has found nothing. Lets time pass, and returns false to end the wait.
    virtual bool on_idle_poll() = 0;
    /// `wait_in_place` has succeeded, so a coroutine goes on without suspending.
    virtual void on_waited_in_place() = 0;

   protected:
    ~Stepper() = default;
  };

  /// What `step` can do: run one task, call each poller once, run Asio's ready handlers, or release every poller.
  enum class Phase : std::uint8_t { task, pollers, reactor, park };

  /// A loop with a `stepper` must be run by `step`, and one without by `run`.
  explicit OwnLoop(Stepper* stepper = nullptr);
  OwnLoop(const OwnLoop&) = delete;
  OwnLoop& operator=(const OwnLoop&) = delete;
  ~OwnLoop();

  /// The loop that this thread is running, or null.
  static OwnLoop* current() noexcept;
  /// The loop of an `OwnLoop::Executor`. Null for any other executor, even a strand that wraps one.
  static OwnLoop* behind(const asio::any_io_executor& executor) noexcept;

  const std::shared_ptr<Loop>& loop() const noexcept { return loop_; }
  asio::execution_context& context() const noexcept { return *io_; }

  /// For a `Runtime`'s loop, before `run`: only the holder of `baton` runs it, and a `push` from any other thread
  /// summons one.
  void share_by(std::shared_ptr<Baton> baton) noexcept { baton_ = std::move(baton); }
  const std::shared_ptr<Baton>& baton() const noexcept { return baton_; }

  // Any thread may call these four.
  void push(Task task);
  void stop();
  bool stopped() const noexcept { return stopped_.load(std::memory_order_relaxed); }
  bool has_remote_tasks() const noexcept { return has_remote_tasks_.load(std::memory_order_relaxed); }

  // The rest is for the thread that runs the loop.

  /// Runs the loop until `stop` or `pause`. An exception from a task propagates, and `run` may then be called again.
  /// `first` is called before any task, and may wait in place.
  void run(const std::function<void()>& first = {});
  /// Makes `run` return after the present task.
  void pause() noexcept { pausing_ = true; }
  /// Whether `run` has left tasks behind.
  bool has_tasks() const noexcept { return next_in_batch_ != batch_.size() || !queued_.empty() || has_remote_tasks(); }
  /// Whether no task is queued on this thread that may resume a user's coroutine.
  bool only_internal_tasks() const noexcept {
    return next_in_batch_ == batch_.size() && queued_.size() == internal_tasks_;
  }
  /// Does one piece of what `run` does, for a simulation, and returns whether that found work. It never blocks, yields
  /// or reads a clock other than the `Loop`'s. In the middle of a batch it runs the next task, whatever the `phase`.
  bool step(Phase phase);
  /// Queues an internal task: one that resumes no user coroutine, and so may run inside `wait_in_place`.
  void push_internal(Task task) {
    queued_.push_back(std::move(task));
    ++internal_tasks_;
  }
  /// Whether nothing waits for this thread: only internal tasks are queued, and no other thread needs the core.
  bool is_free() const noexcept { return !core_shared_ && may_wait_in_place(); }
  /// Lets a coroutine avoid suspending: runs internal tasks and pollers on the caller's stack while no other task is
  /// queued, for some microseconds at most. Returns true if `done` became true and no internal task is left queued.
  bool wait_in_place(const std::atomic<bool>& done);
  /// For a caller that would wait in place by polling something of its own: whether it may do so now, for as many
  /// polls.
  bool grant_polls(int polls) noexcept;
  /// Gives back the polls that the caller did not make.
  void return_polls(int polls) noexcept { wait_budget_ += polls; }
  /// Polls `poller` until it has been idle for a while. Returns false, and does not poll it, if its `poll`
  /// `makes_syscall` and the loop has several such pollers already or is backing off.
  bool start_polling(Poller& poller, bool makes_syscall);
  std::size_t poller_count() const noexcept { return pollers_.size(); }
  /// Removes `poller` without calling its `on_polling_stopped`.
  void stop_polling(Poller& poller) noexcept;
  /// The loop's cache, which the first caller creates. Each call makes the loop resume trimming it.
  std::shared_ptr<LoopCache>& cache() noexcept {
    trimming_ = true;
    return cache_;
  }

 private:
  using Steady = std::chrono::steady_clock;
  class ShutdownHook;

  struct PollerEntry {
    Poller* poller;  // null once it has been removed
    bool makes_syscall;
    bool active;  // since the last `release_pollers`
  };

  bool must_return() const noexcept { return pausing_ || stopped(); }
  bool may_wait_in_place() const noexcept {
    return !polling_ && only_internal_tasks() && !has_remote_tasks() && !stopped();
  }
  void take_remote_tasks();
  void restart_asio();
  void begin_short_run();
  void spin();
  bool ensure_batch();
  bool run_tasks();
  void run_next_task();
  void begin_batch() noexcept;
  void run_batch();
  void run_internal();
  bool run_pollers();
  template <class F>
  bool poll_until(const std::atomic<bool>& done, F on_idle_poll);
  template <class F>
  std::size_t run_asio(F call);
  bool poll_reactor(Steady::time_point now);
  bool yield_core(Steady::time_point now);
  void release_pollers(bool all);
  void park();
  void drop_tasks() noexcept;

  std::vector<Task> queued_;
  /// The tasks that were taken from `queued_` together. All of them run before the loop polls again.
  std::vector<Task> batch_;
  std::size_t next_in_batch_ = 0;
  std::size_t internal_tasks_ = 0;  // among `queued_`
  /// Set while a poller, an Asio handler or a task inside `wait_in_place` runs. None of those may wait in place.
  bool polling_ = false;
  bool pausing_ = false;
  /// How many more polls `wait_in_place` may make before a coroutine must suspend, so that the loop sees its timers.
  int wait_budget_ = 0;
  Instant budget_given_at_;
  Stepper* const stepper_;
  std::vector<PollerEntry> pollers_;
  std::size_t syscall_pollers_ = 0;
  std::shared_ptr<LoopCache> cache_;
  bool trimming_ = false;
  BlockCache blocks_;
  unsigned short_runs_ = 0;
  std::shared_ptr<Baton> baton_;

  /// Whether this thread is a caller's, which waits for the loop, and not a `Runtime`'s I/O thread.
  bool has_caller_ = false;
  bool parked_briefly_ = false;
  const Steady::duration shortest_window_;
  const Steady::duration longest_window_;
  Steady::duration window_;
  Steady::time_point active_at_;
  Steady::time_point yielded_at_;
  Steady::time_point reactor_due_;
  Steady::duration reactor_pause_{};
  Steady::time_point pollers_checked_at_;
  Steady::time_point trimmed_at_;
  /// Until then the loop parks as soon as it is idle: see `yield_core`.
  Steady::time_point backoff_until_;
  Steady::duration backoff_{};
  /// Whether a yield has let another thread run lately, and when one last did.
  bool core_shared_ = false;
  Steady::time_point core_shared_at_;
  unsigned shared_yields_ = 0;  // since the last backoff
  long context_switches_ = 0;

  CheckedMutex mutex_;
  std::vector<Task> remote_tasks_;  // pushed by other threads
  bool parked_ = false;
  bool dropping_ = false;
  std::atomic<bool> has_remote_tasks_{false};
  std::atomic<bool> stopped_{false};

  std::unique_ptr<asio::io_context> owned_io_;
  asio::io_context* const io_;  // stays valid while `owned_io_` is being destroyed
  std::shared_ptr<Loop> loop_;
  std::optional<asio::executor_work_guard<asio::io_context::executor_type>> work_;
};

}  // namespace coterie::detail
