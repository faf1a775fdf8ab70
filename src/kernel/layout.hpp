#pragma once

#include "kernel/standard.hpp"
#include "tensor/box.hpp"

namespace coterie::detail::kernels {

/// The block of the attributes `begin` and `size`.
Box slice_box(const Call& call, const Shape& whole);
/// The block of the attributes `axis`, `index`, and `parts` or `sizes`.
Box split_box(const Call& call, const Shape& whole);

/// `shape` with `replacement` in the place of `axis`.
Shape spliced(const Shape& shape, std::size_t axis, const Shape& replacement);

/// `x` repeated to fill `shape`. Throws `invalid_argument`, calling `x` by its `role`, unless it broadcasts to that.
Tensor broadcast_to(const Call& call, const Tensor& x, const Shape& shape, std::string_view role);

/// `inputs`, at least one, joined along an axis that the first has.
Tensor join_along(const Call& call, ConstTensors inputs, std::size_t axis);

// The kernel of `Gather`, which variables share.
void gather(Call& call, Tensors inputs, Tensors outputs);
bool gather_is_small(const Call& call, ConstTensors inputs);

}  // namespace coterie::detail::kernels
