#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

namespace coterie::detail {

/// A histogram of durations, whose bounds are 1 µs, 4 µs, 16 µs and so on up to 67 s. The last bucket has no bound.
struct Histogram {
  static constexpr std::size_t bounds = 14;

  static constexpr double bound_in_seconds(std::size_t bucket) noexcept {
    return static_cast<double>(std::uint64_t{1} << (2 * bucket)) / 1e6;
  }

  void add(std::chrono::nanoseconds length) noexcept {
    const auto nanoseconds = static_cast<std::uint64_t>(std::max<std::int64_t>(length.count(), 1));
    const auto width = static_cast<std::size_t>(std::bit_width((nanoseconds - 1) / 1000));
    ++counts[std::min((width + 1) / 2, bounds)];
    sum += length;
  }

  /// The count of each bucket alone, not cumulative.
  std::array<std::uint64_t, bounds + 1> counts{};
  std::chrono::duration<double> sum{};
};

/// What a server's sessions count and time for its metrics, on its strand. No value here ever decreases.
struct Meters {
  struct OfOp {
    std::uint64_t ran = 0;
    /// How many of the runs in `ran` threw.
    std::uint64_t failed = 0;
    /// The kernel's running time. A function's run of small ops is timed as one, under its last op.
    Histogram running{};
  };

  /// Indexed like `DeviceSet::ops`. The vector grows as ops are first run.
  std::vector<OfOp> ops{};
  /// The time from an op's arrival until its kernel starts.
  Histogram waiting{};
  /// The time from the call to the result, by the kind of collective, in the server's own session.
  std::map<std::string_view, Histogram> collectives{};
};

}  // namespace coterie::detail
