#pragma once

// Tracing, as a client and its tasks speak of it on the control plane.

#include <coterie/cluster/step_id.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cluster/view.hpp"

namespace coterie::detail {

/// An op, or one end of a transfer, as its task recorded it.
struct TraceRecord {
  enum class Kind : std::uint8_t { op, sent, arrived };

  /// In nanoseconds, by the task's own clock.
  std::int64_t start = 0;
  std::int64_t end = 0;
  StepId step = 0;
  /// With its two members, this names a transfer. For an op, the number of ops that ran as one.
  std::uint64_t id = 0;
  std::uint64_t bytes = 0;
  /// A place in the reply's `names`.
  std::uint32_t name = 0;
  MemberId peer = 0;
  std::uint16_t device = 0;
  Kind kind = Kind::op;
  bool failed = false;
};

struct Tracing {
  enum class Action : std::uint8_t { read_clock, start, stop, collect };

  struct Reply {
    std::int64_t now = 0;
    // The rest is for `collect`, which is repeated while there is `more`.
    std::vector<TraceRecord> marks{};
    std::vector<std::string> names{};
    std::uint64_t dropped = 0;
    bool more = false;
  };

  Action action = Action::read_clock;
  /// For `start`.
  std::uint64_t capacity = 0;
  /// For `collect`: only this step's marks.
  std::optional<StepId> step{};
};

}  // namespace coterie::detail
