#pragma once

#include <coterie/collective/reduce.hpp>
#include <coterie/tensor/dtype.hpp>

#include <cstddef>
#include <span>

namespace coterie::detail {

/// The `Combine` of every collective. `combine` takes the inputs strictly in their order, so an element of the result
/// does not depend on how a range is cut into calls. A NaN wins `min` and `max`. It only reads the inputs, which need
/// no more than their element's alignment, and it neither allocates nor throws.
void combine(Reduce reduce, DType dtype, std::span<const std::byte* const> inputs, std::byte* out, std::size_t count,
             Partials partials = {}) noexcept;

}  // namespace coterie::detail
