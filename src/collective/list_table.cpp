#include "collective/list_table.hpp"

#include <algorithm>
#include <utility>

namespace coterie::detail {

Tensor describe_list(std::span<const Tensor> list) {
  std::size_t width = 2;
  for (const Tensor& tensor : list) width = std::max(width, 2 + tensor.shape().rank());
  Tensor table = Tensor::zeros(DType::i64, {list.size(), width});
  auto row = table.mutable_values<std::int64_t>().begin();
  for (const Tensor& tensor : list) {
    row[0] = tensor ? static_cast<std::int64_t>(tensor.dtype()) : -1;
    row[1] = static_cast<std::int64_t>(tensor.shape().rank());
    std::ranges::copy(tensor.shape(), row + 2);
    row += static_cast<std::ptrdiff_t>(width);
  }
  return table;
}

Tensor allocate_listed(std::span<const std::byte> table, std::size_t rows, std::size_t row,
                       const std::shared_ptr<Allocator>& allocator) {
  const auto expect = [](bool holds) {
    if (!holds) throw Error(Code::data_loss, "a member's table of shapes is malformed");
  };
  const std::size_t width = table.size() / sizeof(std::int64_t) / rows;
  expect(width >= 2);
  const std::span fields(reinterpret_cast<const std::int64_t*>(table.data()) + (row * width), width);
  if (fields[0] == -1) return {};
  const auto dtype = static_cast<std::size_t>(fields[0]);
  const auto rank = static_cast<std::size_t>(fields[1]);
  expect(dtype < dtype_count && rank <= width - 2);
  return TensorAccess::allocate(static_cast<DType>(dtype), fields.subspan(2, rank), allocator);
}

}  // namespace coterie::detail
