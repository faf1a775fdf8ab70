#pragma once

#include <coterie/base/clock.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

namespace coterie::detail {

/// Detects that a peer has been silent for too long. It counts beats of a `Ticker` instead of time, so that a stall of
/// this task does not count as the peer's silence.
class Silence {
 public:
  /// The period of the `Ticker`. A live peer sends something in each beat, so a pause shorter than `timeout` is never
  /// reported, and a longer one is reported at most two beats late.
  static Duration beat_for(Duration timeout) {
    constexpr Duration shortest{0.001};
    constexpr Duration longest{1.0};
    constexpr int beats = 40;
    return timeout > Duration::zero() ? std::clamp(timeout / beats, shortest, longest) : longest;
  }

  /// A `timeout` of zero never runs out.
  explicit Silence(Duration timeout = {})
      : allowed_(timeout > Duration::zero() ? std::ceil(timeout / beat_for(timeout)) + 1 : INFINITY) {}

  /// Call it in each beat with `Link::heard`. Returns true once the peer has been silent for the timeout.
  bool beat(std::uint64_t heard) noexcept {
    beats_ = std::exchange(heard_, heard) != heard ? 0 : beats_ + 1;
    return static_cast<double>(beats_) >= allowed_;
  }
  bool heard_lately() const noexcept { return beats_ < 2; }

 private:
  double allowed_;
  std::uint64_t heard_ = 0;
  std::uint64_t beats_ = 0;
};

}  // namespace coterie::detail
