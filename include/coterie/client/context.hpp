#pragma once

#include <coterie/client/context_options.hpp>
#include <coterie/client/device.hpp>
#include <coterie/cluster/cluster_spec.hpp>
#include <coterie/cluster/event.hpp>
#include <coterie/cluster/stats.hpp>
#include <coterie/step/rendezvous.hpp>

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace coterie {
namespace detail {
struct ContextState;
}

/// A client's hold on a cluster: a lease on every task, and a view of who they are. Copies share it, and may be used
/// from any thread and awaited on any loop. It closes when its last copy, device and handle are dropped. Using it
/// throws `aborted` once it is closed, and `failed_precondition` once the loop that it was connected on has ended.
class Context {
 public:
  Context() = default;

  /// Creates the context on all tasks at once, and runs it on the awaiting coroutine's executor. Tasks may start in any
  /// order. At `connect_timeout` it throws `unavailable`, naming each missing task, and leaves nothing behind; a wrong
  /// secret throws `unauthenticated` at once.
  static Async<Context> connect(ClusterSpec cluster, ContextOptions options = {});

  /// The one device that matches; for a task, its first. Throws `not_found`, or `invalid_argument` if several tasks do.
  Device device(const DeviceName& name) const;
  /// The workers' devices that match, in the order of their names. The client's is listed only if its job is named.
  std::vector<Device> devices(const DeviceName& pattern = {}) const;
  /// The client's own device, `/job:client/replica:0/task:0/device:CPU:0`.
  Device local() const;
  /// The cluster's tasks, lost or not, or those of one job, in order.
  std::vector<DeviceName> tasks(std::string_view job = {}) const;
  ClusterSpec cluster() const;
  /// The number of updates so far.
  std::uint64_t view_id() const;

  /// The client's end of the context's own rendezvous.
  Rendezvous rendezvous() const;

  /// Waits until all work issued before it has ended. Then, if an error has occurred that no wait has thrown, it throws
  /// the earliest such, once. It throws `unavailable` if a task is lost meanwhile.
  Async<> sync() const;
  /// Waits while some task is behind by more than `Limits::throttle_ops` or `throttle_bytes`. Cheap if none is.
  Async<> throttle() const;
  /// What the task holds, for all its contexts.
  Async<Stats> stats(DeviceName task) const;

  /// Changes the cluster in place: work on unchanged tasks goes on, and is not waited for. It also takes back lost
  /// tasks that answer again, as replacements. If an added task cannot be reached it throws like `connect`, and the old
  /// view stays in force. Updates take turns.
  Async<> update(ClusterSpec cluster) const;
  /// The oldest change that no caller has been given. The latest 4,096 are kept, and cancelling loses none.
  Async<Event> next_event() const;

  /// Sends what was accepted, frees the context on every task and fails what still waits: within about two seconds,
  /// whatever the tasks do. It does not wait for ops; `sync` first for that. It may be called again.
  Async<> close() const;

  explicit operator bool() const noexcept { return state_ != nullptr; }

 private:
  friend struct detail::ClientAccess;

  std::shared_ptr<detail::ContextState> state_;
};

}  // namespace coterie
