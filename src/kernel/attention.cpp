// Scaled dot-product attention, a block of queries of one head at a time, so that the scores stay in the cache. The
// heads lie side by side in the last axis, as a projection leaves them, and are never transposed.

#include <cmath>
#include <cstring>

#include "kernel/blas.hpp"
#include "kernel/indices.hpp"
#include "kernel/layout.hpp"
#include "kernel/row_loops.hpp"
#include "kernel/updating.hpp"

namespace coterie::detail::kernels {
namespace {

struct Heads {
  std::size_t batch = 1, queries = 0, keys = 0;
  /// How many heads the queries have, and how many of those share one head of the keys and values.
  std::size_t count = 1, group = 1;
  std::size_t depth = 0, value_depth = 0;
  Shape result{};
  bool causal = true;
  double scale = 1;

  std::size_t key_width() const { return count / group * depth; }
  std::size_t value_width() const { return count / group * value_depth; }
  void expect_keys(std::size_t visible) const {
    if (queries != 0 && visible < (causal ? queries : 1))
      refuse("of {} queries, some would see none of the {} keys", queries, visible);
  }
  bool is_small(std::size_t visible) const {
    const double steps = static_cast<double>(batch * queries) * static_cast<double>(count) *
                         static_cast<double>(visible) * static_cast<double>(depth + value_depth + 32);
    return queries <= most_thin_rows && steps <= 1U << 18U;
  }
};

Heads heads_of(const Call& call, ConstTensors inputs) {
  const Shape &q = inputs[0].shape(), &k = inputs[1].shape(), &v = inputs[2].shape();
  expect_same_dtype(inputs[0], inputs[1]);
  expect_same_dtype(inputs[0], inputs[2]);
  if (!is_real(inputs[0].dtype())) refuse_dtype(inputs[0].dtype(), "floating-point numbers");
  const auto misfit = [&](const std::string& why) {
    refuse("queries {}, keys {} and values {} do not fit: {}", to_string(q), to_string(k), to_string(v), why);
  };
  const std::size_t rank = q.rank();
  if (rank < 2 || k.rank() != rank || v.rank() != rank || !std::equal(q.begin(), q.end() - 2, k.begin()) ||
      !std::equal(k.begin(), k.end() - 1, v.begin())) {
    misfit("each is [..., positions, width], with the same leading axes, and there is a value for each key");
  }
  Heads heads{.batch = split_at_axis(q, rank - 2).outer,
              .queries = extent(q, rank - 2),
              .keys = extent(k, rank - 2),
              .count = call.attr<std::size_t>("heads", 1)};
  if (heads.count == 0 || q[rank - 1] == 0 || extent(q, rank - 1) % heads.count != 0)
    misfit(fmt::format("a query does not divide into {} heads", heads.count));
  heads.depth = extent(q, rank - 1) / heads.count;
  const std::size_t shared = extent(k, rank - 1) / heads.depth;
  if (shared == 0 || extent(k, rank - 1) % heads.depth != 0 || heads.count % shared != 0 ||
      extent(v, rank - 1) % shared != 0)
    misfit(fmt::format("the keys and values have no number of heads that divides {}, with {} elements in a key's",
                       heads.count, heads.depth));
  heads.group = heads.count / shared;
  heads.causal = call.attr("causal", true);
  heads.scale = call.attr("scale", 1 / std::sqrt(static_cast<double>(heads.depth)));
  heads.value_depth = extent(v, rank - 1) / shared;
  heads.result = Shape(std::span(q.begin(), rank - 1));
  heads.result.push_back(static_cast<std::int64_t>(Shape{heads.count, heads.value_depth}.elements()));
  return heads;
}

/// Keys and values in their own dtype. Each item of the batch has `rows` of them, of which the first `visible` count.
struct KeysAndValues {
  const std::byte* keys;
  const std::byte* values;
  DType dtype;
  std::size_t rows, visible;
};

template <class T>
class Attender {
 public:
  Attender(const Heads& heads, const KeysAndValues& memory)
      : heads_(heads),
        memory_(memory),
        by_blas_(!is_half(memory.dtype) && heads.queries > most_thin_rows &&
                 std::max({memory.visible, heads.count * heads.depth, heads.count * heads.value_depth}) <= blas_limit),
        block_(std::min<std::size_t>(heads.queries, by_blas_ ? 64 : most_thin_rows)),
        blocks_(divide_up(heads.queries, block_)) {}

