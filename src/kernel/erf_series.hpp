#pragma once

#include <array>
#include <cstddef>

namespace coterie::detail::kernels {

/// Chebyshev series for the error function, which Highway lacks. They are fitted to <cmath>'s `long double` functions
/// on first use, with as many terms as a `T` can tell apart.
template <class T>
struct ErfSeries {
  /// From here on `erfc` is zero in a `T`.
  static constexpr T last = sizeof(T) == 4 ? 11 : 28;
  static constexpr T least_u = 2 / (2 + last);

  /// `erf(z) / z`, over `z * z` from 0 to 1.
  std::array<T, sizeof(T) == 4 ? 7 : 13> near;
  /// `erfc(z) * exp(z * z) / u`, over `u = 2 / (2 + z)` from `least_u` to 1.
  std::array<T, sizeof(T) == 4 ? 11 : 26> far;

  static const ErfSeries& get();
};

}  // namespace coterie::detail::kernels
