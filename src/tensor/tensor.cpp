#include <coterie/tensor/tensor.hpp>

#include <coterie/tensor/elements.hpp>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "base/checked_mutex.hpp"
#include "base/refuse.hpp"

namespace coterie {
namespace {

/// Transposes tile by tile, so that neither side walks through memory a whole stride at a time. Strides count bytes.
template <std::size_t Width>
void transpose_plane(std::size_t rows, std::size_t columns, const std::byte* from, std::size_t column_stride,
                     std::byte* to, std::size_t row_stride) {
  constexpr std::size_t tile = 32;
  for (std::size_t top = 0; top < rows; top += tile) {
    for (std::size_t left = 0; left < columns; left += tile) {
      for (std::size_t row = top; row < std::min(top + tile, rows); ++row) {
        for (std::size_t column = left; column < std::min(left + tile, columns); ++column) {
          std::memcpy(to + (row * row_stride) + (column * Width), from + (row * Width) + (column * column_stride),
                      Width);
        }
      }
    }
  }
}

/// The first and last axes span a plane, and each combination of the axes between them picks one such plane.
template <std::size_t Width>
void transpose_planes(const Shape& shape, const std::byte* from, std::byte* to) {
  const auto extent = [&](std::size_t axis) { return static_cast<std::size_t>(shape[axis]); };
  const std::size_t rows = extent(0);
  const std::size_t columns = extent(shape.rank() - 1);
  const std::size_t planes = shape.elements() / (rows * columns);
  for (std::size_t plane = 0; plane < planes; ++plane) {
    std::size_t mirrored = 0;  // the same plane's number when the first axis varies fastest
    std::size_t rest = plane;
    for (std::size_t axis = shape.rank() - 2; axis > 0; --axis) {
      mirrored = (mirrored * extent(axis)) + (rest % extent(axis));
      rest /= extent(axis);
    }
    transpose_plane<Width>(rows, columns, from + (mirrored * rows * Width), planes * rows * Width,
                           to + (plane * columns * Width), planes * columns * Width);
  }
}

void check(DType dtype) {
  if (static_cast<std::size_t>(dtype) < detail::dtype_count) return;
  detail::refuse("{} is no dtype", static_cast<int>(dtype));
}

void check_filled(DType dtype, const Shape& shape, std::span<const std::byte> bytes) {
  check(dtype);
  if (bytes.size() == shape.elements() * size_of(dtype)) return;
  detail::refuse("shape {} holds {} values of {}, but {} were given ({} bytes)", to_string(shape), shape.elements(),
                 to_string(dtype), bytes.size() / size_of(dtype), bytes.size());
}

/// Owns the user's memory behind a wrapped tensor: calls the user's `release` when it is destroyed.
class ReleaseCallback {
 public:
  explicit ReleaseCallback(std::function<void()> release) noexcept : release_(std::move(release)) {}
  ReleaseCallback(ReleaseCallback&& other) noexcept : release_(std::exchange(other.release_, nullptr)) {}
  ReleaseCallback& operator=(ReleaseCallback&&) = delete;
  ~ReleaseCallback() {
    if (release_) detail::before_user_code("a release callback");
    try {
      if (release_) release_();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the code that dropped the tensor cannot handle this.
    }
  }

 private:
  std::function<void()> release_;
};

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
  check_filled(dtype, shape, bytes);
  Tensor tensor = empty(dtype, std::move(shape));
  std::byte* to = tensor.buffer_.data();
  if (order == Order::column_major && tensor.shape_.rank() > 1) {
    detail::copy_from_column_major(dtype, tensor.shape_, bytes.data(), to);
  } else if (!bytes.empty()) {
    std::memcpy(to, bytes.data(), bytes.size());
  }
  if (dtype == DType::boolean) detail::normalise_booleans({to, bytes.size()});
  return tensor;
}

Tensor Tensor::wrap(DType dtype, Shape shape, std::span<const std::byte> bytes, std::function<void()> release) {
  ReleaseCallback callback(std::move(release));
  check_filled(dtype, shape, bytes);
  if (!bytes.empty() &&
      (bytes.data() == nullptr || reinterpret_cast<std::uintptr_t>(bytes.data()) % size_of(dtype) != 0)) {
    detail::refuse("the memory to wrap is null, or not aligned for {}", to_string(dtype));
  }
  if (dtype == DType::boolean && std::ranges::any_of(bytes, [](std::byte byte) { return byte > std::byte{1}; })) {
    detail::refuse("a boolean to wrap is neither 0 nor 1");
  }
  return {dtype, std::move(shape),
          detail::Buffer::borrow(bytes.data(), bytes.size(), std::make_shared<ReleaseCallback>(std::move(callback)))};
}

Tensor Tensor::reshaped(Shape shape) const {
  if (!buffer_) detail::refuse("the tensor holds nothing");
  if (shape.elements() != size()) {
    detail::refuse("shape {} has {} elements and cannot become {}, which has {}", to_string(shape_), size(),
                   to_string(shape), shape.elements());
  }
  Tensor same(dtype_, std::move(shape), buffer_);
  same.on_device_ = on_device_;
  return same;
}

bool operator==(const Tensor& a, const Tensor& b) {
  if (!a || !b) return !a && !b;
  return a.dtype_ == b.dtype_ && a.shape_ == b.shape_ &&
         std::memcmp(a.bytes().data(), b.bytes().data(), a.size_bytes()) == 0;
}

void Tensor::refuse_dtype(DType wanted) const {
  if (!buffer_) detail::refuse("the tensor holds nothing");
  detail::refuse("the tensor holds {}, but was read as {}", to_string(dtype_), to_string(wanted));
}

void Tensor::refuse_item() const { detail::refuse("item() needs one element, but the tensor has {}", size()); }

void detail::copy_from_column_major(DType dtype, const Shape& shape, const std::byte* from, std::byte* to) {
  if (shape.elements() == 0) return;
  visit_dtype(dtype, [&]<class T>(std::type_identity<T>) { transpose_planes<sizeof(T)>(shape, from, to); });
}

void detail::check_elements(DType dtype, std::span<const std::byte> bytes) {
  check(dtype);
  if ((reinterpret_cast<std::uintptr_t>(bytes.data()) | bytes.size()) % size_of(dtype) != 0)
    refuse("{} bytes at that address are no whole, aligned elements of {}", bytes.size(), to_string(dtype));
}

void detail::normalise_booleans(std::span<std::byte> bytes) noexcept {
  for (std::byte& byte : bytes) byte = std::min(byte, std::byte{1});
}

}  // namespace coterie
