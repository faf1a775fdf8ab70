#pragma once

// Text functions for the parsers of names, specs and file headers. ASCII only: none of it depends on the locale.

#include <algorithm>
#include <array>
#include <bit>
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

/// Makes untrusted text fit for a message: cuts it at `most` bytes, and escapes whatever is not printable ASCII.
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

/// The length of the character that `text` begins with, if it is valid UTF-8 that shows as itself: no control
/// character, line separator or change of direction. Otherwise zero.
inline std::size_t plain_character(std::string_view text) noexcept {
  const unsigned first = static_cast<unsigned char>(text.front());
  if (first < 0x80) return first >= 0x20 && first != 0x7f ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(static_cast<unsigned char>(first)));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  unsigned code = first & (0x7fU >> length);
  for (const char c : text.substr(1, length - 1)) {
    if ((static_cast<unsigned char>(c) & 0xc0U) != 0x80) return 0;
    code = (code << 6U) | (static_cast<unsigned char>(c) & 0x3fU);
  }
  constexpr std::array<unsigned, 5> least{0, 0, 0xa0, 0x800, 0x10000};
  const bool changes_layout = code == 0x61c || code == 0x200e || code == 0x200f || (code >= 0x2028 && code <= 0x202e) ||
                              (code >= 0x2066 && code <= 0x2069);
  return code < least[length] || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff) || changes_layout ? 0 : length;
}

/// Makes a user's name safe for a terminal, a log or a label, by escaping each byte that is not in a `plain_character`.
inline std::string plain_text(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const std::size_t length = plain_character(text);
    if (length == 0) append_escaped(out, text.front());
    out += text.substr(0, length);
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return out;
}

/// `plain_text`, as a JSON string with its quotes.
inline std::string json_string(std::string_view text) {
  std::string out = "\"";
  for (const char c : plain_text(text)) {
    if (c == '"' || c == '\\') out += '\\';
    out += c;
  }
  return out + '"';
}

}  // namespace coterie::detail