  void run(const Call& call, const Tensor& queries, const Tensor& result) const {
    const auto attend_blocks = [&](std::size_t begin, std::size_t end) {
      const Tensor scores = call.allocate(dtype_of<T>, {block_, memory_.visible});
      for (std::size_t item = begin; item < end; ++item) {
        throw_if_stopped(call);
        attend(item, data_as<T>(queries), data_as<T>(scores), data_as<T>(result));
      }
    };
    const std::size_t items = heads_.batch * heads_.count * blocks_;
    if (by_blas_ && !blas_wants_callers_threads()) return attend_blocks(0, items);
    for_each_chunk(call, items, chunk_of(block_ * memory_.visible * (heads_.depth + 32) / 4), attend_blocks);
  }

 private:
  void multiply(const ThinProduct& p, bool transposed) const {
    if (!by_blas_) return thin_loop(memory_.dtype, transposed)(p);
    blas_multiply(Product<T>{{reinterpret_cast<const T*>(p.a), p.a_leading, false},
                             {reinterpret_cast<const T*>(p.b), p.b_leading, transposed},
                             reinterpret_cast<T*>(p.c),
                             p.c_leading,
                             p.m,
                             p.n,
                             p.k});
  }

  void attend(std::size_t item, const T* queries, T* scores, T* result) const {
    const Heads& h = heads_;
    const std::size_t sample = item / blocks_ / h.count, head = item / blocks_ % h.count;
    const std::size_t top = item % blocks_ * block_, rows = std::min(block_, h.queries - top);
    // The last query goes with the last key.
    const auto seen_by = [&](std::size_t row) { return memory_.visible - (h.causal ? h.queries - 1 - top - row : 0); };
    const std::size_t seen = seen_by(rows - 1);
    const std::size_t own = (((sample * h.queries) + top) * h.count) + head;
    const std::size_t shared =
        ((sample * memory_.rows * (h.count / h.group)) + (head / h.group)) * size_of(memory_.dtype);
    auto* weights = reinterpret_cast<std::byte*>(scores);

    multiply({.a = reinterpret_cast<const std::byte*>(queries + (own * h.depth)),
              .b = memory_.keys + (shared * h.depth),
              .c = weights,
              .a_leading = h.count * h.depth,
              .b_leading = h.key_width(),
              .c_leading = seen,
              .m = rows,
              .n = seen,
              .k = h.depth},
             true);
    for (std::size_t row = 0; row < rows; ++row) {
      T* line = scores + (row * seen);
      loops_.apply(loops_.mul, line, static_cast<T>(h.scale), line, seen_by(row));
      loops_.softmax(line, line, seen_by(row));
      std::fill(line + seen_by(row), line + seen, T{0});
    }
    multiply({.a = weights,
              .b = memory_.values + (shared * h.value_depth),
              .c = reinterpret_cast<std::byte*>(result + (own * h.value_depth)),
              .a_leading = seen,
              .b_leading = h.value_width(),
              .c_leading = h.count * h.value_depth,
              .m = rows,
              .n = h.value_depth,
              .k = seen},
             false);
  }

