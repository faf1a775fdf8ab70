#pragma once

#include <coterie/server/server_options.hpp>

#include <vector>

#include "cluster/address.hpp"
#include "wire/peer_requests.hpp"

namespace coterie::detail {

/// A server's address and its place in its cluster, as worked out from `ServerOptions`.
struct ServerPlacement {
  /// Throws `invalid_argument`, naming the option, if they make no sense.
  explicit ServerPlacement(const ServerOptions& options);

  Address listen;
  /// The rest is empty for a server that has no session of its own. The tasks are sorted.
  std::vector<Contact> tasks;
  DeviceName task;
  DeviceName leader;
  /// The address at which the other tasks expect this one, or empty.
  std::string expected_at;
};

}  // namespace coterie::detail
