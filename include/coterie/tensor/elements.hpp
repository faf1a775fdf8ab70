#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/tensor/dtype.hpp>

#include <cstddef>
#include <span>
#include <type_traits>
#include <utility>

namespace coterie {
namespace detail {

template <class Range>
using SpanElement = typename decltype(std::span(std::declval<Range&>()))::element_type;

/// Throws `invalid_argument` unless `bytes` are whole, aligned elements of `dtype`.
void check_elements(DType dtype, std::span<const std::byte> bytes);

/// See `Elements` and `ConstElements`.
template <class Byte>
class BasicElements {
 public:
  /// No elements.
  BasicElements() = default;
  /// A `std::span`, a `std::vector`, an array or any other contiguous range.
  template <class Range>
    requires Element<std::remove_const_t<SpanElement<Range>>> &&
                 (std::is_const_v<Byte> || !std::is_const_v<SpanElement<Range>>)
  BasicElements(Range&& range) noexcept  // NOLINT(bugprone-forwarding-reference-overload): this class is no range
      : bytes_(reinterpret_cast<Byte*>(std::span(range).data()), std::span(range).size_bytes()),
        dtype_(dtype_of<std::remove_const_t<SpanElement<Range>>>) {}
  /// For a dtype that is known only at run time. Throws `invalid_argument` unless `bytes` are whole, aligned elements.
  BasicElements(DType dtype, std::span<Byte> bytes) : bytes_(bytes), dtype_(dtype) { check_elements(dtype, bytes); }
  /// Writable elements can be read.
  template <class Writable>
    requires std::is_same_v<const Writable, Byte>
  BasicElements(const BasicElements<Writable>& writable) noexcept
      : bytes_(writable.bytes()), dtype_(writable.dtype()) {}

  DType dtype() const noexcept { return dtype_; }
  std::span<Byte> bytes() const noexcept { return bytes_; }
  /// The number of elements.
  std::size_t size() const noexcept { return bytes_.size() >> std::countr_zero(size_of(dtype_)); }

 private:
  std::span<Byte> bytes_;
  DType dtype_ = DType::f32;
};

}  // namespace detail

/// A view of your own memory, for a call to write to. Any contiguous range of a dtype's elements converts to it.
using Elements = detail::BasicElements<std::byte>;
/// The same, for a call to read from.
using ConstElements = detail::BasicElements<const std::byte>;

}  // namespace coterie
