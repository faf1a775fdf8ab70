#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// Typed forms of the standard ops that models and parameter servers are made of. Each runs on the device of its first
// input, a handle, and later inputs may be tensors too. <coterie/client/ops.hpp> has the rest, and includes these.

#include <coterie/client/integers.hpp>
#include <coterie/client/operators.hpp>
#include <coterie/client/variable.hpp>

#include <cstdint>
#include <optional>
#include <vector>

namespace coterie {
namespace ops {

// Element by element

/// `1 / sqrt(x)`, of reals.
inline Handle rsqrt(detail::Located x) { return x.run("Rsqrt"); }
/// The sine, of reals.
inline Handle sin(detail::Located x) { return x.run("Sin"); }
/// The cosine, of reals.
inline Handle cos(detail::Located x) { return x.run("Cos"); }
/// The error function, of reals.
inline Handle erf(detail::Located x) { return x.run("Erf"); }
/// `x * sigmoid(x)`, of reals.
inline Handle silu(detail::Located x) { return x.run("Silu"); }
/// `x` times the normal distribution's function of `x`.
inline Handle gelu(detail::Located x) { return x.run("Gelu"); }
/// The approximation of `gelu` by `tanh` that GPT-2 uses.
inline Handle gelu_tanh(detail::Located x) { return x.run("Gelu", attr("approximate", true)); }

// Along the last axis

/// `log(softmax(x))`, with no overflow and no underflow.
inline Handle log_softmax(detail::Located x) { return x.run("LogSoftmax"); }
/// `(x - mean) / sqrt(variance + epsilon)`.
inline Handle layer_norm(detail::Located x, double epsilon = 1e-5) {
  return x.run("LayerNorm", attr("epsilon", epsilon));
}
/// That, times `scale`, plus `bias`.
inline Handle layer_norm(detail::Located x, detail::Input scale, detail::Input bias, double epsilon = 1e-5) {
  return x.run("LayerNorm", scale, bias, attr("epsilon", epsilon));
}
/// `x / sqrt(mean(x * x) + epsilon)`.
inline Handle rms_norm(detail::Located x, double epsilon = 1e-5) { return x.run("RMSNorm", attr("epsilon", epsilon)); }
/// That, times `scale`.
inline Handle rms_norm(detail::Located x, detail::Input scale, double epsilon = 1e-5) {
  return x.run("RMSNorm", scale, attr("epsilon", epsilon));
}

// Along any axis

/// `x` cut into that many parts. Where it does not divide evenly, the first ones get one more.
inline std::vector<Handle> split(detail::Located x, std::int64_t parts, std::int64_t axis = 0) {
  if (parts < 1) throw Error(Code::invalid_argument, "there must be at least one part", {}, "Split");
  std::vector<Handle> result;
  while (std::ssize(result) < parts)
    result.push_back(x.run("Split", attr("axis", axis), attr("parts", parts), attr("index", result.size())));
  return result;
}
/// `x` cut into parts of these sizes, which must add up to its extent.
inline std::vector<Handle> split_sizes(detail::Located x, const Integers& sizes, std::int64_t axis = 0) {
  std::vector<Handle> result;
  while (result.size() < sizes.values.size())
    result.push_back(x.run("Split", attr("axis", axis), attr("sizes", sizes.values), attr("index", result.size())));
  return result;
}
/// The running sum. With no axis it runs through the flattened input.
inline Handle cumsum(detail::Located x) { return x.run("Cumsum"); }
inline Handle cumsum(detail::Located x, std::int64_t axis) { return x.run("Cumsum", attr("axis", axis)); }
/// The elements in order. Equal ones keep theirs, and NaNs count as the greatest.
inline Handle sort(detail::Located x, std::int64_t axis = -1, bool descending = false) {
  return x.run("Sort", attr("axis", axis), attr("descending", descending));
}
/// The `i64` indices of the elements that `sort` gives.
inline Handle arg_sort(detail::Located x, std::int64_t axis = -1, bool descending = false) {
  return x.run("ArgSort", attr("axis", axis), attr("descending", descending));
}

// Changing a part. `x` keeps its value; a `Variable` has these too, in place.

/// `x`, with each row of `updates` added to the row at its index.
inline Handle scatter_add(detail::Located x, detail::Input indices, detail::Input updates) {
  return x.run("ScatterAdd", indices, updates);
}
/// `count` rows, each the sum of the rows of `x` that `segments` gives its number.
inline Handle segment_sum(detail::Located x, detail::Input segments, std::int64_t count) {
  return x.run("SegmentSum", segments, attr("count", count));
}
/// `x`, with `value` in the place of the block that starts at `begin`.
inline Handle assign_slice(detail::Located x, const Integers& begin, detail::Input value) {
  return x.run("AssignSlice", value, attr("begin", begin.values));
}

// Attention

/// For `attention`.
struct AttentionOptions {
  /// How many heads lie side by side in the queries' last axis. The keys and values may have fewer, which groups share.
  std::int64_t heads = 1;
  /// Whether a query sees only the keys up to its own. The last query goes with the last key.
  bool causal = true;
  /// What the scores are multiplied by; by default one over the square root of a head's width.
  std::optional<double> scale{};
};

}  // namespace ops

namespace detail {

inline std::vector<Attribute> attributes_of(const ops::AttentionOptions& options) {
  std::vector attributes{attr("heads", options.heads), attr("causal", options.causal)};
  if (options.scale) attributes.push_back(attr("scale", *options.scale));
  return attributes;
}

}  // namespace detail

namespace ops {

/// `softmax(scale * queries * transposed keys) * values` for each head. All are `[..., positions, width]`.
inline Handle attention(detail::Located queries, detail::Input keys, detail::Input values,
                        const AttentionOptions& options = {}) {
  return queries.run("Attention", keys, values, detail::attributes_of(options));
}
/// Writes the keys and values into `cache`, in place, from the integer `position` on, and attends to all that it holds
/// up to their end. The cache is `[2, ..., capacity, width]`, and this is one of its ops, on its device and in its
/// order.
Handle attention(detail::Input queries, detail::Input keys, detail::Input values, const Variable& cache,
                 detail::Input position, const AttentionOptions& options = {});

}  // namespace ops
}  // namespace coterie
