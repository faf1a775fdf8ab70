#pragma once

#include "kernel/loops.hpp"
#include "kernel/standard.hpp"

namespace coterie::detail::kernels {

/// Converts `tensor` to `dtype`. Returns `tensor` itself if it has that dtype already.
Tensor cast(const Call& call, Tensor tensor, DType dtype);

/// Applies `map` to one input, or to two that broadcast. An input that nobody else holds may be overwritten.
Tensor map_elements(const Call& call, Map map, Tensors inputs);

/// Returns a tensor for an elementwise result. Reuses an input's buffer if one fits and nobody else holds it.
Tensor reuse_or_allocate(const Call& call, ConstTensors inputs, DType dtype, const Shape& shape);

}  // namespace coterie::detail::kernels
