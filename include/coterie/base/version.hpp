#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <string_view>

namespace coterie {

/// The library's release, as `major.minor.patch`.
std::string_view version() noexcept;

}  // namespace coterie
