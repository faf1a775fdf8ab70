#pragma once

#include <coterie/base/clock.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace coterie::detail {

/// Judges a peer's silence. It counts beats of a `Ticker`, not time, so that a stall of this task's own is never
/// held against the peer.
class Silence {
 public:
  /// A live peer is heard once a beat, so a pause shorter than the timeout is harmless, and a longer one is noticed
  /// two beats late at most: within the timeout and a tenth.
  static Duration beat_for(Duration timeout) {
    constexpr Duration shortest{0.001};
    constexpr Duration longest{1.0};
    constexpr int beats = 40;
    return timeout > Duration::zero() ? std::clamp(timeout / beats, shortest, longest) : longest;
  }

  /// A `timeout` of zero never runs out.
  explicit Silence(Duration timeout = {})
      : allowed_(timeout > Duration::zero() ? std::ceil(timeout / beat_for(timeout)) + 1 : INFINITY) {}

  /// Once a beat, with a number that changes whenever the peer is heard. True once it has been silent too long.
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
