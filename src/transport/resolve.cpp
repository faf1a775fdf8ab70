#include "transport/resolve.hpp"

#include <coterie/base/promise.hpp>

#include <netdb.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

using Endpoints = std::vector<asio::ip::tcp::endpoint>;

Result<Endpoints> look_up(const Address& address) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(address.host.c_str(), nullptr, &hints, &found); status != 0) {
    return Error(Code::unavailable, fmt::format("cannot resolve '{}': {}", address.host, gai_strerror(status)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owned(found, freeaddrinfo);
  Endpoints endpoints;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    asio::ip::tcp::endpoint endpoint;
    if (entry->ai_family != AF_INET && entry->ai_family != AF_INET6) continue;
    std::memcpy(endpoint.data(), entry->ai_addr, std::min<std::size_t>(entry->ai_addrlen, endpoint.capacity()));
    endpoint.port(address.port);
    if (std::ranges::find(endpoints, endpoint) == endpoints.end()) endpoints.push_back(endpoint);
  }
  if (endpoints.empty()) return Error(Code::unavailable, fmt::format("'{}' has no IP address", address.host));
  return endpoints;
}

}  // namespace

Async<Endpoints> resolve(Address address) {
  asio::error_code not_numeric;
  const asio::ip::address numeric = asio::ip::make_address(address.host, not_numeric);
  if (!not_numeric) co_return Endpoints(1, asio::ip::tcp::endpoint(numeric, address.port));

  const Future<Result<Endpoints>> found;
  try {
    std::thread([address, promise = found.promise()] { promise.set(look_up(address)); }).detach();
  } catch (const std::system_error& error) {
    throw Error(Code::unavailable, fmt::format("no thread to resolve '{}' on: {}", address.host, error.what()));
  }
  Result<Endpoints> endpoints = co_await found.get();
  co_return std::move(endpoints).value();
}

}  // namespace coterie::detail
