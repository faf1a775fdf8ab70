#pragma once

// GPT-2 by tensor parallelism. Each worker holds its share of the heads, of the hidden units and of the vocabulary, and
// an all-reduce adds up the shares twice in each layer. The whole model is one traced function.

#include <coterie/coterie.hpp>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace gpt2 {

namespace co = coterie;
namespace ops = coterie::ops;
using co::attr;
using co::Handle;

struct Config {
  std::string folder;  // in the workers' data directory
  std::string prefix;  // of the tensors' names
  std::int64_t layers = 0, heads = 0, width = 0, vocabulary = 0, positions = 0;
  double epsilon = 0;
  co::DType dtype = co::DType::f32;
};

/// One worker's share of the model. It reads from the files only what it holds.
class Share {
 public:
  Share(Config config, co::Device device, std::int64_t rank, std::int64_t ranks)
      : config_(std::move(config)), device_(std::move(device)), rank_(rank), ranks_(ranks) {
    words_ = part("wte.weight", 0, ranks, rank);
    if (rank == 0) places_ = load("wpe.weight");
    last_norm_ = whole("ln_f");
    for (std::int64_t i = 0; i < config_.layers; ++i) {
      const std::string h = "h." + std::to_string(i);
      const Handle empty = ops::fill(device_, {2, config_.positions, config_.width / ranks}, 0, config_.dtype);
      layers_.push_back({whole(h + ".ln_1"), columns(h + ".attn.c_attn", 3), rows(h + ".attn.c_proj"),
                         whole(h + ".ln_2"), columns(h + ".mlp.c_fc", 1), rows(h + ".mlp.c_proj"),
                         device_.variable(h + ".cache", empty)});
    }
  }

  // `embed`, `attend` and `transform` each give this worker's term of a sum.

  Handle embed(const Handle& tokens, const Handle& positions) const {
    const std::int64_t even = config_.vocabulary / ranks_, extra = config_.vocabulary % ranks_;
    const Handle row = tokens.to(device_) - ((rank_ * even) + std::min(rank_, extra));
    const Handle nearest = ops::minimum(ops::maximum(row, 0), even - (rank_ < extra ? 0 : 1));
    const Handle is_own = ops::reshape(ops::cast(ops::equal(row, nearest), config_.dtype), {-1, 1});
    const Handle x = ops::gather(words_, nearest) * is_own;
    return places_ ? x + ops::gather(places_, positions) : x;
  }

  Handle attend(std::size_t index, const Handle& x, const Handle& start) const {
    const Layer& layer = layers_[index];
    const std::vector<Handle> qkv = ops::split(linear(norm(x, layer.first_norm), layer.qkv), 3, -1);
    const Handle mixed = ops::attention(qkv[0], qkv[1], qkv[2], layer.cache, start, {.heads = config_.heads / ranks_});
    return linear(mixed, layer.out);
  }

  Handle transform(std::size_t index, const Handle& x) const {
    const Layer& layer = layers_[index];
    return linear(ops::gelu_tanh(linear(norm(x, layer.second_norm), layer.up)), layer.down);
  }

  /// The logits of this worker's words, for the token after row `last` of `x`.
  Handle predict(const Handle& x, const Handle& last) const {
    return ops::cast(ops::matmul(words_, norm(ops::gather(x, last), last_norm_)), co::DType::f32);
  }

 private:
  struct Affine {
    Handle weight, bias;
  };
  struct Layer {
    Affine first_norm, qkv, out, second_norm, up, down;
    co::Variable cache;
  };

  Handle load(const std::string& name, const std::vector<co::Attribute>& slice = {}) const {
    return ops::cast(device_.run("Load", attr("path", config_.folder), attr("name", config_.prefix + name), slice),
                     config_.dtype);
  }
  Handle part(const std::string& name, int axis, std::int64_t parts, std::int64_t index) const {
    return load(name, {attr("axis", axis), attr("parts", parts), attr("index", index)});
  }
  Affine whole(const std::string& name) const { return {load(name + ".weight"), load(name + ".bias")}; }
  /// This worker's rows. The bias must be added only once.
  Affine rows(const std::string& name) const {
    return {part(name + ".weight", 0, ranks_, rank_), rank_ == 0 ? load(name + ".bias") : Handle()};
  }
  /// This worker's columns of each of the `matrices` that are stored side by side.
  Affine columns(const std::string& name, std::int64_t matrices) const {
    std::vector<Handle> weights, biases;
    for (std::int64_t i = 0; i < matrices; ++i) {
      weights.push_back(part(name + ".weight", 1, matrices * ranks_, (i * ranks_) + rank_));
      biases.push_back(part(name + ".bias", 0, matrices * ranks_, (i * ranks_) + rank_));
    }
    return {ops::concat(weights, 1), ops::concat(biases)};
  }

  static Handle linear(const Handle& x, const Affine& by) {
    return by.bias ? ops::matmul(x, by.weight) + by.bias : ops::matmul(x, by.weight);
  }
  Handle norm(const Handle& x, const Affine& by) const {
    return ops::layer_norm(x, by.weight, by.bias, config_.epsilon);
  }

  Config config_;
  co::Device device_;
  std::int64_t rank_, ranks_;
  Handle words_, places_;
  Affine last_norm_;
  std::vector<Layer> layers_;
};

/// Loads the model onto the context's workers. The function takes the new tokens and their positions, and gives each
/// worker's logits for the next one.
inline co::Function load(const co::Context& ctx, const Config& config) {
  const std::vector<co::Device> devices = ctx.devices();
  std::vector<Share> shares;
  shares.reserve(devices.size());
  for (const co::Device& device : devices) shares.emplace_back(config, device, std::ssize(shares), std::ssize(devices));

  const auto on_each = [&](const auto& work) {
    std::vector<Handle> results(shares.size());
    for (std::size_t rank = 0; rank < shares.size(); ++rank) results[rank] = work(rank);
    return results;
  };
  return ctx.trace("gpt2", [&](const Handle& tokens, const Handle& positions) {
    const auto start = on_each([&](std::size_t r) { return devices[r].run("Min", positions); });
    auto x = ops::all_reduce(on_each([&](std::size_t r) { return shares[r].embed(tokens, positions); }));
    const auto add_up = [&](const auto& term) {
      const std::vector<Handle> sums = ops::all_reduce(on_each(term));
      x = on_each([&](std::size_t r) { return x[r] + sums[r]; });
    };
    for (std::size_t layer = 0; std::cmp_less(layer, config.layers); ++layer) {
      add_up([&](std::size_t r) { return shares[r].attend(layer, x[r], start[r]); });
      add_up([&](std::size_t r) { return shares[r].transform(layer, x[r]); });
    }
    return on_each([&](std::size_t r) { return shares[r].predict(x[r], devices[r].run("ArgMax", positions)); });
  });
}

}  // namespace gpt2
