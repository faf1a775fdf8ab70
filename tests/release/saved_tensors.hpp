#pragma once

// What release 0.2.0 saved in 0.2.0/files/.

#include <coterie/tensor/tensor.hpp>

#include <cstdint>
#include <limits>
#include <map>
#include <string>

namespace released {

/// In matrix.npy, written by `save_npy`.
inline coterie::Tensor matrix() { return coterie::Tensor::of<float>({2, 3}, {1.5F, -2, 0, -0.F, 1e-40F, 3e38F}); }

/// Both ends of an integer type's range, and a value whose bytes show their order.
template <class T>
coterie::Tensor extremes() {
  return coterie::Tensor::of<T>({3}, {std::numeric_limits<T>::min(), 1, std::numeric_limits<T>::max()});
}

/// In tensors.safetensors, written by the `Save` op.
inline std::map<std::string, coterie::Tensor> named_tensors() {
  using coterie::Tensor;
  return {
      {"boolean", Tensor::of<bool>({3}, {true, false, true})},
      {"i8", extremes<std::int8_t>()},
      {"i16", extremes<std::int16_t>()},
      {"i32", extremes<std::int32_t>()},
      {"i64", extremes<std::int64_t>()},
      {"u8", extremes<std::uint8_t>()},
      {"u16", extremes<std::uint16_t>()},
      {"u32", extremes<std::uint32_t>()},
      {"u64", extremes<std::uint64_t>()},
      {"f16", Tensor::of<coterie::Float16>({2, 1, 2}, {0.5F, -3.F, 65504.F, 0.F})},
      {"bf16", Tensor::of<coterie::BFloat16>({2}, {-1.25F, 65536.F})},
      {"f32", matrix()},
      {"scalar", Tensor::scalar(0.1)},
      {"empty", Tensor::zeros(coterie::DType::f32, {0, 4})},
  };
}

}  // namespace released
