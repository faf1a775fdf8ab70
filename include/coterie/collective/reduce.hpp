#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/tensor/dtype.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace coterie {

/// How a collective combines its members' elements, always in the order of their ranks. `f16` and `bf16` are combined
/// in `f32` and rounded once. Integer sums and products wrap; an integer mean is exact, and rounded towards zero.
/// The first five take numbers. The bitwise ones take integers and `boolean`, for which they are the logical
/// operations.
enum class Reduce : std::uint8_t { sum, product, min, max, mean, bit_and, bit_or, bit_xor };

/// The enumerator's own spelling.
std::string_view to_string(Reduce reduce) noexcept;

namespace detail {

constexpr bool is_bitwise(Reduce reduce) noexcept { return reduce >= Reduce::bit_and; }

/// Reduces `count` elements of each of `inputs` into `out`, which is disjoint from each of them or exactly that one.
/// There is at least one input, and `reduce` takes the dtype.
using Combine = void (*)(Reduce reduce, DType dtype, std::span<const std::byte* const> inputs, std::byte* out,
                         std::size_t count);

struct Share {
  std::size_t begin = 0;
  std::size_t count = 0;
};

/// Part `index` of `total` elements that are split into `parts` consecutive ranges, the longer ones first.
constexpr Share share_of(std::size_t total, std::size_t parts, std::size_t index) noexcept {
  const std::size_t longer = total % parts;
  return {(index * (total / parts)) + std::min(index, longer), (total / parts) + (index < longer ? 1 : 0)};
}

}  // namespace detail
}  // namespace coterie
