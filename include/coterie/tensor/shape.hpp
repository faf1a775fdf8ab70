#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/error.hpp>
#include <coterie/base/small_vector.hpp>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <string>

namespace coterie {
namespace detail {

/// Any integer, so that one braced list may mix `int` and `std::size_t`.
struct Extent {
  template <std::integral T>
  constexpr Extent(T extent) noexcept : value(static_cast<std::int64_t>(extent)) {}
  std::int64_t value;
};

template <class R>
concept IntegerRange = requires(const R& range) {
  { +*std::begin(range) } -> std::integral;
  std::end(range);
};

}  // namespace detail

/// The extents of a tensor, outermost first; `{}` is a scalar's. A negative extent, more than `max_rank` of them, or
/// a product past 2^59 throws `invalid_argument`, so a shape's size in bytes never overflows.
class Shape {
 public:
  /// The most axes that a shape may have.
  static constexpr std::size_t max_rank = 32;

  Shape() = default;
  /// Makes a shape from a braced list, or any range, of integers.
  Shape(std::initializer_list<detail::Extent> extents) {
    for (const detail::Extent extent : extents) push_back(extent.value);
  }
  template <detail::IntegerRange R>
  Shape(const R& extents) {
    for (const auto extent : extents) push_back(static_cast<std::int64_t>(extent));
  }

  /// Adds an innermost axis.
  void push_back(std::int64_t extent) {
    // Zeros count as ones, so that every stride of an empty tensor fits too.
    std::int64_t product = extent == 0 ? 1 : extent;
    bool fits = extent >= 0 && rank() < max_rank && product <= max_elements;
    for (const std::int64_t outer : extents_) {
      fits = fits && !__builtin_mul_overflow(product, outer == 0 ? 1 : outer, &product) && product <= max_elements;
    }
    if (!fits) refuse(extent);
    extents_.push_back(extent);
  }

  /// The number of axes.
  std::size_t rank() const noexcept { return extents_.size(); }
  /// The product of the extents.
  std::size_t elements() const noexcept {
    std::size_t product = 1;
    for (const std::int64_t extent : extents_) product *= static_cast<std::size_t>(extent);
    return product;
  }
  /// The extent of `axis`. Throws `out_of_range` unless `axis < rank()`.
  std::int64_t operator[](std::size_t axis) const {
    if (axis >= rank()) no_such_axis(axis);
    return extents_[axis];
  }
  /// `begin` and `end` give the extents as a range.
  const std::int64_t* begin() const noexcept { return extents_.begin(); }
  const std::int64_t* end() const noexcept { return extents_.end(); }

  friend bool operator==(const Shape&, const Shape&) = default;

 private:
  static constexpr std::int64_t max_elements = std::int64_t{1} << 59;

  [[noreturn]] void refuse(std::int64_t extent) const;
  [[noreturn]] void no_such_axis(std::size_t axis) const;

  detail::SmallVector<std::int64_t, 4> extents_;
};

/// Formats a shape, as in `[2,3]`.
std::string to_string(const Shape& shape);

}  // namespace coterie
