#pragma once

#include <coterie/base/clock.hpp>
#include <coterie/base/error.hpp>
#include <coterie/cluster/tls.hpp>
#include <coterie/cluster/transport.hpp>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace coterie::detail {

/// Environment variables, behind a look-up so that tests need no `setenv`. Every error begins with a variable's name.
class Variables {
 public:
  using Lookup = std::function<std::optional<std::string>(const std::string& name)>;

  using Ancestors = std::function<std::vector<Variables>()>;

  explicit Variables(Lookup lookup, Ancestors ancestors = {})
      : lookup_(std::move(lookup)), ancestors_(std::move(ancestors)) {}
  static Variables of_process();

  /// The variables with which the parent process was started, and its parent, and so on as far as they can be read.
  std::vector<Variables> ancestors() const { return ancestors_ ? ancestors_() : std::vector<Variables>(); }

  /// Whether the variable is set. In this class a variable that is blank counts as not set.
  bool has(const std::string& name) const;
  /// The variable's value, trimmed. Throws `failed_precondition` if the variable is not set.
  std::string text(const std::string& name) const;
  /// Throws `invalid_argument` unless the variable is a whole number from `least` to `most`.
  std::int64_t number(const std::string& name, std::int64_t least, std::int64_t most) const;

  /// Returns `read(text(name))`, and puts the variable's name before the text of any error that `read` throws.
  template <class Read>
  auto parse(const std::string& name, Read read) const {
    const std::string value = text(name);
    try {
      return read(value);
    } catch (const Error& error) {
      if (error.message().starts_with(name)) throw;
      throw Error(error.code(), name + ": " + error.what());
    }
  }

  /// The shared secret: what `file` holds, else the file `COTERIE_SECRET_FILE`, else `COTERIE_SECRET`, without line
  /// breaks at its end; empty if there is none. A secret that is given but empty is refused, since it would turn
  /// authentication off.
  std::string secret(const std::optional<std::string>& file = {}) const;
  /// `given`, with its empty fields taken from `COTERIE_TLS_CERTIFICATE` and the other `COTERIE_TLS_` variables. A
  /// variable that is set but blank is refused.
  TlsOptions tls(TlsOptions given = {}) const;
  /// Reads `COTERIE_INSECURE`.
  bool insecure() const;
  /// Whether the variables let a server listen beyond loopback: they give a secret, TLS or `COTERIE_INSECURE`.
  bool guarded() const;
  /// Reads `COTERIE_TRANSPORT`.
  Transport transport() const;
  /// Reads `COTERIE_CONNECT_TIMEOUT`.
  std::optional<Duration> connect_timeout() const;

 private:
  Lookup lookup_;
  Ancestors ancestors_;
};

}  // namespace coterie::detail
