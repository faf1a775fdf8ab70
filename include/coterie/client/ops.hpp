#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// Typed forms of the standard ops, which docs/ops.md describes. Each is one `Device::run`, on the device of its first
// input, and returns as that does: at once. Later inputs may be tensors as well as handles.

#include <coterie/client/device.hpp>

#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace coterie {
namespace detail {

template <class T>
concept OpInput = std::same_as<T, Handle> || std::same_as<T, Tensor>;

}  // namespace detail

namespace ops {

/// Axes or extents, which unlike a `Shape`'s may be negative: one integer, a braced list or a range.
struct Integers {
  template <std::integral T>
  Integers(T one) : values{static_cast<std::int64_t>(one)} {}
  Integers(std::initializer_list<detail::Extent> list) {
    for (const detail::Extent integer : list) values.push_back(integer.value);
  }
  template <detail::IntegerRange R>
  Integers(const R& range) : values(std::begin(range), std::end(range)) {}

  /// The numbers, in the order given.
  std::vector<std::int64_t> values;
};

// Making tensors

/// A tensor whose every element is `value`. The dtype is that of `value` unless one is given.
template <Element T>
Handle fill(const Device& device, const Shape& shape, T value, DType dtype = dtype_of<T>) {
  return device.run("Fill", attr("shape", shape), attr("value", value), attr("dtype", dtype));
}
/// From `start` up or down to `limit`, without it. The dtype is that of the bounds.
template <Element T>
Handle range(const Device& device, T start, T limit, std::type_identity_t<T> delta = 1) {
  return device.run("Range", attr("start", start), attr("limit", limit), attr("delta", delta),
                    attr("dtype", dtype_of<T>));
}
/// Reals in [0, 1). The same seed always gives the same numbers.
inline Handle random_uniform(const Device& device, const Shape& shape, std::uint64_t seed, DType dtype = DType::f32) {
  return device.run("RandomUniform", attr("shape", shape), attr("seed", seed), attr("dtype", dtype));
}
/// Reals with mean 0 and deviation 1, seeded in the same way.
inline Handle random_normal(const Device& device, const Shape& shape, std::uint64_t seed, DType dtype = DType::f32) {
  return device.run("RandomNormal", attr("shape", shape), attr("seed", seed), attr("dtype", dtype));
}
/// A new last axis of `depth` elements, with 1 at the index and 0 elsewhere. Index -1 gives all zeros.
inline Handle one_hot(const Handle& indices, std::int64_t depth, DType dtype = DType::f32) {
  return indices.device().run("OneHot", indices, attr("depth", depth), attr("dtype", dtype));
}

// Shapes and dtypes

/// The input, with no copy.
inline Handle identity(const Handle& x) { return x.device().run("Identity", x); }
/// Converts each element. A real becomes an integer by rounding towards zero, and saturates.
inline Handle cast(const Handle& x, DType dtype) { return x.device().run("Cast", x, attr("dtype", dtype)); }
/// The same elements, with no copy. One extent may be -1, for whatever is left.
inline Handle reshape(const Handle& x, const Integers& shape) {
  return x.device().run("Reshape", x, attr("shape", shape.values));
}
/// Reverses the axes.
inline Handle transpose(const Handle& x) { return x.device().run("Transpose", x); }
/// Axis `i` of the result is axis `perm[i]` of `x`.
inline Handle transpose(const Handle& x, const Integers& perm) {
  return x.device().run("Transpose", x, attr("perm", perm.values));
}
/// A block that lies inside `x`. Both lists have one entry an axis, and size -1 means to the end.
inline Handle slice(const Handle& x, const Integers& begin, const Integers& size) {
  return x.device().run("Slice", x, attr("begin", begin.values), attr("size", size.values));
}
/// Joins parts that agree on every other axis. Throws `invalid_argument` if there are none.
inline Handle concat(const std::vector<Handle>& parts, std::int64_t axis = 0) {
  if (parts.empty()) throw Error(Code::invalid_argument, "there is nothing to join", {}, "Concat");
  return parts.front().device().run("Concat", parts, attr("axis", axis));
}
/// The slices at `indices`, whose shape takes the axis's place. A negative index is an error.
Handle gather(const Handle& x, const detail::OpInput auto& indices, std::int64_t axis = 0) {
  return x.device().run("Gather", x, indices, attr("axis", axis));
}

// Element by element

/// `-x`.
inline Handle neg(const Handle& x) { return x.device().run("Neg", x); }
/// The absolute value.
inline Handle abs(const Handle& x) { return x.device().run("Abs", x); }
/// `x * x`.
inline Handle square(const Handle& x) { return x.device().run("Square", x); }
/// The square root, of reals.
inline Handle sqrt(const Handle& x) { return x.device().run("Sqrt", x); }
/// e to the power `x`, of reals.
inline Handle exp(const Handle& x) { return x.device().run("Exp", x); }
/// The natural logarithm, of reals.
inline Handle log(const Handle& x) { return x.device().run("Log", x); }
/// The hyperbolic tangent, of reals.
inline Handle tanh(const Handle& x) { return x.device().run("Tanh", x); }
/// `1 / (1 + exp(-x))`, of reals.
inline Handle sigmoid(const Handle& x) { return x.device().run("Sigmoid", x); }
/// The greater of `x` and zero.
inline Handle relu(const Handle& x) { return x.device().run("Relu", x); }

/// `a + b`. Here and below, the two have one dtype, and broadcast by NumPy's rule.
Handle add(const Handle& a, const detail::OpInput auto& b) { return a.device().run("Add", a, b); }
/// `a - b`.
Handle sub(const Handle& a, const detail::OpInput auto& b) { return a.device().run("Sub", a, b); }
/// `a * b`.
Handle mul(const Handle& a, const detail::OpInput auto& b) { return a.device().run("Mul", a, b); }
/// `a / b`. Integers round towards zero, and dividing one by zero is an error.
Handle div(const Handle& a, const detail::OpInput auto& b) { return a.device().run("Div", a, b); }
/// `a` to the power `b`. A negative integer exponent is an error.
Handle pow(const Handle& a, const detail::OpInput auto& b) { return a.device().run("Pow", a, b); }
/// The greater of the two; NaN if either is.
Handle maximum(const Handle& a, const detail::OpInput auto& b) { return a.device().run("Maximum", a, b); }
/// The lesser of the two; NaN if either is.
Handle minimum(const Handle& a, const detail::OpInput auto& b) { return a.device().run("Minimum", a, b); }
/// `a == b`, as booleans.
Handle equal(const Handle& a, const detail::OpInput auto& b) { return a.device().run("Equal", a, b); }
/// `a < b`, as booleans.
Handle less(const Handle& a, const detail::OpInput auto& b) { return a.device().run("Less", a, b); }
/// `a > b`, as booleans.
Handle greater(const Handle& a, const detail::OpInput auto& b) { return a.device().run("Greater", a, b); }
/// `if_true` where the boolean `condition` holds, and `if_false` elsewhere. All three broadcast.
Handle select(const Handle& condition, const detail::OpInput auto& if_true, const detail::OpInput auto& if_false) {
  return condition.device().run("Select", condition, if_true, if_false);
}

// Reducing and ranking: over all axes unless some are given

/// The sum, in the dtype of `x`. With `keep_dims`, here and below, a reduced axis stays, with extent 1.
inline Handle sum(const Handle& x) { return x.device().run("Sum", x); }
inline Handle sum(const Handle& x, const Integers& axes, bool keep_dims = false) {
  return x.device().run("Sum", x, attr("axis", axes.values), attr("keep_dims", keep_dims));
}
/// The mean, in the dtype of `x`: integers round towards zero.
inline Handle mean(const Handle& x) { return x.device().run("Mean", x); }
inline Handle mean(const Handle& x, const Integers& axes, bool keep_dims = false) {
  return x.device().run("Mean", x, attr("axis", axes.values), attr("keep_dims", keep_dims));
}
/// The greatest element, or NaN if there is one. It fails if there is nothing to choose from.
inline Handle max(const Handle& x) { return x.device().run("Max", x); }
inline Handle max(const Handle& x, const Integers& axes, bool keep_dims = false) {
  return x.device().run("Max", x, attr("axis", axes.values), attr("keep_dims", keep_dims));
}
/// The least element, or NaN if there is one. It fails if there is nothing to choose from.
inline Handle min(const Handle& x) { return x.device().run("Min", x); }
inline Handle min(const Handle& x, const Integers& axes, bool keep_dims = false) {
  return x.device().run("Min", x, attr("axis", axes.values), attr("keep_dims", keep_dims));
}
/// The `i64` index of the first greatest element. With no axis it counts through the flattened input.
inline Handle arg_max(const Handle& x) { return x.device().run("ArgMax", x); }
inline Handle arg_max(const Handle& x, std::int64_t axis, bool keep_dims = false) {
  return x.device().run("ArgMax", x, attr("axis", axis), attr("keep_dims", keep_dims));
}
/// The `i64` index of the first least element. With no axis it counts through the flattened input.
inline Handle arg_min(const Handle& x) { return x.device().run("ArgMin", x); }
inline Handle arg_min(const Handle& x, std::int64_t axis, bool keep_dims = false) {
  return x.device().run("ArgMin", x, attr("axis", axis), attr("keep_dims", keep_dims));
}
/// `exp(x) / sum(exp(x))` along the last axis, of reals. Large inputs do not overflow.
inline Handle softmax(const Handle& x) { return x.device().run("Softmax", x); }
/// The `k` greatest values along the last axis, and their indices.
inline std::array<Handle, 2> top_k(const Handle& x, std::int64_t k) {
  return x.device().run<2>("TopK", x, attr("k", k));
}

// Matrix product

/// Which inputs of `matmul` have their last two axes swapped first. A vector is never transposed.
struct MatMulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
};

/// Multiplies the last two axes; those before them broadcast. A vector is a row on the left, and a column on the right.
Handle matmul(const Handle& a, const detail::OpInput auto& b, MatMulOptions options = {}) {
  if (!options.transpose_a && !options.transpose_b) return a.device().run("MatMul", a, b);
  return a.device().run("MatMul", a, b, attr("transpose_a", options.transpose_a),
                        attr("transpose_b", options.transpose_b));
}

}  // namespace ops
}  // namespace coterie
