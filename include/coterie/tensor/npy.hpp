#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/tensor/tensor.hpp>

#include <bit>
#include <filesystem>

namespace coterie {

/// How `save_npy` lays a file out. The defaults give what `numpy.save` gives.
struct NpyOptions {
  /// The order of the elements in the file.
  Order order = Order::row_major;
  /// The order of the bytes of each element.
  std::endian endian = std::endian::native;
  /// The format's version: 1, 2 or 3. Every tensor fits each of them.
  int version = 1;
};

/// Reads a NumPy `.npy` file or pipe, of either order, either endianness and format version 1 to 3. Blocks.
///
/// Errors name the file: `data_loss` if it is truncated, malformed or disagrees with its own header, which is found
/// before the tensor is allocated; `unimplemented` for a dtype that tensors lack; `not_found`; `permission_denied`.
Tensor load_npy(const std::filesystem::path& path);

/// Writes a `.npy` file, and blocks until it is on the disk. A reader, or a crash, finds the old file or the whole new
/// one; a pipe or a device is simply written to. Throws `invalid_argument` for `bf16`, which the format lacks.
void save_npy(const std::filesystem::path& path, const Tensor& tensor, NpyOptions options = {});

}  // namespace coterie
