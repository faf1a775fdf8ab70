#pragma once

// The call by which a client controls a task's tracing, and collects its records.

#include <coterie/cluster/step_id.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace coterie::detail {

/// An op, a collective or one end of a transfer, as its task recorded it.
struct TraceRecord {
  enum class Kind : std::uint8_t { op, sent, arrived, collective };

  /// In nanoseconds, by the task's own clock.
  std::int64_t start = 0;
  std::int64_t end = 0;
  StepId step = 0;
  /// For a transfer, its id between its two members. For an op, the number of ops that ran as one.
  std::uint64_t id = 0;
  std::uint64_t bytes = 0;
  /// An index into the reply's `names`.
  std::uint32_t name = 0;
  /// For `sent` and `arrived`: the other task, as an index into the reply's `names`. The decoder does not check it.
  std::uint32_t peer = 0;
  std::uint16_t device = 0;
  Kind kind = Kind::op;
  bool failed = false;
};

struct Tracing {
  enum class Action : std::uint8_t { read_clock, start, stop, collect };

  struct Reply {
    std::int64_t now = 0;
    // The next four fields answer `collect`, which the client repeats while `more` is set.
    std::vector<TraceRecord> records{};
    std::vector<std::string> names{};
    std::uint64_t dropped = 0;
    bool more = false;
    /// The same for all tasks on one machine.
    std::string host{};
  };

  Action action = Action::read_clock;
  /// For `start`: the most records to buffer.
  std::uint64_t capacity = 0;
  /// For `collect`: if set, only this step's records.
  std::optional<StepId> step{};
};

}  // namespace coterie::detail
