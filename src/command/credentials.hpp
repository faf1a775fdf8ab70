#pragma once

#include <coterie/cluster/tls.hpp>

#include <functional>
#include <optional>
#include <string>

namespace coterie::detail {

/// The flags that give a command its credentials. They name files, because anyone can read a secret on a command line.
struct CredentialFlags {
  std::optional<std::string> secret_file;
  TlsOptions tls;

  /// `read_secret` and `read_tls` use the flags, and fall back on the environment.
  std::string read_secret() const;
  TlsOptions read_tls() const;
};

/// Adds an option with one value to a command.
using AddOption = std::function<void(const std::string& name, const std::string& value, const std::string& help,
                                     std::function<void(const std::string&)> take)>;

void add_credential_options(CredentialFlags& flags, const AddOption& add);

}  // namespace coterie::detail
