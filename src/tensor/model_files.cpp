#include "tensor/model_files.hpp"

#include <charconv>
#include <chrono>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/refuse.hpp"
#include "tensor/formats.hpp"

namespace coterie {
namespace detail {
namespace {

bool is_index(const std::string& path) { return lower_case(path).ends_with(".safetensors.index.json"); }
bool is_safetensors(const std::string& path) { return lower_case(path).ends_with(".safetensors"); }

std::vector<std::string> names_at(const Folders& folders, const std::string& path) {
  try {
    return names_in(folders.open_folder(path));
  } catch (const Error& error) {
    if (error.code() != Code::not_found) throw;
  }
  folders.open(path);  // throws unless a file of some other kind is there
  refuse("the path must be a model's folder, or end in .npy or .safetensors");
}

/// The file of a folder that Hugging Face's libraries would open, or else the only one that they could.
std::string model_among(const std::vector<std::string>& names) {
  for (const std::string_view usual : {model_file, model_index}) {
    if (std::ranges::find(names, usual) != names.end()) return std::string(usual);
  }
  for (const auto kind : {is_index, is_safetensors}) {
    std::vector<std::string> found;
    for (const std::string& name : names) {
      // macOS leaves a ._NAME beside each file that it copies.
      if (kind(name) && !name.starts_with('.') && !stamp_of(name)) found.push_back(name);
    }
    if (found.size() == 1) return found[0];
    if (found.empty()) continue;
    refuse("the folder has no {}, and {} other files that could be meant, such as {} and {}: give the path of one",
           model_index, found.size(), quote(found[0]), quote(found[1]));
  }
  const bool pickled =
      std::ranges::any_of(names, [](const std::string& name) { return name.starts_with("pytorch_model"); });
  refuse<Code::not_found>("the folder has neither {} nor {}{}", model_file, model_index,
                          pickled ? "; convert its PyTorch pickle to safetensors" : "");
}

std::map<std::string, std::string> read_index(const File& file) {
  constexpr std::size_t longest = std::size_t{64} << 20U, piece = std::size_t{64} << 10U;
  std::string text;
  while (read_more(file.descriptor(), text, piece) == piece) {
    if (text.size() > longest) refuse<Code::data_loss>("the index of the shards is longer than {} bytes", longest);
  }
  refuse_lfs_pointer(text);
  const auto shallow = [](int depth, nlohmann::json::parse_event_t /*event*/, nlohmann::json& /*parsed*/) {
    if (depth > 16) refuse<Code::data_loss>("the index of the shards is nested too deeply");
    return true;
  };
  try {
    return nlohmann::json::parse(text, shallow).at("weight_map").get<std::map<std::string, std::string>>();
  } catch (const nlohmann::json::exception& error) {
    refuse<Code::data_loss>("the index of the shards is no JSON with a weight_map of file names: {}",
                            printable(error.what(), 200));
  }
}

std::string beside(const std::string& file, const std::string& name) {
  return file.substr(0, file.rfind('/') + 1) + name;
}

class AnyFolder final : public Folders {
 public:
  File open(const std::string& path) const override { return open_regular(AT_FDCWD, path); }
  File open_folder(const std::string& path) const override { return {path, O_RDONLY | O_DIRECTORY}; }
};

}  // namespace

ModelFiles::ModelFiles(const Folders& folders, const std::string& path) : folders_(folders), file_(path) {
  if (!names_model_file(path))
    file_ = join_path(path, naming_file(path, [&] { return model_among(names_at(folders, path)); }));
  indexed_ = is_index(file_);
  if (indexed_) shards_ = naming_file(file_, [&] { return read_index(folders.open(file_)); });
}

std::string ModelFiles::file_of(const std::optional<std::string>& name) const {
  if (!indexed_) return file_;
  if (!name && shards_.size() == 1) return beside(file_, shards_.begin()->second);
  if (const auto found = name ? shards_.find(*name) : shards_.end(); found != shards_.end())
    return beside(file_, found->second);
  std::vector<std::string> names;
  names.reserve(shards_.size());
  for (const auto& [held, shard] : shards_) names.push_back(held);
  return naming_file(file_, [&]() -> std::string { refuse_name(name, names, "model"); });
}

std::vector<StoredTensor> ModelFiles::list() const {
  const auto list_file = [&](const std::string& path) {
    const auto read = [&] { return list_safetensors(folders_.open(path).descriptor()); };
    std::vector<StoredTensor> tensors = indexed_ ? reading_shard(path, read) : naming_file(path, read);
    for (StoredTensor& tensor : tensors) tensor.file = path;
    return tensors;
  };
  if (!indexed_) return list_file(file_);
  std::map<std::string, std::vector<StoredTensor>> headers;
  std::vector<StoredTensor> tensors;
  for (const auto& [name, shard] : shards_) {
    const auto [header, fresh] = headers.try_emplace(shard);
    if (fresh) header->second = list_file(beside(file_, shard));
    const auto found = std::ranges::lower_bound(header->second, name, {}, &StoredTensor::name);
    if (found == header->second.end() || found->name != name)
      refuse<Code::data_loss>("{}: tensor {} is not in its shard {}", printable(file_), quote(name), quote(shard));
    tensors.push_back(*found);
  }
  return tensors;
}

bool names_model_file(const std::string& path) { return is_index(path) || is_safetensors(path); }

std::string join_path(const std::string& folder, std::string_view name) {
  return folder + (folder.empty() || folder.ends_with('/') ? "" : "/") + std::string(name);
}

std::string index_text(std::span<const StoredTensor> tensors) {
  nlohmann::json shards = nlohmann::json::object();
  std::uint64_t bytes = 0;
  for (const StoredTensor& tensor : tensors) {
    if (!shards.emplace(tensor.name, tensor.file).second) refuse("the name {} is given twice", quote(tensor.name));
    bytes += tensor.shape.elements() * size_of(tensor.dtype.value_or(DType::u8));
  }
  return nlohmann::json{{"metadata", {{"total_size", bytes}}}, {"weight_map", std::move(shards)}}.dump(2) + '\n';
}

std::string shard_name(std::uint64_t stamp, std::size_t number) {
  return fmt::format("saved-{:016x}-{:05}.safetensors", stamp, number);
}

std::uint64_t stamp_now() {
  return static_cast<std::uint64_t>(
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count());
}

std::optional<std::uint64_t> stamp_of(std::string_view name) {
  constexpr std::size_t stamp_at = 6, number_at = 23;
  if (name.size() <= number_at) return {};
  std::uint64_t stamp = 0;
  std::size_t number = 0;
  std::from_chars(&name[stamp_at], &name[number_at], stamp, 16);
  std::from_chars(&name[number_at], &name.back(), number);
  return name == shard_name(stamp, number) ? std::optional(stamp) : std::nullopt;
}

}  // namespace detail

std::vector<StoredTensor> inspect(const std::filesystem::path& path) {
  const detail::AnyFolder folders;
  if (!detail::lower_case(path).ends_with(".npy")) return detail::ModelFiles(folders, path).list();
  StoredTensor tensor =
      detail::naming_file(path, [&] { return detail::describe_npy_file(folders.open(path).descriptor()); });
  tensor.file = path;
  return {std::move(tensor)};
}

}  // namespace coterie
