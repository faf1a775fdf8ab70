#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/clock.hpp>
#include <coterie/cluster/device_name.hpp>
#include <coterie/cluster/stats.hpp>
#include <coterie/cluster/step_id.hpp>
#include <coterie/cluster/transport.hpp>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace coterie {

/// One of a task's open links.
struct LinkStatus {
  /// The task at the other end, by its name in that context.
  DeviceName peer{};
  /// The context's alias, as in the server's log; zero for the server's own session.
  std::uint64_t context = 0;
  /// `tcp` or `shared_memory`.
  Transport transport = Transport::tcp;
  /// Whether the link's bytes travel in TLS.
  bool encrypted = false;
  /// The bytes that are queued on the link, and not yet written.
  std::size_t unsent_bytes = 0;
};

/// Something on a task that has begun and not ended.
struct Wait {
  /// The kinds of wait. The numbers travel on the wire: only append.
  enum class Kind : std::uint8_t {
    op,          ///< An op, or a copy or a fetch whose tensor is not ready.
    receive,     ///< A receive from a channel or a mailbox, or of an op's input.
    send,        ///< A send whose channel is over its budget.
    collective,  ///< A collective, or a call that all tasks must make, such as `group` or `refresh`.
  };

  /// The kind of this wait.
  Kind kind = Kind::op;
  /// A description for people, such as `MatMul, for an input` or `channel 'grad'`. It may hold names that users chose.
  std::string what{};
  /// The context's alias, as in the server's log; zero for the server's own session.
  std::uint64_t context = 0;
  /// The step that the wait belongs to, if any.
  std::optional<StepId> step{};
  /// The first 16 of the tasks that are waited for. Empty for a wait on this task's own work, or on any task.
  std::vector<DeviceName> awaited{};
  /// How long the wait has lasted, to within a few milliseconds.
  Duration waited{};
};

/// The enumerator's own spelling.
std::string_view to_string(Wait::Kind kind) noexcept;

/// A task's report on its own state.
struct TaskStatus {
  /// The task's name and address in the cluster that was asked.
  DeviceName task{};
  std::string address{};
  /// Why the task gave no answer, in which case the fields below are empty.
  std::optional<Error> error{};
  /// The task's release of Coterie.
  std::string version{};
  /// How long ago the task started.
  Duration uptime{};
  /// What the task holds, over all its contexts.
  Stats stats{};
  /// The task's first 16,384 links.
  std::vector<LinkStatus> links{};
  /// The task's waits, if they were asked for: up to 1,000, longest first.
  std::vector<Wait> waits{};
  /// How many waits were left out of `waits`.
  std::size_t unlisted_waits = 0;
};

}  // namespace coterie
