#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/tensor/tensor.hpp>

#include <cstddef>
#include <vector>

namespace coterie::detail {

/// What the tensor of an encoded value carries beside its own bytes: the tensors inside the value. So a value is one
/// tensor to channels, mailboxes and handles, and only links and budgets look inside.
struct Bundle {
  static constexpr std::size_t most_parts = std::size_t{1} << 20U;

  /// The bytes of the tensor that carries the bundle.
  Buffer head;
  /// All are in the host's memory, and none is a bundle.
  std::vector<Tensor> parts;
  std::size_t part_bytes = 0;
};

/// `head`, which must have elements, carrying `parts`. Throws `invalid_argument` if they break the rules of `Bundle`.
Tensor make_bundle(const Tensor& head, std::vector<Tensor> parts);

/// Null for a plain tensor.
inline const Bundle* bundle_of(const Tensor& tensor) noexcept {
  return static_cast<const Bundle*>(TensorAccess::carried(tensor));
}

/// What a tensor counts for in a budget: its own bytes, and those of its bundle's parts.
inline std::size_t carried_bytes(const Tensor& tensor) noexcept {
  const Bundle* bundle = bundle_of(tensor);
  return tensor.size_bytes() + (bundle != nullptr ? bundle->part_bytes : 0);
}

}  // namespace coterie::detail
