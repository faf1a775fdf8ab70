#pragma once

#include <coterie/cluster/cluster_spec.hpp>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "wire/requests.hpp"

namespace coterie::detail {

/// The ops that one task said its CPU devices, or one other device, can run.
class OpTable {
 public:
  struct Entry {
    std::uint32_t number = 0;
    std::uint32_t outputs = 0;
  };

  /// Keeps those of the task's `ops` that belong to `device`. Zero stands for all CPU devices.
  explicit OpTable(const std::vector<OpSignature>& ops, std::uint16_t device = 0);
  OpTable(const OpTable&) = delete;
  OpTable& operator=(const OpTable&) = delete;
  ~OpTable() = default;

  /// Throws `not_found`, with the nearest name, or `invalid_argument` for a wrong number of inputs. `place` is the
  /// task or the device to blame.
  Entry find(std::string_view op, std::size_t inputs, const DeviceName& place) const;

  /// The procedure's number. Throws `not_found`, or `invalid_argument` if `signature` is neither empty nor the task's.
  std::uint32_t find_procedure(std::string_view name, std::string_view signature, const DeviceName& task) const;

 private:
  std::uint32_t place_of(std::string_view name, std::string_view kind, const DeviceName& place) const;

  std::vector<OpSignature> ops_;
  std::vector<std::uint32_t> numbers_;  // the wire's number for each of `ops_`
  std::unordered_map<std::string_view, std::uint32_t> places_;
  bool of_cpus_;
};

/// What the client knows of a task, from its join until it is replaced or removed. Handles keep it for its `failure`.
struct Member {
  DeviceName name_of(std::uint16_t device) const { return name_device(task, devices, device_types, device); }
  /// Null if the task was never reached, or is lost and had no such device: everything fails there anyway.
  const OpTable* ops_of(std::uint16_t device) const noexcept {
    if (device < devices) return ops.get();
    const std::size_t place = device - devices;
    return place < device_ops.size() ? device_ops[place].get() : nullptr;
  }

  MemberId id = 0;
  DeviceName task{};
  std::string address{};
  std::uint64_t incarnation = 0;
  std::string host{};
  /// The number of CPU devices.
  std::uint16_t devices = 1;
  /// The ops of the CPU devices; null if the task was missing when it was added.
  std::unique_ptr<const OpTable> ops{};
  DeviceTypes device_types{};
  /// The ops of each of `device_types`.
  std::vector<std::unique_ptr<const OpTable>> device_ops{};
  /// These two come from the task's `Quotas`.
  std::uint64_t frame_bytes = Quotas().frame_bytes;
  std::uint64_t function_ops = Quotas().function_ops;

  /// The view that the task has been told of. Used on the strand.
  ViewPtr known_view{};
  /// How many kernels it runs at once.
  std::size_t threads = 1;
  /// What its `Drain` notices have said. Used on the strand.
  bool draining = false;
  bool finished_draining = false;
  /// Set for a lost task whose address leads to the server of another. Used on the strand.
  bool is_alias = false;

  // The rest is guarded by the outbox's lock.

  /// Set once the member is lost, removed or replaced.
  FailurePtr failure{};
  /// The index of this member's open batch in `Outbox::batches_`, and the `Outbox::round_` in which it was begun.
  std::size_t outgoing = 0;
  std::uint64_t round = 0;
  /// The step of the last op that was issued to this member.
  StepId last_step = 0;
  std::uint64_t issued = 0;
  std::uint64_t ended = 0;
  std::int64_t put_bytes = 0;
  std::int64_t drained = 0;
  bool congested = false;
  /// Whether its unfinished work may include some that no pool would run again.
  bool has_own_work = false;
  /// Counts the events after which a copy to this member is worth repeating: link resets and `resource_exhausted`.
  std::uint64_t faults = 0;
};

using Members = std::map<MemberId, std::shared_ptr<Member>>;

/// Points to a task's present `Member`, so that a `Device` follows a replacement. Guarded by the outbox's lock.
struct TaskSlot {
  std::shared_ptr<Member> member;
};

/// The client's cluster at one moment. Immutable.
struct ClusterSnapshot {
  ClusterSpec cluster{};
  ViewPtr view{};
  std::map<MemberId, std::shared_ptr<TaskSlot>> slots{};
};

}  // namespace coterie::detail
