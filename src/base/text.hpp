#pragma once

// What the parsers of names, specs and file headers share. ASCII only: none of it depends on the locale.

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace coterie::detail {

constexpr bool is_digit(char c) noexcept { return c >= '0' && c <= '9'; }
constexpr bool is_letter(char c) noexcept { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
constexpr bool is_digits(std::string_view text) noexcept {
  return !text.empty() && std::all_of(text.begin(), text.end(), is_digit);
}

inline std::string lower_case(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

inline std::string upper_case(std::string text) {
  for (char& c : text) c = c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
  return text;
}

constexpr std::string_view trim(std::string_view text) noexcept {
  constexpr std::string_view spaces = " \t\r\n";
  const std::size_t first = text.find_first_not_of(spaces);
  if (first == std::string_view::npos) return text.substr(text.size());
  return text.substr(first, text.find_last_not_of(spaces) - first + 1);
}

/// The value of decimal digits with no sign; nothing if `text` is anything else, or too large for a `T`.
template <class T>
std::optional<T> parse_digits(std::string_view text) noexcept {
  T value{};
  if (!is_digits(text) || std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc{}) return {};
  return value;
}

/// Appends `c` as `\xNN`.
inline void append_escaped(std::string& out, char c) {
  constexpr std::string_view hex = "0123456789abcdef";
  const unsigned byte = static_cast<unsigned char>(c);
  out += {'\\', 'x', hex[byte >> 4U], hex[byte & 0xfU]};
}

/// Untrusted text as part of a message: cut short, and with what is not printable ASCII spelt out.
inline std::string printable(std::string_view text, std::size_t most = 100) {
  std::string out;
  for (const char c : text.substr(0, most)) {
    if (c >= ' ' && c <= '~') {
      out += c;
    } else {
      append_escaped(out, c);
    }
  }
  return text.size() > most ? out + "..." : out;
}

inline std::string quote(std::string_view text) { return "'" + printable(text) + "'"; }

}  // namespace coterie::detail
