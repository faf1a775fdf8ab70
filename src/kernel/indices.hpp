#pragma once

#include "kernel/elementwise.hpp"

namespace coterie::detail::kernels {

/// Casts integer `indices` to i64. Throws `out_of_range` unless each is at least `lowest` and less than `limit`.
inline Tensor checked_indices(const Call& call, Tensor indices, std::int64_t lowest, std::int64_t limit) {
  const DType dtype = indices.dtype();
  if (!is_integer(dtype)) refuse("indices must be integers, not {}", to_string(dtype));
  indices = cast(call, std::move(indices), DType::i64);
  for (const std::int64_t index : indices.values<std::int64_t>()) {
    const bool wrapped = dtype == DType::u64 && index < 0;
    if (index >= lowest && index < limit && !wrapped) continue;
    const std::string text = wrapped ? std::to_string(static_cast<std::uint64_t>(index)) : std::to_string(index);
    refuse<Code::out_of_range>("index {} is not in [0, {})", text, limit);
  }
  return indices;
}

}  // namespace coterie::detail::kernels
