#include "cluster/address.hpp"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <optional>

#include <fmt/format.h>

#include "base/text.hpp"

namespace coterie::detail {
namespace {

constexpr std::size_t longest_host = 253;

bool is_name(std::string_view text) {
  return !text.empty() && text.size() <= longest_host && std::all_of(text.begin(), text.end(), [](char c) {
    return is_letter(c) || is_digit(c) || c == '.' || c == '-' || c == '_';
  });
}

/// The shortest spelling of an IPv6 address, with its zone (`%eth0`) if it has one; nothing if `host` is not IPv6.
std::optional<std::string> shortest_ipv6(std::string_view host) {
  const std::string digits(host.substr(0, host.find('%')));
  const std::string_view zone = host.substr(digits.size());
  if (digits.find('\0') != std::string::npos || (!zone.empty() && !is_name(zone.substr(1)))) return {};
  in6_addr bytes{};
  if (inet_pton(AF_INET6, digits.c_str(), &bytes) != 1) return {};
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(AF_INET6, &bytes, text.data(), text.size());
  return std::string(text.data()).append(zone);
}

/// Whether `host` is numeric but malformed. A resolver would take `10.1` or `010.0.0.1` for some other address, and
/// look `1.2.3.456` up as a name.
bool is_bad_ipv4(const std::string& host) {
  in_addr bytes{};
  return host.find_first_not_of("0123456789.") == std::string::npos && inet_pton(AF_INET, host.c_str(), &bytes) != 1;
}

}  // namespace

Address Address::parse(std::string_view text) {
  text = trim(text);
  const auto refusal = [&](std::string_view why) {
    return Error(Code::invalid_argument, fmt::format("address {} {}", quote(text), why));
  };
  if (text.empty()) throw refusal("is empty: write HOST:PORT");
  if (text.find("://") != std::string_view::npos) throw refusal("is a URL: write only HOST:PORT");

  Address address;
  std::string_view rest;
  if (text.front() == '[') {
    const std::size_t close = text.find(']');
    if (close == std::string_view::npos) throw refusal("has no closing ']'");
    address.host = text.substr(1, close - 1);
    rest = text.substr(close + 1);
    if (!shortest_ipv6(address.host)) throw refusal("has no IPv6 address in its brackets");
  } else {
    const std::size_t last = text.rfind(':');
    if (shortest_ipv6(text) || (last != std::string_view::npos && shortest_ipv6(text.substr(0, last)))) {
      throw refusal("needs brackets round its IPv6 address, and then the port, as in [::1]:7070");
    }
    if (is_digits(text)) throw refusal("has no host: write HOST:PORT, as in 127.0.0.1:7070");
    address.host = text.substr(0, text.find(':'));
    rest = text.substr(address.host.size());
    if (address.host.empty()) throw refusal("has no host: write HOST:PORT, as in 127.0.0.1:7070");
    if (!is_name(address.host)) throw refusal("has a host that is not at most 253 letters, digits, '.', '-' and '_'");
    if (is_bad_ipv4(address.host)) throw refusal("has a malformed IPv4 address");
  }

  if (rest.size() < 2 || rest.front() != ':') throw refusal("has no port: write HOST:PORT");
  const auto port = parse_digits<std::uint16_t>(rest.substr(1));
  if (!port) throw refusal(fmt::format("has port {}, which is no number from 0 to 65535", quote(rest.substr(1))));
  address.port = *port;
  return address;
}

std::string Address::str() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

std::string Address::canonical() const { return Address{shortest_ipv6(host).value_or(lower_case(host)), port}.str(); }

}  // namespace coterie::detail
