#pragma once

// A model as Hugging Face lays it out: one safetensors file, or shards with an index that says which holds each tensor.

#include <coterie/tensor/inspect.hpp>

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.hpp"
#include "tensor/data_dir.hpp"

namespace coterie::detail {

inline constexpr std::string_view model_file = "model.safetensors";
inline constexpr std::string_view model_index = "model.safetensors.index.json";

class ModelFiles {
 public:
  /// `path` is a safetensors file, an index, or a folder that has one of them.
  ModelFiles(const Folders& folders, const std::string& path);

  /// The path of the file that holds the tensor, or the only one.
  std::string file_of(const std::optional<std::string>& name) const;
  /// Reads the header of every file.
  std::vector<StoredTensor> list() const;
  /// Each tensor's shard, by its name in the index's folder; empty without an index.
  const std::map<std::string, std::string>& shards() const noexcept { return shards_; }

 private:
  const Folders& folders_;
  std::string file_;
  bool indexed_ = false;
  std::map<std::string, std::string> shards_;
};

/// Whether `ModelFiles` takes `path` for a file, and not a folder.
bool names_model_file(const std::string& path);
std::string join_path(const std::string& folder, std::string_view name);

/// Calls `use`, and names `path` in whatever it throws.
template <class Use>
decltype(auto) naming_file(const std::string& path, const Use& use) {
  constexpr std::size_t longest_shown = 300;
  try {
    return use();
  } catch (const Error& error) {
    throw in_file(printable(path, longest_shown), error);
  }
}

/// `naming_file`, for a shard that an index names. Its absence must not pass for that of the whole checkpoint.
template <class Use>
decltype(auto) reading_shard(const std::string& path, const Use& use) {
  try {
    return naming_file(path, use);
  } catch (const Error& error) {
    if (error.code() != Code::not_found) throw;
    throw Error(Code::data_loss, error.message() + "; the model is incomplete, or a save has just replaced it");
  }
}

/// The text of an index of `tensors`, whose files are names in the index's folder.
std::string index_text(std::span<const StoredTensor> tensors);

/// A checkpoint's shards carry the time of their save, so that they never replace those of the last one.
std::string shard_name(std::uint64_t stamp, std::size_t number);
std::uint64_t stamp_now();
/// Nothing unless `name` is from `shard_name`.
std::optional<std::uint64_t> stamp_of(std::string_view name);

}  // namespace coterie::detail
