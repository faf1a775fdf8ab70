#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/client/context_options.hpp>
#include <coterie/client/function.hpp>
#include <coterie/client/operators.hpp>
#include <coterie/client/variable.hpp>
#include <coterie/cluster/cluster_spec.hpp>
#include <coterie/cluster/event.hpp>
#include <coterie/cluster/stats.hpp>
#include <coterie/cluster/status.hpp>
#include <coterie/cluster/timeline.hpp>
#include <coterie/rendezvous/rendezvous.hpp>
#include <coterie/store/store.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace coterie {
class Pool;
struct PoolOptions;

namespace detail {
struct ContextState;
/// It keeps the context open.
std::shared_ptr<CallPort> call_port_of(const std::shared_ptr<ContextState>& state);
}  // namespace detail

/// A client's connection to a cluster: a lease on every task, and a view of who they are. Copies share it, and may be
/// used from any thread and awaited on any loop. It closes when its last copy, device and handle are dropped. Using it
/// throws `aborted` once it is closed, and `failed_precondition` once the loop that it was connected on has ended.
class Context {
 public:
  Context() = default;

  /// Creates the context on all tasks at once, and runs it on the awaiting coroutine's executor. Tasks may start in any
  /// order. At `connect_timeout` it throws `unavailable`, naming each missing task, and leaves nothing behind; a wrong
  /// secret throws `unauthenticated` at once.
  static Async<Context> connect(ClusterSpec cluster, ContextOptions options = {});

  /// Like `connect`, to the workers that have joined the server at `head` (see `ServerOptions::join`), which may be
  /// none yet. From then on it adds each worker that joins, and removes each that is lost and no longer listed. Should
  /// the head be lost, the context keeps its workers, and follows again once the head is back. A worker that you
  /// `remove` stays out until it restarts.
  static Async<Context> follow(std::string head, ContextOptions options = {});

  /// The one device that matches; for a task, its first. Throws `not_found`, or `invalid_argument` if several tasks do.
  Device device(const DeviceName& name) const;
  /// The workers' devices that match, in the order of their names. The client's is listed only if its job is named.
  std::vector<Device> devices(const DeviceName& pattern = {}) const;
  /// The client's own device, `/job:client/replica:0/task:0/device:CPU:0`.
  Device local() const;
  /// The cluster's tasks, lost or not, or those of one job, in order.
  std::vector<DeviceName> tasks(std::string_view job = {}) const;
  /// The cluster as of the last update, lost tasks included: change it, and give it to `update`.
  ClusterSpec cluster() const;
  /// The number of updates so far.
  std::uint64_t view_id() const;

  /// The client's end of the context's own rendezvous.
  Rendezvous rendezvous() const;

  /// The store of the client and its workers' kernels, which the client holds.
  Store store() const;
  /// A pool of the tasks that match `tasks`, now or later: see `Pool`. Throws `invalid_argument` for bad options.
  Pool pool(const DeviceName& tasks = {}) const;
  Pool pool(const DeviceName& tasks, const PoolOptions& options) const;
  /// Opens a step.
  Step step() const;

  /// Makes a function of the `put`, `run`, `to`, variable and function calls that this thread makes until `body`
  /// returns. `body` takes a `Handle` for each input, and returns nothing, a handle, or a tuple or a range of them.
  /// Those handles stand for the values of each call: fetching one, or using it afterwards, throws
  /// `failed_precondition`. An op on an input's own `device()` runs wherever that argument lives, and handles from
  /// outside are kept by the function.
  template <class Body>
  Function trace(std::string name, Body&& body) const {
    constexpr std::size_t inputs = detail::count_parameters<Body>();
    static_assert(inputs <= detail::most_parameters,
                  "the body of a function takes up to 16 coterie::Handles, and nothing else");
    return record(std::move(name), inputs, [&](std::span<Handle> parameters) {
      return detail::record(body, parameters, std::make_index_sequence<inputs>());
    });
  }

