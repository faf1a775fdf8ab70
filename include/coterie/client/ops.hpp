#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// Typed forms of the standard ops, which docs/ops.md describes. Each is one `Device::run`, on the device of its first
// input, and returns as that does: at once. Later inputs may be tensors as well as handles. A last parameter
// `site` is the library's, to name the caller's line in an error.

#include <coterie/client/integers.hpp>
#include <coterie/client/model_ops.hpp>
#include <coterie/client/operators.hpp>

#include <array>
#include <concepts>
#include <cstdint>
#include <vector>

namespace coterie {
namespace detail {

template <class T>
concept OpInput = std::same_as<T, Handle> || std::same_as<T, Tensor>;
template <class T>
concept OpOperand = OpInput<T> || Element<T>;

}  // namespace detail

namespace ops {

// Making tensors

/// A tensor whose every element is `value`. The dtype is that of `value` unless one is given.
template <Element T>
Handle fill(const Device& device, const Shape& shape, T value, DType dtype = dtype_of<T>) {
  return device.run({"Fill", detail::CallSite::unknown()}, attr("shape", shape), attr("value", value),
                    attr("dtype", dtype));
}
/// From `start` up or down to `limit`, without it. The dtype is that of the bounds.
template <Element T>
Handle range(const Device& device, T start, T limit, std::type_identity_t<T> delta = 1) {
  return device.run({"Range", detail::CallSite::unknown()}, attr("start", start), attr("limit", limit),
                    attr("delta", delta), attr("dtype", dtype_of<T>));
}
/// Reals in [0, 1). The same seed always gives the same numbers.
inline Handle random_uniform(const Device& device, const Shape& shape, std::uint64_t seed, DType dtype = DType::f32) {
  return device.run({"RandomUniform", detail::CallSite::unknown()}, attr("shape", shape), attr("seed", seed),
                    attr("dtype", dtype));
}
/// Reals with mean 0 and deviation 1, seeded in the same way.
inline Handle random_normal(const Device& device, const Shape& shape, std::uint64_t seed, DType dtype = DType::f32) {
  return device.run({"RandomNormal", detail::CallSite::unknown()}, attr("shape", shape), attr("seed", seed),
                    attr("dtype", dtype));
}
/// A new last axis of `depth` elements, with 1 at the index and 0 elsewhere. Index -1 gives all zeros.
inline Handle one_hot(const Handle& indices, std::int64_t depth, DType dtype = DType::f32) {
  return indices.device().run({"OneHot", detail::CallSite::unknown()}, indices, attr("depth", depth),
                              attr("dtype", dtype));
}

// Shapes and dtypes

/// The input, with no copy.
inline Handle identity(const Handle& x) { return x.device().run({"Identity", detail::CallSite::unknown()}, x); }
/// Converts each element. A real becomes an integer by rounding towards zero, and saturates.
inline Handle cast(const Handle& x, DType dtype) {
  return x.device().run({"Cast", detail::CallSite::unknown()}, x, attr("dtype", dtype));
}
/// The same elements, with no copy. One extent may be -1, for whatever is left.
inline Handle reshape(const Handle& x, const Integers& shape) {
  return x.device().run({"Reshape", shape.site}, x, attr("shape", shape.values));
}
/// Reverses the axes.
inline Handle transpose(const Handle& x) { return x.device().run({"Transpose", detail::CallSite::unknown()}, x); }
/// Axis `i` of the result is axis `perm[i]` of `x`.
inline Handle transpose(const Handle& x, const Integers& perm) {
  return x.device().run({"Transpose", perm.site}, x, attr("perm", perm.values));
}
/// A block that lies inside `x`. Both lists have one entry an axis, and size -1 means to the end.
inline Handle slice(const Handle& x, const Integers& begin, const Integers& size) {
  return x.device().run({"Slice", begin.site}, x, attr("begin", begin.values), attr("size", size.values));
}
/// Joins parts that agree on every other axis. Throws `invalid_argument` if there are none.
inline Handle concat(const std::vector<Handle>& parts, std::int64_t axis = 0) {
  if (parts.empty()) throw Error(Code::invalid_argument, "there is nothing to join", {}, "Concat");
  return parts.front().device().run({"Concat", detail::CallSite::unknown()}, parts, attr("axis", axis));
}
/// The slices at `indices`, whose shape takes the axis's place. A negative index is an error.
template <int = 0>
Handle gather(const Handle& x, const detail::OpInput auto& indices, std::int64_t axis = 0,
              detail::CallSite site = detail::CallSite::here()) {
  return x.device().run({"Gather", site}, x, indices, attr("axis", axis));
}

// Element by element

/// `-x`.
inline Handle neg(const Handle& x) { return x.device().run({"Neg", detail::CallSite::unknown()}, x); }
/// The absolute value.
inline Handle abs(const Handle& x) { return x.device().run({"Abs", detail::CallSite::unknown()}, x); }
/// `x * x`.
inline Handle square(const Handle& x) { return x.device().run({"Square", detail::CallSite::unknown()}, x); }
/// The square root, of reals.
inline Handle sqrt(const Handle& x) { return x.device().run({"Sqrt", detail::CallSite::unknown()}, x); }
/// e to the power `x`, of reals.
inline Handle exp(const Handle& x) { return x.device().run({"Exp", detail::CallSite::unknown()}, x); }
/// The natural logarithm, of reals.
inline Handle log(const Handle& x) { return x.device().run({"Log", detail::CallSite::unknown()}, x); }
/// The hyperbolic tangent, of reals.
inline Handle tanh(const Handle& x) { return x.device().run({"Tanh", detail::CallSite::unknown()}, x); }
/// `1 / (1 + exp(-x))`, of reals.
inline Handle sigmoid(const Handle& x) { return x.device().run({"Sigmoid", detail::CallSite::unknown()}, x); }
/// The greater of `x` and zero.
inline Handle relu(const Handle& x) { return x.device().run({"Relu", detail::CallSite::unknown()}, x); }

/// `a + b`. Here and below, the two have one dtype, which a plain number `b` takes, and broadcast by NumPy's rule.
template <int = 0>
Handle add(const Handle& a, const detail::OpOperand auto& b, detail::CallSite site = detail::CallSite::here()) {
  return detail::combine("Add", {a, site}, b);
}
/// `a - b`.
template <int = 0>
Handle sub(const Handle& a, const detail::OpOperand auto& b, detail::CallSite site = detail::CallSite::here()) {
  return detail::combine("Sub", {a, site}, b);
}
/// `a * b`.
template <int = 0>
Handle mul(const Handle& a, const detail::OpOperand auto& b, detail::CallSite site = detail::CallSite::here()) {
  return detail::combine("Mul", {a, site}, b);
}
/// `a / b`. Integers round towards zero, and dividing one by zero is an error.
template <int = 0>
Handle div(const Handle& a, const detail::OpOperand auto& b, detail::CallSite site = detail::CallSite::here()) {
  return detail::combine("Div", {a, site}, b);
}
/// `a` to the power `b`. A negative integer exponent is an error.
template <int = 0>
Handle pow(const Handle& a, const detail::OpOperand auto& b, detail::CallSite site = detail::CallSite::here()) {
  return detail::combine("Pow", {a, site}, b);
}
/// The greater of the two; NaN if either is.
template <int = 0>
Handle maximum(const Handle& a, const detail::OpOperand auto& b, detail::CallSite site = detail::CallSite::here()) {
  return detail::combine("Maximum", {a, site}, b);
}
/// The lesser of the two; NaN if either is.
template <int = 0>
Handle minimum(const Handle& a, const detail::OpOperand auto& b, detail::CallSite site = detail::CallSite::here()) {
  return detail::combine("Minimum", {a, site}, b);
}
/// `a == b`, as booleans.
template <int = 0>
Handle equal(const Handle& a, const detail::OpOperand auto& b, detail::CallSite site = detail::CallSite::here()) {
  return detail::combine("Equal", {a, site}, b);
}
/// `a < b`, as booleans.
template <int = 0>
Handle less(const Handle& a, const detail::OpOperand auto& b, detail::CallSite site = detail::CallSite::here()) {
  return detail::combine("Less", {a, site}, b);
}
/// `a > b`, as booleans.
template <int = 0>
Handle greater(const Handle& a, const detail::OpOperand auto& b, detail::CallSite site = detail::CallSite::here()) {
  return detail::combine("Greater", {a, site}, b);
}
/// `if_true` where the boolean `condition` holds, and `if_false` elsewhere. All three broadcast.
template <int = 0>
Handle select(const Handle& condition, const detail::OpInput auto& if_true, const detail::OpInput auto& if_false,
              detail::CallSite site = detail::CallSite::here()) {
  return condition.device().run({"Select", site}, condition, if_true, if_false);
}

// Reducing and ranking: over all axes unless some are given

/// The sum, in the dtype of `x`. With `keep_dims`, here and below, a reduced axis stays, with extent 1.
inline Handle sum(const Handle& x) { return x.device().run({"Sum", detail::CallSite::unknown()}, x); }
inline Handle sum(const Handle& x, const Integers& axes, bool keep_dims = false) {
  return x.device().run({"Sum", axes.site}, x, attr("axis", axes.values), attr("keep_dims", keep_dims));
}
/// The mean, in the dtype of `x`: integers round towards zero.
inline Handle mean(const Handle& x) { return x.device().run({"Mean", detail::CallSite::unknown()}, x); }
inline Handle mean(const Handle& x, const Integers& axes, bool keep_dims = false) {
  return x.device().run({"Mean", axes.site}, x, attr("axis", axes.values), attr("keep_dims", keep_dims));
}
/// The greatest element, or NaN if there is one. It fails if there is nothing to choose from.
inline Handle max(const Handle& x) { return x.device().run({"Max", detail::CallSite::unknown()}, x); }
inline Handle max(const Handle& x, const Integers& axes, bool keep_dims = false) {
  return x.device().run({"Max", axes.site}, x, attr("axis", axes.values), attr("keep_dims", keep_dims));
}
/// The least element, or NaN if there is one. It fails if there is nothing to choose from.
inline Handle min(const Handle& x) { return x.device().run({"Min", detail::CallSite::unknown()}, x); }
inline Handle min(const Handle& x, const Integers& axes, bool keep_dims = false) {
  return x.device().run({"Min", axes.site}, x, attr("axis", axes.values), attr("keep_dims", keep_dims));
}
/// The `i64` index of the first greatest element. With no axis it counts through the flattened input.
inline Handle arg_max(const Handle& x) { return x.device().run({"ArgMax", detail::CallSite::unknown()}, x); }
inline Handle arg_max(const Handle& x, std::int64_t axis, bool keep_dims = false) {
  return x.device().run({"ArgMax", detail::CallSite::unknown()}, x, attr("axis", axis), attr("keep_dims", keep_dims));
}
/// The `i64` index of the first least element. With no axis it counts through the flattened input.
inline Handle arg_min(const Handle& x) { return x.device().run({"ArgMin", detail::CallSite::unknown()}, x); }
inline Handle arg_min(const Handle& x, std::int64_t axis, bool keep_dims = false) {
  return x.device().run({"ArgMin", detail::CallSite::unknown()}, x, attr("axis", axis), attr("keep_dims", keep_dims));
}
/// `exp(x) / sum(exp(x))` along the last axis, of reals. Large inputs do not overflow.
inline Handle softmax(const Handle& x) { return x.device().run({"Softmax", detail::CallSite::unknown()}, x); }
/// The `k` greatest values along the last axis, and their indices.
inline std::array<Handle, 2> top_k(const Handle& x, std::int64_t k) {
  return x.device().run<2>({"TopK", detail::CallSite::unknown()}, x, attr("k", k));
}

// Matrix product

/// Which inputs of `matmul` have their last two axes swapped first. A vector is never transposed.
struct MatMulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
};

/// Multiplies the last two axes; those before them broadcast. A vector is a row on the left, and a column on the right.
template <int = 0>
Handle matmul(const Handle& a, const detail::OpInput auto& b, MatMulOptions options = {},
              detail::CallSite site = detail::CallSite::here()) {
  if (!options.transpose_a && !options.transpose_b) return a.device().run({"MatMul", site}, a, b);
  return a.device().run({"MatMul", site}, a, b, attr("transpose_a", options.transpose_a),
                        attr("transpose_b", options.transpose_b));
}

/// @cond
// A pointer to one of these functions has no room for `site`. A plain call never picks these twins, which are less
// specialised, and `add<Handle>` names only them, since the first template parameter of those above is no type.
template <detail::OpInput B, std::same_as<Handle> A = Handle>
Handle add(const A& a, const B& b) {
  return add(a, b, detail::CallSite::unknown());
}
template <detail::OpInput B, std::same_as<Handle> A = Handle>
Handle sub(const A& a, const B& b) {
  return sub(a, b, detail::CallSite::unknown());
}
template <detail::OpInput B, std::same_as<Handle> A = Handle>
Handle mul(const A& a, const B& b) {
  return mul(a, b, detail::CallSite::unknown());
}
template <detail::OpInput B, std::same_as<Handle> A = Handle>
Handle div(const A& a, const B& b) {
  return div(a, b, detail::CallSite::unknown());
}
template <detail::OpInput B, std::same_as<Handle> A = Handle>
Handle pow(const A& a, const B& b) {
  return pow(a, b, detail::CallSite::unknown());
}
template <detail::OpInput B, std::same_as<Handle> A = Handle>
Handle maximum(const A& a, const B& b) {
  return maximum(a, b, detail::CallSite::unknown());
}
template <detail::OpInput B, std::same_as<Handle> A = Handle>
Handle minimum(const A& a, const B& b) {
  return minimum(a, b, detail::CallSite::unknown());
}
template <detail::OpInput B, std::same_as<Handle> A = Handle>
Handle equal(const A& a, const B& b) {
  return equal(a, b, detail::CallSite::unknown());
}
template <detail::OpInput B, std::same_as<Handle> A = Handle>
Handle less(const A& a, const B& b) {
  return less(a, b, detail::CallSite::unknown());
}
template <detail::OpInput B, std::same_as<Handle> A = Handle>
Handle greater(const A& a, const B& b) {
  return greater(a, b, detail::CallSite::unknown());
}
template <detail::OpInput B, std::same_as<Handle> A = Handle>
Handle gather(const A& x, const B& indices, std::int64_t axis = 0) {
  return gather(x, indices, axis, detail::CallSite::unknown());
}
template <detail::OpInput B, detail::OpInput C, std::same_as<Handle> A = Handle>
Handle select(const A& condition, const B& if_true, const C& if_false) {
  return select(condition, if_true, if_false, detail::CallSite::unknown());
}
template <detail::OpInput B, std::same_as<Handle> A = Handle>
Handle matmul(const A& a, const B& b, MatMulOptions options = {}) {
  return matmul(a, b, options, detail::CallSite::unknown());
}
/// @endcond

}  // namespace ops
}  // namespace coterie
