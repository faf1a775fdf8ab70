#pragma once

// The type traits and the limit that the codecs of both planes share.

#include <coterie/base/traits.hpp>

#include <cstddef>
#include <string_view>
#include <type_traits>

namespace coterie::detail {

/// Errors are cut to this many bytes, because a kernel may throw any text and a `Report` must still fit a frame.
inline constexpr std::size_t longest_text = 8192;

/// `T` or `const T`, so that one field list serves both reading and writing.
template <class Actual, class T>
concept Is = std::is_same_v<std::remove_const_t<Actual>, T>;

/// GCC and Clang print a value that has no enumerator as a cast, such as `= (Kind)9`.
template <auto Number>
constexpr bool has_enumerator() {
  return std::string_view(__PRETTY_FUNCTION__).find("= (") == std::string_view::npos;
}

/// The number of enumerators of `Enum`, which must count from zero without gaps. A decoder that checks against it
/// needs no edit when an enumerator is added.
template <class Enum, unsigned Known = 0>
constexpr unsigned count_enumerators() {
  if constexpr (has_enumerator<static_cast<Enum>(Known)>()) {
    return count_enumerators<Enum, Known + 1>();
  } else {
    return Known;
  }
}

}  // namespace coterie::detail
