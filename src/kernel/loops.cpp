// The loops that the compiler vectorises well enough by itself, and the choice between them and Highway's.

#include "kernel/loops.hpp"

#include <coterie/base/error.hpp>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace coterie::detail::kernels {
namespace {

/// The bytes in an element of each operand; zero for an input that is not there.
struct Widths {
  std::array<std::size_t, most_operands> in;
  std::size_t out;
};

/// Runs a `loop` that handles neither repeated inputs nor in-place output, since either would stop the compiler from
/// vectorising it. Such operands are passed through small buffers.
void run_dense(MapLoop loop, const Widths& widths, const LoopArgs& args) {
  const bool in_place = std::ranges::find(args.in, args.out) != args.in.end();
  if (!in_place && std::ranges::find(args.step, 0U) == args.step.end()) {
    loop(args);
    return;
  }

  constexpr std::size_t block = 512;
  struct alignas(std::uint64_t) Stage : std::array<std::byte, block * sizeof(std::uint64_t)> {};
  std::array<Stage, most_operands + 1> stages;
  LoopArgs part;
  for (std::size_t done = 0; done < args.count; done += block) {
    part.count = std::min(block, args.count - done);
    for (std::size_t i = 0; i < most_operands && widths.in[i] != 0; ++i) {
      if (args.step[i] == 0 && done == 0) repeat(args.in[i], widths.in[i], part.count, stages[i].data());
      part.in[i] = args.step[i] == 0 ? stages[i].data() : args.in[i] + (done * widths.in[i]);
    }
    std::byte* out = args.out + (done * widths.out);
    part.out = in_place ? stages.back().data() : out;
    loop(part);
    if (in_place) std::memcpy(out, part.out, part.count * widths.out);
  }
}

template <class T>
T wrapped(Wrapping<T> value) {
  return static_cast<T>(value);
}
template <class T>
Wrapping<T> widened(T value) {
  return static_cast<Wrapping<T>>(value);  // NOLINT(bugprone-signed-char-misuse): an i8 is a number
}

template <class T>
T quotient(T a, T b) {
  if (b == 0) throw Error(Code::invalid_argument, "integer division by zero");
  if constexpr (std::is_signed_v<T>) {
    if (b == -1) return wrapped<T>(0 - widened(a));
  }
  return static_cast<T>(a / b);
}

template <class T>
T power(T base, T exponent) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::pow(base, exponent);
  } else {
    if constexpr (std::is_signed_v<T>) {
      if (exponent < 0) throw Error(Code::invalid_argument, "an integer cannot be raised to a negative power");
    }
    Wrapping<T> result = 1;
    Wrapping<T> factor = widened(base);
    for (Wrapping<T> left = widened(exponent); left != 0; left >>= 1U, factor *= factor) {
      if ((left & 1U) != 0) result *= factor;
    }
    return wrapped<T>(result);
  }
}

template <Map M, class T>
T apply(T x) {
  if constexpr (M == Map::neg) return wrapped<T>(0 - widened(x));
  if constexpr (M == Map::square) return wrapped<T>(widened(x) * widened(x));
  if constexpr (M == Map::abs) return x > 0 ? x : apply<Map::neg>(x);
  if constexpr (M == Map::relu) return std::max<T>(x, 0);
}

template <Map M, class T>
auto combine(T a, T b) {
  if constexpr (M == Map::add) return wrapped<T>(widened(a) + widened(b));
  if constexpr (M == Map::sub) return wrapped<T>(widened(a) - widened(b));
  if constexpr (M == Map::mul) return wrapped<T>(widened(a) * widened(b));
  if constexpr (M == Map::div) return quotient(a, b);
  if constexpr (M == Map::pow) return power(a, b);
  if constexpr (M == Map::maximum) return a > b ? a : b;
  if constexpr (M == Map::minimum) return a < b ? a : b;
  if constexpr (M == Map::equal) return a == b;
  if constexpr (M == Map::less) return a < b;
  if constexpr (M == Map::greater) return a > b;
}

template <Map M, class T>
void unary(const LoopArgs& args) {
  const auto loop = [](const LoopArgs& dense) {
    const auto* in = reinterpret_cast<const T*>(dense.in[0]);
    auto* out = reinterpret_cast<T*>(dense.out);
    for (std::size_t i = 0, count = dense.count; i < count; ++i) out[i] = apply<M>(in[i]);
  };
  run_dense(loop, {{sizeof(T)}, sizeof(T)}, args);
}

template <Map M, class T>
void binary(const LoopArgs& args) {
  using Out = decltype(combine<M>(T{}, T{}));
  const auto loop = [](const LoopArgs& dense) {
    const auto* a = reinterpret_cast<const T*>(dense.in[0]);
    const auto* b = reinterpret_cast<const T*>(dense.in[1]);
    auto* out = reinterpret_cast<Out*>(dense.out);
    for (std::size_t i = 0, count = dense.count; i < count; ++i) out[i] = combine<M>(a[i], b[i]);
  };
  run_dense(loop, {{sizeof(T), sizeof(T)}, sizeof(Out)}, args);
}

