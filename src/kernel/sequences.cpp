// The ops that treat each line along one axis as a sequence: sorting it, and summing it as it goes.

#include <cstring>
#include <numeric>

#include "kernel/elementwise.hpp"
#include "kernel/entry.hpp"

namespace coterie::detail::kernels {
namespace {

/// Sorts `entries` by `operator<`, given that they are in order of index. Returns the result, which is in `entries` or
/// in `spare`. Long lines are sorted by one byte of the keys at a time, passing over the bytes in which all agree.
std::span<Entry> sort_entries(const Call& call, std::span<Entry> entries, std::span<Entry> spare) {
  constexpr std::size_t buckets = 256;
  if (entries.size() < buckets) {
    std::sort(entries.begin(), entries.end());
    return entries;
  }
  std::uint64_t varying = 0;
  for (const Entry& entry : entries) varying |= entry.key ^ entries[0].key;
  for (unsigned shift = 0; shift < 64; shift += 8) {
    if ((varying >> shift) % buckets == 0) continue;
    throw_if_stopped(call);
    std::array<std::size_t, buckets> places{};
    for (const Entry& entry : entries) ++places[(~entry.key >> shift) % buckets];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), std::size_t{0});
    for (const Entry& entry : entries) spare[places[(~entry.key >> shift) % buckets]++] = entry;
    std::swap(entries, spare);
  }
  return entries;
}

/// Gives each entry the key of its element, `stride` apart from `in` on, with the bits of `flipped` turned over.
using KeyLoop = void (*)(const std::byte* in, std::size_t stride, std::uint64_t flipped, std::span<Entry> entries);

template <class T>
void read_keys(const std::byte* in, std::size_t stride, std::uint64_t flipped, std::span<Entry> entries) {
  for (std::size_t i = 0; i < entries.size(); ++i) {
    std::uint64_t key = key_of(reinterpret_cast<const T*>(in)[i * stride]);
    // Widening filled some bytes with copies of the sign, each of which would cost a pass.
    if constexpr (std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) < 8) key += 1ULL << ((8 * sizeof(T)) - 1);
    if constexpr (!std::is_integral_v<T> && sizeof(T) < 8) key >>= 29U;
    entries[i] = {key ^ flipped, i};
  }
}

template <bool Indices>
void sort_lines(Call& call, Tensors inputs, Tensors outputs) {
  const Tensor& x = inputs[0];
  const AxisSplit parts = split_at_axis(x.shape(), resolve_axis(call.attr<std::int64_t>("axis", -1), x.shape()));
  const std::uint64_t flipped = call.attr("descending", false) ? 0 : ~std::uint64_t{0};
  const Tensor& result = outputs[0] = call.allocate(Indices ? DType::i64 : x.dtype(), x.shape());
  if (x.size() == 0) return;

  const KeyLoop keys = visit_dtype(x.dtype(), []<class T>(std::type_identity<T>) -> KeyLoop { return read_keys<T>; });
  const std::size_t width = size_of(x.dtype());
  for_each_chunk(call, parts.outer * parts.inner, chunk_of(64 * parts.length), [&](std::size_t begin, std::size_t end) {
    const Tensor storage = call.allocate(DType::u8, {2, parts.length, sizeof(Entry)});
    const std::span entries(data_as<Entry>(storage), 2 * parts.length);
    for (std::size_t line = begin; line < end; ++line) {
      const std::size_t first = (line / parts.inner * parts.length * parts.inner) + (line % parts.inner);
      keys(data(x) + (first * width), parts.inner, flipped, entries.first(parts.length));
      const std::span<Entry> sorted = sort_entries(call, entries.first(parts.length), entries.last(parts.length));
      visit_width(size_of(result.dtype()), [&]<class T>(std::type_identity<T>) {
        T* out = data_as<T>(result) + first;
        for (std::size_t i = 0; i < sorted.size(); ++i) {
          out[i * parts.inner] =
              Indices ? static_cast<T>(sorted[i].index) : data_as<T>(x)[first + (sorted[i].index * parts.inner)];
        }
      });
    }
  });
}

template <class T>
void sum_along_rows(const Call& call, const Tensor& x, AxisSplit parts, const Tensor& result) {
  for_each_chunk(call, parts.outer, chunk_of(4 * parts.length), [&](std::size_t begin, std::size_t end) {
    for (std::size_t row = begin; row < end; ++row) {
      const T* in = data_as<T>(x) + (row * parts.length);
      std::partial_sum(in, in + parts.length, data_as<T>(result) + (row * parts.length),
                       [](T a, T b) { return static_cast<T>(a + b); });
    }
  });
}

void sum_along_columns(const Call& call, MapLoop add, const Tensor& x, AxisSplit parts, const Tensor& result) {
  const std::size_t width = size_of(x.dtype());
  const std::size_t stride = parts.inner * width;
  const std::size_t chunk = std::max<std::size_t>(chunk_of(parts.length), 256);
  for_each_chunk(call, parts.outer * parts.inner, chunk, [&](std::size_t begin, std::size_t end) {
    for (std::size_t position = begin, count = 0; position < end; position += count) {
      const std::size_t column = position % parts.inner;
      count = std::min(parts.inner - column, end - position);
      const std::size_t top = (((position - column) * parts.length) + column) * width;
      std::memmove(data(result) + top, data(x) + top, count * width);
      for (std::size_t row = 1, at = top + stride; row < parts.length; ++row, at += stride)
        add({.in = {data(result) + at - stride, data(x) + at}, .out = data(result) + at, .count = count});
    }
  });
}

void cumsum(Call& call, Tensors inputs, Tensors outputs) {
  const DType dtype = inputs[0].dtype();
  const DType working = working_dtype(dtype);
  const MapLoop add = map_loop(Map::add, working);
  if (add == nullptr) refuse_dtype(dtype, "numbers");
  if (!call.has_attr("axis")) inputs[0] = inputs[0].reshaped({inputs[0].size()});
  const Shape shape = inputs[0].shape();
  const AxisSplit parts = split_at_axis(shape, resolve_axis(call.attr<std::int64_t>("axis", 0), shape));
  if (inputs[0].size() == 0) {
    outputs[0] = std::move(inputs[0]);
    return;
  }
  const Tensor x = cast(call, std::move(inputs[0]), working);
  Tensor result = reuse_or_allocate(call, {&x, 1}, working, shape);
  if (parts.inner != 1) {
    sum_along_columns(call, add, x, parts, result);
  } else if (is_real(working)) {
    (working == DType::f32 ? sum_along_rows<float> : sum_along_rows<double>)(call, x, parts, result);
  } else {
    visit_width(size_of(dtype), [&]<class T>(std::type_identity<T>) { sum_along_rows<T>(call, x, parts, result); });
  }
  outputs[0] = cast(call, std::move(result), dtype);
}

}  // namespace

void add_sequence_ops(Registry& registry) {
  define(registry, "Sort", {1}, sort_lines<false>, input_is_small<64>, {"axis", "descending"});
  define(registry, "ArgSort", {1}, sort_lines<true>, input_is_small<64>, {"axis", "descending"});
  define(registry, "Cumsum", {1}, cumsum, input_is_small<8>, {"axis"});
}

}  // namespace coterie::detail::kernels
