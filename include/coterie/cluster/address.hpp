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
  /// The same for all spellings of one address: names in lower case, IPv6 addresses in their shortest form.
  std::string canonical() const;

  friend bool operator==(const Address&, const Address&) = default;
};

}  // namespace coterie::detail
