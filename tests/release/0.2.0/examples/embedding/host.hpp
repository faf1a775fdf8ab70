#pragma once

// What the host had before it met Coterie: a coroutine type and a work-stealing pool. Neither knows of Asio.

#include <atomic>
#include <condition_variable>
#include <coroutine>
#include <cstddef>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace host {

/// A coroutine that starts at once.
struct Task {
  struct promise_type {
    Task get_return_object() { return {ended.get_future()}; }
    std::suspend_never initial_suspend() noexcept { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() { ended.set_value(); }
    void unhandled_exception() { ended.set_exception(std::current_exception()); }

    std::promise<void> ended;
  };

  std::future<void> ended;
};

/// Each thread takes from the front of its own queue, and steals from the back of the others'.
class Pool {
 public:
  explicit Pool(std::size_t size) : queues_(size) {
    for (std::size_t i = 0; i < size; ++i) threads_.emplace_back([this, i] { serve(i); });
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  std::size_t size() const { return queues_.size(); }
  bool owns_this_thread() const { return current().first == this; }

  void push(std::function<void()> work, bool urgent = false) {
    Queue& queue = queues_[owns_this_thread() ? current().second : next_++ % size()];
    {
      const std::lock_guard lock(queue.mutex);
      queue.work.insert(urgent ? queue.work.begin() : queue.work.end(), std::move(work));
    }
    const std::lock_guard lock(mutex_);
    ++unclaimed_;
    wake_.notify_one();
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::deque<std::function<void()>> work;
  };

  /// This thread's pool, and its number there.
  static std::pair<const Pool*, std::size_t>& current() {
    thread_local std::pair<const Pool*, std::size_t> place;
    return place;
  }

  void serve(std::size_t self) {
    current() = {this, self};
    while (claim()) take(self)();
  }

  bool claim() {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [this] { return stopping_ || unclaimed_ > 0; });
    if (unclaimed_ == 0) return false;
    --unclaimed_;
    return true;
  }

  std::function<void()> take(std::size_t self) {
    for (std::size_t i = self;; i = (i + 1) % size()) {
      const std::lock_guard lock(queues_[i].mutex);
      auto& work = queues_[i].work;
      if (work.empty()) continue;
      const auto place = i == self ? work.begin() : work.end() - 1;
      std::function<void()> taken = std::move(*place);
      work.erase(place);
      return taken;
    }
  }

  std::vector<Queue> queues_;
  std::atomic<std::size_t> next_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::size_t unclaimed_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace host
