#pragma once

#include <coterie/base/error.hpp>
#include <coterie/cluster/tls.hpp>
#include <coterie/cluster/transport.hpp>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace coterie::detail {

/// Environment variables, behind a look-up so that tests need no `setenv`. Every error begins with a variable's name.
class Variables {
 public:
  using Lookup = std::function<std::optional<std::string>(const std::string& name)>;

  explicit Variables(Lookup lookup) : lookup_(std::move(lookup)) {}
  static Variables of_process();

  /// Here and below, a variable that is blank counts as not set.
  bool has(const std::string& name) const;
  /// Without spaces round it. Throws `failed_precondition` if it is not set.
  std::string text(const std::string& name) const;
  /// Throws `invalid_argument` unless it is a whole number from `least` to `most`.
  std::int64_t number(const std::string& name, std::int64_t least, std::int64_t most) const;

  /// `read(text(name))`, with the variable's name put before what that throws.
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

  /// What `file` holds, else the file `COTERIE_SECRET_FILE`, else `COTERIE_SECRET`, without line breaks at its end;
  /// empty if there is none. One that is given but empty is refused, since it would turn authentication off.
  std::string secret(const std::optional<std::string>& file = {}) const;
  /// `given`, with its empty fields taken from `COTERIE_TLS_CERTIFICATE` and its like. A blank one is refused too.
  TlsOptions tls(TlsOptions given = {}) const;
  /// `COTERIE_INSECURE`.
  bool insecure() const;
  /// Whether they let a server listen beyond loopback.
  bool guarded() const;
  /// `COTERIE_TRANSPORT`.
  Transport transport() const;

 private:
  Lookup lookup_;
};

}  // namespace coterie::detail
