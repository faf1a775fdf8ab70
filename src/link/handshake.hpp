#pragma once

#include <coterie/cluster/tls.hpp>
#include <coterie/cluster/transport.hpp>

#include <cstdint>
#include <memory>
#include <string>

#include "transport/transport.hpp"

namespace coterie::detail {

/// Raised only for a change that growing the schemas cannot make.
inline constexpr std::uint16_t protocol_version = 1;

class Credentials;

/// What one end asks of its links.
struct LinkOptions {
  std::string secret{};
  Transport transport = Transport::automatic;
  /// Null without TLS.
  std::shared_ptr<const Credentials> tls{};
  /// For a dialler: the host that it dialled.
  std::string host{};
};

/// Reads and checks the TLS files, if there are any. An error names the file and the cause.
LinkOptions link_options(std::string secret, Transport transport, const TlsOptions& tls);

/// What logs and status call a context. Whoever knows the id itself can attach to its sessions, and this does not tell
/// it.
std::uint64_t alias_of(std::uint64_t context);

/// Checks the peer's protocol version, with TLS its certificate, and with a secret that both sides know it. It ends
/// before any byte reaches Cap'n Proto. The secret itself is never sent, and fresh challenges make a recording useless.
/// Throws `unauthenticated`, `failed_precondition` for another version, or else `unavailable`.
///
/// Then the two try shared memory, and if that works the stream that is returned is in it. One that must be, and
/// cannot, throws `failed_precondition`.
Async<std::unique_ptr<Stream>> shake_hands(std::unique_ptr<Stream> stream, Side side, LinkOptions options);

}  // namespace coterie::detail
