#include "base/own_loop.hpp"

#include <coterie/base/recycler.hpp>

#include <sys/resource.h>

#include <algorithm>
#include <thread>

#include <asio/executor_work_guard.hpp>

#include "base/scoped_flag.hpp"

namespace coterie::detail {
namespace {

using namespace std::chrono_literals;

thread_local OwnLoop* running_loop = nullptr;

/// How long polling goes on after the last activity.
constexpr auto polling_window = 200us;
constexpr auto between_yields = 20us;
constexpr auto slow_pass = 40us;
/// A yield that takes longer has let another thread run, and one that takes much longer a thread that computes.
constexpr auto idle_yield = 2us;
constexpr auto slow_yield = 1ms;
constexpr auto shortest_rest = 1ms;
constexpr auto longest_rest = 64ms;
/// While handlers and pollers keep the loop busy, timers and other sockets wait this long at most.
constexpr auto shortest_reactor_pause = 10us;
constexpr auto longest_reactor_pause = 320us;
constexpr std::size_t most_asking_kernel = 3;
/// In looks at a ring, which take about 5 ns each. A wait, a look at a socket, and any news each count as work.
constexpr int longest_wait_in_place = 2000;
constexpr int patience_between_visits = 20'000;
constexpr int cost_of_work = 100;

long count_context_switches() noexcept {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nivcsw;
}

}  // namespace

/// Queued handlers may own sockets, which must go after the context has shut down and before its services do.
class OwnLoop::Drain final : public asio::execution_context::service {
 public:
  using key_type = Drain;                        // NOLINT(readability-identifier-naming): Asio's name
  static inline asio::execution_context::id id;  // Asio tells services apart by this object's address.

  explicit Drain(asio::execution_context& context) : service(context) {}

  OwnLoop* loop = nullptr;

