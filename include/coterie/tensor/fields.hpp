#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

// Finds the fields of a user's struct.

#include <cstddef>
#include <exception>
#include <tuple>
#include <type_traits>
#include <utility>

namespace coterie::detail {

inline constexpr std::size_t most_fields = 24;

/// These convert only in unevaluated code. But a `constexpr` constructor that takes one is instantiated even so.
struct AnyField {
  template <class T>
  operator T() const {
    std::terminate();
  }
};

template <class Derived>
struct AnyBase {
  template <class T>
    requires(std::is_base_of_v<T, Derived> && !std::is_same_v<T, Derived>)
  operator T() const {
    std::terminate();
  }
};

/// The number of initialisers that an aggregate takes, or one more than `most_fields` if that is too many.
template <class T, class... Fields>
consteval std::size_t count_fields() {
  if constexpr (sizeof...(Fields) <= most_fields && requires { T{Fields()..., AnyField()}; }) {
    return count_fields<T, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

template <class T>
concept ListsItsFields = requires(T& value) { T::coterie_fields(value); };

template <class T>
concept PlainStruct =
    std::is_class_v<T> && std::is_aggregate_v<T> && !requires { T{AnyBase<T>()}; } && count_fields<T>() <= most_fields;

/// A tuple of references to the fields of `value`.
template <class T>
auto tie_fields(T& value) {
  using Plain = std::remove_const_t<T>;
  // clang-format off
#define COTERIE_TIE_FIELDS(count, ...) /* NOLINT(cppcoreguidelines-macro-usage): bindings cannot be a pack */ \
  else if constexpr (count_fields<Plain>() == (count)) { auto& [__VA_ARGS__] = value; return std::tie(__VA_ARGS__); }

  if constexpr (ListsItsFields<Plain>) return Plain::coterie_fields(value);
  COTERIE_TIE_FIELDS(1, a)
  COTERIE_TIE_FIELDS(2, a, b)
  COTERIE_TIE_FIELDS(3, a, b, c)
  COTERIE_TIE_FIELDS(4, a, b, c, d)
  COTERIE_TIE_FIELDS(5, a, b, c, d, e)
  COTERIE_TIE_FIELDS(6, a, b, c, d, e, f)
  COTERIE_TIE_FIELDS(7, a, b, c, d, e, f, g)
  COTERIE_TIE_FIELDS(8, a, b, c, d, e, f, g, h)
  COTERIE_TIE_FIELDS(9, a, b, c, d, e, f, g, h, i)
  COTERIE_TIE_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
  COTERIE_TIE_FIELDS(11, a, b, c, d, e, f, g, h, i, j, k)
  COTERIE_TIE_FIELDS(12, a, b, c, d, e, f, g, h, i, j, k, l)
  COTERIE_TIE_FIELDS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  COTERIE_TIE_FIELDS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  COTERIE_TIE_FIELDS(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  COTERIE_TIE_FIELDS(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  COTERIE_TIE_FIELDS(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  COTERIE_TIE_FIELDS(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  COTERIE_TIE_FIELDS(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  COTERIE_TIE_FIELDS(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
  COTERIE_TIE_FIELDS(21, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u)
  COTERIE_TIE_FIELDS(22, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v)
  COTERIE_TIE_FIELDS(23, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w)
  COTERIE_TIE_FIELDS(24, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x)
  else return std::tuple<>();
#undef COTERIE_TIE_FIELDS
  // clang-format on
}

}  // namespace coterie::detail
