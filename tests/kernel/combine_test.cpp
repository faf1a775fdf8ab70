// The reduction behind every collective, against one element at a time.

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <optional>
#include <span>

#include "kernel/combine.hpp"
#include "kernel/harness.hpp"

namespace {

using co::DType;
using co::Reduce;

constexpr std::array reductions{Reduce::sum, Reduce::product, Reduce::min, Reduce::max, Reduce::mean};
constexpr std::array numeric_dtypes{DType::i8,  DType::i16, DType::i32, DType::i64,  DType::u8,  DType::u16,
                                    DType::u32, DType::u64, DType::f16, DType::bf16, DType::f32, DType::f64};

template <class T>
T plain_integer(Reduce reduce, const std::vector<T>& terms) {
  __extension__ __int128 sum = 0;
  std::uint64_t product = 1;
  for (const T term : terms) {
    sum += term;
    product *= static_cast<std::uint64_t>(term);  // NOLINT(bugprone-signed-char-misuse): an i8 is a number
  }
  if (reduce == Reduce::sum) return static_cast<T>(sum);
  if (reduce == Reduce::product) return static_cast<T>(product);
  if (reduce == Reduce::mean) return static_cast<T>(sum / std::ssize(terms));
  return reduce == Reduce::min ? std::ranges::min(terms) : std::ranges::max(terms);
}

template <class T>
T plain_real(Reduce reduce, const std::vector<T>& terms) {
  using Wide = std::conditional_t<sizeof(T) == 2, float, T>;
  Wide result = terms[0];
  for (const Wide term : std::span(terms).subspan(1)) {
    if (std::isnan(result)) break;
    if (reduce == Reduce::sum || reduce == Reduce::mean) result += term;
    if (reduce == Reduce::product) result *= term;
    if (reduce == Reduce::min && !(result < term)) result = term;
    if (reduce == Reduce::max && !(result > term)) result = term;
  }
  return reduce == Reduce::mean ? result / static_cast<Wide>(terms.size()) : result;
}

co::Tensor combined_plainly(Reduce reduce, const Inputs& inputs) {
  co::Tensor result = co::Tensor::empty(inputs[0].dtype(), inputs[0].shape());
  co::detail::visit_dtype(result.dtype(), [&]<class T>(std::type_identity<T>) {
    if constexpr (!std::is_same_v<T, bool>) {
      std::vector<T> terms(inputs.size());
      const std::span<T> out = result.mutable_values<T>();
      for (std::size_t i = 0; i < out.size(); ++i) {
        for (std::size_t rank = 0; rank < inputs.size(); ++rank) terms[rank] = inputs[rank].values<T>()[i];
        if constexpr (std::is_integral_v<T>) {
          out[i] = plain_integer(reduce, terms);
        } else {
          out[i] = plain_real(reduce, terms);
        }
      }
    }
  });
  return result;
}

/// In calls of `piece` elements each. With `onto`, the result takes that input's place.
co::Tensor combined_in_pieces(Reduce reduce, Inputs inputs, std::size_t piece, std::optional<std::size_t> onto = {}) {
  co::Tensor fresh = co::Tensor::empty(inputs[0].dtype(), inputs[0].shape());
  co::Tensor& result = onto ? inputs[*onto] : fresh;
  std::byte* out = result.mutable_bytes().data();
  const std::size_t width = size_of(result.dtype());
  for (std::size_t done = 0; done < result.size(); done += piece) {
    std::vector<const std::byte*> starts;
    for (const co::Tensor& input : inputs) starts.push_back(input.bytes().data() + (done * width));
    co::detail::combine(reduce, result.dtype(), starts, out + (done * width), std::min(piece, result.size() - done));
  }
  return result;
}

Inputs wild_inputs(DType dtype, std::size_t count, std::size_t length) {
  Inputs inputs;
  for (std::size_t rank = 0; rank < count; ++rank) inputs.push_back(make_tensor(dtype, {length}, Values::wild, rank));
  return inputs;
}

bool same_but_for_nans(const co::Tensor& a, const co::Tensor& b) {
  return std::ranges::equal(exact_values(a), exact_values(b), [](long double x, long double y) {
    return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
  });
}

}  // namespace

