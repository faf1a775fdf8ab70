#pragma once

#include <coterie/base/asio.hpp>
#include <coterie/base/loop.hpp>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

namespace coterie::detail {

/// Something that a loop can ask for news more cheaply than the kernel could tell it.
class Poller {
 public:
  /// Acts on any news, and says whether there was some. It may destroy the poller.
  virtual bool poll() = 0;
  /// The loop has stopped polling, so the kernel must bring the next news. It calls nobody back.
  virtual void rest() = 0;

 protected:
  ~Poller() = default;
};

/// Memory that a loop keeps for the code that runs on it.
class Store {
 public:
  virtual ~Store() = default;
  /// Called about once a second, for as long as it returns true after some use.
  virtual bool trim() noexcept = 0;
};

/// A loop that Coterie owns, run by one thread. Waking a parked thread costs several times a round trip on loopback, so
/// after any activity it polls for a moment before it parks. Handlers have a queue of their own, since every visit to
/// Asio's costs a system call; timers and sockets are still Asio's.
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

  OwnLoop();
  OwnLoop(const OwnLoop&) = delete;
  OwnLoop& operator=(const OwnLoop&) = delete;
  ~OwnLoop();

  /// The one that this thread is running, if any.
  static OwnLoop* current() noexcept;
  /// Null for any other kind of executor, a strand of this one included.
  static OwnLoop* behind(const asio::any_io_executor& executor) noexcept;

  const std::shared_ptr<Loop>& loop() const noexcept { return loop_; }
  asio::execution_context& context() const noexcept { return *io_; }

  // From any thread.
  void push(Task task);
  void stop();
  bool stopped() const noexcept { return stopped_.load(std::memory_order_relaxed); }

  // The rest is for the loop's own thread.

  /// Returns once it is stopped. After a handler has thrown through it, it may be called again.
  void run();
  /// `push`, for a task that runs none of the user's coroutines, and so may run while one of them waits in place.
  void push_internal(Task task) {
    queued_.push_back(std::move(task));
    ++internal_tasks_;
  }
  /// Whether a coroutine of this loop is all that has work to do.
  bool is_free() const noexcept {
    return !polling_ && !crowded_ && next_running_ == running_.size() && queued_.size() == internal_tasks_ &&
           !has_handed_in_.load(std::memory_order_relaxed) && !stopped();
  }
  /// For a coroutine that is about to suspend: while the loop `is_free`, does its chores and polls from right here, for
  /// some microseconds at most. True once `done` is, and no chore is left.
  bool wait_in_place(const std::atomic<bool>& done);
  /// Polls `poller` until that has been idle for a while. One that `asks_kernel` is refused if several already are.
  bool heat(Poller& poller, bool asks_kernel);
  void forget(Poller& poller) noexcept;
  /// For the caller to fill if it is empty. Asking for it counts as a use.
  std::shared_ptr<Store>& store() noexcept {
    trimming_ = true;
    return store_;
  }

 private:
  using Steady = std::chrono::steady_clock;
  class Drain;

  struct Hot {
    Poller* poller;
    bool asks_kernel;
    bool active;
  };

  void spin();
  bool run_tasks();
  void begin_queued() noexcept;
  void run_begun();
  void run_internal();
  bool run_pollers();
  template <class F>
  std::size_t visit_asio(F visit);
  bool visit_reactor(Steady::time_point now);
  /// False if polling should stop.
  bool give_way(Steady::time_point now);
  void cool(bool all);
  void park();
  void drop_tasks() noexcept;

  std::vector<Task> queued_;
  std::vector<Task> running_;
  std::size_t next_running_ = 0;
  std::size_t internal_tasks_ = 0;  // among `queued_`
  /// Whether it is inside a poller, or in `wait_in_place`.
  bool polling_ = false;
  /// What coroutines may still spend in place before one must let the loop look at its timers, and since when.
  int patience_ = 0;
  Instant patient_since_;
  std::vector<Hot> hot_;
  std::size_t asking_kernel_ = 0;
  std::shared_ptr<Store> store_;
  bool trimming_ = false;

  Steady::time_point active_;
  Steady::time_point yielded_;
  Steady::time_point reactor_due_;
  Steady::duration reactor_pause_{};
  Steady::time_point cooled_;
  Steady::time_point trimmed_;
  Steady::time_point rest_until_;
  Steady::duration rest_{};
  bool crowded_ = false;
  unsigned slow_yields_ = 0;
  long context_switches_ = 0;

  std::mutex mutex_;
  std::vector<Task> handed_in_;
  bool parked_ = false;
  bool dropping_ = false;
  std::atomic<bool> has_handed_in_{false};
  std::atomic<bool> stopped_{false};

  std::unique_ptr<asio::io_context> owned_io_;
  asio::io_context* const io_;  // still valid while that is being destroyed
  std::shared_ptr<Loop> loop_;
};

}  // namespace coterie::detail
