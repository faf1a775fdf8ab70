#pragma once

#include "kernel/loops.hpp"
#include "kernel/standard.hpp"

namespace coterie::detail::kernels {

/// `tensor` in another dtype; the very same tensor if that is its own.
Tensor cast(const Call& call, Tensor tensor, DType dtype);

/// Applies `map` to one input, or to two that broadcast. An input that nobody else holds may be overwritten.
Tensor map_elements(const Call& call, Map map, Tensors inputs);

/// A tensor for a result that is computed element by element: on an input's buffer if one fits and is held by nobody
/// else.
Tensor reuse_or_allocate(const Call& call, ConstTensors inputs, DType dtype, const Shape& shape);

}  // namespace coterie::detail::kernels
