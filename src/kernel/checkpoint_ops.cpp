// A save writes shards under new names, and then renames a new index over the old one. Until that rename the folder
// holds the last checkpoint, untouched, and from then on the new one.

#include "kernel/checkpoint_ops.hpp"

#include <coterie/tensor/value.hpp>

#include <sys/file.h>

#include <set>
#include <thread>

#include "kernel/builtin.hpp"
#include "kernel/layout.hpp"
#include "tensor/formats.hpp"
#include "tensor/model_files.hpp"

namespace coterie::detail::checkpoint {
namespace {

/// The shards of the checkpoint in the folder, if any. Throws if a model is there that no save has written.
std::set<std::string> present_shards(const DataDir& files, const std::string& path) {
  std::vector<std::string> names;
  try {
    names = naming_file(path, [&] { return names_in(files.open_folder(path)); });
  } catch (const Error& error) {
    if (error.code() != Code::not_found) throw;
  }
  std::set<std::string> shards;
  if (std::ranges::find(names, model_index) != names.end()) {
    const ModelFiles present(files, join_path(path, model_index));
    for (const auto& [name, shard] : present.shards()) shards.insert(shard);
  }
  const auto is_ours = [](const std::string& shard) { return stamp_of(shard).has_value(); };
  if (std::ranges::find(names, model_file) != names.end() || !std::ranges::all_of(shards, is_ours))
    refuse<Code::already_exists>("{}: the folder holds a model that is no checkpoint, and a save will not replace it",
                                 printable(path));
  return shards;
}

void write_shard(const DataDir& files, const Call& call, std::span<const Tensor> inputs) {
  const auto folder = call.attr<std::string>("path");
  const FileImage image = safetensors_image(decode<std::vector<std::string>>(inputs[0]), inputs.subspan(1));
  if (names_model_file(folder))
    refuse("{}: a checkpoint is a folder, whose name must not end as a file's does", printable(folder));
  present_shards(files, folder);
  const std::string path =
      join_path(folder, shard_name(call.attr<std::uint64_t>("stamp"), call.attr<std::size_t>("number")));
  naming_file(path, [&] { files.replace(path, [&](int descriptor) { write_image(descriptor, image); }); });
}

/// Keeps other commits out while the file is open, since one could delete shards that this one has found to be there.
File lock_folder(const Call& call, const File& folder) {
  File lock(folder.descriptor(), ".coterie-lock", O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK, 0666);
  // Any other error is from a file system that has no locks, where saves to one folder must not overlap.
  while (flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    kernels::throw_if_stopped(call);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return lock;
}

std::vector<StoredTensor> tensors_of_shard(const DataDir& files, const std::string& path) {
  try {
    return naming_file(path, [&] { return list_safetensors(files.open(path).descriptor()); });
  } catch (const Error& error) {
    if (error.code() != Code::not_found) throw;
    refuse<Code::failed_precondition>(
        "{} is missing: the workers do not share one data directory, or a later save has overtaken this one",
        printable(path));
  }
}

void commit_shards(const DataDir& files, const Call& call) {
  const auto path = call.attr<std::string>("path");
  const auto stamp = call.attr<std::uint64_t>("stamp");
  const File folder = naming_file(path, [&] { return files.open_folder(path); });
  const File lock = naming_file(path, [&] { return lock_folder(call, folder); });
  const std::set<std::string> replaced = present_shards(files, path);
  // A stamp that is still to come is from a clock that was wrong.
  const std::uint64_t last = replaced.empty() ? 0 : stamp_of(*replaced.begin()).value_or(0);
  if (last > stamp && last <= stamp_now())
    refuse<Code::failed_precondition>("{}: a later save has overtaken this one", printable(path));

  std::vector<StoredTensor> tensors;
  for (std::size_t number = 0, count = call.attr<std::size_t>("count"); number < count; ++number) {
    for (StoredTensor& tensor : tensors_of_shard(files, join_path(path, shard_name(stamp, number)))) {
      tensor.file = shard_name(stamp, number);
      tensors.push_back(std::move(tensor));
    }
  }
  const FileImage index{index_text(tensors), {}};
  const std::string index_path = join_path(path, model_index);
  naming_file(index_path, [&] { files.replace(index_path, [&](int descriptor) { write_image(descriptor, index); }); });

  // A later stamp is that of a save that may be under way.
  for (const std::string& name : names_in(files.open_folder(path))) {
    const std::uint64_t other = stamp_of(name).value_or(stamp);
    if (other < stamp || (other > stamp && replaced.contains(name))) unlinkat(folder.descriptor(), name.c_str(), 0);
  }
}

Tensor list_saved(const DataDir& files, const Call& call) {
  std::vector<Saved> saved;
  for (const StoredTensor& tensor : ModelFiles(files, call.attr<std::string>("path")).list())
    saved.push_back({tensor.name, tensor.file, tensor.dtype_name, {tensor.shape.begin(), tensor.shape.end()}});
  return encode(saved);
}

Tensor follow_recipe(const DataDir& files, const Call& call, const Recipe& recipe) {
  if (recipe.pieces.empty()) refuse("there is nothing to load");
  const Allocate allocate = [&](DType dtype, const Shape& shape) { return call.allocate(dtype, shape); };
  std::vector<Tensor> parts;
  for (const Recipe::Piece& piece : recipe.pieces) {
    const ChooseBox choose = [&](const Shape& whole) {
      return recipe.axis ? Box::along(whole, kernels::resolve_axis(*recipe.axis, whole), piece.begin, piece.size)
                         : Box::all_of(whole);
    };
    Tensor part = reading_shard(piece.file, [&] {
      return read_safetensors(files.open(piece.file).descriptor(), piece.name, allocate, choose);
    });
    if (recipe.axis || parts.empty()) {
      parts.push_back(std::move(part));
    } else if (part != parts[0]) {
      refuse(
          "{} and {} differ, so they are no copies, and can be restored only onto as many devices as they were saved "
          "from",
          quote(recipe.pieces[0].name), quote(piece.name));
    }
  }
  return recipe.axis ? kernels::join_along(call, parts, kernels::resolve_axis(*recipe.axis, parts[0].shape()))
                     : parts[0];
}

}  // namespace

void add_ops(Registry& ops, const std::shared_ptr<const DataDir>& folder) {
  const auto write = [folder](Call& call, std::span<Tensor> inputs, std::span<Tensor> /*outputs*/) {
    write_shard(*folder, call, inputs);
  };
  RegistryAccess::insert(ops, {std::string(save_shard), 1, Op::any_number, 0, write});
  builtin::define(ops, commit, [folder](Call& call) { commit_shards(*folder, call); }, nullptr);
  builtin::define(ops, list, [folder](Call& call) { return list_saved(*folder, call); }, nullptr);
  builtin::define(
      ops, assemble,
      [folder](Call& call, const Tensor& recipe) { return follow_recipe(*folder, call, decode<Recipe>(recipe)); },
      nullptr);
}

}  // namespace coterie::detail::checkpoint
