#include <coterie/kernel/registry.hpp>

#include <algorithm>

#include <fmt/format.h>

namespace coterie {
namespace {

void identity(Call& /*call*/, std::span<Tensor> in, std::span<Tensor> out) { out[0] = std::move(in[0]); }

void fill(Call& call, std::span<Tensor> /*in*/, std::span<Tensor> out) {
  out[0] = call.allocate(DType::f32, call.attr<Shape>("shape"));
  std::ranges::fill(out[0].mutable_values<float>(), call.attr<float>("value"));
}

void add_f32(Call& call, std::span<Tensor> in, std::span<Tensor> out) {
  if (in[0].shape() != in[1].shape()) {
    throw Error(Code::invalid_argument,
                fmt::format("shapes {} and {} do not broadcast", to_string(in[0].shape()), to_string(in[1].shape())));
  }
  out[0] = call.allocate(DType::f32, in[0].shape());
  std::ranges::transform(in[0].values<float>(), in[1].values<float>(), out[0].mutable_values<float>().begin(),
                         std::plus{});
}

void matmul(Call& call, std::span<Tensor> in, std::span<Tensor> out) {
  const Shape& a = in[0].shape();
  const Shape& b = in[1].shape();
  if (a.rank() != 2 || b.rank() != 2 || a[1] != b[0]) {
    throw Error(Code::invalid_argument, fmt::format("shapes {} and {} do not multiply", to_string(a), to_string(b)));
  }
  out[0] = call.allocate(DType::f32, {a[0], b[1]});
  float* to = out[0].mutable_values<float>().data();
  for (std::int64_t i = 0; i < a[0]; ++i) {
    for (std::int64_t j = 0; j < b[1]; ++j, ++to) {
      *to = 0;
      for (std::int64_t k = 0; k < a[1]; ++k) {
        *to += in[0].values<float>().data()[(i * a[1]) + k] * in[1].values<float>().data()[(k * b[1]) + j];
      }
    }
  }
}

bool is_small(const Call& /*call*/, std::span<const Tensor> in) { return !in.empty() && in[0].size() <= 1024; }

}  // namespace

Registry Registry::standard() {
  using Names = std::vector<std::string>;
  Registry registry;
  registry.insert({"Identity", 1, 1, 1, identity, is_small, Names{}});
  registry.insert({"Fill", 0, 0, 1, fill, is_small, Names{"shape", "value"}});
  registry.insert({"Add", 2, 2, 1, add_f32, is_small, Names{}});
  registry.insert({"MatMul", 2, 2, 1, matmul, is_small, Names{}});
  return registry;
}

}  // namespace coterie
