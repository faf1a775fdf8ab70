#pragma once

#include <coterie/base/error.hpp>
#include <coterie/cluster/tls.hpp>

#include <memory>
#include <string>

#include <openssl/types.h>

namespace coterie::detail {

template <class T>
using OpenSslPtr = std::unique_ptr<T, void (*)(T*)>;

/// A certificate, its key and the authorities that it trusts, read once. Any thread may start connections from it.
class Credentials {
 public:
  /// Throws an error that names the file and what is wrong with it. Never asks for a password.
  explicit Credentials(const TlsOptions& options);

  /// Throws `failed_precondition` if the certificate, or an intermediate one in its file, has expired or is not yet
  /// valid.
  void check_dates() const;

  SSL_CTX* context() const noexcept { return context_.get(); }
  const X509& certificate() const noexcept;
  const std::string& peer_name() const noexcept { return options_.peer_name; }

 private:
  const TlsOptions options_;
  const OpenSslPtr<SSL_CTX> context_;
};

// Descriptions of a certificate for error messages. They are printable, whatever the certificate holds.

std::string subject_of(const X509& certificate);
std::string issuer_of(const X509& certificate);
/// The host names and addresses that `certificate` is for.
std::string names_of(const X509& certificate);
/// The certificate's dates, as `valid from ... to ...`.
std::string dates_of(const X509& certificate);
/// Why OpenSSL's last call on this thread failed. Also empties the thread's error queue, which the host may use too.
std::string take_openssl_reason();

}  // namespace coterie::detail
