#include "kernel/erf_series.hpp"

#include <cmath>
#include <numbers>

namespace coterie::detail::kernels {
namespace {

/// Sets `terms` to the series that equals `f` at the Chebyshev nodes between `low` and 1.
template <class T, std::size_t N>
void fit(std::array<T, N>& terms, long double low, long double (*f)(long double)) {
  std::array<long double, N> sums{};
  for (std::size_t node = 0; node < N; ++node) {
    const long double angle = std::numbers::pi_v<long double> * (static_cast<long double>(node) + 0.5L) / N;
    const long double value = f(std::lerp(low, 1.0L, (std::cos(angle) + 1) / 2));
    for (std::size_t i = 0; i < N; ++i) sums[i] += value * std::cos(static_cast<long double>(i) * angle);
  }
  for (std::size_t i = 0; i < N; ++i) terms[i] = static_cast<T>(sums[i] * (i == 0 ? 1 : 2) / N);
}

}  // namespace

template <class T>
const ErfSeries<T>& ErfSeries<T>::get() {
  static const ErfSeries fitted = [] {
    ErfSeries series{};
    fit(series.near, 0, [](long double square) { return std::erf(std::sqrt(square)) / std::sqrt(square); });
    fit(series.far, least_u, [](long double u) {
      const long double z = (2 / u) - 2;
      return std::erfc(z) * std::exp(z * z) / u;
    });
    return series;
  }();
  return fitted;
}

template struct ErfSeries<float>;
template struct ErfSeries<double>;

}  // namespace coterie::detail::kernels
