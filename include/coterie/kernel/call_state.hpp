#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/clock.hpp>

#include <atomic>
#include <cstdint>
#include <memory>

namespace coterie::detail {

/// One attempt at a procedure's call, as its executor and its kernel's thread share it.
struct CallState {
  enum class Stage : std::uint8_t { waiting, running, withdrawn };

  /// Starting the kernel and withdrawing the call race, and only one succeeds.
  bool leave_waiting(Stage next) noexcept {
    Stage expected = Stage::waiting;
    return stage.compare_exchange_strong(expected, next);
  }
  bool try_start() noexcept {
    started = clock->now();
    return leave_waiting(Stage::running);
  }
  bool is_late() const noexcept { return deadline != Instant::max() && clock->now() >= deadline; }
  bool must_stop() const noexcept { return cancelled.load(std::memory_order_relaxed) || is_late(); }

  std::shared_ptr<const Clock> clock;
  std::uint64_t id = 0;
  std::uint32_t attempt = 0;
  bool pooled = false;
  std::atomic<Stage> stage{Stage::waiting};
  std::atomic<bool> cancelled{false};
  Instant deadline = Instant::max();
  Instant started;
  std::atomic<std::uint64_t> nanoseconds_run{0};
};

}  // namespace coterie::detail
