#pragma once

// The workload's arithmetic, on vectors of 32-bit words: it wraps, so every result is exact.

#include <coterie/kernel/call.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace simulation {

template <class F>
coterie::Tensor combined(const coterie::Tensor& a, const coterie::Tensor& b, F f) {
  coterie::Tensor result = coterie::Tensor::empty(coterie::DType::u32, a.shape());
  const std::uint32_t* x = a.values<std::uint32_t>().data();
  const std::uint32_t* y = b.values<std::uint32_t>().data();
  std::uint32_t* out = result.mutable_values<std::uint32_t>().data();
  for (std::size_t i = 0, size = a.size(); i < size; ++i) out[i] = f(x[i], y[i]);
  return result;
}

inline coterie::Tensor added(const coterie::Tensor& a, const coterie::Tensor& b) {
  return combined(a, b, [](std::uint32_t x, std::uint32_t y) { return x + y; });
}
/// Neither commutative nor associative.
inline coterie::Tensor blended(const coterie::Tensor& a, const coterie::Tensor& b) {
  return combined(a, b, [](std::uint32_t x, std::uint32_t y) { return (31 * x) ^ y; });
}
inline coterie::Tensor negated(const coterie::Tensor& a) {
  return combined(a, a, [](std::uint32_t x, std::uint32_t /*same*/) { return ~x; });
}

/// In the device's memory, where a leak shows in `Stats`.
inline coterie::Tensor copied(const coterie::Call& call, const coterie::Tensor& tensor) {
  coterie::Tensor copy = call.allocate(tensor.dtype(), tensor.shape());
  std::ranges::copy(tensor.bytes(), copy.mutable_bytes().begin());
  return copy;
}

}  // namespace simulation
