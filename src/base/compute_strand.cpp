#include "base/compute_strand.hpp"

#include <coterie/base/loop.hpp>

#include <condition_variable>
#include <deque>
#include <mutex>

namespace coterie::detail {

class ComputeStrand::Queue : public std::enable_shared_from_this<Queue> {
 public:
  Queue(std::shared_ptr<Loop> loop, Compute submit, std::function<void()> on_dropped, JobLabelPtr label)
      : loop_(std::move(loop)),
        submit_(std::move(submit)),
        on_dropped_(std::move(on_dropped)),
        label_(std::move(label)) {}
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue() {
    loop_->unless_ended([this](auto& owned) { owned.erase(registration_); });
  }

  void register_with_loop() {
    auto registration = std::make_shared<LoopRegistration>(weak_from_this());
    closed_ = !loop_->unless_ended([&](auto& owned) { registration_ = owned.insert(owned.end(), registration); });
  }

  void push(Task handler) {
    std::unique_lock lock(mutex_);
    if (closed_) {
      lock.unlock();
      return;
    }
    handlers_.push_back(std::move(handler));
    if (std::exchange(scheduled_, true)) return;
    lock.unlock();
    schedule();
  }

 private:
  class LoopRegistration final : public LoopOwned {
   public:
    explicit LoopRegistration(std::weak_ptr<Queue> queue) : queue_(std::move(queue)) {}
    void abandon() noexcept override {
      if (const auto queue = queue_.lock()) queue->close();
    }

   private:
    std::weak_ptr<Queue> queue_;
  };

  class BatchJob final : public Work {
   public:
    explicit BatchJob(std::shared_ptr<Queue> queue) : queue_(std::move(queue)) {}
    BatchJob(const BatchJob&) = delete;
    BatchJob& operator=(const BatchJob&) = delete;
    ~BatchJob() override {
      if (!started()) queue_->drop_unrun();
    }

   private:
    void run() noexcept override { queue_->run_batch(); }

    std::shared_ptr<Queue> queue_;
  };

  void schedule() noexcept { submit_(Job(std::make_shared<BatchJob>(shared_from_this()), label_)); }

  /// Runs a few handlers and then submits a new job, so that one coroutine cannot keep a thread from the others.
  void run_batch() noexcept {
    constexpr int handlers_per_batch = 16;
    std::unique_lock lock(mutex_);
    running_ = true;
    for (int i = 0; i < handlers_per_batch && !closed_ && !handlers_.empty(); ++i) {
      try {
        Task handler = std::move(handlers_.front());
        handlers_.pop_front();
        lock.unlock();
        handler();
      } catch (...) {  // NOLINT(bugprone-empty-catch): a kernel's stray callback must not end the process.
      }
      lock.lock();
    }
    running_ = false;
    idle_.notify_all();
    scheduled_ = !closed_ && !handlers_.empty();
    if (!scheduled_) return;
    lock.unlock();
    schedule();
  }

  void drop_unrun() noexcept {
    std::unique_lock lock(mutex_);
    if (std::exchange(closed_, true)) return;
    running_ = true;
    auto dropped = std::exchange(handlers_, {});
    lock.unlock();
    dropped.clear();
    on_dropped_();
    lock.lock();
    running_ = false;
    idle_.notify_all();
  }

  void close() noexcept {
    std::unique_lock lock(mutex_);
    closed_ = true;
    idle_.wait(lock, [this] { return !running_; });
    const auto dropped = std::exchange(handlers_, {});
    lock.unlock();
  }

  const std::shared_ptr<Loop> loop_;
  const Compute submit_;
  const std::function<void()> on_dropped_;
  const JobLabelPtr label_;
  Loop::Place registration_;

  std::mutex mutex_;
  std::condition_variable idle_;
  std::deque<Task> handlers_;
  bool scheduled_ = false;
  bool running_ = false;
  bool closed_ = false;
};

ComputeStrand::ComputeStrand(asio::execution_context& context, Compute submit, std::function<void()> on_dropped,
                             JobLabelPtr label)
    : context_(&context),
      queue_(std::make_shared<Queue>(Loop::of(context), std::move(submit), std::move(on_dropped), std::move(label))) {
  queue_->register_with_loop();
}

void ComputeStrand::push(Task handler) const {
  // The handler may own the last executor that refers to this queue.
  const std::shared_ptr<Queue> queue = queue_;
  queue->push(std::move(handler));
}

}  // namespace coterie::detail
