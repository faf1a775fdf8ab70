#include "transport/tls_engine.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <cstring>
#include <new>

#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include "base/text.hpp"

namespace coterie::detail {
namespace {

[[noreturn]] void cannot_start_tls() { throw Error(Code::internal, "cannot start TLS: " + take_openssl_reason()); }

bool is_ip_address(const std::string& host) {
  in6_addr bytes{};
  return inet_pton(AF_INET, host.c_str(), &bytes) == 1 || inet_pton(AF_INET6, host.c_str(), &bytes) == 1;
}

}  // namespace

TlsEngine::TlsEngine(std::shared_ptr<const Credentials> credentials, const std::optional<std::string>& dialled_host)
    : credentials_(std::move(credentials)), ssl_(SSL_new(credentials_->context()), SSL_free) {
  BIO* const bio = ssl_ ? BIO_new(method()) : nullptr;
  if (bio == nullptr) cannot_start_tls();
  BIO_set_data(bio, this);
  SSL_set_bio(ssl_.get(), bio, bio);
  SSL_set_app_data(ssl_.get(), this);
  SSL_set_info_callback(ssl_.get(), on_alert);
  SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, verify_callback);
  (dialled_host ? SSL_set_connect_state : SSL_set_accept_state)(ssl_.get());
  if (!credentials_->peer_name().empty()) {
    expect_name(credentials_->peer_name());
  } else if (dialled_host) {
    expect_name(*dialled_host);
  }
}

void TlsEngine::expect_name(std::string name) {
  // Certificates have neither an IPv6 address's zone nor a host name's last dot.
  name_ = std::move(name);
  name_.resize(std::min(name_.size(), name_.find('%')));
  if (name_.ends_with('.')) name_.pop_back();
  // To OpenSSL, an empty name would match any name, and a leading dot any name in that domain.
  if (name_.empty() || name_.starts_with('.')) {
    throw Error(Code::invalid_argument, fmt::format("no certificate can be for the host {}", quote(name_)));
  }
  X509_VERIFY_PARAM* const rules = SSL_get0_param(ssl_.get());
  X509_VERIFY_PARAM_set_hostflags(rules, X509_CHECK_FLAG_NEVER_CHECK_SUBJECT | X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
  const int set = is_ip_address(name_) ? X509_VERIFY_PARAM_set1_ip_asc(rules, name_.c_str())
                                       : X509_VERIFY_PARAM_set1_host(rules, name_.data(), name_.size());
  if (set != 1) cannot_start_tls();
}

const BIO_METHOD* TlsEngine::method() {
  // The table is never freed, because a connection may outlive the destructors of statics.
  static const BIO_METHOD* const table = [] {
    BIO_METHOD* const made = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "coterie");
    if (made == nullptr) cannot_start_tls();
    BIO_meth_set_read_ex(made, bio_read);
    BIO_meth_set_write_ex(made, bio_write);
    BIO_meth_set_ctrl(made, [](BIO*, int request, long, void*) { return request == BIO_CTRL_FLUSH ? 1L : 0L; });
    return made;
  }();
  return table;
}

int TlsEngine::bio_read(BIO* bio, char* into, std::size_t size, std::size_t* given) {
  TlsEngine& self = *static_cast<TlsEngine*>(BIO_get_data(bio));
  BIO_clear_retry_flags(bio);
  *given = std::min(size, self.unread_.size());
  if (self.unread_.empty()) {
    self.needs_input_ = true;
    BIO_set_retry_read(bio);
    return 0;
  }
  std::memcpy(into, self.unread_.data(), *given);
  self.unread_ = self.unread_.subspan(*given);
  return 1;
}

int TlsEngine::bio_write(BIO* bio, const char* bytes, std::size_t size, std::size_t* taken) try {
  TlsEngine& self = *static_cast<TlsEngine*>(BIO_get_data(bio));
  BIO_clear_retry_flags(bio);
  if (self.output_.size() < self.output_end_ + size) self.output_.resize(self.output_end_ + size);
  std::memcpy(self.output_.data() + self.output_end_, bytes, size);
  self.output_end_ += size;
  *taken = size;
  return 1;
} catch (const std::bad_alloc&) {
  return 0;
}

void TlsEngine::sent(std::size_t bytes) noexcept {
  sent_ += bytes;
  if (sent_ == output_end_) sent_ = output_end_ = 0;
}

bool TlsEngine::input_left() const noexcept { return !unread_.empty() || SSL_pending(ssl_.get()) > 0; }

bool TlsEngine::handshake() {
  needs_input_ = false;
  if (SSL_do_handshake(ssl_.get()) == 1) return true;
  record_failure();
  if (input_ended_ && !failure_) failure_ = Error(Code::unavailable, "the connection ended during the handshake");
  return false;
}

TlsEngine::ChannelBinding TlsEngine::channel_binding(std::span<const std::byte> context) const {
  constexpr std::string_view label = "EXPORTER-coterie-link";
  ChannelBinding binding{};
  if (SSL_export_keying_material(ssl_.get(), binding.data(), binding.size(), label.data(), label.size(),
                                 reinterpret_cast<const unsigned char*>(context.data()), context.size(), 1) != 1) {
    cannot_start_tls();
  }
  return binding;
}

std::size_t TlsEngine::encrypt(std::span<const std::byte> bytes) {
  if (failure_) return 0;
  needs_input_ = false;
  const bool rekey = ++records_ % records_per_key == 0;
  std::size_t taken = 0;
  if ((!rekey || SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1) &&
      SSL_write_ex(ssl_.get(), bytes.data(), std::min(bytes.size(), longest_record), &taken) == 1) {
    return taken;
  }
  failure_ = Error(Code::unavailable, "TLS cannot encrypt: " + take_openssl_reason());
  return 0;
}

