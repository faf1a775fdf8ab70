#pragma once

#include <coterie/cluster/device_name.hpp>

#include <span>
#include <string>

#include "collective/spec_exchange.hpp"

namespace coterie::detail {

constexpr bool takes(Reduce reduce, DType dtype) noexcept {
  return reduce <= Reduce::bit_xor && (is_bitwise(reduce) ? dtype <= DType::u64 : dtype != DType::boolean);
}

/// Whether its root is a rank, and its reduction takes its dtype.
constexpr bool is_valid(const CollectiveSpec& spec, std::uint32_t ranks) noexcept {
  return static_cast<std::uint32_t>(spec.root) < ranks &&
         (!traits_of(spec).reduces || takes(Reduce{spec.reduce}, spec.dtype));
}

/// The text of the error for a `to` with no room for the result.
std::string too_short(std::size_t room, std::size_t needed);

/// The spec that describes the collective, given every member's by rank and the `entries` that they came in. Throws
/// `invalid_argument` if they differ or make no sense. Every member has the same entries, and so gets the same error.
const CollectiveSpec& agree(std::span<const CollectiveSpec> specs, const SpecExchange& entries,
                            std::span<const DeviceName> members);

}  // namespace coterie::detail
