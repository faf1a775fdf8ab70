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
  void submit(Job job, std::size_t most_threads) {
    std::unique_lock lock(mutex_);
    if (stopped_) return;
    if (jobs_.size() >= workers_.size() - busy_ && workers_.size() < most_threads) add_worker();
    jobs_.push_back(std::move(job));
    has_jobs_.store(true, std::memory_order_relaxed);
    const bool is_seen = lingering_ && jobs_.size() == 1;
    lock.unlock();
    if (!is_seen) wake_.notify_one();
  }

  void stop() noexcept {
    std::deque<Job> dropped;
    std::unique_lock lock(mutex_);
    if (std::exchange(stopping_, true)) return;
    // Kernels that have been told to stop, or have just reported their result, need only a moment more.
    idle_.wait_for(lock, grace, [this] { return busy_ == 0 && jobs_.empty(); });
    stopped_ = true;
    dropped.swap(jobs_);
    wake_.notify_all();
    for (Worker& worker : workers_) {
      if (worker.busy) worker.thread.detach();
    }
    lock.unlock();
    for (Worker& worker : workers_) {
      if (worker.thread.joinable()) worker.thread.join();
    }
  }

 private:
  static constexpr std::chrono::milliseconds grace{20};
  static constexpr std::chrono::microseconds linger_time{30};

  struct Worker {
    std::thread thread;
    bool busy = false;
  };

  void add_worker() {
    Worker& worker = workers_.emplace_back();
    try {
      worker.thread = std::thread([self = shared_from_this(), &worker] { self->serve(worker); });
    } catch (const std::system_error&) {
      workers_.pop_back();
      if (workers_.empty()) throw;
    }
  }

  /// Waking a thread costs more than a short kernel does, so one thread looks for the next job for a moment before it
  /// sleeps. It yields meanwhile, since it may share its core with the loop that has that job.
  void linger(std::unique_lock<std::mutex>& lock) {
    lingering_ = true;
    lock.unlock();
    const auto until = std::chrono::steady_clock::now() + linger_time;
    while (!has_jobs_.load(std::memory_order_relaxed) && std::chrono::steady_clock::now() < until)
      std::this_thread::yield();
    lock.lock();
    lingering_ = false;
  }

  void serve(Worker& worker) {
    std::unique_lock lock(mutex_);
    for (;;) {
      wake_.wait(lock, [this] { return stopped_ || !jobs_.empty(); });
      if (stopped_) return;
      Job job = std::move(jobs_.front());
      jobs_.pop_front();
      has_jobs_.store(!jobs_.empty(), std::memory_order_relaxed);
      worker.busy = true;
      ++busy_;
      lock.unlock();
      std::exchange(job, Job())();
      lock.lock();
      worker.busy = false;
      --busy_;
      if (stopping_) idle_.notify_all();
      if (jobs_.empty() && !lingering_ && !stopping_) linger(lock);
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable idle_;
  std::deque<Job> jobs_;
  std::list<Worker> workers_;
  std::size_t busy_ = 0;
  std::atomic<bool> has_jobs_{false};
  bool lingering_ = false;
  bool stopping_ = false;
  bool stopped_ = false;
};

Threads::Threads(std::size_t count, Compute host)
    : count_(count != 0 ? count : usable_cores()), host_(std::move(host)), pool_(std::make_shared<Pool>()) {}

void Threads::submit(Job job) {
  if (host_) {
    before_user_code("a host's scheduler");
    if (!stopped_) host_(std::move(job));
  } else {
    pool_->submit(std::move(job), count_);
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
