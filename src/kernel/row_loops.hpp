#pragma once

#include <algorithm>
#include <array>

#include "kernel/loops.hpp"

namespace coterie::detail::kernels {

/// The vector loops as typed calls, for ops that make several passes over a row of f32 or f64 while it is in the cache.
/// A row is never empty, and `out` may be `in`.
template <class T>
class RowLoops {
 public:
  /// `Fold::sum` and `Fold::max`.
  T sum(const T* in, std::size_t count) const { return fold(sum_, in, count); }
  T max(const T* in, std::size_t count) const { return fold(max_, in, count); }

  /// The sum of `loop` of each element, which leaves the row as it is.
  T sum_of(MapLoop loop, const T* in, std::size_t count) const {
    std::array<T, 1024> stage;
    double total = 0;
    for (std::size_t done = 0; done < count; done += stage.size()) {
      const std::size_t part = std::min(stage.size(), count - done);
      apply(loop, in + done, stage.data(), part);
      total += sum(stage.data(), part);
    }
    return static_cast<T>(total);
  }

  static void apply(MapLoop loop, const T* in, T* out, std::size_t count) {
    loop({.in = {bytes(in)}, .out = reinterpret_cast<std::byte*>(out), .count = count});
  }
  /// With a `step` of zero, `other` is one number.
  static void apply(MapLoop loop, const T* in, const T* other, std::size_t step, T* out, std::size_t count) {
    loop({.in = {bytes(in), bytes(other)},
          .out = reinterpret_cast<std::byte*>(out),
          .count = count,
          .step = {1, step, 1}});
  }
  static void apply(MapLoop loop, const T* in, T other, T* out, std::size_t count) {
    apply(loop, in, &other, 0, out, count);
  }

  void softmax(const T* in, T* out, std::size_t count) const {
    apply(sub, in, max(in, count), out, count);
    apply(exp, out, out, count);
    apply(div, out, sum(out, count), out, count);
  }

  MapLoop add = loop_of(Map::add), sub = loop_of(Map::sub), mul = loop_of(Map::mul), div = loop_of(Map::div);
  MapLoop exp = loop_of(Map::exp), square = loop_of(Map::square);

 private:
  static MapLoop loop_of(Map map) { return vector_map_loop(map, dtype_of<T>); }
  static const std::byte* bytes(const T* values) { return reinterpret_cast<const std::byte*>(values); }
  static T fold(FoldLoop loop, const T* in, std::size_t count) {
    T result = 0;
    loop(bytes(in), count, reinterpret_cast<std::byte*>(&result));
    return result;
  }

  FoldLoop sum_ = vector_fold_loop(Fold::sum, dtype_of<T>), max_ = vector_fold_loop(Fold::max, dtype_of<T>);
};

/// Calls `f(RowLoops<T>())` for f32 or f64.
template <class F>
decltype(auto) with_row_loops(DType dtype, const F& f) {
  return dtype == DType::f32 ? f(RowLoops<float>()) : f(RowLoops<double>());
}

}  // namespace coterie::detail::kernels
