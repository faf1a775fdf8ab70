#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace coterie::detail::kernels {

/// An element of any dtype, as an integer `key` that sorts as the element does, and its `index`.
struct Entry {
  std::uint64_t key;
  std::size_t index;

  /// Whether `a` ranks before `b`.
  friend bool operator<(const Entry& a, const Entry& b) { return a.key != b.key ? a.key > b.key : a.index < b.index; }
};

template <class T>
std::uint64_t key_of(T value) {
  constexpr std::uint64_t sign = std::uint64_t{1} << 63U;
  if constexpr (std::is_unsigned_v<T>) {
    return value;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<std::uint64_t>(std::int64_t{value}) ^ sign;
  } else {
    const auto bits = std::bit_cast<std::uint64_t>(static_cast<double>(value) + 0.0);  // -0 + 0 is +0
    if (std::isnan(static_cast<double>(value))) return std::numeric_limits<std::uint64_t>::max();
    return bits ^ ((0 - (bits >> 63U)) | sign);
  }
}

}  // namespace coterie::detail::kernels
