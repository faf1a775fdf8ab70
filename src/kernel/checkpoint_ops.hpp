#pragma once

// The ops behind `Context::save` and `Context::restore`, which a task has if it has a data directory.

#include <coterie/kernel/registry.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace coterie::detail {
class DataDir;
}

namespace coterie::detail::checkpoint {

/// Writes shard `number` of the save `stamp` into the folder `path`. It takes the encoded names, and then the tensors.
inline constexpr std::string_view save_shard = "coterie.SaveShard";
/// Makes the `count` shards of the save `stamp` the checkpoint in the folder `path`, and deletes earlier ones.
inline constexpr std::string_view commit = "coterie.CommitCheckpoint";
/// Gives a `Saved` for each tensor of the checkpoint at `path`, encoded.
inline constexpr std::string_view list = "coterie.ListCheckpoint";
/// Gives the tensor of an encoded `Recipe`.
inline constexpr std::string_view assemble = "coterie.LoadPieces";

struct Saved {
  std::string name, file, dtype;
  std::vector<std::int64_t> shape;
};

struct Recipe {
  /// The tensor `name` in `file`; with an `axis`, only the `size` entries from `begin` along it.
  struct Piece {
    std::string file, name;
    std::int64_t begin = 0, size = 0;
  };

  std::vector<Piece> pieces;
  /// The axis along which the pieces join. Without one they are copies, and must be equal.
  std::optional<std::int64_t> axis;
};

void add_ops(Registry& ops, const std::shared_ptr<const DataDir>& folder);

}  // namespace coterie::detail::checkpoint
