#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <string>

namespace coterie {

/// TLS 1.3 with mutual certificates: see docs/security.md. Give all three PEM files, or none. They are read once.
struct TlsOptions {
  /// This side's certificate, and then any intermediate ones.
  std::string certificate{};
  /// The certificate's private key, which must not be encrypted.
  std::string key{};
  /// The authorities, one of which must have signed the other side's certificate. The system's own authorities are
  /// never trusted.
  std::string authority{};
  /// If given, every other side's certificate must have this name. Otherwise a server's must name the host that was
  /// dialled, and a dialler's may name anything.
  std::string peer_name{};
};

}  // namespace coterie
