#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/tensor/dtype.hpp>
#include <coterie/tensor/shape.hpp>

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <limits>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace coterie {

/// A parameter of an op that is not data. `std::uint64_t` is used only for what `std::int64_t` cannot hold.
using AttributeValue = std::variant<bool, std::int64_t, std::uint64_t, double, std::string, DType,
                                    std::vector<std::int64_t>, std::vector<double>>;

/// A named parameter of an op. `attr` makes one, and a kernel reads it with `Call::attr`.
struct Attribute {
  std::string name;
  AttributeValue value;
};

namespace detail {

/// Any number, so that one braced list may mix their types.
struct Number {
  template <class T>
    requires std::is_arithmetic_v<T>
  constexpr Number(T number) noexcept : real(static_cast<double>(number)), integral(std::is_integral_v<T>) {
    if constexpr (std::is_integral_v<T>) integer = static_cast<std::int64_t>(number);
  }
  std::int64_t integer = 0;
  double real;
  bool integral;
};

}  // namespace detail

/// An attribute for `Device::run`: a bool, a number, a string, a `DType`, a `Shape` or a range of numbers.
template <class T>
Attribute attr(std::string name, const T& value) {
  if constexpr (std::is_same_v<T, bool> || std::is_same_v<T, DType> || std::is_same_v<T, AttributeValue>) {
    return {std::move(name), value};
  } else if constexpr (std::is_integral_v<T>) {
    const auto narrow = static_cast<std::int64_t>(value);
    if (std::is_unsigned_v<T> && narrow < 0) return {std::move(name), static_cast<std::uint64_t>(value)};
    return {std::move(name), narrow};
  } else if constexpr (std::is_convertible_v<T, double>) {
    return {std::move(name), static_cast<double>(value)};
  } else if constexpr (std::is_convertible_v<const T&, std::string_view>) {
    return {std::move(name), std::string(std::string_view(value))};
  } else if constexpr (detail::IntegerRange<T>) {
    return {std::move(name), std::vector<std::int64_t>(std::begin(value), std::end(value))};
  } else if constexpr (requires { static_cast<double>(*std::begin(value)); }) {
    return {std::move(name), std::vector<double>(std::begin(value), std::end(value))};
  } else {
    static_assert(sizeof(T) == 0,
                  "an attribute is a bool, a number, a string, a DType, a Shape or a range of numbers; a tensor or a "
                  "handle is an input");
    return {};
  }
}

/// A list attribute, as in `attr("perm", {1, 0})`. The list holds integers if all its numbers are integers, else reals.
inline Attribute attr(std::string name, std::initializer_list<detail::Number> list) {
  std::vector<std::int64_t> integers;
  std::vector<double> reals;
  for (const detail::Number& number : list) {
    if (number.integral) integers.push_back(number.integer);
    reals.push_back(number.real);
  }
  if (integers.size() == reals.size()) return {std::move(name), std::move(integers)};
  return {std::move(name), std::move(reals)};
}

namespace detail {

// Each `read_` function throws `invalid_argument`, naming the attribute, what it holds and what was wanted.
bool read_bool(const Attribute& attribute);
std::int64_t read_signed(const Attribute& attribute, std::int64_t min, std::int64_t max);
std::uint64_t read_unsigned(const Attribute& attribute, std::uint64_t max);
double read_real(const Attribute& attribute);
std::string read_string(const Attribute& attribute);
DType read_dtype(const Attribute& attribute);
std::vector<std::int64_t> read_integers(const Attribute& attribute);
std::vector<double> read_reals(const Attribute& attribute);

/// The attribute as a `T`. An integer serves as a real, a number as a list of one, and a dtype's name as the dtype.
template <class T>
T read_attribute(const Attribute& attribute) {
  if constexpr (std::is_same_v<T, AttributeValue>) {
    return attribute.value;
  } else if constexpr (std::is_same_v<T, bool>) {
    return read_bool(attribute);
  } else if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(read_real(attribute));
  } else if constexpr (std::is_unsigned_v<T>) {
    return static_cast<T>(read_unsigned(attribute, std::numeric_limits<T>::max()));
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(read_signed(attribute, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  } else if constexpr (std::is_same_v<T, std::string>) {
    return read_string(attribute);
  } else if constexpr (std::is_same_v<T, DType>) {
    return read_dtype(attribute);
  } else if constexpr (std::is_same_v<T, std::vector<double>>) {
    return read_reals(attribute);
  } else {
    static_assert(std::is_same_v<T, std::vector<std::int64_t>> || std::is_same_v<T, Shape>,
                  "an attribute is a bool, a number, a std::string, a DType, a Shape, or a std::vector of "
                  "std::int64_t or double");
    return T(read_integers(attribute));
  }
}

}  // namespace detail
}  // namespace coterie
