#include "base/baton.hpp"

namespace coterie::detail {
namespace {

/// While drivers come and go, the I/O thread wakes this often to see whether they have stopped.
constexpr std::chrono::milliseconds grace{1};

}  // namespace

bool Baton::try_take() noexcept {
  std::thread::id nobody;
  return holder_.compare_exchange_strong(nobody, std::this_thread::get_id());
}

void Baton::put_down(bool work_left) {
  put_down_at_.store(Steady::now(), std::memory_order_relaxed);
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
  while (true) {
    const Steady::time_point due = put_down_at_.load(std::memory_order_relaxed) + grace;
    if (!closed_ && !summoned_ && Steady::now() < due) {
      changed_.wait_until(lock, due);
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

void Baton::summon_unless_last_holder() {
  if (last_holder_.load(std::memory_order_relaxed) != std::this_thread::get_id()) summon();
}

void Baton::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

}  // namespace coterie::detail
