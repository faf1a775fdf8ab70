#include <coterie/base/threads.hpp>

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <exception>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/checked_mutex.hpp"
#include "base/control_group.hpp"
#include "base/shared_loop.hpp"

namespace coterie {

const detail::JobLabel& Job::label() const noexcept {
  static const detail::JobLabel none;
  return label_ ? *label_ : none;
}

}  // namespace coterie

namespace coterie::detail {
namespace {

/// The state of one `parallel_for`. A job that starts late finds no piece left, and so never touches the caller's
/// `body`.
class ParallelFor {
 public:
  using Body = std::function<void(std::size_t, std::size_t)>;

  ParallelFor(std::size_t size, std::size_t count, const Body& body) : size_(size), count_(count), body_(body) {}

  void work() noexcept {
    for (std::size_t piece = next_++; piece < count_; piece = next_++) {
      std::exception_ptr thrown;
      try {
        body_(start_of(piece), start_of(piece + 1));
      } catch (...) {
        thrown = std::current_exception();
      }
      const std::lock_guard lock(mutex_);
      if (!first_thrown_) first_thrown_ = std::move(thrown);
      thrown = nullptr;
      if (++ended_ == count_) all_ended_.notify_one();
    }
  }

  void wait() {
    std::unique_lock lock(mutex_);
    all_ended_.wait(lock, [this] { return ended_ == count_; });
    if (first_thrown_) std::rethrow_exception(std::exchange(first_thrown_, nullptr));
  }

 private:
  std::size_t start_of(std::size_t piece) const { return (piece * (size_ / count_)) + std::min(piece, size_ % count_); }

  const std::size_t size_, count_;
  const Body& body_;
  std::atomic<std::size_t> next_{0};
  std::mutex mutex_;
  std::condition_variable all_ended_;
  std::size_t ended_ = 0;
  std::exception_ptr first_thrown_;
};

class ParallelForJob final : public Work {
 public:
  explicit ParallelForJob(std::shared_ptr<ParallelFor> loop) : loop_(std::move(loop)) {}

 private:
  void run() noexcept override { loop_->work(); }

  std::shared_ptr<ParallelFor> loop_;
};

}  // namespace

std::size_t usable_cores() noexcept {
  cpu_set_t cores;
  const double allowed = sched_getaffinity(0, sizeof cores, &cores) == 0
                             ? CPU_COUNT(&cores)
                             : static_cast<double>(std::thread::hardware_concurrency());
  return static_cast<std::size_t>(
      std::max(1.0, std::min(allowed, std::ceil(ControlGroup::of_process().cores().value_or(allowed)))));
}

class Threads::Pool : public std::enable_shared_from_this<Pool> {
 public:
  void submit(Job job, std::size_t most_threads, bool brief) {
    std::unique_lock lock(mutex_);
    if (stopped_) return;
    if (brief && !loop_) share_loop();
    if (jobs_.size() >= workers_.size() - busy_ && workers_.size() < most_threads) add_worker();
    brief = brief && loop_;
    jobs_.push_back({std::move(job), brief});
    other_jobs_ += brief ? 0 : 1;
    // The guest runs all brief jobs. For any other it stops being the guest, and counts as a thread like the rest.
    const bool interrupts = guest_ != nullptr && (jobs_.size() == 1 || !brief);
    const bool dismisses = !brief && std::exchange(guest_, nullptr) != nullptr;
    const bool others_wait = dismisses && jobs_.size() > 1;  // nobody was woken for those
    const bool wakes = guest_ == nullptr;
    lock.unlock();
    if (interrupts) loop_->interrupt();
    if (wakes) others_wait ? wake_.notify_all() : wake_.notify_one();
  }

  void stop() noexcept {
    std::deque<Queued> dropped;
    std::unique_lock lock(mutex_);
    if (std::exchange(stopping_, true)) return;
    if (std::exchange(guest_, nullptr) != nullptr) {
      wake_.notify_all();
      lock.unlock();
      loop_->interrupt();
      lock.lock();
    }
    // Kernels that have been told to stop, or have just reported their result, need only a moment more.
    idle_.wait_for(lock, grace, [this] { return busy_ == 0 && jobs_.empty(); });
    stopped_ = true;
    dropped.swap(jobs_);
    wake_.notify_all();
    for (Worker& worker : workers_) {
      if (worker.busy || worker.visiting) worker.thread.detach();  // a guest may be this very thread
    }
    lock.unlock();
    for (Worker& worker : workers_) {
      if (worker.thread.joinable()) worker.thread.join();
    }
  }

 private:
  static constexpr std::chrono::milliseconds grace{20};

