#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <coterie/base/asio.hpp>
#include <coterie/base/clock.hpp>
#include <coterie/cluster/cluster_spec.hpp>
#include <coterie/cluster/device_name.hpp>
#include <coterie/cluster/event.hpp>
#include <coterie/cluster/timeline.hpp>
#include <coterie/collective/group.hpp>
#include <coterie/rendezvous/rendezvous.hpp>
#include <coterie/session/step_sequence.hpp>
#include <coterie/store/store.hpp>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace coterie {

/// What every member gives to `Session::group`. Later generations, and the parts of a `split`, keep it.
struct GroupOptions {
  /// The order of the group's reductions.
  ReduceOrder order = ReduceOrder::ranks;
};

/// How long `Session::regroup` waits, and for how many.
struct RegroupOptions {
  /// `regroup` waits for joiners until there are this many members. Of the callers' values, the largest counts.
  int min_size = 1;
  /// After this long, `regroup` throws `deadline_exceeded` and names the missing tasks. Zero means never.
  Duration timeout = std::chrono::minutes(5);
};

/// A server's place in the cluster that it was started with, for programs in which every task runs the same code and
/// there is no client. Copies share it, keep the server running, and may be used from any thread. Once the server has
/// stopped, waits throw `aborted`.
///
/// A task is lost when its link breaks, and stays lost until it restarts or a `regroup` takes it back.
class Session {
 public:
  Session() = default;
  /// For the library: `Server::session` gives you one.
  explicit Session(std::shared_ptr<detail::SessionState> state) noexcept : state_(std::move(state)) {}

  /// Ranks count the cluster's tasks by job and index. Losses and joiners change groups, never these.
  int rank() const;
  /// The number of tasks in the cluster, lost or not.
  int size() const;
  /// The task of that rank. Throws `out_of_range`.
  DeviceName task(int rank) const;
  /// The rank of the one task that matches. Throws `not_found` or `invalid_argument`.
  int rank_of(const DeviceName& task) const;
  /// All tasks, or those of one job, by rank.
  std::vector<DeviceName> tasks(std::string_view job = {}) const;
  /// The task that draws step ids: `ServerOptions::leader`, else the first of job `chief`, else rank 0.
  DeviceName leader() const;
  /// The cluster as it was when the server had started.
  ClusterSpec cluster() const;

  /// The rendezvous that lasts as long as the session. Its `Message::from` is a task, as `task` gives it.
  Rendezvous rendezvous() const;
  /// The rendezvous of one step. Throws `invalid_argument` for an id of 2^57 or more.
  Rendezvous rendezvous(StepId step) const;
  /// Ends a step on this task, as retiring it does: its waits get `aborted`, and what was sent to it is dropped.
  void end_step(StepId step) const;

  /// The store of all tasks, which the `leader` holds.
  Store store() const;

  /// The sequence of that key, which has no id until it is refreshed or has caught up.
  StepSequence step_sequence(std::uint64_t key) const;
  /// `StepSequence::refresh` for several keys in one request.
  Async<> refresh(std::vector<std::uint64_t> keys) const;
  /// `StepSequence::catch_up` for several keys in one request.
  Async<> catch_up(std::vector<std::uint64_t> keys) const;

  /// The group of that name, of `members` (names or patterns) or else of all tasks. It waits until they have all
  /// called it; later calls give the present generation. If the group exists without this process, as after a
  /// restart, it waits to be taken in like `regroup`. Throws `unavailable` if a member is lost or does not start in
  /// time, and `invalid_argument` if the callers' lists differ or leave this task out.
  Async<Group> group(std::string name, std::vector<DeviceName> members = {}) const;
  /// The same, and throws `invalid_argument` if the callers' `options` differ.
  Async<Group> group(std::string name, std::vector<DeviceName> members, GroupOptions options) const;

  /// The group's next generation, the same for all callers: the members that survive, each of which must call it, and
  /// the tasks that wait in this call to join. Collectives of the old generation that this task has not called fail
  /// everywhere, so that the other members come too.
  Async<Group> regroup(std::string name, RegroupOptions options = {}) const;

  /// The oldest change that no caller has been given: a task was `lost`, came back as a new process or by a regroup
  /// (`replaced`), joined from outside the cluster (`added`), or is `draining`. The latest 4,096 are kept, and
  /// cancelling loses none. A loss shows only on a link, so this call opens one to every task.
  Async<Event> next_event() const;

  /// Once this has ended, every task records its collectives and transfers. One task calls it for all.
  Async<> start_tracing(TracingOptions options = {}) const;
  /// Stops the recording on every task. What has been recorded can still be collected.
  Async<> stop_tracing() const;
  /// Takes from every task what it has recorded of one step, or else of everything. A task that has stopped is listed
  /// in `Timeline::missing`. Throws `failed_precondition` unless this task has called `start_tracing`.
  Async<Timeline> collect_trace(std::optional<StepId> step = {}) const;

  explicit operator bool() const noexcept { return state_ != nullptr; }

 private:
  std::shared_ptr<detail::SessionState> state_;
};

}  // namespace coterie
