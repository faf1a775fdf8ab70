#include "base/baton.hpp"

#include <chrono>
#include <utility>

namespace coterie::detail {
namespace {

/// While drivers come and go, the I/O thread wakes this often to see whether they have stopped.
constexpr std::chrono::milliseconds grace{1};
constexpr std::chrono::microseconds longest_hand_over{200};

}  // namespace

bool Baton::try_take() noexcept {
  std::thread::id nobody;
  return holder_.compare_exchange_strong(nobody, std::this_thread::get_id());
}

void Baton::put_down(bool work_left) {
  turns_.store(turns_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  give_back(work_left);
}

void Baton::give_back(bool work_left) {
  last_holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  // A sleeper counts itself before it looks at `holder_`, so either it sees this store or the load below sees it.
  holder_.store({});
  if (!work_left && sleepers_.load() == 0) return;
  const std::lock_guard lock(mutex_);
  summoned_ = work_left;
  changed_.notify_all();
}

void Baton::take_when_idle() {
  std::unique_lock lock(mutex_);
  for (std::uint64_t seen = 0;;) {
    const std::uint64_t turns = turns_.load(std::memory_order_relaxed);
    if (!closed_ && !summoned_ && std::exchange(seen, turns) != turns) {
      changed_.wait_for(lock, grace, [this] { return closed_ || summoned_; });
    } else if ((closed_ || !wanted()) && try_take()) {
      summoned_ = false;
      return;
    } else {
      // A long drive costs this thread no wake-up until it ends.
      ++sleepers_;
      if (!is_down() || (wanted() && !closed_)) changed_.wait(lock);
      --sleepers_;
    }
  }
}

bool Baton::take_unless(const bool& done) {
  std::unique_lock lock(mutex_);
  // The I/O thread hands over within microseconds. A driver that slept for that could be woken on the core of another
  // rank, and the two would then take turns on it for milliseconds.
  for (const auto until = std::chrono::steady_clock::now() + longest_hand_over;
       !done && !is_down() && std::chrono::steady_clock::now() < until; lock.lock()) {
    lock.unlock();
    std::this_thread::yield();
  }
  bool taken = false;
  ++sleepers_;
  changed_.wait(lock, [&] {
    taken = !done && !closed_ && try_take();
    return taken || done;
  });
  --sleepers_;
  --waiting_drivers_;
  if (!taken) changed_.notify_all();  // the I/O thread may have left the baton for this driver
  return taken;
}

void Baton::await(const bool& done) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return done; });
}

void Baton::set(bool& done) {
  const std::lock_guard lock(mutex_);
  done = true;
  changed_.notify_all();
}

void Baton::summon() {
  if (!is_down()) return;
  const std::lock_guard lock(mutex_);
  summoned_ = true;
  changed_.notify_all();
}

void Baton::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

}  // namespace coterie::detail
