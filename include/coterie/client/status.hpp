#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/asio.hpp>
#include <coterie/cluster/cluster_spec.hpp>
#include <coterie/cluster/status.hpp>
#include <coterie/cluster/tls.hpp>

#include <chrono>
#include <string>
#include <vector>

namespace coterie {

/// For `cluster_status`.
struct StatusOptions {
  /// Whether to ask for `TaskStatus::waits`.
  bool waits = false;
  /// How long a task may take to answer.
  Duration timeout = std::chrono::seconds(2);
  /// The servers' shared secret, if they have one.
  std::string secret{};
  /// For servers that use TLS.
  TlsOptions tls{};
};

/// Asks every task at once, with no context, and gives their answers in the cluster's order. A task that is down,
/// frozen or refuses has an `error`, and holds up the rest for one `timeout` at most. Throws only for bad options.
Async<std::vector<TaskStatus>> cluster_status(ClusterSpec cluster, StatusOptions options = {});

}  // namespace coterie
