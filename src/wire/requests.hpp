#pragma once

// The control plane's calls, as plain structs. schemas/control.capnp declares them as Cap'n Proto interfaces.

#include <coterie/base/clock.hpp>
#include <coterie/cluster/limits.hpp>
#include <coterie/cluster/quotas.hpp>
#include <coterie/cluster/stats.hpp>
#include <coterie/cluster/status.hpp>
#include <coterie/cluster/transport.hpp>

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "cluster/view.hpp"
#include "wire/peer_requests.hpp"
#include "wire/trace_messages.hpp"

namespace coterie::detail {

/// What a client needs to know of an op to refuse a wrong call itself.
struct OpSignature {
  std::string name{};
  std::uint32_t min_inputs = 0;
  std::uint32_t max_inputs = 0;
  std::uint32_t outputs = 0;
  /// The one device that has the op; zero if the CPU devices do.
  std::uint16_t device = 0;
};

/// What all the sessions of a context agree on.
struct ContextSettings {
  std::uint64_t context = 0;
  Duration keep_alive{};
  Duration peer_timeout{};
  Limits limits{};
  Transport transport = Transport::automatic;
};

struct CreateContext {
  struct Reply {
    std::uint64_t incarnation = 0;
    /// The same for all servers on one machine.
    std::string host{};
    std::uint16_t devices = 0;
    std::vector<OpSignature> ops{};
    DeviceTypes device_types{};
    /// The quotas that a client keeps to by itself, since a message past them ends the link.
    std::uint64_t frame_bytes = Quotas().frame_bytes;
    std::uint64_t function_ops = Quotas().function_ops;
  };

  ContextSettings settings{};
  MemberId member = 0;
  /// A later attempt replaces the session of an earlier one, whose answer was lost; an earlier one is refused.
  std::uint32_t attempt = 0;
  ViewPtr view{};
};

/// Makes the connection the link between two workers' sessions.
struct Attach {
  struct Reply {
    /// If not, the caller tries again soon: the two dialled each other at once, or the callee is behind.
    bool accepted = false;
  };

  std::uint64_t context = 0;
  MemberId from = 0;
  MemberId to = 0;
  std::uint64_t generation = 0;
};

/// Fails with `aborted`, and the reason, if the session is gone.
struct Explain {
  using Reply = Done;

  std::uint64_t context = 0;
  MemberId member = 0;
  std::uint64_t incarnation = 0;
};

/// The answer lacks the task's name and address, which the caller knows.
struct GetStatus {
  using Reply = TaskStatus;

  bool waits = false;
};

// The rest are calls on the lease that `CreateContext` got on the same connection.

struct KeepAlive {
  using Reply = Done;
};

struct UpdateView {
  using Reply = Done;

  ViewPtr view{};
};

struct GetStats {
  using Reply = Stats;
};

struct CloseContext {
  using Reply = Done;
};

using Request = std::variant<CreateContext, Attach, Explain, KeepAlive, UpdateView, GetStats, CloseContext, Greet,
                             RegisterAddress, GetStepIds, AwaitGroupView, Withdraw, GetStatus, Tracing>;
using Reply = std::variant<Done, CreateContext::Reply, Attach::Reply, Stats, Greet::Reply, RegisterAddress::Reply,
                           GetStepIds::Reply, GroupView, TaskStatus, Tracing::Reply>;

}  // namespace coterie::detail
