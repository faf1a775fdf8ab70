#pragma once

#include <coterie/base/log.hpp>
#include <coterie/cluster/tls.hpp>
#include <coterie/cluster/transport.hpp>

#include <cstdint>
#include <memory>
#include <string>

#include "transport/transport.hpp"

namespace coterie::detail {

/// Raise it for any change to the frames or the data messages, and for a change to the schema other than appending.
inline constexpr std::uint16_t protocol_version = 2;

class CredentialFiles;

/// One end's settings for its links.
struct LinkOptions {
  std::string secret{};
  Transport transport = Transport::automatic;
  /// Null without TLS.
  std::shared_ptr<CredentialFiles> tls{};
  /// For a dialler: the host that it dialled.
  std::string host{};
};

/// Reads and checks the TLS files, if there are any. An error names the file and the cause.
LinkOptions link_options(std::string secret, Transport transport, const TlsOptions& tls, LogSink log = {});

/// For `Listener::turn_away`.
std::span<const std::byte> hello_without_descriptors() noexcept;

/// The name of a context in logs and status. It is a hash, because anyone who knows the id can attach to the context.
std::uint64_t alias_of(std::uint64_t context);

/// Checks the peer's protocol version, its certificate if TLS is on, and that it knows the secret if there is one. The
/// secret is never sent, and random challenges prevent replay. Throws `unauthenticated`, `failed_precondition` for
/// another version, or else `unavailable`.
///
/// Returns a stream in shared memory if both sides can set one up. If one side requires that and it fails, throws
/// `failed_precondition`.
Async<std::unique_ptr<Stream>> shake_hands(std::unique_ptr<Stream> stream, Side side, LinkOptions options);

}  // namespace coterie::detail
