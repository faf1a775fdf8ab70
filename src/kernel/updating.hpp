#pragma once

// Changes to a part of a tensor, for the standard ops and for variables. Each writes to `target` itself if nobody else
// holds it, and otherwise replaces it with a copy. The first two throw only before they change an element.

#include "kernel/standard.hpp"

namespace coterie::detail::kernels {

struct Update {
  /// Gives the op's result, or nothing if that is `target`.
  Tensor (*apply)(const Call& call, Tensor& target, Tensors inputs);
  /// Whether that takes only microseconds, if `target` need not be copied.
  bool (*is_small)(const Call& call, const Tensor& target, ConstTensors inputs);
};

/// Takes indices and updates.
extern const Update scatter_add;
/// Takes a value, and the attributes `begin` and `size`.
extern const Update assign_slice;
/// Takes queries, keys, values and a position, and the attributes of `Attention`. If it fails, the keys and values may
/// have been written.
extern const Update attend_with_cache;

void make_writable(const Call& call, Tensor& target);

}  // namespace coterie::detail::kernels
