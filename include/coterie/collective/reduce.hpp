#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/tensor/dtype.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace coterie {

/// How a collective combines its members' elements: see `ReduceOrder` for the order. `f16` and `bf16` are combined
/// in `f32` and rounded once. Integer sums and products wrap; an integer mean is exact, and rounded towards zero.
/// The first five take numbers. The bitwise ones take integers and `boolean`, for which they are the logical
/// operations.
enum class Reduce : std::uint8_t { sum, product, min, max, mean, bit_and, bit_or, bit_xor };

/// The enumerator's own spelling.
std::string_view to_string(Reduce reduce) noexcept;

/// The order in which a group combines its members' elements. Either way all members get the same bits.
enum class ReduceOrder : std::uint8_t {
  ranks,  ///< from the first rank to the last, whatever the size and the hosts
  tree,   ///< whichever is fastest: the bits of a float sum then depend on the tensor's size and the members' hosts
};

namespace detail {

constexpr bool is_bitwise(Reduce reduce) noexcept { return reduce >= Reduce::bit_and; }

/// The dtype in which a reduction is carried from rank to rank, so that it is rounded only once. Nothing for a mean of
/// 64-bit integers, whose sum no dtype holds.
constexpr std::optional<DType> partial_dtype(Reduce reduce, DType dtype) noexcept {
  if (dtype == DType::f16 || dtype == DType::bf16) return DType::f32;
  if (reduce != Reduce::mean || dtype == DType::f32 || dtype == DType::f64) return dtype;
  return size_of(dtype) < 8 ? std::optional(DType::f64) : std::nullopt;
}

/// Describes one step of a reduction that is spread over several ranks. The default is a whole reduction.
struct Partials {
  /// If set, all inputs but the last are partial results, of the `partial_dtype`.
  bool taken = false;
  /// If set, so is the output.
  bool given = false;
  /// What a mean divides by, if not the number of inputs.
  std::uint32_t terms = 0;
};

/// Reduces `count` elements of each of `inputs` into `out`, which is disjoint from each of them or exactly that one.
/// There is at least one input, and `reduce` takes the dtype.
using Combine = void (*)(Reduce reduce, DType dtype, std::span<const std::byte* const> inputs, std::byte* out,
                         std::size_t count, Partials partials);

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
