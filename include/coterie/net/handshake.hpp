#pragma once

#include <coterie/net/transport.hpp>

#include <cstdint>
#include <memory>
#include <string>

namespace coterie::detail {

/// Raised only for a change that growing the schemas cannot make.
inline constexpr std::uint16_t protocol_version = 1;

enum class Side : std::uint8_t { dialler, acceptor };

/// Checks the peer's protocol version and, if there is a secret, that both sides know it. Its messages have fixed
/// sizes, and it ends before any byte reaches Cap'n Proto. The secret itself is never sent, and fresh challenges make a
/// recording useless. Throws `unauthenticated`, `failed_precondition` for another version, or else `unavailable`.
Async<std::unique_ptr<Stream>> shake_hands(std::unique_ptr<Stream> stream, Side side, std::string secret);

}  // namespace coterie::detail
