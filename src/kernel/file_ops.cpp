#include <coterie/kernel/file_ops.hpp>

#include <coterie/tensor/npy.hpp>

#include <fmt/format.h>

#include "base/text.hpp"
#include "tensor/data_dir.hpp"
#include "tensor/formats.hpp"

namespace coterie {
namespace detail {
namespace {

enum class Format : std::uint8_t { npy, safetensors };

/// `naming` is the attribute that names tensors, which only safetensors files allow.
Format format_of(const Call& call, const std::string& given, std::string_view naming) {
  const std::string path = lower_case(given);
  if (path.ends_with(".safetensors.index.json")) {
    throw Error(Code::invalid_argument,
                "this is the index of a model in shards: load the shard that its weight_map gives for the tensor");
  }
  if (path.ends_with(".safetensors")) return Format::safetensors;
  if (!path.ends_with(".npy")) throw Error(Code::invalid_argument, "the path must end in .npy or .safetensors");
  if (!call.has_attr(naming)) return Format::npy;
  throw Error(Code::invalid_argument, fmt::format("attribute '{}' is only for .safetensors files", naming));
}

std::vector<std::string> split_names(std::string_view list) {
  std::vector<std::string> names;
  for (std::size_t begin = 0; !list.empty() && begin <= list.size();) {
    const std::size_t end = std::min(list.find(',', begin), list.size());
    names.emplace_back(trim(list.substr(begin, end - begin)));
    begin = end + 1;
  }
  return names;
}

Tensor load(const DataDir& folder, const Call& call, const std::string& path) {
  const Format format = format_of(call, path, "name");
  const File file = folder.open(path);
  const Allocate allocate = [&](DType dtype, const Shape& shape) { return call.allocate(dtype, shape); };
  if (format == Format::npy) return read_npy_file(file.descriptor(), allocate);
  std::optional<std::string> name;
  if (call.has_attr("name")) name = call.attr<std::string>("name");
  return read_safetensors(file.descriptor(), name, allocate);
}

void save(const DataDir& folder, const Call& call, const std::string& path, std::span<const Tensor> inputs) {
  const FileImage image = [&] {
    if (format_of(call, path, "names") == Format::safetensors) {
      return safetensors_image(split_names(call.attr<std::string>("names", "")), inputs);
    }
    if (inputs.size() == 1) return npy_image(inputs[0]);
    throw Error(Code::invalid_argument, fmt::format("a .npy file holds one tensor, not {}", inputs.size()));
  }();
  folder.replace(path, [&](int descriptor) {
    write_image(descriptor, image);
    if (call.stop_requested()) throw Error(Code::cancelled, "the op was cancelled");
  });
}

/// Calls `use` with the op's path, and names that path in whatever it throws.
template <class Use>
void with_path(const Call& call, const Use& use) {
  constexpr std::size_t longest_shown = 300;
  const auto path = call.attr<std::string>("path");
  try {
    use(path);
  } catch (const Error& error) {
    throw in_file(printable(path, longest_shown), error);
  }
}

}  // namespace
}  // namespace detail

void add_file_ops(Registry& ops, const std::filesystem::path& data_dir) {
  const auto folder = std::make_shared<const detail::DataDir>(data_dir);

  detail::Op load{.name = "Load", .attributes = std::vector<std::string>{"path", "name"}};
  load.kernel = [folder](Call& call, std::span<Tensor> /*inputs*/, std::span<Tensor> outputs) {
    detail::with_path(call, [&](const std::string& path) { outputs[0] = detail::load(*folder, call, path); });
  };
  detail::Op save{.name = "Save",
                  .max_inputs = detail::Op::any_number,
                  .outputs = 0,
                  .attributes = std::vector<std::string>{"path", "names"}};
  save.kernel = [folder](Call& call, std::span<Tensor> inputs, std::span<Tensor> /*outputs*/) {
    detail::with_path(call, [&](const std::string& path) { detail::save(*folder, call, path, inputs); });
  };

  Registry extended = ops;  // add to a copy, so that `ops` gets both ops or neither
  detail::RegistryAccess::insert(extended, std::move(load));
  detail::RegistryAccess::insert(extended, std::move(save));
  ops = std::move(extended);
}

}  // namespace coterie