  struct Worker {
    std::thread thread;
    bool busy = false;
    bool visiting = false;
  };

  struct Queued {
    Job job;
    bool brief = false;
  };

  void share_loop() {
    SharedLoop* loop = SharedLoop::current();
    if (loop == nullptr) return;
    loop_ = loop->shared_from_this();
    loop->on_taken_back([weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->dismiss_guest();
    });
  }

  /// Its job may not be brief after all, so the others must not wait behind it.
  void dismiss_guest() {
    const std::lock_guard lock(mutex_);
    if (std::exchange(guest_, nullptr) != nullptr && !jobs_.empty()) wake_.notify_all();
  }

  /// Runs the loop until there is a job, or else for one turn.
  void visit(Worker& worker, std::unique_lock<std::mutex>& lock) {
    const auto has_work = [&] {
      const std::lock_guard inner(mutex_);
      return guest_ != &worker || !jobs_.empty();
    };
    worker.visiting = true;
    lock.unlock();
    const bool running = loop_->visit(std::cref(has_work));
    lock.lock();
    worker.visiting = false;
    if (!running && guest_ == &worker) guest_ = nullptr;
    if (guest_ != &worker) loop_->hand_back();
  }

  void add_worker() {
    Worker& worker = workers_.emplace_back();
    try {
      worker.thread = std::thread([self = shared_from_this(), &worker] { self->serve(worker); });
    } catch (const std::system_error&) {
      workers_.pop_back();
      if (workers_.empty()) throw;
    }
  }

  void serve(Worker& worker) {
    constexpr int most_jobs_between_visits = 32;
    std::unique_lock lock(mutex_);
    for (int left_before_visit = 0;;) {
      if (guest_ == &worker && (jobs_.empty() || left_before_visit-- == 0)) {
        visit(worker, lock);
        left_before_visit = most_jobs_between_visits;
        continue;
      }
      const bool was_guest = guest_ == &worker;
      wake_.wait(lock, [this] { return stopped_ || !jobs_.empty(); });
      if (stopped_) return;
      Queued next = std::move(jobs_.front());
      jobs_.pop_front();
      other_jobs_ -= next.brief ? 0 : 1;
      worker.busy = true;
      ++busy_;
      lock.unlock();
      std::exchange(next.job, Job())();
      lock.lock();
      worker.busy = false;
      --busy_;
      if (stopping_) idle_.notify_all();
      if (next.brief && guest_ == nullptr && !stopping_ && other_jobs_ == 0) {
        guest_ = &worker;
        left_before_visit = 0;  // the owner watches over a guest only once it has given up the loop
      }
      if (was_guest && guest_ != &worker) loop_->hand_back();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable idle_;
  std::deque<Queued> jobs_;
  /// Set once, at the first brief job that comes from such a loop.
  std::shared_ptr<SharedLoop> loop_;
  /// The thread that runs `loop_` whenever it has no job. While there is one, all queued jobs are brief.
  Worker* guest_ = nullptr;
  std::list<Worker> workers_;
  std::size_t busy_ = 0;
  /// The queued jobs that are not brief.
  std::size_t other_jobs_ = 0;
  bool stopping_ = false;
  bool stopped_ = false;
};

Threads::Threads(std::size_t count, Compute host)
    : count_(count != 0 ? count : usable_cores()), host_(std::move(host)), pool_(std::make_shared<Pool>()) {}

void Threads::submit(Job job, bool brief) {
  if (host_) {
    before_user_code("a host's scheduler");
    if (!stopped_) host_(std::move(job));
  } else {
    pool_->submit(std::move(job), count_, brief);
  }
}

void Threads::parallel_for(std::size_t size, std::size_t grain,
                           const std::function<void(std::size_t, std::size_t)>& body, const JobLabelPtr& label) {
  // Cut more pieces than there are threads, so that a thread which starts late or loses its core delays the rest only a
  // little.
  constexpr std::size_t pieces_per_thread = 4;
  const std::size_t count =
      std::clamp<std::size_t>(size / std::max<std::size_t>(grain, 1), 1, count_ * pieces_per_thread);
  const auto loop = std::make_shared<ParallelFor>(size, count, body);
  try {
    for (std::size_t i = 1; i < std::min(count, count_); ++i)
      submit(Job(std::make_shared<ParallelForJob>(loop), label));
  } catch (...) {  // NOLINT(bugprone-empty-catch): if `submit` fails, this thread runs the remaining pieces.
  }
  loop->work();
  loop->wait();
}

void Threads::stop() noexcept {
  stopped_ = true;
  pool_->stop();
}

}  // namespace coterie::detail
