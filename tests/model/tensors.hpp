#pragma once

#include <coterie/coterie.hpp>

#include "support/cluster.hpp"
#include "support/scratch.hpp"

using co::attr;
using co::Code;
using co::DType;
using co::Handle;
using co::Shape;
using co::Tensor;

inline Tensor floats(std::initializer_list<float> values) { return Tensor::of<float>({values.size()}, values); }
inline Tensor ints(std::initializer_list<int> values) { return Tensor::of<int>({values.size()}, values); }
/// `first`, `first + 1`... as `i32`.
inline Tensor counting(const Shape& shape, int first = 0) { return ramp(4 * shape.elements(), first).reshaped(shape); }

inline co::Registry ops_with_files(const Scratch& scratch) {
  co::Registry ops = co::Registry::standard();
  co::add_file_ops(ops, scratch.path(""));
  return ops;
}
