#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// Converts between tensors and xtensor's arrays. The only header of Coterie's that includes xtensor.

#include <coterie/tensor/tensor.hpp>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

// xtensor's headers moved into sub-folders in 0.26.
#if __has_include(<xtensor/containers/xadapt.hpp>)
#include <xtensor/containers/xadapt.hpp>
#include <xtensor/containers/xarray.hpp>
#include <xtensor/containers/xtensor.hpp>
#include <xtensor/core/xnoalias.hpp>
#else
#include <xtensor/xstorage.hpp>

// Where a template with defaulted parameters may stand for one with fewer (Clang 19), the older releases' own
// specialisations are ambiguous for `svector`. The specialisation below is more specific than both, and must precede
// its first use.
template <class X, class T, std::size_t N>
struct xt::rebind_container<X, xt::svector<T, N, std::allocator<T>, true>> {
  using type = xt::svector<X, N, std::allocator<X>, true>;
};

#include <xtensor/xadapt.hpp>
#include <xtensor/xarray.hpp>
#include <xtensor/xnoalias.hpp>
#include <xtensor/xtensor.hpp>
#endif

namespace coterie {
namespace detail {

/// Whether `Storage` owns its elements on the heap. An adaptor or a view may point into memory that dies before the
/// tensor.
template <class Storage>
inline constexpr bool owns_elements = false;
template <class T, class A>
inline constexpr bool owns_elements<xt::uvector<T, A>> = true;
template <class T, class A>
inline constexpr bool owns_elements<std::vector<T, A>> = !std::is_same_v<T, bool>;

template <class E>
inline constexpr bool is_owning_array = false;
template <class Storage, xt::layout_type L, class Extents, class Tag>
inline constexpr bool is_owning_array<xt::xarray_container<Storage, L, Extents, Tag>> = owns_elements<Storage>;
template <class Storage, std::size_t N, xt::layout_type L, class Tag>
inline constexpr bool is_owning_array<xt::xtensor_container<Storage, N, L, Tag>> = owns_elements<Storage>;

template <class T>
auto adapt_elements(std::span<T> elements, const Shape& shape) {
  return xt::adapt<xt::layout_type::row_major>(elements.data(), elements.size(), xt::no_ownership(),
                                               std::vector<std::size_t>(shape.begin(), shape.end()));
}

}  // namespace detail

/// A tensor with the shape and the values of any xtensor expression, whatever its layout or strides. The tensor takes
/// over the memory of a row-major `xt::xarray` or `xt::xtensor` that is an rvalue, and copies everything else.
template <class E>
  requires xt::is_xexpression<std::remove_cvref_t<E>>::value
Tensor from_xtensor(E&& expression) {
  using T = std::remove_cv_t<typename std::remove_cvref_t<E>::value_type>;
  static_assert(Element<T>, "a tensor holds bool, integers, float, double, coterie::Float16 or coterie::BFloat16");
  Shape shape(expression.shape());

  if constexpr (detail::is_owning_array<E>) {
    if (expression.layout() == xt::layout_type::row_major && expression.storage().size() == shape.elements()) {
      const auto owner = std::make_shared<E>(std::forward<E>(expression));
      auto buffer = detail::Buffer::adopt(owner->data(), shape.elements() * sizeof(T), owner);
      return detail::TensorAccess::wrap(dtype_of<T>, std::move(shape), std::move(buffer));
    }
  }

  Tensor tensor = Tensor::empty(dtype_of<T>, std::move(shape));
  if (tensor.size() == 0) return tensor;
  auto target = detail::adapt_elements(tensor.mutable_values<T>(), tensor.shape());
  xt::noalias(target) = expression;
  return tensor;
}

/// A read-only xtensor view of the tensor's elements, with no copy. Like `Tensor::values`, it is valid until `tensor`
/// is destroyed, assigned or written to, and throws `invalid_argument` if `T` is not the dtype's type.
template <Element T>
auto as_xtensor(const Tensor& tensor) {
  return detail::adapt_elements(tensor.values<T>(), tensor.shape());
}
template <Element T>
void as_xtensor(const Tensor&& tensor) = delete;

}  // namespace coterie
