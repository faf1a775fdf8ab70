#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <cstdint>
#include <string_view>

namespace coterie {

/// The path that a link's bytes take.
enum class Transport : std::uint8_t {
  automatic,      ///< Shared memory if the two ends turn out to be on one host, and otherwise TCP.
  tcp,            ///< Always TCP.
  shared_memory,  ///< Always shared memory: a link that cannot have it fails, saying why.
};

/// `auto`, `tcp` or `shm`.
std::string_view to_string(Transport transport) noexcept;
/// Reads `auto`, `tcp` or `shm`. Throws `invalid_argument` for anything else.
Transport parse_transport(std::string_view text);

}  // namespace coterie
