#pragma once

#include <coterie/base/error.hpp>

#include <cstdint>
#include <string>
#include <string_view>

namespace coterie::detail {

/// Where a server listens, as written: nothing here resolves a name.
struct Address {
  std::string host;  // a name, an IPv4 address, or an IPv6 address without its brackets
  std::uint16_t port = 0;

  /// Reads `HOST:PORT` or `[IPV6]:PORT`, with any spaces round it. Port 0 is allowed. Throws `invalid_argument`.
  static Address parse(std::string_view text);

  /// The form that `parse` reads.
  std::string str() const;
  /// A form that is equal for all spellings of one address: names in lower case, IPv6 addresses in their shortest form.
  std::string canonical() const;

  /// Whether the host is `0.0.0.0` or `::`.
  bool is_wildcard() const noexcept { return host == "0.0.0.0" || host == "::"; }
  /// Whether the host is an IP address, and no name.
  bool is_numeric() const noexcept {
    return host.find(':') != std::string::npos || host.find_first_not_of("0123456789.") == std::string::npos;
  }
  /// Whether the host is spelt like a loopback address. No name is resolved.
  bool is_loopback() const noexcept {
    return host == "localhost" || host == "::1" ||
           (host.starts_with("127.") && host.find_first_not_of("0123456789.") == std::string::npos);
  }
  /// This address as reported by the task at `reporter`, made usable here. A wildcard host, or a loopback host that
  /// another machine reports, is replaced by the host of `reporter`.
  Address seen_through(const Address& reporter) const {
    return is_wildcard() || (is_loopback() && !reporter.is_loopback()) ? Address{reporter.host, port} : *this;
  }

  friend bool operator==(const Address&, const Address&) = default;
};

}  // namespace coterie::detail
