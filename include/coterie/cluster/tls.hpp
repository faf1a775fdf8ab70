#pragma once

#include <string>

namespace coterie {

/// The PEM files for TLS 1.3 with mutual certificates. Give all three, or none.
struct TlsOptions {
  /// This side's certificate, and then any intermediate ones.
  std::string certificate{};
  /// Its private key.
  std::string key{};
  /// The private CA that must have signed the other side's.
  std::string authority{};
};

}  // namespace coterie
