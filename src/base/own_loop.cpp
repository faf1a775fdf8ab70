#include "base/own_loop.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <thread>

#include "base/baton.hpp"
#include "base/control_group.hpp"
#include "base/scoped_flag.hpp"

namespace coterie::detail {
namespace {

using namespace std::chrono_literals;

thread_local OwnLoop* running_loop = nullptr;

/// The bounds of how long polling goes on after the last activity: see `park`.
constexpr auto shortest_window = 200us;
constexpr auto longest_window = 2ms;
/// In place of both, where polling would spend a control group's small quota, and have the kernel stop the process.
constexpr auto throttled_window = 20us;
constexpr auto between_yields = 20us;
constexpr auto slow_pass = 40us;
/// A yield longer than `idle_yield` let another thread run. One longer than `slow_yield` let a busy thread run.
constexpr auto idle_yield = 2us;
constexpr auto slow_yield = 1ms;
/// The scheduler may ignore many yields in a row, although a thread is waiting for the core.
constexpr auto shared_core_memory = 500us;
constexpr auto shortest_backoff = 1ms;
constexpr auto longest_backoff = 64ms;
/// The bounds of the time between two polls of Asio's reactor, while tasks and pollers keep the loop busy.
constexpr auto shortest_reactor_pause = 10us;
constexpr auto longest_reactor_pause = 320us;
constexpr std::size_t most_syscall_pollers = 3;
/// The budgets for waiting in place count polls of a shared-memory ring, which take about 5 ns each. Starting a wait,
/// polling a socket and handling an event each cost `cost_of_work` such polls.
constexpr int longest_wait_in_place = 2000;
constexpr int full_wait_budget = 20'000;
constexpr int cost_of_work = 100;

/// Asio recycles coroutine frames only on a thread that is inside some `io_context`. This stands in for one, for the
/// rest of the thread's life, so that it also serves the frames that are made as the arguments of `Runtime::drive`.
class FrameCache : asio::detail::thread_context {
 public:
  static void install() {
    if (top_of_thread_call_stack() != nullptr) return;
    [[maybe_unused]] thread_local FrameCache cache;
  }

 private:
  asio::detail::thread_info_base frames_;
  thread_call_stack::context installed_{this, frames_};
};

bool is_throttled() { return ControlGroup::of_process().cores().value_or(2) < 2; }

long count_context_switches() noexcept {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nivcsw;
}

}  // namespace

/// Destroys the queued tasks when the `io_context` shuts down. They may own sockets, which must be destroyed after the
/// shutdown has begun and before the context's services are.
class OwnLoop::ShutdownHook final : public asio::execution_context::service {
 public:
  using key_type = ShutdownHook;                 // NOLINT(readability-identifier-naming): Asio's name
  static inline asio::execution_context::id id;  // Asio tells services apart by this object's address.

  explicit ShutdownHook(asio::execution_context& context) : service(context) {}

  OwnLoop* loop = nullptr;

