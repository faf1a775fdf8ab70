#pragma once

#include <coterie/cluster/status.hpp>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace coterie::detail {

/// Where a chain of waits ends. Tasks are followed within one session, since two contexts never wait for each other.
struct Holdup {
  enum class Kind : std::uint8_t {
    no_answer,  // the task is down, frozen or refuses
    cycle,      // the tasks wait for each other
    busy,       // it waits for no task, and has an op of its own under way
    idle,       // it waits for no task, so the next move is its program's
    not_asked,  // it is not in the cluster that was asked, as a client never is
  };

  Kind kind = Kind::idle;
  std::uint64_t context = 0;
  /// One, or a cycle's.
  std::vector<DeviceName> tasks{};
  /// Those that wait for one of `tasks` directly, other than a cycle's own.
  std::vector<DeviceName> awaited_by{};
  /// The longest of those waits. For a cycle, how long all of its tasks have been waiting.
  Duration waited{};
  /// A busy task's oldest op.
  std::string what{};
};

/// By kind, and then longest first.
std::vector<Holdup> find_holdups(std::span<const TaskStatus> statuses);

}  // namespace coterie::detail
