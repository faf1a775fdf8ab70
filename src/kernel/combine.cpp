#include "kernel/combine.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>

#include "kernel/loops.hpp"

namespace coterie::detail {
namespace kernels {
namespace {

using Contributions = std::span<const std::byte* const>;

/// Room for the elements that are combined at a time. Three `Partial`s, and as many bytes of an input, stay in the L1
/// cache.
struct alignas(64) Partial : std::array<std::byte, 4096> {};

/// A `MapLoop` over bytes. Each block is read before it is written, which lets the compiler use vectors also in place.
template <class Op>
void bitwise_loop(const LoopArgs& args) {
  const auto [a, b, unused] = args.in;
  std::byte* out = args.out;
  const std::size_t count = args.count;
  using Block = std::array<std::uint64_t, 4>;
  std::size_t at = 0;
  for (; at + sizeof(Block) <= count; at += sizeof(Block)) {
    Block left;
    Block right;
    std::memcpy(left.data(), a + at, sizeof(Block));
    std::memcpy(right.data(), b + at, sizeof(Block));
    std::ranges::transform(left, right, left.begin(), Op());
    std::memcpy(out + at, left.data(), sizeof(Block));
  }
  for (; at < count; ++at) out[at] = Op()(a[at], b[at]);
}

MapLoop pairwise_loop(Reduce reduce, DType dtype) {
  if (reduce == Reduce::bit_and) return bitwise_loop<std::bit_and<>>;
  if (reduce == Reduce::bit_or) return bitwise_loop<std::bit_or<>>;
  if (reduce == Reduce::bit_xor) return bitwise_loop<std::bit_xor<>>;
  constexpr std::array maps{Map::add, Map::mul, Map::minimum, Map::maximum, Map::add};
  const Map map = maps[static_cast<std::size_t>(reduce)];
  return dtype == DType::f32 || dtype == DType::f64 ? vector_deterministic_loop(map, dtype) : map_loop(map, dtype);
}

/// Turns sums of `f32` or `f64` into means, in place.
void divide_sums(DType dtype, std::byte* sums, std::size_t count, std::size_t terms) {
  const auto narrow = static_cast<float>(terms);
  const auto wide = static_cast<double>(terms);
  const void* divisor = dtype == DType::f32 ? static_cast<const void*>(&narrow) : &wide;
  vector_map_loop(Map::div, dtype)({{sums, static_cast<const std::byte*>(divisor)}, sums, count, {1, 0, 1}});
}

/// Combines the inputs pairwise, in `dtype`. Only the last step writes `out`, because `out` may be an input that the
/// earlier steps have not read yet.
void combine_directly(Reduce reduce, DType dtype, Contributions inputs, std::byte* out, std::size_t count,
                      std::size_t divisor = 0) {
  const MapLoop loop = pairwise_loop(reduce, dtype);
  if (inputs.size() == 2 && divisor == 0) {
    loop({{inputs[0], inputs[1]}, out, count});
    return;
  }

  const std::size_t width = size_of(dtype);
  std::array<Partial, 2> partials;  // used alternately: the integer loops are slower in place
  for (std::size_t at = 0; at < count * width; at += sizeof(Partial)) {
    const std::size_t length = std::min(sizeof(Partial), (count * width) - at) / width;
    const std::byte* so_far = inputs[0] + at;
    for (std::size_t i = 1; i < inputs.size(); ++i) {
      std::byte* next = i + 1 == inputs.size() ? out + at : partials[i % 2].data();
      loop({{so_far, inputs[i] + at}, next, length});
      so_far = next;
    }
    if (divisor != 0) divide_sums(dtype, out + at, length, divisor);
  }
}

/// Works in `wide`, which is `f32` or `f64`, and converts back once.
void combine_widened(Reduce reduce, DType dtype, DType wide, Contributions inputs, std::byte* out, std::size_t count,
                     Partials partials, std::size_t divisor) {
  const MapLoop loop = pairwise_loop(reduce, wide);
  const CastLoop widen = cast_loop(dtype, wide);
  const CastLoop narrow = cast_loop(wide, dtype);
  const std::size_t block = sizeof(Partial) / size_of(wide);
  Partial so_far;
  Partial term;
  for (std::size_t done = 0; done < count; done += block) {
    const std::size_t length = std::min(block, count - done);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      std::byte* widened = (i == 0 ? so_far : term).data();
      if (partials.taken && i + 1 < inputs.size()) {
        std::memcpy(widened, inputs[i] + (done * size_of(wide)), length * size_of(wide));
      } else {
        widen(inputs[i] + (done * size_of(dtype)), length, widened);
      }
      if (i != 0) loop({{so_far.data(), term.data()}, so_far.data(), length});
    }
    if (divisor != 0) divide_sums(wide, so_far.data(), length, divisor);
    if (partials.given) {
      std::memcpy(out + (done * size_of(wide)), so_far.data(), length * size_of(wide));
    } else {
      narrow(so_far.data(), length, out + (done * size_of(dtype)));
    }
  }
}

template <class T>
void mean_in_128_bits(Contributions inputs, std::byte* out, std::size_t count) {
  __extension__ using Sum = __int128;
  const auto terms = static_cast<std::int64_t>(inputs.size());
  for (std::size_t i = 0; i < count; ++i) {
    Sum sum = 0;
    for (const std::byte* input : inputs) sum += reinterpret_cast<const T*>(input)[i];
    // A 128-bit division is a library call, and is seldom needed.
    const auto low = static_cast<std::int64_t>(sum);
    reinterpret_cast<T*>(out)[i] = static_cast<T>(low == sum ? low / terms : sum / terms);
  }
}

}  // namespace
}  // namespace kernels

void combine(Reduce reduce, DType dtype, std::span<const std::byte* const> inputs, std::byte* out, std::size_t count,
             Partials partials) noexcept {
  if (count == 0) return;
  // An `f64` holds the sum of 2^20 narrower integers exactly, and no quotient is near enough to an integer to be
  // rounded to it.
  std::optional<DType> wide = partial_dtype(reduce, dtype);
  if (wide == DType::f64 && dtype != DType::f64 && inputs.size() > (1U << 20U)) wide.reset();
  const std::size_t terms = partials.terms != 0 ? partials.terms : inputs.size();
  const std::size_t divisor = reduce == Reduce::mean && !partials.given ? terms : 0;
  if (inputs.size() == 1 && (!partials.given || wide == dtype)) {
    if (out != inputs[0]) std::memcpy(out, inputs[0], count * size_of(dtype));
  } else if (is_bitwise(reduce)) {
    kernels::combine_directly(reduce, DType::u8, inputs, out, count * size_of(dtype));
  } else if (wide == dtype) {
    kernels::combine_directly(reduce, dtype, inputs, out, count, divisor);
  } else if (wide) {
    kernels::combine_widened(reduce, dtype, *wide, inputs, out, count, partials, divisor);
  } else {
    visit_dtype(dtype, [&]<class T>(std::type_identity<T>) {
      if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) kernels::mean_in_128_bits<T>(inputs, out, count);
    });
  }
}

}  // namespace coterie::detail
