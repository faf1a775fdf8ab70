#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/error.hpp>
#include <coterie/cluster/device_name.hpp>

#include <cstdint>
#include <optional>

namespace coterie {

/// A change in the cluster of a context or a session.
struct Event {
  /// What happened to the task.
  enum class Kind : std::uint8_t {
    lost,      ///< Its link broke, it fell silent, its lease expired, or it was missing from the start.
    replaced,  ///< It has a fresh session, after an update, a restart or a regroup. Old handles on it fail.
    added,     ///< An update added it, or it joined the peers from outside their cluster.
    removed,   ///< An update removed it.
    draining,  ///< It takes no new work from pools, and will stop: see `Server::drain`.
  };
  using enum Kind;

  Kind kind = Kind::lost;
  /// The task that it happened to.
  DeviceName task{};
  /// Why the task was lost; empty for the other kinds.
  std::optional<Error> cause{};
};

}  // namespace coterie
