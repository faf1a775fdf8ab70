#pragma once

#include <coterie/server/server_options.hpp>

#include <vector>

#include "cluster/address.hpp"
#include "wire/peer_requests.hpp"

namespace coterie::detail {

/// Where a server's options put it.
struct ServerPlacement {
  /// Throws `invalid_argument`, naming the option, if they make no sense.
  explicit ServerPlacement(const ServerOptions& options);

  Address listen;
  /// The rest is empty for a server that has no session of its own. The tasks are sorted.
  std::vector<Contact> tasks;
  DeviceName task;
  DeviceName leader;
  /// Where the other tasks expect this one, if they do.
  std::string expected_at;
};

}  // namespace coterie::detail
