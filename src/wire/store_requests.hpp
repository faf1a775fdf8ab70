#pragma once

// The call by which a task uses the store that another task holds.

#include <coterie/cluster/device_name.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace coterie::detail {

struct StoreCall {
  /// Each is the method of `Store` of that name, but for `leave`, which withdraws from the barrier of `number`.
  enum class Action : std::uint8_t { set, get, try_get, add, compare_set, erase, list, barrier, leave };

  struct Reply {
    /// Whether the key was there, or was set.
    bool found = false;
    std::string value{};
    std::int64_t number = 0;
    /// The keys of `list`, or the tasks that were missing at a `leave`.
    std::vector<std::string> names{};
  };

  Action action = Action::try_get;
  std::string key{};
  std::string value{};
  std::optional<std::string> expected{};
  /// What `add` adds, or the caller's own number for its wait at a barrier.
  std::int64_t number = 0;
  /// Whether the key goes with the caller's task.
  bool ephemeral = false;
  std::vector<DeviceName> tasks{};
};

}  // namespace coterie::detail