 private:
  void shutdown() override { loop->drop_tasks(); }
};

OwnLoop::Current::Current(OwnLoop* loop) noexcept : outer_(std::exchange(running_loop, loop)) {}

OwnLoop::Current::~Current() { running_loop = outer_; }

OwnLoop::OwnLoop(Stepper* stepper)
    : stepper_(stepper),
      shortest_window_(is_throttled() ? throttled_window : shortest_window),
      longest_window_(is_throttled() ? throttled_window : longest_window),
      window_(shortest_window_),
      owned_io_(std::make_unique<asio::io_context>(1)),
      io_(owned_io_.get()) {
  asio::use_service<ShutdownHook>(context()).loop = this;
  loop_ = Loop::of(context());
  loop_->promise_one_thread();
}

OwnLoop::~OwnLoop() {
  work_.reset();
  owned_io_.reset();
}

OwnLoop* OwnLoop::current() noexcept { return running_loop; }

OwnLoop* OwnLoop::behind(const asio::any_io_executor& executor) noexcept {
  return executor.target_type() == typeid(Executor) ? &executor.target<Executor>()->loop() : nullptr;
}

void OwnLoop::drop_tasks() noexcept {
  std::unique_lock lock(mutex_);
  dropping_ = true;
  const std::vector<Task> remote_tasks = std::exchange(remote_tasks_, {});
  lock.unlock();
  batch_.clear();
  queued_.clear();
}

void OwnLoop::push(Task task) {
  if (running_loop == this) {
    queued_.push_back(std::move(task));
    return;
  }
  const std::lock_guard lock(mutex_);
  if (dropping_) return;
  remote_tasks_.push_back(std::move(task));
  has_remote_tasks_.store(true, std::memory_order_relaxed);
  if (baton_) baton_->summon_unless_last_holder();
  if (std::exchange(parked_, false)) asio::post(*io_, [] {});
}

void OwnLoop::stop() {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  if (std::exchange(parked_, false)) asio::post(*io_, [] {});
}

bool OwnLoop::start_polling(Poller& poller, bool makes_syscall) {
  if (makes_syscall && (syscall_pollers_ == most_syscall_pollers || active_at_ < backoff_until_)) return false;
  if (std::exchange(parked_briefly_, false)) window_ = std::min<Steady::duration>(4 * window_, longest_window_);
  pollers_.push_back({&poller, makes_syscall, true});
  syscall_pollers_ += makes_syscall ? 1 : 0;
  return true;
}

void OwnLoop::stop_polling(Poller& poller) noexcept {
  for (PollerEntry& entry : pollers_) {
    if (entry.poller == &poller) entry.poller = nullptr;
  }
}

void OwnLoop::run(const std::function<void()>& first) {
  const Running running(*this);
  FrameCache::install();
  pausing_ = false;
  take_remote_tasks();
  if (first) {
    begin_short_run();
    first();
  }
  if (!must_return()) restart_asio();
  has_caller_ = first || !baton_;
  for (bool expects_work = has_caller_; !must_return(); expects_work = true) {
    // An I/O thread that takes over from a driver must not poll on a core that the driver now computes on.
    if (expects_work || has_tasks()) spin();
    park();
  }
  // A peer may be waiting for an internal task, such as a loan's return, and the next `run` may be long in coming.
  pausing_ = false;
  if (internal_tasks_ != 0 && only_internal_tasks()) run_internal();
}

void OwnLoop::restart_asio() {
  if (!work_) work_.emplace(io_->get_executor());
  if (io_->stopped()) io_->restart();
}

/// A run that ends after a few tasks never polls in `spin`, and many such runs must not starve timers and links.
void OwnLoop::begin_short_run() {
  constexpr unsigned runs_between_clock_reads = 32;
  wait_budget_ = full_wait_budget;
  const Instant tick = coarse_now();
  if (std::exchange(budget_given_at_, tick) == tick && ++short_runs_ % runs_between_clock_reads != 0) return;
  const Steady::time_point now = Steady::now();
  if (now < reactor_due_) return;
  restart_asio();
  run_pollers();
  poll_reactor(now);
}

bool OwnLoop::step(Phase phase) {
  const Current running(this);
  if (phase == Phase::task || next_in_batch_ != batch_.size()) {
    if (!ensure_batch()) return false;
    run_next_task();
    return true;
  }
  wait_budget_ = full_wait_budget;
  if (phase == Phase::pollers) return run_pollers();
  if (phase == Phase::park) {
    release_pollers(true);
    return false;
  }
  if (io_->stopped()) io_->restart();
  return poll_reactor(loop_->clock().now());
}

/// Sets `polling_` during `call`, because a coroutine on the `io_context`'s own executor must not wait in place.
template <class F>
std::size_t OwnLoop::run_asio(F call) {
  const ScopedFlag polling(polling_);
  return call();
}

inline void OwnLoop::take_remote_tasks() {
  if (!has_remote_tasks_.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(mutex_);
  has_remote_tasks_.store(false, std::memory_order_relaxed);
  for (Task& task : remote_tasks_) queued_.push_back(std::move(task));
  remote_tasks_.clear();
}

/// Begins the next batch if the last one has ended. Returns false if there is no task to run.
inline bool OwnLoop::ensure_batch() {
  if (next_in_batch_ != batch_.size()) return true;
  take_remote_tasks();
  if (queued_.empty()) return false;
  begin_batch();
  return true;
}

bool OwnLoop::run_tasks() {
  if (!ensure_batch()) return false;
  run_batch();
  return true;
}

inline void OwnLoop::run_next_task() {
  Task task = std::move(batch_[next_in_batch_++]);
  task();
}

void OwnLoop::begin_batch() noexcept {
  batch_.clear();
  batch_.swap(queued_);
  next_in_batch_ = internal_tasks_ = 0;
}

/// Runs `queued_`, which holds only internal tasks here. Leaves `remote_tasks_`, which may resume user coroutines.
void OwnLoop::run_internal() {
  const ScopedFlag polling(polling_);
  begin_batch();
  run_batch();
}

void OwnLoop::run_batch() {
  while (next_in_batch_ < batch_.size() && !must_return()) run_next_task();
}

bool OwnLoop::run_pollers() {
  const ScopedFlag polling(polling_);
  bool worked = false;
  // NOLINTNEXTLINE(modernize-loop-convert): `poll` may add a poller
  for (std::size_t i = 0; i < pollers_.size(); ++i) {
    if (pollers_[i].poller != nullptr && pollers_[i].poller->poll()) worked = pollers_[i].active = true;
  }
  return worked;
}

template <class F>
bool OwnLoop::poll_until(const std::atomic<bool>& done, F on_idle_poll) {
  wait_budget_ -= cost_of_work;
  for (const int last = std::max(wait_budget_ - longest_wait_in_place, 0);
       wait_budget_ > last && may_wait_in_place();) {
    const bool had_internal = internal_tasks_ != 0;
    if (had_internal) run_internal();
    const bool worked = had_internal || run_pollers();
    if (done.load(std::memory_order_acquire)) {
      // Run the internal tasks now: the coroutine may compute for long, while a peer waits for a loan's return.
      if (internal_tasks_ != 0 && may_wait_in_place()) run_internal();
      return internal_tasks_ == 0;
    }
    // Internal tasks that queue more of them are bulk work, which `spin` interleaves more fairly with the rest.
    if (pollers_.empty() || (had_internal && internal_tasks_ != 0)) break;
    wait_budget_ -= worked || syscall_pollers_ != 0 || core_shared_ ? cost_of_work : 1;
    if (!worked && !on_idle_poll()) break;
  }
  return false;
}

bool OwnLoop::wait_in_place(const std::atomic<bool>& done) {
  if (!may_wait_in_place() || wait_budget_ <= 0 || active_at_ < backoff_until_) return false;
  if (stepper_ != nullptr) [[unlikely]] {
    if (!poll_until(done, [this] { return stepper_->on_idle_poll(); })) return false;
    stepper_->on_waited_in_place();
    return true;
  }
  // A coroutine that computes for long between its waits spends little budget, so a tick of the clock ends it too.
  return coarse_now() == budget_given_at_ &&
         poll_until(done, [this] { return !core_shared_ || yield_core(Steady::now()); });
}

bool OwnLoop::grant_polls(int polls) noexcept {
  if (!is_free() || wait_budget_ <= polls || active_at_ < backoff_until_) return false;
  if (stepper_ == nullptr && coarse_now() != budget_given_at_) return false;
  wait_budget_ -= polls + cost_of_work;
  return true;
}

bool OwnLoop::poll_reactor(Steady::time_point now) {
  const bool worked = run_asio([this] { return io_->poll(); }) != 0;
  reactor_pause_ =
      std::clamp<Steady::duration>(worked ? 0us : 2 * reactor_pause_, shortest_reactor_pause, longest_reactor_pause);
  reactor_due_ = now + reactor_pause_;
  if (now - pollers_checked_at_ > window_) {
    pollers_checked_at_ = now;
    release_pollers(false);
  }
  if (trimming_ && now - trimmed_at_ > 1s) {
    trimmed_at_ = now;
    trimming_ = cache_ && cache_->trim();
  }
  return worked;
}

void OwnLoop::spin() {
  // Reading the clock costs as much as a pass, so it is read only once in a few passes.
  constexpr int passes = 4;
  Steady::time_point now = active_at_ = yielded_at_ = Steady::now();
  while (!must_return()) {
    bool worked = false;
    wait_budget_ = full_wait_budget;
    budget_given_at_ = coarse_now();
    for (int pass = 0; pass < passes; ++pass) {
      const bool ran = run_tasks();
      if (must_return()) return;
      // Tasks go before pollers, since a task may be about to write a reply. After `slow_pass` the pollers run anyway,
      // or tasks that each write a chunk and queue the next would starve them.
      const bool slow = !queued_.empty() && Steady::now() - now > slow_pass;
      const bool polled = (!ran || slow || pass == passes - 1) && run_pollers();
      if (!ran && !polled && (core_shared_ || syscall_pollers_ != 0)) break;
      worked = worked || ran || polled;
      if (!slow) continue;
      reactor_due_ = now;
      break;
    }
    now = Steady::now();
    const bool only_syscalls = !worked && pollers_.size() == syscall_pollers_;
    if (!stopped() && (now >= reactor_due_ || only_syscalls)) worked = poll_reactor(now) || worked;
    if (worked) {
      active_at_ = yielded_at_ = now;
    } else if (now < backoff_until_ || now - active_at_ > (has_caller_ ? window_ : shortest_window_) ||
               !yield_core(now)) {
      return;
    }
  }
}

/// Yields now and then, or on every idle pass if another thread shares the core. Returns false, and starts a backoff
/// from polling, if that thread is busy: a parked loop gets the core back as soon as it has work, but a polling loop
/// only after the busy thread's time slice.
bool OwnLoop::yield_core(Steady::time_point now) {
  if (!core_shared_ && now - yielded_at_ < between_yields) return true;
  std::this_thread::yield();
  yielded_at_ = Steady::now();
  // A yield may be slow just because system calls are, so check the count of context switches now and then.
  const bool may_have_switched = yielded_at_ - now > idle_yield;
  if (may_have_switched && (!core_shared_ || shared_yields_ % 16 == 15)) {
    const long switches = count_context_switches();
    core_shared_ = std::exchange(context_switches_, switches) != switches;
  }
  if (may_have_switched && core_shared_) {
    core_shared_at_ = yielded_at_;
    ++shared_yields_;
    active_at_ += (yielded_at_ - now) / 2;
  }
  if (yielded_at_ - core_shared_at_ > shared_core_memory) core_shared_ = false;
  if (yielded_at_ - now < slow_yield) return true;
  // A core that is mostly shared with ranks that yield it back, and only now and then with a long copy, needs no more.
  const bool again = std::exchange(shared_yields_, 0U) < 4 && yielded_at_ - backoff_until_ < longest_backoff;
  backoff_ = again ? std::clamp<Steady::duration>(2 * backoff_, shortest_backoff, longest_backoff) : shortest_backoff;
  backoff_until_ = yielded_at_ + backoff_;
  return false;
}

/// Stops polling the pollers that have been idle since the last call, or `all` of them.
void OwnLoop::release_pollers(bool all) {
  // A poller that finds an event in `on_polling_stopped` adds itself again, past `count`.
  // NOLINTNEXTLINE(modernize-loop-convert)
  for (std::size_t i = 0, count = pollers_.size(); i < count; ++i) {
    if (!std::exchange(pollers_[i].active, false) || all) {
      if (Poller* poller = std::exchange(pollers_[i].poller, nullptr)) poller->on_polling_stopped();
    }
  }
  std::erase_if(pollers_, [](const PollerEntry& entry) { return entry.poller == nullptr; });
  syscall_pollers_ = static_cast<std::size_t>(std::ranges::count(pollers_, true, &PollerEntry::makes_syscall));
}

/// A thread that a peer wakes is often put on that peer's core, and the two then share it for milliseconds. So if a
/// link ends a short park, the loop polls for longer the next time, until a long park shows that to be in vain.
void OwnLoop::park() {
  if (must_return()) return;
  release_pollers(true);
  {
    const std::lock_guard lock(mutex_);
    if (stopped() || !pollers_.empty() || !queued_.empty() || !remote_tasks_.empty()) return;
    parked_ = true;
  }
  const Steady::time_point parked_at = Steady::now();
  if (trimming_) {
    run_asio([this] { return io_->run_one_for(1s); });
  } else {
    run_asio([this] { return io_->run_one(); });
  }
  parked_briefly_ = has_caller_ && Steady::now() - parked_at < longest_window;
  if (has_caller_ && !parked_briefly_) window_ = shortest_window_;
  const std::lock_guard lock(mutex_);
  parked_ = false;
}

}  // namespace coterie::detail