std::size_t TlsEngine::decrypt(std::span<std::byte> into) {
  std::size_t filled = 0;
  while (filled < into.size() && !failure_ && !input_ended_ && input_left()) {
    needs_input_ = false;
    std::size_t more = 0;
    if (SSL_read_ex(ssl_.get(), &into[filled], into.size() - filled, &more) != 1) {
      record_failure();
      break;
    }
    filled += more;
  }
  return filled;
}

void TlsEngine::end_output() {
  if (!failure_ && SSL_shutdown(ssl_.get()) < 0) ERR_clear_error();
}

// Avoids `SSL_get_error`, which would need the thread's error queue emptied before every record.
void TlsEngine::record_failure() {
  if (needs_input_ || input_ended_) return;
  const bool anonymous = ERR_GET_REASON(ERR_peek_last_error()) == SSL_R_PEER_DID_NOT_RETURN_A_CERTIFICATE;
  std::string cause = "TLS failed: " + take_openssl_reason();
  if (anonymous) cause = "the peer sent no certificate";
  if (alert_) cause = explain_alert();
  failure_ = Error(Code::unauthenticated, refusal_.empty() ? cause : refusal_);
}

void TlsEngine::on_alert(const SSL* ssl, int event, int alert) {
  if (event != SSL_CB_READ_ALERT) return;
  TlsEngine& self = *static_cast<TlsEngine*>(SSL_get_app_data(ssl));
  const auto description = static_cast<std::uint8_t>(alert);  // the higher byte is the alert's level
  if (description == SSL_AD_CLOSE_NOTIFY) {
    self.input_ended_ = true;
  } else {
    self.alert_ = description;
  }
}

int TlsEngine::verify_callback(int passed, X509_STORE_CTX* check) try {
  if (passed == 1) return 1;
  const auto* ssl = static_cast<const SSL*>(X509_STORE_CTX_get_ex_data(check, SSL_get_ex_data_X509_STORE_CTX_idx()));
  TlsEngine& self = *static_cast<TlsEngine*>(SSL_get_app_data(ssl));
  const X509* culprit = X509_STORE_CTX_get_current_cert(check);
  if (culprit == nullptr) culprit = X509_STORE_CTX_get0_cert(check);
  X509_STORE_CTX_set_error(check, self.record_refusal(X509_STORE_CTX_get_error(check), *culprit));
  return 0;
} catch (const std::bad_alloc&) {
  return 0;
}

/// Records in `refusal_` why the peer's certificate is refused, and returns the fault from which OpenSSL picks its
/// alert. By default OpenSSL sends `bad_certificate` for many faults, which the peer could not tell apart, so that
/// alert is kept for a wrong name.
int TlsEngine::record_refusal(int fault, const X509& certificate) {
  const auto because = [&](const std::string& why, int reported) {
    refusal_ = fmt::format("the peer's certificate {} {}", subject_of(certificate), why);
    return reported;
  };
  switch (fault) {
    case X509_V_ERR_CERT_HAS_EXPIRED:
      return because("has expired: it is " + dates_of(certificate), fault);
    case X509_V_ERR_CERT_NOT_YET_VALID:
      return because("is not yet valid: it is " + dates_of(certificate), X509_V_ERR_CERT_HAS_EXPIRED);
    case X509_V_ERR_HOSTNAME_MISMATCH:
    case X509_V_ERR_IP_ADDRESS_MISMATCH:
      return because(fmt::format("has the wrong name: it is for {}, not {}", names_of(certificate), name_), fault);
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT:
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY:
    case X509_V_ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE:
    case X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT:
    case X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN:
    case X509_V_ERR_CERT_SIGNATURE_FAILURE:
      return because("is from an authority that this side does not trust, " + issuer_of(certificate),
                     X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT);
    case X509_V_ERR_INVALID_PURPOSE:
      return because(SSL_is_server(ssl_.get()) == 1 ? "is not for dialling: its key usage must allow clientAuth"
                                                    : "is not for listening: its key usage must allow serverAuth",
                     fault);
    default:
      return because(fmt::format("is refused: {}", X509_verify_cert_error_string(fault)), X509_V_ERR_INVALID_EXTENSION);
  }
}

std::string TlsEngine::explain_alert() const {
  const X509& own = credentials_->certificate();
  const auto refused = [&](const std::string& why) {
    return fmt::format("the peer refused this side's certificate {}{}", subject_of(own), why);
  };
  switch (*alert_) {
    case SSL_AD_CERTIFICATE_EXPIRED:
      return refused(": by the peer's clock it, or its authority, has expired or is not yet valid; it is " +
                     dates_of(own));
    case SSL_AD_BAD_CERTIFICATE:
      return refused(" as having the wrong name: it is for " + names_of(own));
    case SSL_AD_UNKNOWN_CA:
      return refused(" as from an authority that it does not trust, " + issuer_of(own));
    case SSL_AD_UNSUPPORTED_CERTIFICATE:
      return refused(SSL_is_server(ssl_.get()) == 1 ? ": its key usage must allow serverAuth"
                                                    : ": its key usage must allow clientAuth");
    case SSL_AD_CERTIFICATE_UNKNOWN:
      return refused(", for a reason that only the peer reports");
    default:
      return fmt::format("the peer ended TLS with the alert '{}'", SSL_alert_desc_string_long(*alert_));
  }
}

}  // namespace coterie::detail
