#pragma once

// Reference results by xtensor.

#include <coterie/xtensor.hpp>

#include "kernel/harness.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#if __has_include(<xtensor/misc/xmanipulation.hpp>)
#include <xtensor/generators/xbuilder.hpp>
#include <xtensor/misc/xmanipulation.hpp>
#include <xtensor/views/xstrided_view.hpp>
#else
#include <xtensor/xbuilder.hpp>
#include <xtensor/xmanipulation.hpp>
#include <xtensor/xstrided_view.hpp>
#endif

namespace reference {

using co::attr;
using co::DType;
using co::Shape;
using co::Tensor;

/// References are worked out in one type that holds every element exactly, and in one in which integers wrap.
using Exact = xt::xarray<long double>;
using Bits = xt::xarray<std::uint64_t>;
using Sizes = std::vector<std::size_t>;

inline Sizes sizes_of(const Shape& shape) { return {shape.begin(), shape.end()}; }

inline Exact exact(const Tensor& tensor) {
  Exact array = Exact::from_shape(sizes_of(tensor.shape()));
  std::ranges::copy(exact_values(tensor), array.data());
  return array;
}

inline Bits bits(const Tensor& tensor) {
  const Tensor wide = tensor_of(DType::u64, tensor.shape(), exact_values(tensor));
  return co::as_xtensor<std::uint64_t>(wide);
}

template <class T>
Tensor as(DType dtype, const xt::xarray<T>& array) {
  return tensor_of(dtype, array.shape(), {array.data(), array.data() + array.size()});
}

/// `f` of each element, or of each pair after xtensor's broadcasting.
template <class T>
xt::xarray<T> each(const std::function<T(T, T)>& f, const xt::xarray<T>& a, const xt::xarray<T>& b) {
  return xt::make_lambda_xfunction([&f](T x, T y) { return f(x, y); }, a, b);
}

template <class T>
xt::xarray<T> folded(const std::function<T(T, T)>& f, T start, const xt::xarray<T>& x, const Sizes& axes) {
  if (axes.empty()) return x;
  return xt::reduce(xt::make_xreducer_functor([&f](T a, T b) { return f(a, b); }, xt::const_value<T>(start)), x, axes);
}

using Real = long double;
inline constexpr Real infinity = std::numeric_limits<Real>::infinity();

inline Real greater_of(Real a, Real b) { return std::isnan(a) || a > b ? a : b; }
inline Real lesser_of(Real a, Real b) { return std::isnan(a) || a < b ? a : b; }

inline Exact permuted(const Exact& x, const Sizes& perm) { return xt::transpose(x, perm); }

/// `x` with `axis` moved to the end.
inline Exact with_last(const Exact& x, std::size_t axis) {
  Sizes perm(x.dimension());
  std::iota(perm.begin(), perm.end(), 0);
  std::rotate(perm.data() + axis, perm.data() + axis + 1, perm.data() + perm.size());
  return permuted(x, perm);
}

inline std::size_t draw_axis(const Shape& shape) {
  return static_cast<std::size_t>(draw(0, static_cast<std::int64_t>(shape.rank()) - 1));
}

inline Shape with_extent(const Shape& shape, std::size_t axis, std::int64_t extent) {
  Integers extents(shape.begin(), shape.end());
  extents[axis] = extent;
  return extents;
}

}  // namespace reference
