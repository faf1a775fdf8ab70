#pragma once

// Numbers and quantities as people type them. Each reader throws `invalid_argument`, quoting the text.

#include <coterie/base/clock.hpp>

#include <array>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/refuse.hpp"
#include "base/text.hpp"

namespace coterie::detail {

[[noreturn]] inline void refuse_value(std::string_view text, std::string_view why) {
  refuse("{} {}", quote(text), why);
}

/// Parses all of `text` as a `T`, or returns nothing. Throws for a number that is too large for a `T`.
template <class T>
std::optional<T> read_number(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc::invalid_argument || end != text.data() + text.size()) return {};
  if (error != std::errc{}) refuse_value(text, "is out of range");
  return value;
}

/// The number that `text` begins with, and the unit after it in lower case.
inline std::pair<std::optional<double>, std::string> read_quantity(std::string_view text) {
  const std::string_view number = text.substr(0, text.find_first_not_of("0123456789."));
  return {read_number<double>(number), lower_case(std::string(trim(text.substr(number.size()))))};
}

/// Parses a duration above zero, as in `30`, `1.5s`, `500ms` or `2m`.
inline Duration parse_duration(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, double>, 6> units{
      {{"", 1}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}}};
  const auto [number, unit] = read_quantity(text);
  for (const auto& [name, seconds] : units) {
    if (name == unit && number && *number > 0) return Duration(*number * seconds);
  }
  refuse_value(text, "is no time above zero, such as 30s or 500ms");
}

}  // namespace coterie::detail
