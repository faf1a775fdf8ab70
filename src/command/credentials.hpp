#pragma once

#include <coterie/cluster/tls.hpp>

#include <optional>
#include <string>

#include "cluster/variables.hpp"

namespace coterie::detail {

/// The flags that give a command its credentials. They name files, because anyone can read a secret on a command line.
struct CredentialFlags {
  std::optional<std::string> secret_file;
  TlsOptions tls;

  /// `read_secret` and `read_tls` use the flags, and fall back on the environment.
  std::string read_secret() const { return Variables::of_process().secret(secret_file); }
  TlsOptions read_tls() const { return Variables::of_process().tls(tls); }
};

}  // namespace coterie::detail
