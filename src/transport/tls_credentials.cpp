#include "transport/tls_credentials.hpp"

#include <arpa/inet.h>

#include <array>
#include <ctime>
#include <vector>

#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include "base/file.hpp"
#include "base/refuse.hpp"
#include "base/text.hpp"

namespace coterie::detail {
namespace {

using Certificate = OpenSslPtr<X509>;

/// A file's text, as OpenSSL reads it. The text may hold a key, so the destructor wipes it.
class PemFile {
 public:
  explicit PemFile(const std::string& path)
      : text_(read_small_file(path, longest)),
        bio_(BIO_new_mem_buf(text_.data(), static_cast<int>(text_.size())), BIO_free_all) {
    if (!bio_) throw Error(Code::resource_exhausted, take_openssl_reason());
  }
  PemFile(const PemFile&) = delete;
  PemFile& operator=(const PemFile&) = delete;
  ~PemFile() { OPENSSL_cleanse(text_.data(), text_.size()); }

  /// Reads all the file's certificates. Throws unless there is at least one.
  std::vector<Certificate> certificates() {
    std::vector<Certificate> found;
    while (X509* next = PEM_read_bio_X509(bio_.get(), nullptr, refuse_password, this)) {
      found.emplace_back(next, X509_free);
    }
    const bool at_end = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
    const std::string reason = take_openssl_reason();
    if (!at_end) throw Error(Code::invalid_argument, "a certificate in it is damaged: " + reason);
    if (found.empty()) refuse("it holds no certificate in PEM form");
    return found;
  }

  OpenSslPtr<EVP_PKEY> key() {
    OpenSslPtr<EVP_PKEY> key(PEM_read_bio_PrivateKey(bio_.get(), nullptr, refuse_password, this), EVP_PKEY_free);
    ERR_clear_error();
    if (key) return key;
    throw Error(Code::invalid_argument, wants_password_ ? "the key is encrypted, and Coterie asks for no password"
                                                        : "it holds no private key in PEM form");
  }

 private:
  static constexpr std::size_t longest = std::size_t{1} << 20U;

  /// A password callback that always fails. OpenSSL's default callback would prompt on the terminal.
  static int refuse_password(char* /*buffer*/, int /*size*/, int /*writing*/, void* file) {
    static_cast<PemFile*>(file)->wants_password_ = true;
    return -1;
  }

  std::string text_;
  OpenSslPtr<BIO> bio_;
  bool wants_password_ = false;
};

template <class Use>
void with_pem_file(std::string_view role, const std::string& path, Use use) {
  try {
    PemFile file(path);
    use(file);
  } catch (const Error& error) {
    throw in_file(fmt::format("TLS {} {}", role, path), error);
  }
}

void require_openssl(long result) {
  if (result != 1) throw Error(Code::invalid_argument, "OpenSSL refuses it: " + take_openssl_reason());
}

const TlsOptions& checked_tls_options(const TlsOptions& options) {
  std::string missing;
  for (const auto& [role, path] : {std::pair{"certificate", &options.certificate}, std::pair{"key", &options.key},
                                   std::pair{"authority", &options.authority}}) {
    if (path->empty()) missing += fmt::format("{}no {}", missing.empty() ? "" : " and ", role);
    // Refuse PEM text in place of a path, because the error for a missing file would print the text, which may be a
    // key.
    if (path->find("-----BEGIN") != std::string::npos || path->find('\n') != std::string::npos) {
      refuse("the TLS {} must be a file's name, not its contents", role);
    }
  }
  if (!missing.empty()) refuse("TLS needs a certificate, a key and an authority, and was given {}", missing);
  const auto fits = [](char c) { return is_letter(c) || is_digit(c) || c == '.' || c == '-' || c == '_' || c == ':'; };
  if (options.peer_name.starts_with('.') || !std::ranges::all_of(options.peer_name, fits)) {
    refuse("the TLS peer name {} is no host name or IP address", quote(options.peer_name));
  }
  return options;
}

OpenSslPtr<SSL_CTX> make_tls_context() {
  OpenSslPtr<SSL_CTX> owned(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* context = owned.get();
  // AES-128 is the fastest wherever the processor has instructions for it.
  const char* const suites = "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256";
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) != 1 || SSL_CTX_set_ciphersuites(context, suites) != 1 ||
      SSL_CTX_set_num_tickets(context, 0) != 1 || SSL_CTX_set_max_early_data(context, 0) != 1) {
    throw Error(Code::failed_precondition, "OpenSSL cannot provide TLS 1.3: " + take_openssl_reason());
  }
  constexpr int at_least_112_bits = 2;
  SSL_CTX_set_security_level(context, std::max(SSL_CTX_get_security_level(context), at_least_112_bits));
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_CIPHER_SERVER_PREFERENCE);
  SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
  SSL_CTX_set_mode(context, SSL_MODE_NO_AUTO_CHAIN);
  return owned;
}