  const Heads& heads_;
  const KeysAndValues& memory_;
  RowLoops<T> loops_;
  bool by_blas_;
  std::size_t block_, blocks_;
};

Tensor attend(const Call& call, const Heads& heads, Tensor queries, const KeysAndValues& memory) {
  if (heads.result.elements() == 0) return call.allocate(memory.dtype, heads.result);
  const DType working = working_dtype(memory.dtype);
  queries = cast(call, std::move(queries), working);
  Tensor result = call.allocate(working, heads.result);
  if (working == DType::f32) {
    Attender<float>(heads, memory).run(call, queries, result);
  } else {
    Attender<double>(heads, memory).run(call, queries, result);
  }
  return cast(call, std::move(result), memory.dtype);
}

void attention(Call& call, Tensors inputs, Tensors outputs) {
  const Heads heads = heads_of(call, inputs);
  heads.expect_keys(heads.keys);
  outputs[0] = attend(call, heads, std::move(inputs[0]),
                      {data(inputs[1]), data(inputs[2]), inputs[1].dtype(), heads.keys, heads.keys});
}

bool attention_is_small(const Call& call, ConstTensors inputs) {
  const Heads heads = heads_of(call, inputs);
  return heads.is_small(heads.keys);
}

/// The row of `cache` at which the new keys go, once all has been found to fit.
std::size_t position_in(const Call& call, const Tensor& cache, const Heads& heads, ConstTensors inputs) {
  expect_same_dtype(cache, inputs[1]);
  const Shape& keys = inputs[1].shape();
  const std::size_t axis = keys.rank() - 1;
  if (inputs[2].shape() != keys || cache.shape().rank() != keys.rank() + 1 || cache.shape()[0] != 2 ||
      spliced(spliced(cache.shape(), axis, {heads.keys}), 0, {}) != keys) {
    refuse("a cache of shape {} does not hold keys {} and values {}: it must be [2, ..., capacity, width]",
           to_string(cache.shape()), to_string(keys), to_string(inputs[2].shape()));
  }
  if (inputs[3].size() != 1) refuse("the position must be one integer, not of shape {}", to_string(inputs[3].shape()));
  const auto position = checked_indices(call, inputs[3], INT64_MIN, INT64_MAX).item<std::int64_t>();
  const std::int64_t capacity = cache.shape()[axis];
  if (position < 0 || position > capacity - keys[axis - 1])
    refuse<Code::out_of_range>("{} keys from position {} on do not fit a cache for {}", heads.keys, position, capacity);
  heads.expect_keys(static_cast<std::size_t>(position) + heads.keys);
  return static_cast<std::size_t>(position);
}

Tensor apply_attention(const Call& call, Tensor& cache, Tensors inputs) {
  const Heads heads = heads_of(call, inputs);
  const std::size_t position = position_in(call, cache, heads, inputs);
  const std::size_t capacity = extent(cache.shape(), cache.shape().rank() - 2);
  const std::size_t row = heads.key_width() * size_of(cache.dtype());
  make_writable(call, cache);
  std::byte* const values = data(cache) + (cache.size_bytes() / 2);
  for (std::size_t sample = 0, bytes = heads.keys * row; sample < heads.batch && bytes != 0; ++sample) {
    const std::size_t at = ((sample * capacity) + position) * row;
    std::memcpy(data(cache) + at, data(inputs[1]) + (sample * bytes), bytes);
    std::memcpy(values + at, data(inputs[2]) + (sample * bytes), bytes);
  }
  return attend(call, heads, std::move(inputs[0]),
                {data(cache), values, cache.dtype(), capacity, position + heads.keys});
}

bool cached_attention_is_small(const Call& call, const Tensor& cache, ConstTensors inputs) {
  const Heads heads = heads_of(call, inputs);
  return is_small_work(inputs[1].size()) && heads.is_small(position_in(call, cache, heads, inputs) + heads.keys);
}

}  // namespace

constexpr Update attend_with_cache{apply_attention, cached_attention_is_small};

void add_attention(Registry& registry) {
  define(registry, "Attention", {3}, attention, attention_is_small, {"heads", "causal", "scale"});
}

}  // namespace coterie::detail::kernels
