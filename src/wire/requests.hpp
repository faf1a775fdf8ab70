#pragma once

// The control plane's calls, as plain structs. control_fields.hpp maps them to schemas/control.capnp.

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
#include "wire/store_requests.hpp"
#include "wire/trace_messages.hpp"

namespace coterie::detail {

/// Describes an op, so that the client can refuse a wrong call without asking the worker.
struct OpSignature {
  std::string name{};
  std::uint32_t min_inputs = 0;
  std::uint32_t max_inputs = 0;
  std::uint32_t outputs = 0;
  /// The one device that has the op; zero if the CPU devices do.
  std::uint16_t device = 0;
  /// Set for a procedure.
  std::optional<std::string> signature{};
};

/// The settings that all the sessions of a context share.
struct ContextSettings {
  std::uint64_t context = 0;
  Duration keep_alive{};
  Duration peer_timeout{};
  Limits limits{};
  Transport transport = Transport::automatic;
};

/// Makes a session on a worker. The connection becomes the client's link to it, and holds its lease.
struct CreateContext {
  struct Reply {
    std::uint64_t incarnation = 0;
    /// The same for all servers on one machine.
    std::string host{};
    std::uint16_t devices = 0;
    std::vector<OpSignature> ops{};
    DeviceTypes device_types{};
    /// The worker's quotas that the client checks before sending, because a message past them ends the link.
    std::uint64_t frame_bytes = Quotas().frame_bytes;
    std::uint64_t function_ops = Quotas().function_ops;
    /// How many kernels run at once.
    std::uint32_t threads = 1;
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
    /// If false, the caller tries again soon: the two dialled each other at once, or the callee's view is older.
    bool accepted = false;
  };

  std::uint64_t context = 0;
  MemberId from = 0;
  MemberId to = 0;
  std::uint64_t generation = 0;
};

/// Asks whether a session still exists. If it does not, the call fails with `aborted` and the reason.
struct Explain {
  using Reply = Done;

  std::uint64_t context = 0;
  MemberId member = 0;
  std::uint64_t incarnation = 0;
};

/// Asks for a server's status. The reply omits the task's name and address, which the caller knows.
struct GetStatus {
  using Reply = TaskStatus;

  bool waits = false;
};

/// Checks that the other end is alive. `Link` answers it itself.
struct Ping {
  using Reply = Done;
};

// The calls below, and `Tracing`, address the session that `CreateContext` made on the same connection.

struct KeepAlive {
  using Reply = Done;
};

struct UpdateView {
  using Reply = Done;

  ViewDelta delta{};
};

struct GetStats {
  using Reply = Stats;
};

struct CloseContext {
  using Reply = Done;
};

/// From a worker to the client: its link to `peer` broke, or could not be made. See `Driver::reset_link`.
struct ResetLink {
  using Reply = Done;

  MemberId peer = 0;
  std::uint64_t generation = 0;
  std::string reason{};
};

/// From a task that is draining, to its clients and peers.
struct Drain {
  using Reply = Done;
  /// Every pooled call that started has been answered, so one that is not has never run.
  bool finished = false;
};

/// A worker, as its head lists it.
struct Listing {
  std::string job{};
  std::string address{};
  std::uint64_t incarnation = 0;

  friend bool operator==(const Listing&, const Listing&) = default;
};

/// A head and its callers each speak this often, and give the other up after this much silence.
inline constexpr Duration head_period{3.0};
inline constexpr Duration head_patience{10.0};

/// Lists the caller at a head, for as long as the connection lives and the call is repeated.
struct Enlist {
  using Reply = Done;
  Listing worker{};
};

/// Asks a head for its workers. It answers once its list has another `version`, or after `head_period`.
struct ListWorkers {
  struct Reply {
    std::uint64_t version = 0;
    std::vector<Listing> workers{};
  };

  std::uint64_t version = 0;
};

// The alternatives are in the order of the unions in schemas/control.capnp: only append.
using Request = std::variant<CreateContext, Attach, Explain, KeepAlive, UpdateView, GetStats, CloseContext, Greet,
                             RegisterAddress, GetStepIds, AwaitGroupView, Ping, GetStatus, Tracing, ResetLink, Retire,
                             StoreCall, Drain, Enlist, ListWorkers>;
using Reply =
    std::variant<Done, CreateContext::Reply, Attach::Reply, Stats, Greet::Reply, RegisterAddress::Reply,
                 GetStepIds::Reply, GroupView, TaskStatus, Tracing::Reply, StoreCall::Reply, ListWorkers::Reply>;

}  // namespace coterie::detail