TEST_CASE("combine takes its inputs in order, however the range is cut and wherever the result goes", "[rank_order]") {
  for (const DType dtype : numeric_dtypes) {
    for (const std::size_t count : {1, 2, 3, 6}) {
      const std::size_t length = (4096 / size_of(dtype)) + 75;  // more than a block
      const Inputs inputs = wild_inputs(dtype, count, length);
      for (const Reduce reduce : reductions) {
        CAPTURE(to_string(dtype), count, static_cast<int>(reduce));
        const co::Tensor whole = combined_in_pieces(reduce, inputs, length);
        CHECK(same_but_for_nans(whole, combined_plainly(reduce, inputs)));
        on_each_instruction_set([&] { CHECK(combined_in_pieces(reduce, inputs, 67) == whole); });
        for (const std::size_t onto : {std::size_t{0}, count / 2, count - 1}) {
          CHECK(combined_in_pieces(reduce, inputs, length, onto) == whole);
        }
      }
    }
  }
}

TEST_CASE("which of several NaNs combine passes on does not depend on the cuts", "[rank_order]") {
  const DType dtype = GENERATE(DType::f16, DType::bf16, DType::f32, DType::f64);
  Inputs inputs;
  for (const int rank : {0, 1, 2}) {
    // All ones is a NaN of every real dtype. These differ from it in the sign, and in the lowest bits of the payload.
    co::Tensor& nans = inputs.emplace_back(co::Tensor::empty(dtype, {301}));
    const std::span<std::byte> bytes = nans.mutable_bytes();
    std::ranges::fill(bytes, std::byte{0xff});
    for (std::size_t at = 0; at < bytes.size(); at += size_of(dtype)) {
      bytes[at] = static_cast<std::byte>(0xff - rank);
      if (rank == 1) bytes[at + size_of(dtype) - 1] = std::byte{0x7f};
    }
  }
  on_each_instruction_set([&] {
    for (const Reduce reduce : reductions) {
      const co::Tensor whole = combined_in_pieces(reduce, inputs, 301);
      CHECK(std::ranges::all_of(exact_values(whole), [](long double x) { return std::isnan(x); }));
      CHECK(combined_in_pieces(reduce, inputs, 1) == whole);
    }
  });
}

TEST_CASE("combine rounds halves once, and an integer mean neither overflows nor rounds away from zero") {
  const auto scalars = []<class T>(std::initializer_list<T> values) {
    Inputs inputs;
    for (const T value : values) inputs.push_back(co::Tensor::scalar(value));
    return inputs;
  };
  const auto of = [](Reduce reduce, const Inputs& inputs) { return combined_in_pieces(reduce, inputs, 1); };
  using Half = co::Float16;
  CHECK(of(Reduce::sum, scalars({Half(2048), Half(1), Half(1)})) == co::Tensor::scalar(Half(2050)));
  CHECK(of(Reduce::mean, scalars({Half(65504), Half(65504)})) == co::Tensor::scalar(Half(65504)));
  CHECK(of(Reduce::mean, scalars({-1, -1, 0})) == co::Tensor::scalar(0));
  constexpr auto most = std::numeric_limits<std::uint64_t>::max();
  CHECK(of(Reduce::mean, scalars({most, most, most - 1})) == co::Tensor::scalar(most - 1));
  constexpr auto least = std::numeric_limits<std::int64_t>::min();
  CHECK(of(Reduce::mean, scalars({least, least, least + 1})) == co::Tensor::scalar(least + 1));

  // So many that an f64 would round their sum.
  constexpr std::uint32_t top = 0xffffffff;
  const std::array<std::uint32_t, 2> terms{top, top - 1};
  std::vector<const std::byte*> many(3'000'000, reinterpret_cast<const std::byte*>(terms.data()));
  many.back() += sizeof top;
  std::uint32_t mean = 0;
  co::detail::combine(Reduce::mean, DType::u32, many, reinterpret_cast<std::byte*>(&mean), 1);
  CHECK(mean == top - 1);
}

