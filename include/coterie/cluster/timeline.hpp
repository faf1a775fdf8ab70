#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/clock.hpp>
#include <coterie/cluster/device_name.hpp>
#include <coterie/cluster/step_id.hpp>

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

namespace coterie {

/// For `Context::start_tracing` and `Session::start_tracing`.
struct TracingOptions {
  /// The events that each task keeps until they are collected, at 56 bytes each. Later ones are counted as dropped.
  std::size_t capacity = 1'000'000;
};

/// What the tasks of a context or a session did, on the clock of the task whose `collect_trace` gave it.
struct Timeline {
  /// A kernel's run, a value's way from one task to another, or one member's part in a collective.
  struct Event {
    /// What happened.
    enum class Kind : std::uint8_t { op, transfer, collective };

    /// What happened.
    Kind kind = Kind::op;
    /// The op, the collective or the rendezvous channel; `put`, `fetch` or `copy` for other transfers.
    std::string name{};
    /// The place in `places` of the op's device, of the collective's member, or of the task that received.
    std::uint32_t place = 0;
    /// The same for the task that sent; for an op or a collective, `place` again.
    std::uint32_t source = 0;
    /// Zero outside any step.
    StepId step = 0;
    /// From when tracing was first started. A transfer starts when it is handed to its link.
    Duration start{};
    /// For a transfer, until its last byte has arrived; zero if only one end was recorded.
    Duration duration{};
    /// Of an op's outputs, of a collective's result, or of the tensor that was moved.
    std::uint64_t bytes = 0;
    /// More than one where a function's consecutive ops ran as one, under the name of the last.
    std::uint32_t ops = 1;
    /// Whether the kernel threw, the collective failed, or the transfer carried an error.
    bool failed = false;
  };

  /// The devices and tasks that the events name.
  std::vector<DeviceName> places{};
  /// In the order of their starts.
  std::vector<Event> events{};
  /// Events of any step for which a task had no room, since the last collection.
  std::uint64_t dropped = 0;
  /// The tasks that were lost, and whose events are therefore absent.
  std::vector<DeviceName> missing{};
  /// How far any task's times may be off the collector's.
  Duration clock_error{};

  /// Writes Chrome's trace format, which Perfetto opens. Throws `data_loss` if the stream fails.
  void write_json(std::ostream& out) const;
};

}  // namespace coterie
