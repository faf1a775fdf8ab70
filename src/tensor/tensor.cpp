#include <coterie/tensor/tensor.hpp>

#include <algorithm>
#include <cstring>
#include <vector>

#include <fmt/format.h>

namespace coterie {
namespace {

/// Writes `to` in order, and steps through `from` like an odometer whose first wheel is the one with stride 1.
template <std::size_t Width>
void copy_from_column_major(const Shape& shape, const std::byte* from, std::byte* to) {
  const std::vector<std::size_t> extents(shape.begin(), shape.end());
  std::vector<std::size_t> strides(extents.size(), Width);
  for (std::size_t axis = 1; axis < extents.size(); ++axis) strides[axis] = strides[axis - 1] * extents[axis - 1];

  std::vector<std::size_t> index(extents.size(), 0);
  std::size_t offset = 0;
  for (std::size_t left = shape.elements(); left > 0; --left, to += Width) {
    std::memcpy(to, from + offset, Width);
    for (std::size_t axis = extents.size(); axis-- > 0;) {
      offset += strides[axis];
      if (++index[axis] < extents[axis]) break;
      offset -= strides[axis] * extents[axis];
      index[axis] = 0;
    }
  }
}

void check(DType dtype) {
  if (static_cast<std::size_t>(dtype) < detail::dtype_count) return;
  throw Error(Code::invalid_argument, fmt::format("{} is no dtype", static_cast<int>(dtype)));
}

}  // namespace

Tensor Tensor::empty(DType dtype, Shape shape) {
  check(dtype);
  return detail::TensorAccess::allocate(dtype, std::move(shape), nullptr);
}

Tensor Tensor::zeros(DType dtype, Shape shape) {
  Tensor tensor = empty(dtype, std::move(shape));
  std::memset(tensor.buffer_.data(), 0, tensor.size_bytes());
  return tensor;
}

Tensor Tensor::from_bytes(DType dtype, Shape shape, std::span<const std::byte> bytes, Order order) {
  check(dtype);
  if (bytes.size() != shape.elements() * size_of(dtype)) {
    throw Error(Code::invalid_argument,
                fmt::format("shape {} holds {} values of {}, but {} were given ({} bytes)", to_string(shape),
                            shape.elements(), to_string(dtype), bytes.size() / size_of(dtype), bytes.size()));
  }
  Tensor tensor = empty(dtype, std::move(shape));
  std::byte* to = tensor.buffer_.data();
  if (order == Order::column_major && tensor.shape_.rank() > 1) {
    detail::visit_dtype(dtype, [&]<class T>(std::type_identity<T>) {
      copy_from_column_major<sizeof(T)>(tensor.shape_, bytes.data(), to);
    });
  } else if (!bytes.empty()) {
    std::memcpy(to, bytes.data(), bytes.size());
  }
  if (dtype == DType::boolean) detail::normalise_booleans({to, bytes.size()});
  return tensor;
}

Tensor Tensor::reshaped(Shape shape) const {
  if (!buffer_) throw Error(Code::invalid_argument, "the tensor holds nothing");
  if (shape.elements() != size()) {
    throw Error(Code::invalid_argument, fmt::format("shape {} has {} elements and cannot become {}, which has {}",
                                                    to_string(shape_), size(), to_string(shape), shape.elements()));
  }
  return {dtype_, std::move(shape), buffer_};
}

bool operator==(const Tensor& a, const Tensor& b) noexcept {
  if (!a || !b) return !a && !b;
  return a.dtype_ == b.dtype_ && a.shape_ == b.shape_ &&
         std::memcmp(a.buffer_.data(), b.buffer_.data(), a.size_bytes()) == 0;
}

void Tensor::refuse_dtype(DType wanted) const {
  if (!buffer_) throw Error(Code::invalid_argument, "the tensor holds nothing");
  throw Error(Code::invalid_argument,
              fmt::format("the tensor holds {}, but was read as {}", to_string(dtype_), to_string(wanted)));
}

void Tensor::refuse_item() const {
  throw Error(Code::invalid_argument, fmt::format("item() needs one element, but the tensor has {}", size()));
}

void detail::normalise_booleans(std::span<std::byte> bytes) noexcept {
  for (std::byte& byte : bytes) byte = std::min(byte, std::byte{1});
}

}  // namespace coterie
