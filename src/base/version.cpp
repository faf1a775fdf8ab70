#include <coterie/base/version.hpp>

namespace coterie {

std::string_view version() noexcept { return COTERIE_VERSION; }

}  // namespace coterie
