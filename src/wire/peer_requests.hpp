#pragma once

// The calls by which peers find each other and tasks form groups. Most may wait long for their answer.

#include <coterie/base/clock.hpp>
#include <coterie/cluster/device_name.hpp>
#include <coterie/cluster/step_id.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace coterie::detail {

/// The reply of a call that returns nothing.
struct Done {};

/// The process that runs a task.
struct Contact {
  DeviceName task{};
  /// `address` is empty and `incarnation` zero while they are not known.
  std::string address{};
  std::uint64_t incarnation = 0;
};

/// Makes the connection the link between two servers' own sessions.
struct Greet {
  struct Reply {
    std::uint64_t incarnation = 0;
    /// If false, the caller tries again: it expected another incarnation, or the two dialled each other at once.
    bool accepted = false;
    /// The callee's `peer_timeout`.
    Duration timeout{};
    /// The callee, if that is another task than `to` and the caller gave `any_order`. Otherwise empty.
    std::vector<Contact> instead{};
  };

  Contact from{};
  DeviceName to{};
  std::uint64_t incarnation = 0;
  /// Asks to be taken back if the callee counts the caller as lost.
  bool rejoin = false;
  /// The caller's `peer_timeout`. The callee sends signs of life often enough for it.
  Duration timeout{};
  /// The IP address that the caller dialled from, if it knows it.
  std::string source{};
  /// See `ServerOptions::cluster_in_any_order`.
  bool any_order = false;
};

/// Sent to task 0, which answers once it knows every task's address.
struct RegisterAddress {
  struct Reply {
    std::vector<Contact> contacts{};
  };

  /// What the caller knows of every task, sorted by task. A task 0 that has restarted learns the addresses from it.
  std::vector<Contact> known{};
};

/// Asks the leader for its present step id for each key. With `draw` it answers with new ids, once every task has
/// asked.
struct GetStepIds {
  struct Reply {
    std::vector<StepId> ids{};
  };

  std::vector<std::uint64_t> keys{};
  bool draw = false;
};

/// Set in the id of every named group's generation. The id of an op's collective is an instruction's, which is smaller.
inline constexpr std::uint64_t named_group_bit = std::uint64_t{1} << 63U;

/// Where a member runs, as far as that matters to the choice of algorithms.
struct Site {
  /// See `Network::locality`.
  std::uint64_t locality = 0;
  /// Whether its links to tasks of that locality may be in shared memory.
  bool shares_memory = false;

  friend bool operator==(const Site&, const Site&) = default;
};

/// One generation of a group.
struct GroupView {
  std::uint64_t generation = 0;
  /// Random, with `named_group_bit` set. It names the generation on the data plane.
  std::uint64_t id = 0;
  /// In rank order, which is sorted by task.
  std::vector<Contact> members{};
  /// By rank.
  std::vector<Site> sites{};
  /// Whether the group's reductions have `ReduceOrder::tree`.
  bool tree = false;
};

/// Says that the caller is ready to form `generation`. The callee answers once it knows that generation or a later one.
struct AwaitGroupView {
  using Reply = GroupView;

  std::string group{};
  std::uint64_t generation = 0;
  /// The id of the generation that the caller is leaving, if it was a member.
  std::uint64_t previous = 0;
  std::uint32_t min_size = 0;
  /// A digest of the list of members that the caller requires; zero if it accepts any members.
  std::uint64_t list = 0;
  /// In a context, the `View::updates` under which the caller's op was issued.
  std::uint64_t updates = 0;
  /// The id of a generation that the caller has closed, and that is therefore no answer.
  std::uint64_t closed = 0;
  Site site{};
  bool tree = false;
};

/// Asks the callee to close the link, which the caller does not need. An answer means that the callee needs it.
struct Retire {
  using Reply = Done;
};

}  // namespace coterie::detail
