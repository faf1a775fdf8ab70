#pragma once

// The table in which a member of a list collective tells the others the dtypes and shapes of its tensors.

#include <coterie/tensor/tensor.hpp>

#include <memory>
#include <span>

namespace coterie::detail {

/// An `i64` matrix with a row for each tensor: its dtype or, for `Tensor()`, -1; its rank; and its extents.
Tensor describe_list(std::span<const Tensor> list);

/// An uninitialised tensor like the one in that row of `table`, the aligned bytes of a table of so many `rows`. Throws
/// `data_loss` if there is no such valid row.
Tensor allocate_listed(std::span<const std::byte> table, std::size_t rows, std::size_t row,
                       const std::shared_ptr<Allocator>& allocator);

}  // namespace coterie::detail
