#pragma once

#include <coterie/base/asio.hpp>

#include <vector>

#include <asio/ip/tcp.hpp>

#include "cluster/address.hpp"

namespace coterie::detail {

/// The endpoints of `address`, at least one; otherwise `unavailable`. A numeric host is answered at once. A name is
/// looked up on a short-lived thread, because the system's resolver blocks and cannot be cancelled. The wait for that
/// thread can be cancelled.
Async<std::vector<asio::ip::tcp::endpoint>> resolve(Address address);

}  // namespace coterie::detail
