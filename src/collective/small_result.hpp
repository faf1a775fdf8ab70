#pragma once

#include <coterie/collective/reduce.hpp>
#include <coterie/tensor/tensor.hpp>

#include <bit>
#include <span>

#include "base/byte_queue.hpp"
#include "collective/kinds.hpp"

namespace coterie::detail {

/// Writes the result of a small collective. `terms` are the elements for this rank, from each member that gives any,
/// and `bytes_of(i)` is the length of one. A term is either apart from `out`, or exactly where it belongs in it.
template <class Length>
void write_small_result(const CollectiveSpec& spec, Combine combine, std::span<const std::byte* const> terms,
                        Length bytes_of, std::byte* out) noexcept {
  if (terms.empty()) return;
  std::size_t written = 0;
  if (traits_of(spec).reduces) {
    written = bytes_of(0);
    combine(Reduce{spec.reduce}, spec.dtype, terms, out, written >> std::countr_zero(size_of(spec.dtype)), {});
  } else {
    for (std::uint32_t i = 0; i < terms.size(); written += bytes_of(i++)) {
      if (terms[i] != out + written) copy_bytes(out + written, terms[i], bytes_of(i));
    }
  }
  if (spec.dtype == DType::boolean) normalise_booleans({out, written});
}

}  // namespace coterie::detail
