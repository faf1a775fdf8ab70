#include "command/credentials.hpp"

#include "cluster/variables.hpp"

namespace coterie::detail {

std::string CredentialFlags::read_secret() const { return Variables::of_process().secret(secret_file); }

TlsOptions CredentialFlags::read_tls() const { return Variables::of_process().tls(tls); }

void add_credential_options(CredentialFlags& flags, const AddOption& add) {
  const auto into = [](std::string& field) {
    return [&field](const std::string& text) {
      // Refuse an empty value, so that an unset variable in a script cannot turn TLS off.
      if (text.empty()) throw Error(Code::invalid_argument, "it is empty");
      field = text;
    };
  };
  add("--secret-file", "FILE", "Holds the cluster's shared secret (default: COTERIE_SECRET_FILE or COTERIE_SECRET)",
      [&flags](const std::string& text) { flags.secret_file = text; });
  add("--tls-certificate", "FILE", "Use TLS, with this PEM certificate (default: COTERIE_TLS_CERTIFICATE)",
      into(flags.tls.certificate));
  add("--tls-key", "FILE", "Its private key, not encrypted (default: COTERIE_TLS_KEY)", into(flags.tls.key));
  add("--tls-authority", "FILE", "The authorities whose certificates are accepted (default: COTERIE_TLS_AUTHORITY)",
      into(flags.tls.authority));
  add("--tls-peer-name", "NAME",
      "What all others' certificates must name, in place of their hosts (default: COTERIE_TLS_PEER_NAME)",
      into(flags.tls.peer_name));
}

}  // namespace coterie::detail