  /// Waits until all work issued before it has ended. Then, if an error has occurred that no wait has thrown, it throws
  /// the earliest such, once. It throws `unavailable` if a task is lost meanwhile.
  Async<> sync() const;
  /// Waits while some task is behind by more than `Limits::throttle_ops` or `throttle_bytes`. Cheap if none is.
  Async<> throttle() const;
  /// What the task holds, for all its contexts.
  Async<Stats> stats(DeviceName task) const;
  /// The client's own links and waits, which `cluster_status` cannot see, since a client listens on no port.
  Async<TaskStatus> status() const;

  /// Once this has ended, every task records this context's ops and transfers; so do tasks that join later.
  Async<> start_tracing(TracingOptions options = {}) const;
  /// Stops the recording on every task. What has been recorded can still be collected.
  Async<> stop_tracing() const;
  /// Takes from every task what it has recorded of one step, or else of everything. It does not wait for ops: `sync`
  /// or end the step first. Cancelling loses what had been taken. Throws `failed_precondition` before `start_tracing`.
  Async<Timeline> collect_trace(std::optional<StepId> step = {}) const;

  /// Changes the cluster in place: work on unchanged tasks goes on, and is not waited for. It also takes back lost
  /// tasks that answer again, as replacements. If an added task cannot be reached it throws like `connect`, and the old
  /// view stays in force. Updates run one at a time.
  ///
  /// A spec that came from `cluster` changes only the tasks that were since set or erased in it, so it does not undo
  /// another update that came between. Any other spec, and an old one with no changes, is the whole new cluster.
  Async<> update(ClusterSpec cluster) const;
  /// An `update` that adds this one task, or replaces it if it is lost. It does nothing if the task is alive at that
  /// address, and throws `already_exists` if it is alive at another.
  Async<> add(std::string job, int index, std::string address) const;
  /// The same for the job's task at that address or, if it has none, for an index that it has never used.
  Async<DeviceName> add(std::string job, std::string address) const;
  /// An `update` that removes the one task that matches. Throws `not_found`, or `invalid_argument` if several do.
  Async<> remove(DeviceName task) const;
  /// The oldest change that no caller has been given. The latest 4,096 are kept, and cancelling loses none.
  Async<Event> next_event() const;

  /// Sends what was accepted, frees the context on every task and fails what still waits: within about two seconds,
  /// whatever the tasks do. It does not wait for ops; `sync` first for that. Errors that nobody saw and ops that had
  /// not ended are logged. It may be called again.
  Async<> close() const;

  /// The variables to which this context has given an initial value, by name and then by device, but for those of a
  /// step, those that it has dropped, and those on tasks that have been removed.
  std::vector<Variable> variables() const;
  /// Writes all `variables()`, as they are at this point of their order, to the folder `path` in the workers' data
  /// directory, which they must share. Each worker writes its own as a safetensors file, and then one rename puts them
  /// in the place of the checkpoint that was there. Variables of one name on several devices are saved as its parts.
  /// The save starts at once, and cancelling ends only the wait. Throws `failed_precondition` if a variable has
  /// gone with its task since the last `restore`.
  Async<> save(const std::string& path) const;
  /// Like the overload above, for these variables alone.
  Async<> save(const std::string& path, const std::vector<Variable>& variables) const;
  /// Assigns all `variables()` their values from a checkpoint, or from any model that `Load` opens. They may be on
  /// other workers than when they were saved, and the parts of one name may be cut anew along one axis. Throws
  /// `not_found` for a missing checkpoint or name, and `invalid_argument` for another dtype or shape, and then has
  /// changed nothing.
  Async<> restore(const std::string& path) const;
  /// Like the overload above, for these variables alone.
  Async<> restore(const std::string& path, const std::vector<Variable>& variables) const;

  explicit operator bool() const noexcept { return state_ != nullptr; }

 private:
  friend struct detail::ClientAccess;

  Function record(std::string name, std::size_t inputs,
                  const std::function<std::vector<Handle>(std::span<Handle>)>& body) const;

  std::shared_ptr<detail::ContextState> state_;
};

}  // namespace coterie
