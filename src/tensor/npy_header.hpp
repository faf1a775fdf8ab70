#pragma once

// The header of a `.npy` file, with no I/O. Readers throw `data_loss`, or `unimplemented` for what only NumPy supports.

#include <coterie/tensor/tensor.hpp>

#include <bit>
#include <cstddef>
#include <string>
#include <string_view>

namespace coterie::detail {

struct NpyHeader {
  DType dtype = DType::f32;
  Shape shape{};
  Order order = Order::row_major;
  std::endian endian = std::endian::native;

  friend bool operator==(const NpyHeader&, const NpyHeader&) = default;
};

inline constexpr std::string_view npy_magic = "\x93NUMPY";
/// How many of a file's first bytes are needed to tell the size of its header. No header is shorter.
inline constexpr std::size_t npy_prefix_size = 12;

/// How many bytes precede the data: at most a mebibyte.
std::size_t npy_header_size(std::string_view prefix);

/// Reads the header at the start of `bytes`.
NpyHeader parse_npy_header(std::string_view bytes);

/// All the bytes that precede the data. Throws `invalid_argument` for `bf16`, or a version that is not 1, 2 or 3.
std::string print_npy_header(const NpyHeader& header, int version);

}  // namespace coterie::detail