/// Trusts only `authorities`, in a new store that replaces any that the system's configuration names.
void trust_only(SSL_CTX* context, const std::vector<Certificate>& authorities) {
  const OpenSslPtr<X509_STORE> store(X509_STORE_new(), X509_STORE_free);
  require_openssl(store ? 1 : 0);
  for (const Certificate& authority : authorities) require_openssl(X509_STORE_add_cert(store.get(), authority.get()));
  // PARTIAL_CHAIN lets an intermediate authority be trusted without everything else that its root has signed.
  require_openssl(X509_STORE_set_flags(store.get(), X509_V_FLAG_PARTIAL_CHAIN));
  require_openssl(SSL_CTX_set1_verify_cert_store(context, store.get()));
}

std::string text_of_name(const X509_NAME* name) {
  const OpenSslPtr<BIO> out(BIO_new(BIO_s_mem()), BIO_free_all);
  char* text = nullptr;
  if (!out || X509_NAME_print_ex(out.get(), name, 0, XN_FLAG_RFC2253) < 0) return "''";
  const long length = BIO_get_mem_data(out.get(), &text);
  return quote({text, static_cast<std::size_t>(length)});
}

std::string text_of_time(const ASN1_TIME* time) {
  std::tm parts{};
  std::array<char, 32> text{};
  if (ASN1_TIME_to_tm(time, &parts) != 1) return "an unreadable time";
  return {text.data(), std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M:%S UTC", &parts)};
}

/// The host name or IP address in `name`; empty if `name` is of another kind.
std::string text_of_host(const GENERAL_NAME* name) {
  int type = 0;
  const auto* value = static_cast<const ASN1_STRING*>(GENERAL_NAME_get0_value(name, &type));
  if (type != GEN_DNS && type != GEN_IPADD) return {};
  const std::string_view bytes(reinterpret_cast<const char*>(ASN1_STRING_get0_data(value)),
                               static_cast<std::size_t>(ASN1_STRING_length(value)));
  if (type == GEN_DNS) return std::string(bytes);
  if (bytes.size() != sizeof(in_addr) && bytes.size() != sizeof(in6_addr)) return {};
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(bytes.size() == sizeof(in_addr) ? AF_INET : AF_INET6, bytes.data(), text.data(), text.size());
  return text.data();
}

}  // namespace

Credentials::Credentials(const TlsOptions& options)
    : options_(checked_tls_options(options)), context_(make_tls_context()) {
  with_pem_file("certificate", options.certificate, [&](PemFile& file) {
    const std::vector<Certificate> chain = file.certificates();
    require_openssl(SSL_CTX_use_certificate(context(), chain.front().get()));
    for (const Certificate& issuer : std::span(chain).subspan(1)) {
      require_openssl(SSL_CTX_add1_chain_cert(context(), issuer.get()));
    }
  });
  with_pem_file("key", options.key, [&](PemFile& file) {
    const OpenSslPtr<EVP_PKEY> key = file.key();
    if (X509_check_private_key(&certificate(), key.get()) != 1) {
      ERR_clear_error();
      throw Error(Code::invalid_argument, "it is not the key of the certificate " + options.certificate);
    }
    require_openssl(SSL_CTX_use_PrivateKey(context(), key.get()));
  });
  with_pem_file("authority", options.authority, [&](PemFile& file) { trust_only(context(), file.certificates()); });
}

const X509& Credentials::certificate() const noexcept { return *SSL_CTX_get0_certificate(context()); }

void Credentials::check_dates() const {
  const auto check = [&](const X509& one) {
    const bool early = X509_cmp_current_time(X509_get0_notBefore(&one)) > 0;
    if (!early && X509_cmp_current_time(X509_get0_notAfter(&one)) > 0) return;
    refuse<Code::failed_precondition>("TLS certificate {}: {} {}: it is {}", options_.certificate, subject_of(one),
                                      early ? "is not yet valid" : "has expired", dates_of(one));
  };
  check(certificate());
  STACK_OF(X509)* issuers = nullptr;
  SSL_CTX_get0_chain_certs(context(), static_cast<void*>(&issuers));
  for (int i = 0; i < sk_X509_num(issuers); ++i) check(*sk_X509_value(issuers, i));
}

std::string subject_of(const X509& certificate) { return text_of_name(X509_get_subject_name(&certificate)); }

std::string issuer_of(const X509& certificate) { return text_of_name(X509_get_issuer_name(&certificate)); }

std::string names_of(const X509& certificate) {
  const OpenSslPtr<GENERAL_NAMES> names(
      static_cast<GENERAL_NAMES*>(X509_get_ext_d2i(&certificate, NID_subject_alt_name, nullptr, nullptr)),
      GENERAL_NAMES_free);
  std::string list;
  for (int i = 0; i < sk_GENERAL_NAME_num(names.get()); ++i) {
    const std::string host = text_of_host(sk_GENERAL_NAME_value(names.get(), i));
    if (!host.empty()) list += (list.empty() ? "" : ", ") + host;
  }
  constexpr std::size_t longest = 200;
  return list.empty() ? "no host (it lacks a subjectAltName)" : printable(list, longest);
}

std::string dates_of(const X509& certificate) {
  return fmt::format("valid from {} to {}", text_of_time(X509_get0_notBefore(&certificate)),
                     text_of_time(X509_get0_notAfter(&certificate)));
}

std::string take_openssl_reason() {
  const char* const reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "OpenSSL gives no reason";
}

}  // namespace coterie::detail
