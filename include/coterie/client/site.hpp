#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>

namespace coterie::detail {

/// The line that issues an op, for its error. The default is none, for the library's own ops.
struct CallSite {
  /// As a default argument, the caller's line.
  static constexpr CallSite here(const char* file = __builtin_FILE(), std::uint32_t line = __builtin_LINE()) noexcept {
    return {file, line, false};
  }
  /// For a function that has no parameter to learn its caller's line by. The error names the last line known before it.
  static constexpr CallSite unknown() noexcept { return {nullptr, 0, true}; }

  const char* file = nullptr;
  std::uint32_t line = 0;
  bool after = false;
};

/// An op's name as a parameter, which takes whatever a `std::string_view` does, and notes the caller's line.
struct OpName {
  template <class Text>
    requires std::is_convertible_v<Text, std::string_view>
  constexpr OpName(Text&& name, CallSite caller = CallSite::here()) : text(std::forward<Text>(name)), site(caller) {}
  template <std::integral Size>
  constexpr OpName(const char* name, Size size, CallSite caller = CallSite::here())
      : text(name, static_cast<std::size_t>(size)), site(caller) {}

  std::string_view text;
  CallSite site;
};

}  // namespace coterie::detail
