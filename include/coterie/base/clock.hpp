#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/asio.hpp>

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace coterie {

/// A length of time. Any `std::chrono` duration converts to it, `0.5s` included.
using Duration = std::chrono::duration<double>;

namespace detail {

using Instant = std::chrono::steady_clock::time_point;

/// Returns `start + wait`, with a negative wait taken as none and an endless one as a century.
inline Instant later(Instant start, Duration wait) {
  constexpr Duration century = std::chrono::hours(24 * 365 * 100);
  if (!(wait > Duration::zero())) return start;
  return start + std::chrono::ceil<Instant::duration>(wait < century ? wait : century);
}

/// Reads a coarse steady clock, which lags by a few milliseconds at most and is several times cheaper. Use it only to
/// show people how long something has waited.
Instant coarse_now() noexcept;

/// Formats `duration`, as in `250 ms` or `1.5 s`.
std::string describe(Duration duration);

/// The source of time for everything on one loop. The tests replace it with virtual time.
class Clock {
 public:
  /// Destroying an `Alarm` cancels it, unless its callback is already on the way to the executor.
  using Alarm = std::shared_ptr<void>;

  virtual ~Clock() = default;
  virtual Instant now() const = 0;
  virtual Alarm set_alarm(const asio::any_io_executor& executor, Instant when, std::function<void()> ring) = 0;
};

/// The source of randomness for everything on one loop. `system_random` is fit for secrets; the tests use a seeded one.
class Random {
 public:
  virtual ~Random() = default;
  virtual void fill(std::span<std::byte> bytes) = 0;

  /// Returns a random id. The id is never zero, because zero means "none" wherever ids are used.
  std::uint64_t identifier() {
    std::uint64_t value = 0;
    while (value == 0) fill(std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }
};

std::shared_ptr<Clock> system_clock();
std::shared_ptr<Random> system_random();

}  // namespace detail
}  // namespace coterie