TEST_CASE("combine only reads its inputs, and not past their ends") {
  constexpr std::size_t page = 65536;
  auto* mapped = static_cast<std::byte*>(mmap(nullptr, 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  REQUIRE(mprotect(mapped, page, PROT_READ) == 0);
  for (const DType dtype : numeric_dtypes) {
    for (const Reduce reduce : reductions) {
      co::Tensor result = make_tensor(dtype, {37}, Values::wild, 1);
      const std::vector<const std::byte*> inputs(3, mapped + page - result.size_bytes());
      co::detail::combine(reduce, dtype, inputs, nullptr, 0);
      co::detail::combine(reduce, dtype, inputs, result.mutable_bytes().data(), result.size());
      CHECK(result == co::Tensor::zeros(dtype, {37}));
    }
  }
  munmap(mapped, 2 * page);
}

TEMPLATE_TEST_CASE("vectors convert halves to the same bits as single elements do", "", co::Float16, co::BFloat16) {
  // Every half; and round each, the floats that lie on, just beside and half-way to its neighbours.
  std::vector<TestType> halves;
  std::vector<float> widened;
  std::vector<float> floats;
  for (std::uint32_t bits = 0; bits <= 0xffff; ++bits) {
    widened.push_back(halves.emplace_back(std::bit_cast<TestType>(static_cast<std::uint16_t>(bits))));
    for (const std::uint32_t low : {0U, 1U, 0x0fffU, 0x1000U, 0x1001U, 0x3000U, 0x7fffU, 0x8000U, 0x8001U, 0xf000U}) {
      floats.push_back(std::bit_cast<float>((bits << 16U) | low));
    }
  }
  const std::vector<TestType> narrowed(floats.begin(), floats.end());
  const auto tensor = []<class T>(const std::vector<T>& values) { return co::Tensor::of<T>({values.size()}, values); };
  on_each_instruction_set([&] {
    CHECK((run("Cast", {tensor(halves)}, {co::attr("dtype", DType::f32)}) == tensor(widened)));
    CHECK((run("Cast", {tensor(floats)}, {co::attr("dtype", co::dtype_of<TestType>)}) == tensor(narrowed)));
  });
}

TEST_CASE("a reduction that is carried from rank to rank gives the bits of a whole one", "[combine]") {
  constexpr std::uint32_t ranks = 5;
  constexpr std::size_t count = 2500;
  for (const DType dtype : numeric_dtypes) {
    for (const Reduce reduce : reductions) {
      const std::optional<DType> wide = co::detail::partial_dtype(reduce, dtype);
      if (!wide) continue;
      INFO(co::to_string(reduce) << " of " << co::to_string(dtype));
      Inputs inputs;
      co::Tensor so_far;
      for (std::uint32_t rank = 0; rank < ranks; ++rank) {
        co::Tensor& input = inputs.emplace_back(co::Tensor::empty(dtype, {count}));
        co::detail::visit_dtype(dtype, [&]<class T>(std::type_identity<T>) {
          unsigned next = rank;
          for (T& value : input.mutable_values<T>())
            value = static_cast<T>(static_cast<float>((next += 37) % 1013) / 9.F);
        });
        const bool last = rank + 1 == ranks;
        co::Tensor next = co::Tensor::empty(last ? dtype : *wide, {count});
        const std::array terms{so_far.bytes().data(), input.bytes().data()};
        co::detail::combine(reduce, dtype, std::span(terms).last(rank == 0 ? 1 : 2), next.mutable_bytes().data(), count,
                            {true, !last, ranks});
        so_far = std::move(next);
      }
      CHECK(so_far == combined_plainly(reduce, inputs));
    }
  }
}