template <class T>
void select(const LoopArgs& args) {
  const auto loop = [](const LoopArgs& dense) {
    const auto* condition = reinterpret_cast<const std::uint8_t*>(dense.in[0]);
    const auto* a = reinterpret_cast<const T*>(dense.in[1]);
    const auto* b = reinterpret_cast<const T*>(dense.in[2]);
    auto* out = reinterpret_cast<T*>(dense.out);
    for (std::size_t i = 0, count = dense.count; i < count; ++i) {
      // Reading both `a[i]` and `b[i]` keeps the loop free of branches.
      const T yes = a[i];
      const T no = b[i];
      out[i] = condition[i] != 0 ? yes : no;
    }
  };
  run_dense(loop, {{1, sizeof(T), sizeof(T)}, sizeof(T)}, args);
}

template <Map M, class T>
void fold_all(const std::byte* bytes, std::size_t count, std::byte* out) {
  const auto* in = reinterpret_cast<const T*>(bytes);
  T result = M == Map::add ? T{0} : in[0];
  for (std::size_t i = 0; i < count; ++i) result = combine<M>(result, in[i]);
  *reinterpret_cast<T*>(out) = result;
}

template <class T>
std::size_t find(const std::byte* bytes, std::size_t count, const std::byte* value) {
  const auto* in = reinterpret_cast<const T*>(bytes);
  return static_cast<std::size_t>(std::find(in, in + count, *reinterpret_cast<const T*>(value)) - in);
}

template <class T>
MapLoop integer_map_loop(Map map) {
  // Where the sign changes no bit of the result, the signed and the unsigned type share one loop.
  using Bits = std::make_unsigned_t<T>;
  // clang-format off
  switch (map) {
    case Map::neg: return unary<Map::neg, Bits>;
    case Map::abs: return unary<std::is_signed_v<T> ? Map::abs : Map::relu, T>;
    case Map::square: return unary<Map::square, Bits>;
    case Map::relu: return unary<Map::relu, T>;
    case Map::add: return binary<Map::add, Bits>;
    case Map::sub: return binary<Map::sub, Bits>;
    case Map::mul: return binary<Map::mul, Bits>;
    case Map::div: return binary<Map::div, T>;
    case Map::pow: return binary<Map::pow, T>;
    case Map::maximum: return binary<Map::maximum, T>;
    case Map::minimum: return binary<Map::minimum, T>;
    case Map::equal: return binary<Map::equal, Bits>;
    case Map::less: return binary<Map::less, T>;
    case Map::greater: return binary<Map::greater, T>;
    default: return nullptr;
  }
  // clang-format on
}

template <class T>
MapLoop real_map_loop(Map map) {
  // clang-format off
  switch (map) {
    case Map::pow: return binary<Map::pow, T>;
    case Map::equal: return binary<Map::equal, T>;
    case Map::less: return binary<Map::less, T>;
    case Map::greater: return binary<Map::greater, T>;
    default: return vector_map_loop(map, dtype_of<T>);
  }
  // clang-format on
}

}  // namespace

MapLoop map_loop(Map map, DType dtype) {
  return visit_dtype(dtype, [map]<class T>(std::type_identity<T>) -> MapLoop {
    if constexpr (std::is_same_v<T, bool>) {
      const bool only_compares = map >= Map::maximum;
      return only_compares ? integer_map_loop<std::uint8_t>(map) : nullptr;
    } else if constexpr (std::is_integral_v<T>) {
      return integer_map_loop<T>(map);
    } else if constexpr (std::is_floating_point_v<T>) {
      return real_map_loop<T>(map);
    } else {
      return nullptr;
    }
  });
}

FoldLoop fold_loop(Fold fold, DType dtype) {
  return visit_dtype(dtype, [fold]<class T>(std::type_identity<T>) -> FoldLoop {
    if constexpr (std::is_same_v<T, bool>) {
      return fold == Fold::sum ? nullptr : fold_loop(fold, DType::u8);
    } else if constexpr (std::is_integral_v<T>) {
      if (fold == Fold::sum) return fold_all<Map::add, std::make_unsigned_t<T>>;
      return fold == Fold::max ? fold_all<Map::maximum, T> : fold_all<Map::minimum, T>;
    } else {
      return std::is_floating_point_v<T> ? vector_fold_loop(fold, dtype_of<T>) : nullptr;
    }
  });
}

FindLoop find_loop(DType dtype) {
  if (dtype == DType::f16 || dtype == DType::bf16) return nullptr;
  if (dtype == DType::f32 || dtype == DType::f64) return vector_find_loop(dtype);
  return visit_width(size_of(dtype), []<class T>(std::type_identity<T>) -> FindLoop { return find<T>; });
}

MapLoop select_loop(DType dtype) {
  return visit_width(size_of(dtype), []<class T>(std::type_identity<T>) -> MapLoop { return select<T>; });
}

void repeat(const std::byte* element, std::size_t width, std::size_t count, std::byte* out) {
  visit_width(width, [=]<class T>(std::type_identity<T>) {
    T value{};
    std::memcpy(&value, element, sizeof value);
    for (std::size_t i = 0; i < count; ++i) std::memcpy(out + (i * sizeof value), &value, sizeof value);
  });
}

}  // namespace coterie::detail::kernels
