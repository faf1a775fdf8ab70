// Products of a matrix and a few vectors, whose speed is that of reading the matrix. The rows that are read together
// lie far apart, so that each is part of a long run: a processor fetches ahead along those, and not along short
// neighbouring rows, which take up to twice as long. Highway includes this file again for each instruction set.

#include <algorithm>

#include "kernel/loops.hpp"
#include "kernel/vector_targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/vector_products.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace coterie::detail::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <class D, class Stored>
HWY_INLINE hn::Vec<D> load_widened(D d, const Stored* from) {
  if constexpr (std::is_floating_point_v<Stored>) {
    return hn::LoadU(d, from);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    const auto halves = hn::LoadU(hn::Rebind<std::uint16_t, D>(), reinterpret_cast<const std::uint16_t*>(from));
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::Rebind<std::int32_t, D>(), halves)));
  } else {
#if HWY_TARGET <= HWY_AVX2 || (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128)
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<hwy::float16_t, D>(), reinterpret_cast<const hwy::float16_t*>(from)));
#else
    // Without the processor's own conversion, Highway's knows no infinity and no NaN.
    std::array<float, hn::MaxLanes(D())> lanes{};
    std::copy_n(from, hn::Lanes(d), lanes.data());
    return hn::LoadU(d, lanes.data());
#endif
  }
}

/// Adds `Rows` rows of `b`, which are `apart` rows apart, each times its element of `a`, to `c`.
template <std::size_t Rows, class T, class Stored>
HWY_INLINE void add_rows(const T* a, const Stored* b, std::size_t b_leading, std::size_t apart, T* c, std::size_t n) {
  const std::size_t leading = apart * b_leading;
  const hn::ScalableTag<T> d;
  std::array<T, Rows> scales;  // a copy, which the stores to `c` cannot change
  for (std::size_t i = 0; i < Rows; ++i) scales[i] = a[i * apart];
  std::size_t j = 0;
  for (const std::size_t lanes = hn::Lanes(d); j + lanes <= n; j += lanes) {
    auto total = hn::LoadU(d, c + j);
    for (std::size_t i = 0; i < Rows; ++i)
      total = hn::MulAdd(hn::Set(d, scales[i]), load_widened(d, b + (i * leading) + j), total);
    hn::StoreU(total, d, c + j);
  }
  for (; j < n; ++j) {
    for (std::size_t i = 0; i < Rows; ++i) c[j] += scales[i] * static_cast<T>(b[(i * leading) + j]);
  }
}

template <class T, class Stored>
void combine_rows(const ThinProduct& p) {
  constexpr std::size_t together = 8;
  const auto* a = reinterpret_cast<const T*>(p.a);
  const auto* b = reinterpret_cast<const Stored*>(p.b);
  auto* c = reinterpret_cast<T*>(p.c);
  for (std::size_t i = 0; i < p.m; ++i) std::fill_n(c + (i * p.c_leading), p.n, T{0});
  const std::size_t apart = p.k / together;
  for (std::size_t l = 0; l < apart; ++l) {
    for (std::size_t i = 0; i < p.m; ++i)
      add_rows<together>(a + (i * p.a_leading) + l, b + (l * p.b_leading), p.b_leading, apart, c + (i * p.c_leading),
                         p.n);
  }
  for (std::size_t l = apart * together; l < p.k; ++l) {
    for (std::size_t i = 0; i < p.m; ++i)
      add_rows<1>(a + (i * p.a_leading) + l, b + (l * p.b_leading), p.b_leading, 0, c + (i * p.c_leading), p.n);
  }
}

/// The dot products of `a` and four rows.
template <class T, class Stored>
HWY_INLINE std::array<T, 4> dot_four(const T* a, const std::array<const Stored*, 4>& rows, std::size_t k) {
  const hn::ScalableTag<T> d;
  auto s0 = hn::Zero(d);
  auto s1 = s0;
  auto s2 = s0;
  auto s3 = s0;
  std::size_t l = 0;
  for (const std::size_t lanes = hn::Lanes(d); l + lanes <= k; l += lanes) {
    const auto x = hn::LoadU(d, a + l);
    s0 = hn::MulAdd(x, load_widened(d, rows[0] + l), s0);
    s1 = hn::MulAdd(x, load_widened(d, rows[1] + l), s1);
    s2 = hn::MulAdd(x, load_widened(d, rows[2] + l), s2);
    s3 = hn::MulAdd(x, load_widened(d, rows[3] + l), s3);
  }
  std::array<T, 4> sums{hn::GetLane(hn::SumOfLanes(d, s0)), hn::GetLane(hn::SumOfLanes(d, s1)),
                        hn::GetLane(hn::SumOfLanes(d, s2)), hn::GetLane(hn::SumOfLanes(d, s3))};
  for (; l < k; ++l) {
    for (std::size_t i = 0; i < rows.size(); ++i) sums[i] += a[l] * static_cast<T>(rows[i][l]);
  }
  return sums;
}

/// Each of the four sums follows a quarter of `b`. Where the last is short, the last row is done more than once.
template <class T, class Stored>
void dot_rows(const ThinProduct& p) {
  const std::size_t quarter = (p.n + 3) / 4;
  for (std::size_t j = 0; j < quarter; ++j) {
    std::array<std::size_t, 4> places{};
    std::array<const Stored*, 4> rows{};
    for (std::size_t r = 0; r < rows.size(); ++r) {
      places[r] = std::min(j + (r * quarter), p.n - 1);
      rows[r] = reinterpret_cast<const Stored*>(p.b) + (places[r] * p.b_leading);
    }
    for (std::size_t i = 0; i < p.m; ++i) {
      const std::array<T, 4> sums = dot_four(reinterpret_cast<const T*>(p.a) + (i * p.a_leading), rows, p.k);
      for (std::size_t r = 0; r < rows.size(); ++r) reinterpret_cast<T*>(p.c)[(i * p.c_leading) + places[r]] = sums[r];
    }
  }
}

ThinLoop choose_thin(DType dtype, bool transposed) {
  if (dtype == DType::f16) return transposed ? dot_rows<float, Float16> : combine_rows<float, Float16>;
  if (dtype == DType::bf16) return transposed ? dot_rows<float, BFloat16> : combine_rows<float, BFloat16>;
  if (dtype == DType::f32) return transposed ? dot_rows<float, float> : combine_rows<float, float>;
  return transposed ? dot_rows<double, double> : combine_rows<double, double>;
}

}  // namespace
}  // namespace coterie::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace coterie::detail::kernels {

HWY_EXPORT(choose_thin);

ThinLoop thin_loop(DType dtype, bool transposed) { return HWY_DYNAMIC_DISPATCH(choose_thin)(dtype, transposed); }

}  // namespace coterie::detail::kernels
#endif
