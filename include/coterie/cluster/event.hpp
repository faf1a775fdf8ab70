#pragma once

#include <coterie/base/error.hpp>
#include <coterie/cluster/device_name.hpp>

#include <cstdint>
#include <optional>

namespace coterie {

/// A change in a context's cluster.
struct Event {
  enum class Kind : std::uint8_t {
    lost,      ///< Its link broke, it fell silent, its lease expired, or it was missing from the start.
    replaced,  ///< An update put a fresh session in its place: old handles on it fail, and new work runs.
    added,
    removed,
  };
  using enum Kind;

  Kind kind = Kind::lost;
  DeviceName task{};
  /// Why the task was lost; empty for the other kinds.
  std::optional<Error> cause{};
};

}  // namespace coterie
