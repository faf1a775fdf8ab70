#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace coterie::detail {

/// The right to run a `Runtime`'s loop. It passes between the runtime's I/O thread and *drivers*, the threads that are
/// in `Runtime::drive`. A driver that leaves puts it down, and takes it up again with one atomic operation. The I/O
/// thread takes it only once it has lain for a millisecond or two, or when there is work that must not wait that long.
class Baton {
 public:
  /// Whether this thread holds it.
  bool held_here() const noexcept { return holder_.load(std::memory_order_relaxed) == std::this_thread::get_id(); }
  bool try_take() noexcept;
  /// Whether this thread was the last to hold it, and so is likely to drive again in a moment.
  bool held_here_last() const noexcept {
    return last_holder_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }
  /// `work_left` has the I/O thread take over at once.
  void put_down(bool work_left);
  /// `put_down` for a holder that has not run the loop, and so must not keep the I/O thread away.
  void give_back(bool work_left);

  // For the I/O thread.

  void take_when_idle();
  /// Whether a driver is waiting for it.
  bool wanted() const noexcept { return waiting_drivers_.load() != 0; }

  // For a driver that could not take it.

  /// Makes the baton `wanted`. One of the next two must follow.
  void join_queue() noexcept { ++waiting_drivers_; }
  /// Takes the baton and returns true, unless `done` is set first.
  bool take_unless(const bool& done);
  /// Like `take_unless`, for a driver that has nothing to wait for after `close`.
  bool take_unless_closed() { return take_unless(closed_); }
  /// Waits for `done`, and takes nothing.
  void await(const bool& done);
  /// Sets a flag that one of those two is waiting for.
  void set(bool& done);

  // For any thread.

  /// Has the I/O thread take over at once if nobody holds the baton.
  void summon();
  void summon_unless_last_holder() {
    if (!held_here_last()) summon();
  }
  /// Has the I/O thread take over as soon as it can, from now on.
  void close();

 private:
  bool is_down() const noexcept { return holder_.load() == std::thread::id(); }

  std::atomic<std::thread::id> holder_{};
  std::atomic<std::thread::id> last_holder_{};
  /// Counts the calls of `put_down`. Only the holder writes it.
  std::atomic<std::uint64_t> turns_{0};
  /// The threads that `put_down` must wake.
  std::atomic<std::uint32_t> sleepers_{0};
  std::atomic<std::uint32_t> waiting_drivers_{0};

  std::mutex mutex_;
  std::condition_variable changed_;
  bool summoned_ = false;
  bool closed_ = false;
};

}  // namespace coterie::detail
