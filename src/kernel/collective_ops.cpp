// The built-in ops of which a client's collectives are made. They work in the host's memory, also on a device of the
// user's, where only those that can give a collective's result move it back.

#include <coterie/cluster/device_name.hpp>

#include <cstring>
#include <map>

#include "kernel/builtin.hpp"
#include "kernel/combine.hpp"
#include "kernel/standard.hpp"

namespace coterie::detail {
namespace kernels {
namespace {

/// What one member brings to a collective. As a tensor it is bytes: the dtype, the rank, the extents and the device.
struct Layout {
  DType dtype;
  Shape shape;
  std::string device;
};

Tensor in_host_memory(const Call& call, const Tensor& tensor) {
  return TensorAccess::to_host(tensor, CallAccess::device_context(call).allocator);
}

Tensor allocate_in_host_memory(const Call& call, DType dtype, Shape shape) {
  return TensorAccess::allocate(dtype, std::move(shape), CallAccess::device_context(call).allocator);
}

void describe_layout(Call& call, Tensors inputs, Tensors outputs) {
  const Shape& shape = inputs[0].shape();
  std::string packed{static_cast<char>(inputs[0].dtype()), static_cast<char>(shape.rank())};
  for (const std::int64_t length : shape) packed.append(reinterpret_cast<const char*>(&length), sizeof length);
  packed += call.device();
  outputs[0] = Tensor::from_bytes(DType::u8, {packed.size()}, std::as_bytes(std::span(packed)));
  outputs[1] = in_host_memory(call, inputs[0]);
}

Layout read_layout(const Tensor& input) {
  const Tensor packed = input.to_host();
  std::span<const std::uint8_t> rest = packed.values<std::uint8_t>();
  if (rest.size() < 2 || rest[0] >= dtype_count || rest.size() - 2 < rest[1] * sizeof(std::int64_t)) {
    refuse("the input describes no tensor");
  }
  Layout layout{DType{rest[0]}, {}, {}};
  const std::size_t rank = rest[1];
  for (rest = rest.subspan(2); layout.shape.rank() < rank; rest = rest.subspan(sizeof(std::int64_t))) {
    std::int64_t length = 0;
    std::memcpy(&length, rest.data(), sizeof length);
    layout.shape.push_back(length);
  }
  layout.device.assign(rest.begin(), rest.end());
  return layout;
}

/// Blames the first member whose `field` is not the commonest. With no one commonest, it names a member of each side.
template <class Field>
void expect_agreement(const Call& call, std::span<const Layout> layouts, std::string_view name, Field Layout::* field) {
  const auto same_as = [&](const Layout& one) {
    return [&](const Layout& other) { return other.*field == one.*field; };
  };
  if (std::ranges::all_of(layouts, same_as(layouts[0]))) return;

  std::map<std::string, std::size_t> votes;
  const auto votes_of = [&](const Layout& layout) -> std::size_t& {
    return votes[std::string(to_string(layout.*field))];
  };
  for (const Layout& layout : layouts) ++votes_of(layout);
  const Layout& usual = *std::ranges::max_element(layouts, {}, votes_of);
  const Layout& odd = *std::ranges::find_if_not(layouts, same_as(usual));
  const auto member = [&](const Layout& layout) {
    return fmt::format("rank {} ({})", &layout - layouts.data(), layout.device);
  };
  const std::string others = votes_of(usual) == votes_of(odd)
                                 ? member(usual) + " has"
                                 : fmt::format("{} of the {} members have", votes_of(usual), layouts.size());
  throw Error(Code::invalid_argument,
              fmt::format("{} differs in {}: it has {}, but {} {}", member(odd), name, to_string(odd.*field), others,
                          to_string(usual.*field)),
              DeviceName(odd.device).task_name().str(), call.attr<std::string>("collective"));
}

void agree_on_layout(Call& call, Tensors inputs, Tensors /*outputs*/) {
  std::vector<Layout> layouts;
  layouts.reserve(inputs.size());
  for (const Tensor& input : inputs) layouts.push_back(read_layout(input));
  expect_agreement(call, layouts, "dtype", &Layout::dtype);
  expect_agreement(call, layouts, "shape", &Layout::shape);
  if (layouts[0].dtype == DType::boolean && call.attr<bool>("numbers")) {
    throw Error(Code::invalid_argument, "a reduction takes numbers, not dtype boolean; Cast first", {},
                call.attr<std::string>("collective"));
  }
}

std::size_t count_rows(const Shape& shape) { return shape.rank() == 0 ? 1 : extent(shape, 0); }

Shape with_rows(const Shape& shape, std::size_t rows) {
  Shape result{rows};
  for (std::size_t axis = 1; axis < shape.rank(); ++axis) result.push_back(shape[axis]);
  return result;
}

void take_share(Call& call, Tensors inputs, Tensors outputs) {
  const auto parts = call.attr<std::size_t>("parts");
  const auto index = call.attr<std::size_t>("index");
  if (index >= parts) refuse("there is no share {} of {}", index, parts);
  const Tensor whole = call.attr<bool>("flat") ? inputs[0].reshaped({inputs[0].size()}) : std::move(inputs[0]);
  const std::size_t rows = count_rows(whole.shape());
  const Share share = share_of(rows, parts, index);
  Shape shape = with_rows(whole.shape(), share.count);
  if (share.count == rows) {
    outputs[0] = whole.reshaped(std::move(shape));
    return;
  }
  const std::size_t row_bytes = whole.size_bytes() / rows;
  Buffer bytes = TensorAccess::buffer(whole).view(share.begin * row_bytes, share.count * row_bytes);
  outputs[0] = TensorAccess::wrap(whole.dtype(), std::move(shape), std::move(bytes));
}

void combine_shares(Call& call, Tensors inputs, Tensors outputs) {
  const Reduce reduce{call.attr<std::uint8_t>("reduce")};
  const DType dtype = inputs[0].dtype();
  if (reduce > Reduce::mean) refuse("an unknown reduction");
  if (dtype == DType::boolean) refuse_dtype(dtype, "numbers");
  for (const Tensor& input : inputs) {
    expect_same_dtype(inputs[0], input);
    if (input.shape() != inputs[0].shape()) refuse("the shares differ in shape");
  }
  if (inputs.size() == 1) {
    outputs[0] = call.to_device(inputs[0]);
    return;
  }
  for (Tensor& input : inputs) input = in_host_memory(call, input);
  const Tensor result = allocate_in_host_memory(call, dtype, inputs[0].shape());
  for_each_chunk(call, result.size(), chunk_steps, [&](std::size_t begin, std::size_t end) {
    SmallVector<const std::byte*, 8> starts;
    for (const Tensor& input : inputs) starts.push_back(data(input) + (begin * size_of(dtype)));
    detail::combine(reduce, dtype, starts, data(result) + (begin * size_of(dtype)), end - begin);
  });
  outputs[0] = call.to_device(result);
}

/// The elements of `parts`, one after another, which must fill `shape`.
Tensor end_to_end(const Call& call, ConstTensors parts, Shape shape) {
  if (parts.size() == 1) return call.to_device(parts[0].reshaped(std::move(shape)));
  std::size_t elements = 0;
  for (const Tensor& part : parts) {
    expect_same_dtype(parts[0], part);
    elements += part.size();
  }
  if (elements != shape.elements()) refuse("{} elements do not fill shape {}", elements, to_string(shape));

  const Tensor result = allocate_in_host_memory(call, parts[0].dtype(), std::move(shape));
  std::byte* out = data(result);
  for (const Tensor& given : parts) {
    const Tensor part = in_host_memory(call, given);
    for_each_chunk(call, part.size_bytes(), 4 * chunk_steps, [&](std::size_t begin, std::size_t end) {
      std::memcpy(out + begin, data(part) + begin, end - begin);
    });
    out += part.size_bytes();
  }
  return call.to_device(result);
}

void join_by_rows(Call& call, Tensors inputs, Tensors outputs) {
  Shape rows{0};  // as a shape, so that it is refused before it can overflow
  for (const Tensor& input : inputs) rows = {extent(rows, 0) + count_rows(input.shape())};
  outputs[0] = end_to_end(call, inputs, with_rows(inputs[0].shape(), extent(rows, 0)));
}

void assemble_shares(Call& call, Tensors inputs, Tensors outputs) {
  outputs[0] = end_to_end(call, inputs.subspan(1), read_layout(inputs[0]).shape);
}

/// Copies to and from a device of the user's may block.
bool copies_nothing(const Call& call, ConstTensors /*inputs*/) { return !CallAccess::device_context(call).memory; }

/// For an op that passes a lone tensor on, and otherwise reads all its inputs from `First` on.
template <std::size_t First>
bool parts_are_small(const Call& call, ConstTensors inputs) {
  constexpr std::size_t steps_a_part = 16;
  std::size_t steps = 0;
  for (const Tensor& part : inputs.subspan(First)) steps += part.size() + steps_a_part;
  return copies_nothing(call, inputs) && (inputs.size() == First + 1 || is_little(steps, 2));
}

}  // namespace
}  // namespace kernels

void builtin::add_collective_ops(Registry& registry) {
  const auto define = [&](std::string_view name, kernels::Arity arity, Op::Kernel kernel, Op::IsSmall is_small) {
    RegistryAccess::insert(registry, {.name = std::string(name),
                                      .min_inputs = arity.min_inputs,
                                      .max_inputs = arity.max_inputs,
                                      .outputs = arity.outputs,
                                      .kernel = std::move(kernel),
                                      .is_small = is_small});
  };
  define(describe, {1, 1, 2}, kernels::describe_layout, kernels::copies_nothing);
  define(agree, {1, Op::any_number, 0}, kernels::agree_on_layout, kernels::copies_nothing);
  define(share, {1}, kernels::take_share, Op::always);
  define(combine, {1, Op::any_number}, kernels::combine_shares, kernels::parts_are_small<0>);
  define(join_rows, {1, Op::any_number}, kernels::join_by_rows, kernels::parts_are_small<0>);
  define(assemble, {2, Op::any_number}, kernels::assemble_shares, kernels::parts_are_small<1>);
}

}  // namespace coterie::detail
