#pragma once

#include <coterie/base/error.hpp>

#include <fmt/format.h>

namespace coterie::detail {

/// Throws an `Error` with the code `Why` and a formatted message.
template <Code Why = Code::invalid_argument, class... Args>
[[noreturn]] void refuse(fmt::format_string<const Args&...> format, const Args&... arguments) {
  throw Error(Why, fmt::format(format, arguments...));
}

}  // namespace coterie::detail