 private:
  void shutdown() override { loop->drop_tasks(); }
};

OwnLoop::OwnLoop() : owned_io_(std::make_unique<asio::io_context>(1)), io_(owned_io_.get()) {
  asio::use_service<Drain>(context()).loop = this;
  loop_ = Loop::of(context());
  loop_->promise_one_thread();
}

OwnLoop::~OwnLoop() { owned_io_.reset(); }

OwnLoop* OwnLoop::current() noexcept { return running_loop; }

OwnLoop* OwnLoop::behind(const asio::any_io_executor& executor) noexcept {
  return executor.target_type() == typeid(Executor) ? &executor.target<Executor>()->loop() : nullptr;
}

void OwnLoop::drop_tasks() noexcept {
  std::unique_lock lock(mutex_);
  dropping_ = true;
  const std::vector<Task> handed_in = std::exchange(handed_in_, {});
  lock.unlock();
  running_.clear();
  queued_.clear();
}

void OwnLoop::push(Task task) {
  if (running_loop == this) {
    queued_.push_back(std::move(task));
    return;
  }
  const std::lock_guard lock(mutex_);
  if (dropping_) return;
  handed_in_.push_back(std::move(task));
  has_handed_in_.store(true, std::memory_order_relaxed);
  if (std::exchange(parked_, false)) asio::post(*io_, [] {});
}

void OwnLoop::stop() {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  if (std::exchange(parked_, false)) asio::post(*io_, [] {});
}

bool OwnLoop::heat(Poller& poller, bool asks_kernel) {
  if (asks_kernel && (asking_kernel_ == most_asking_kernel || active_ < rest_until_)) return false;
  hot_.push_back({&poller, asks_kernel, true});
  asking_kernel_ += asks_kernel ? 1 : 0;
  return true;
}

void OwnLoop::forget(Poller& poller) noexcept {
  for (Hot& hot : hot_) {
    if (hot.poller == &poller) hot.poller = nullptr;
  }
}

void OwnLoop::run() {
  struct Running {
    OwnLoop* outer;
    ~Running() { running_loop = outer; }
  };
  const Running running{std::exchange(running_loop, this)};
  const BlockCache blocks;
  const auto work = asio::make_work_guard(*io_);
  if (io_->stopped()) io_->restart();
  // Asio recycles coroutine frames only on a thread that is inside some `io_context`.
  asio::io_context frame(1);
  asio::post(frame, [this] {
    while (!stopped()) {
      spin();
      park();
    }
  });
  frame.run();
}

/// A coroutine that runs there, on the context's own executor, must not wait in place.
template <class F>
std::size_t OwnLoop::visit_asio(F visit) {
  const ScopedFlag polling(polling_);
  return visit();
}

bool OwnLoop::run_tasks() {
  if (next_running_ == running_.size()) {
    if (has_handed_in_.load(std::memory_order_relaxed)) {
      const std::lock_guard lock(mutex_);
      has_handed_in_.store(false, std::memory_order_relaxed);
      for (Task& task : handed_in_) queued_.push_back(std::move(task));
      handed_in_.clear();
    }
    if (queued_.empty()) return false;
    begin_queued();
  }
  run_begun();
  return true;
}

void OwnLoop::begin_queued() noexcept {
  running_.clear();
  running_.swap(queued_);
  next_running_ = internal_tasks_ = 0;
}

/// Never what other threads have handed in, which may be anything.
void OwnLoop::run_internal() {
  const ScopedFlag polling(polling_);
  begin_queued();
  run_begun();
}

void OwnLoop::run_begun() {
  while (next_running_ < running_.size() && !stopped()) {
    Task task = std::move(running_[next_running_++]);
    task();
  }
}

bool OwnLoop::run_pollers() {
  const ScopedFlag polling(polling_);
  bool worked = false;
  for (std::size_t i = 0; i < hot_.size(); ++i) {  // NOLINT(modernize-loop-convert): a poller may heat another
    if (hot_[i].poller != nullptr && hot_[i].poller->poll()) worked = hot_[i].active = true;
  }
  return worked;
}

bool OwnLoop::wait_in_place(const std::atomic<bool>& done) {
  // The clock catches a coroutine that computes for long between its waits.
  if (!is_free() || patience_ <= 0 || active_ < rest_until_ || rough_now() != patient_since_) return false;
  patience_ -= cost_of_work;
  for (const int last = std::max(patience_ - longest_wait_in_place, 0); patience_ > last && is_free();) {
    const bool had_internal = internal_tasks_ != 0;
    if (had_internal) run_internal();
    const bool worked = had_internal || run_pollers();
    if (done.load(std::memory_order_acquire)) {
      // The coroutine may now compute for long, and a peer may be waiting for a chore, such as the return of a loan.
      if (internal_tasks_ != 0 && is_free()) run_internal();
      return internal_tasks_ == 0;
    }
    // Chores that beget chores are bulk work, which the loop proper shares out more fairly.
    if (hot_.empty() || (had_internal && internal_tasks_ != 0)) break;
    patience_ -= worked || asking_kernel_ != 0 ? cost_of_work : 1;
  }
  return false;
}

bool OwnLoop::visit_reactor(Steady::time_point now) {
  const bool worked = visit_asio([this] { return io_->poll(); }) != 0;
  reactor_pause_ =
      std::clamp<Steady::duration>(worked ? 0us : 2 * reactor_pause_, shortest_reactor_pause, longest_reactor_pause);
  reactor_due_ = now + reactor_pause_;
  if (now - cooled_ > polling_window) {
    cooled_ = now;
    cool(false);
  }
  if (trimming_ && now - trimmed_ > 1s) {
    trimmed_ = now;
    trimming_ = store_ && store_->trim();
  }
  return worked;
}

void OwnLoop::spin() {
  // A few passes go by between looks at the clock, which costs as much as one of them.
  constexpr int passes = 4;
  Steady::time_point now = active_ = yielded_ = Steady::now();
  while (!stopped()) {
    bool worked = false;
    patience_ = patience_between_visits;
    patient_since_ = rough_now();
    for (int pass = 0; pass < passes; ++pass) {
      const bool ran = run_tasks();
      // Handlers first: a reply that they are about to write is worth more than a look at a socket.
      // But not first for long, as when each writes a chunk and queues the next.
      const bool slow = !queued_.empty() && Steady::now() - now > slow_pass;
      const bool polled = (!ran || slow || pass == passes - 1) && !stopped() && run_pollers();
      if (!ran && !polled && (crowded_ || asking_kernel_ != 0)) break;
      worked = worked || ran || polled;
      if (!slow) continue;
      reactor_due_ = now;
      break;
    }
    now = Steady::now();
    const bool only_kernel = !worked && hot_.size() == asking_kernel_;
    if (!stopped() && (now >= reactor_due_ || only_kernel)) worked = visit_reactor(now) || worked;
    if (worked) {
      active_ = yielded_ = now;
    } else if (now < rest_until_ || now - active_ > polling_window || !give_way(now)) {
      return;
    }
  }
}

/// A loop that shares its core with another that polls hands it over at once. Beside a thread that computes, a parked
/// loop gets the core back as soon as it has work, and a polling one only after that thread's time slice, so polling
/// then stops for a while.
bool OwnLoop::give_way(Steady::time_point now) {
  if (!crowded_ && now - yielded_ < between_yields) return true;
  std::this_thread::yield();
  yielded_ = Steady::now();
  if (yielded_ - now <= idle_yield) {
    crowded_ = false;
  } else if (!crowded_ || ++slow_yields_ % 16 == 0) {
    // System calls may be slow in themselves, so now and then the kernel is asked.
    const long switches = count_context_switches();
    crowded_ = std::exchange(context_switches_, switches) != switches;
  }
  if (crowded_) active_ += (yielded_ - now) / 2;
  if (yielded_ - now < slow_yield) return true;
  rest_ = yielded_ - rest_until_ < longest_rest ? std::clamp<Steady::duration>(2 * rest_, shortest_rest, longest_rest)
                                                : shortest_rest;
  rest_until_ = yielded_ + rest_;
  return false;
}

void OwnLoop::cool(bool all) {
  // One that finds news as it rests is heated again, behind these.
  // NOLINTNEXTLINE(modernize-loop-convert)
  for (std::size_t i = 0, count = hot_.size(); i < count; ++i) {
    if (!std::exchange(hot_[i].active, false) || all) {
      if (Poller* poller = std::exchange(hot_[i].poller, nullptr)) poller->rest();
    }
  }
  std::erase_if(hot_, [](const Hot& hot) { return hot.poller == nullptr; });
  asking_kernel_ = static_cast<std::size_t>(std::ranges::count(hot_, true, &Hot::asks_kernel));
}

void OwnLoop::park() {
  if (stopped()) return;
  cool(true);
  {
    const std::lock_guard lock(mutex_);
    if (stopped() || !hot_.empty() || !queued_.empty() || !handed_in_.empty()) return;
    parked_ = true;
  }
  if (trimming_) {
    visit_asio([this] { return io_->run_one_for(1s); });
  } else {
    visit_asio([this] { return io_->run_one(); });
  }
  const std::lock_guard lock(mutex_);
  parked_ = false;
}

}  // namespace coterie::detail
