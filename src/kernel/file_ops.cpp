#include <coterie/kernel/file_ops.hpp>

#include <coterie/tensor/npy.hpp>

#include <fmt/format.h>

#include "base/text.hpp"
#include "kernel/checkpoint_ops.hpp"
#include "kernel/layout.hpp"
#include "tensor/formats.hpp"
#include "tensor/model_files.hpp"

namespace coterie {
namespace detail {
namespace {

/// `naming` is the attribute that names tensors, which only safetensors files allow.
bool is_npy(const Call& call, const std::string& path, std::string_view naming) {
  if (!lower_case(path).ends_with(".npy")) return false;
  if (call.has_attr(naming)) refuse("attribute '{}' is only for .safetensors files", naming);
  return true;
}

Box chosen_box(const Call& call, const Shape& whole) {
  const bool slices = call.has_attr("begin") || call.has_attr("size");
  const bool splits =
      call.has_attr("axis") || call.has_attr("parts") || call.has_attr("sizes") || call.has_attr("index");
  if (slices && splits) refuse("give the attributes of Slice or those of Split, not both");
  if (slices) return kernels::slice_box(call, whole);
  return splits ? kernels::split_box(call, whole) : Box::all_of(whole);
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

Tensor load(const DataDir& folder, const Call& call) {
  const auto path = call.attr<std::string>("path");
  const Allocate allocate = [&](DType dtype, const Shape& shape) { return call.allocate(dtype, shape); };
  const ChooseBox choose = [&](const Shape& whole) { return chosen_box(call, whole); };
  if (naming_file(path, [&] { return is_npy(call, path, "name"); }))
    return naming_file(path, [&] { return read_npy_file(folder.open(path).descriptor(), allocate, choose); });
  std::optional<std::string> name;
  if (call.has_attr("name")) name = call.attr<std::string>("name");
  const std::string file = ModelFiles(folder, path).file_of(name);
  return naming_file(file, [&] { return read_safetensors(folder.open(file).descriptor(), name, allocate, choose); });
}

void save(const DataDir& folder, const Call& call, const std::string& path, std::span<const Tensor> inputs) {
  const FileImage image = [&] {
    if (!is_npy(call, path, "names")) {
      if (!lower_case(path).ends_with(".safetensors")) refuse("the path must end in .npy or .safetensors");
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

}  // namespace
}  // namespace detail

void add_file_ops(Registry& ops, const std::filesystem::path& data_dir) {
  const auto folder = std::make_shared<const detail::DataDir>(data_dir);

  detail::Op load{
      .name = "Load",
      .attributes = std::vector<std::string>{"path", "name", "begin", "size", "axis", "parts", "sizes", "index"}};
  load.kernel = [folder](Call& call, std::span<Tensor> /*inputs*/, std::span<Tensor> outputs) {
    outputs[0] = detail::load(*folder, call);
  };
  detail::Op save{.name = "Save",
                  .max_inputs = detail::Op::any_number,
                  .outputs = 0,
                  .attributes = std::vector<std::string>{"path", "names"}};
  save.kernel = [folder](Call& call, std::span<Tensor> inputs, std::span<Tensor> /*outputs*/) {
    const auto path = call.attr<std::string>("path");
    detail::naming_file(path, [&] { detail::save(*folder, call, path, inputs); });
  };

  Registry extended = ops;  // add to a copy, so that `ops` gets all the ops or none
  detail::RegistryAccess::insert(extended, std::move(load));
  detail::RegistryAccess::insert(extended, std::move(save));
  detail::checkpoint::add_ops(extended, folder);
  ops = std::move(extended);
}

}  // namespace coterie
