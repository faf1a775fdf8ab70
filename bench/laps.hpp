#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <utility>

#include "report.hpp"

namespace bench {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;
using Microseconds = std::chrono::duration<double, std::micro>;

/// Drives and times the loop `while (laps.next()) ...`. What comes before the loop, or after it, is not measured.
class Laps {
 public:
  explicit Laps(std::int64_t count) : count_(count) {}

  /// Has it read the clock at every lap, and not only at the first and the last.
  void time_singles() {
    singles_.reserve(static_cast<std::size_t>(count_));
    times_singles_ = true;
  }
  /// Has it call `mark` just before the first lap and just after the last.
  void at_both_ends(std::function<void()> mark) { mark_ = std::move(mark); }

  bool next() {
    if (begun_ == 0 || begun_ == count_ || times_singles_) read_clock();
    return begun_++ < count_;
  }

  std::chrono::duration<double> elapsed() const { return latest_ - start_; }
  /// In microseconds.
  const Samples& singles() const noexcept { return singles_; }

 private:
  void read_clock() {
    if (begun_ == 0 && mark_) mark_();
    const Clock::time_point previous = std::exchange(latest_, Clock::now());
    if (begun_ == 0) {
      start_ = latest_;
    } else if (times_singles_) {
      singles_.push_back(Microseconds(latest_ - previous).count());
    }
    if (begun_ == count_ && mark_) mark_();
  }

  std::int64_t count_, begun_ = 0;
  bool times_singles_ = false;
  Clock::time_point start_, latest_;
  Samples singles_;
  std::function<void()> mark_;
};

}  // namespace bench
