#include "python/values.hpp"

#include <algorithm>
#include <set>

#include "python/bindings.hpp"

namespace coterie::python {
namespace {

/// A tensor of a value. Whether it must be writable, and so perhaps copied, shows only in the value.
struct Part {
  nb::object array(bool writable) {
    if (!made) made = writable ? to_array(std::move(tensor)) : to_read_only_array(std::move(tensor));
    return made;
  }

  Tensor tensor;
  nb::object made{};
};

nb::list to_parts(std::span<const Tensor> tensors) {
  nb::list parts;
  for (const Tensor& tensor : tensors) parts.append(Part{tensor});
  return parts;
}

View view_of_value(const nb::bytes& bytes, const std::vector<View>& arrays) {
  const Tensor head =
      Tensor::from_bytes(DType::u8, {bytes.size()}, std::as_bytes(std::span(bytes.c_str(), bytes.size())));
  if (arrays.empty()) return {.encoded = head};
  std::vector<Tensor> parts(arrays.size());
  std::ranges::transform(arrays, parts.begin(), &View::tensor);
  return {.encoded = detail::make_bundle(head, std::move(parts))};
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the parts must be left with one owner
nb::tuple open_value(Tensor encoded, std::span<Tensor> operands) {
  const detail::Decoder checked(encoded, {});
  const detail::Envelope envelope(encoded);
  const detail::Bundle* bundle = detail::bundle_of(encoded);
  nb::tuple opened =
      nb::make_tuple(nb::bytes(envelope.signature.data(), envelope.signature.size()),
                     nb::bytes(envelope.value.data(), envelope.value.size()),
                     to_parts(bundle != nullptr ? bundle->parts : std::span<const Tensor>()), to_parts(operands));
  std::ranges::fill(operands, Tensor());
  return opened;
}

const std::string& lasting_signature(const std::string& signature) {
  static auto& known = *new std::set<std::string>();
  return *known.insert(signature).first;
}

void bind_values(nb::module_& module) {
  nb::class_<Part>(module, "Part").def("array", &Part::array);
  module.def("view_of_value", view_of_value);
  module.def("open_value", [](const nb::bytes& bytes) { return open_value(view_of_value(bytes, {}).encoded); });
}

}  // namespace coterie::python
