#include <bit>
#include <cmath>
#include <limits>

#include "kernel/loops.hpp"

namespace coterie::detail::kernels {
namespace {

template <class T>
constexpr bool is_half_type = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

/// Converts `value` to a float whose last bit is set if the conversion is inexact. Rounding that float to fewer bits
/// gives what rounding `value` would have given, whereas rounding to nearest twice can land on a false tie.
template <class T>
float round_to_odd(T value) {
  using Exact = std::conditional_t<std::is_integral_v<T> && sizeof(T) == 8, long double, double>;
  const auto exact = static_cast<Exact>(value);
  const auto nearest = static_cast<float>(value);
  if (static_cast<Exact>(nearest) == exact || std::isnan(nearest)) return nearest;
  const std::uint32_t overshoot = std::abs(static_cast<Exact>(nearest)) > std::abs(exact) ? 1 : 0;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - overshoot) | 1U);
}

template <class To, class From>
To saturate(From value) {
  using Limits = std::numeric_limits<To>;
  // The greatest integer may round up to a power of two here, which is then the first value that does not fit.
  if (value >= static_cast<From>(Limits::max())) return Limits::max();
  if (value <= static_cast<From>(Limits::min())) return Limits::min();
  return std::isnan(value) ? To{0} : static_cast<To>(value);
}

template <class To, class From>
To convert(From value) {
  if constexpr (is_half_type<From>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (is_half_type<To> && (sizeof(From) <= 2 || std::is_same_v<From, float>)) {
    return To(static_cast<float>(value));
  } else if constexpr (is_half_type<To>) {
    return To(round_to_odd(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return saturate<To>(value);
  } else {
    return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): an i8 is a number
  }
}

template <class To, class From>
void cast_all(const std::byte* bytes, std::size_t count, std::byte* out_bytes) {
  const auto* __restrict in = reinterpret_cast<const From*>(bytes);
  auto* __restrict out = reinterpret_cast<To*>(out_bytes);
  for (std::size_t i = 0; i < count; ++i) out[i] = convert<To>(in[i]);
}

template <class From>
CastLoop cast_loop_from(DType to) {
  return visit_dtype(to, []<class To>(std::type_identity<To>) -> CastLoop {
    if constexpr (std::is_integral_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
      return cast_all<std::make_unsigned_t<To>, From>;  // wrapping gives the same bits with either sign
    } else if constexpr ((is_half_type<From> && std::is_same_v<To, float>) ||
                         (is_half_type<To> && std::is_same_v<From, float>)) {
      return vector_cast_loop(dtype_of<From>, dtype_of<To>);
    } else {
      return cast_all<To, From>;
    }
  });
}

}  // namespace

CastLoop cast_loop(DType from, DType to) {
  return visit_dtype(from, [to]<class From>(std::type_identity<From>) {
    return cast_loop_from<std::conditional_t<std::is_same_v<From, bool>, std::uint8_t, From>>(to);
  });
}

}  // namespace coterie::detail::kernels
