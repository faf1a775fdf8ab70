#pragma once

// What `coterie status` prints. Text from a task is untrusted, and is escaped with `plain_text`.

#include <coterie/cluster/status.hpp>

#include <span>
#include <string>
#include <string_view>

namespace coterie::detail {

/// The table of tasks, followed by the table of links or, with `waits`, by the table of waits and a summary.
std::string status_as_text(std::span<const TaskStatus> statuses, bool waits);

/// One line of JSON, in the shape that docs/operations.md promises.
std::string status_as_json(std::span<const TaskStatus> statuses, bool waits, std::string_view time);

inline std::string_view liveness_of(const TaskStatus& status) noexcept {
  if (!status.error) return "alive";
  if (status.error->code() == Code::deadline_exceeded) return "silent";
  return status.error->code() == Code::unavailable ? "down" : "refused";
}

}  // namespace coterie::detail
