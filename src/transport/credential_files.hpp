#pragma once

#include <coterie/base/log.hpp>

#include <memory>
#include <mutex>
#include <string>

#include "transport/tls_credentials.hpp"

namespace coterie::detail {

/// The `Credentials` in three files, which may be replaced at any time. Thread-safe.
class CredentialFiles {
 public:
  /// Throws as `Credentials` does.
  CredentialFiles(TlsOptions options, LogSink log);

  /// Reads the files again if one has changed. While they are unusable, as between the replacement of a certificate and
  /// that of its key, it gives the last good credentials and logs why.
  std::shared_ptr<const Credentials> current();

 private:
  std::string stamp() const;

  const TlsOptions options_;
  const LogSink log_;
  std::mutex mutex_;
  /// The files' `stamp` just before they were last read with success, and when they last failed.
  std::string good_stamp_;
  std::string bad_stamp_;
  std::shared_ptr<const Credentials> credentials_;
};

}  // namespace coterie::detail
