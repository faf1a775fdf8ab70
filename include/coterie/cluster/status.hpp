#pragma once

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
  /// Whether its bytes travel in TLS.
  bool encrypted = false;
  /// What is queued on it, and not yet written.
  std::size_t unsent_bytes = 0;
};

/// Something on a task that has begun and not ended.
struct Wait {
  /// What waits. The numbers travel on the wire: only append.
  enum class Kind : std::uint8_t {
    op,          ///< An op, or a copy or a fetch whose tensor is not ready.
    receive,     ///< A receive from a channel or a mailbox, or of an op's input.
    send,        ///< A send whose channel is over its budget.
    collective,  ///< A collective, or a call that all tasks must make, such as `group` or `refresh`.
  };

  /// What waits.
  Kind kind = Kind::op;
  /// For people, such as `MatMul, for an input` or `channel 'grad'`. It may hold names that users chose.
  std::string what{};
  /// The context's alias, as in the server's log; zero for the server's own session.
  std::uint64_t context = 0;
  /// The step that it belongs to, if any.
  std::optional<StepId> step{};
  /// The first 16 of the tasks that it waits for. None if it waits for this task's own work, or for anyone.
  std::vector<DeviceName> awaited{};
  /// How long it has lasted, to within a few milliseconds.
  Duration waited{};
};

/// The enumerator's own spelling.
std::string_view to_string(Wait::Kind kind) noexcept;

/// What a task says of itself.
struct TaskStatus {
  /// Its name and address in the cluster that was asked.
  DeviceName task{};
  std::string address{};
  /// Why it gave no answer, in which case the rest is empty.
  std::optional<Error> error{};
  /// Its release of Coterie.
  std::string version{};
  /// How long ago it started.
  Duration uptime{};
  /// What it holds, over all its contexts.
  Stats stats{};
  /// Its first 16,384 links.
  std::vector<LinkStatus> links{};
  /// If they were asked for: up to 1,000, longest first.
  std::vector<Wait> waits{};
  /// How many more there are.
  std::size_t unlisted_waits = 0;
};

}  // namespace coterie
