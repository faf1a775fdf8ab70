#pragma once

#include <string_view>

namespace coterie {

/// The library's release, as `major.minor.patch`.
std::string_view version() noexcept;

}  // namespace coterie
