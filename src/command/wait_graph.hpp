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
    busy,       // the task waits for no other, and has an op of its own under way
    idle,       // the task waits for no other, so the next move is its program's
    not_asked,  // the task is not in the cluster that was asked, as a client never is
  };

  Kind kind = Kind::idle;
  std::uint64_t context = 0;
  /// The task at the end of the chain, or all the tasks of a cycle.
  std::vector<DeviceName> tasks{};
  /// The tasks that wait directly for one of `tasks`, other than the members of a cycle.
  std::vector<DeviceName> awaited_by{};
  /// The longest wait of a task in `awaited_by`. For a cycle, how long all of its tasks have been waiting.
  Duration waited{};
  /// A busy task's oldest op.
  std::string what{};
};

/// Finds the holdups, sorted by kind and then longest first.
std::vector<Holdup> find_holdups(std::span<const TaskStatus> statuses);

}  // namespace coterie::detail
