#pragma once

#include <coterie/cluster/tls.hpp>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>

#include <openssl/pem.h>
#include <openssl/x509v3.h>

namespace bench {

/// What a certificate says.
struct CertificateTerms {
  std::string subject = "task";
  /// Its subjectAltName, if it has one.
  std::string hosts = "IP:127.0.0.1";
  /// From now.
  std::chrono::hours from{-24};
  std::chrono::hours until{24 * 30};
  std::string usage = "serverAuth,clientAuth";
};

/// A certificate authority for one run of a benchmark or a test. Its files are in a temporary folder, which goes with
/// it, and its own key is only in memory.
class Authority {
 public:
  /// With a `parent`, this is an intermediate authority, and what it issues comes with its own certificate.
  explicit Authority(const std::string& name = "a throwaway authority", const Authority* parent = nullptr)
      : intermediate_(parent != nullptr) {
    certificate_ = draft({.subject = name}, *key_);
    extend(*certificate_, NID_basic_constraints, "critical,CA:TRUE");
    (intermediate_ ? parent : this)->sign(*certificate_);
    insist(PEM_write_bio_X509(create(file()).get(), certificate_.get()) == 1);
  }

  /// Of its own certificate.
  std::string file() const { return folder_.path + "/authority.pem"; }

  /// A new key and its certificate, for a task that trusts this authority.
  coterie::TlsOptions issue(const CertificateTerms& terms = {}) {
    const Owned<EVP_PKEY> key = new_key();
    const Owned<X509> certificate = draft(terms, *key);
    if (!terms.hosts.empty()) extend(*certificate, NID_subject_alt_name, terms.hosts);
    extend(*certificate, NID_ext_key_usage, terms.usage);
    sign(*certificate);

    const std::string stem = folder_.path + "/" + std::to_string(serial_);
    coterie::TlsOptions files{.certificate = stem + ".pem", .key = stem + ".key", .authority = file()};
    const Owned<BIO> chain = create(files.certificate);
    insist(PEM_write_bio_X509(chain.get(), certificate.get()) == 1);
    if (intermediate_) insist(PEM_write_bio_X509(chain.get(), certificate_.get()) == 1);
    insist(PEM_write_bio_PrivateKey(create(files.key).get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr) == 1);
    return files;
  }

 private:
  template <class T>
  using Owned = std::unique_ptr<T, void (*)(T*)>;

  struct Folder {
    Folder() { insist(mkdtemp(path.data()) != nullptr); }
    Folder(const Folder&) = delete;
    Folder& operator=(const Folder&) = delete;
    ~Folder() {
      std::error_code ignored;
      std::filesystem::remove_all(path, ignored);
    }

    std::string path = std::filesystem::temp_directory_path() / "coterie-tls-XXXXXX";
  };

  static void insist(bool done) {
    if (!done) throw std::runtime_error("cannot make certificates in the temporary directory");
  }

  template <class T>
  static Owned<T> own(T* made, void (*release)(T*)) {
    insist(made != nullptr);
    return {made, release};
  }

  static Owned<BIO> create(const std::string& path) { return own(BIO_new_file(path.c_str(), "we"), BIO_free_all); }
  static Owned<EVP_PKEY> new_key() { return own(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free); }

  static void extend(X509& certificate, int kind, const std::string& value) {
    const auto extension = own(X509V3_EXT_conf_nid(nullptr, nullptr, kind, value.c_str()), X509_EXTENSION_free);
    insist(X509_add_ext(&certificate, extension.get(), -1) == 1);
  }

  Owned<X509> draft(const CertificateTerms& terms, EVP_PKEY& key) {
    Owned<X509> made = own(X509_new(), X509_free);
    const auto subject = own(X509_NAME_new(), X509_NAME_free);
    const auto* const name = reinterpret_cast<const unsigned char*>(terms.subject.c_str());
    insist(X509_NAME_add_entry_by_txt(subject.get(), "CN", MBSTRING_UTF8, name, -1, -1, 0) == 1 &&
           X509_set_subject_name(made.get(), subject.get()) == 1 && X509_set_version(made.get(), X509_VERSION_3) == 1 &&
           ASN1_INTEGER_set(X509_get_serialNumber(made.get()), ++serial_) == 1 &&
           X509_gmtime_adj(X509_getm_notBefore(made.get()), std::chrono::seconds(terms.from).count()) != nullptr &&
           X509_gmtime_adj(X509_getm_notAfter(made.get()), std::chrono::seconds(terms.until).count()) != nullptr &&
           X509_set_pubkey(made.get(), &key) == 1);
    return made;
  }

  void sign(X509& certificate) const {
    insist(X509_set_issuer_name(&certificate, X509_get_subject_name(certificate_.get())) == 1 &&
           X509_sign(&certificate, key_.get(), EVP_sha256()) > 0);
  }

  const Folder folder_;
  const bool intermediate_;
  const Owned<EVP_PKEY> key_ = new_key();
  Owned<X509> certificate_{nullptr, X509_free};
  long serial_ = 0;
};

}  // namespace bench
