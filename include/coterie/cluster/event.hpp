#pragma once

#include <coterie/base/error.hpp>
#include <coterie/cluster/device_name.hpp>

#include <cstdint>
#include <optional>

namespace coterie {

/// A change in a context's cluster.
struct Event {
  /// What happened to the task.
  enum class Kind : std::uint8_t {
    lost,      ///< Its link broke, it fell silent, its lease expired, or it was missing from the start.
    replaced,  ///< An update put a fresh session in its place: old handles on it fail, and new work runs.
    added,     ///< An update added it.
    removed,   ///< An update removed it.
  };
  using enum Kind;

  Kind kind = Kind::lost;
  /// The task that it happened to.
  DeviceName task{};
  /// Why the task was lost; empty for the other kinds.
  std::optional<Error> cause{};
};

}  // namespace coterie
