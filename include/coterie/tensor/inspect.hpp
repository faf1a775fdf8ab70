#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/tensor/dtype.hpp>
#include <coterie/tensor/shape.hpp>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace coterie {

/// A tensor in a file, as the file's header describes it.
struct StoredTensor {
  /// Empty in a `.npy` file.
  std::string name{};
  /// Nothing for a dtype that tensors lack.
  std::optional<DType> dtype{};
  /// `to_string` of the dtype, or else the file's own name for it, such as `F8_E4M3`.
  std::string dtype_name{};
  Shape shape{};
  /// The path of the file, or of the shard, that holds it.
  std::string file{};
};

/// The tensors, by name, of whatever `Load` opens: a `.npy` or `.safetensors` file, a model's folder or its index. It
/// reads only headers, and blocks. Throws like `Load`.
std::vector<StoredTensor> inspect(const std::filesystem::path& path);

}  // namespace coterie
