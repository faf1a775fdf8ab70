#pragma once

// The calls between servers' own sessions, as plain structs. Those with a `ticket` may wait long for their answer.

#include <coterie/cluster/device_name.hpp>
#include <coterie/cluster/step_id.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace coterie::detail {

struct Done {};

/// One process in one task's place.
struct Contact {
  DeviceName task{};
  /// Empty, and zero, while they are not known.
  std::string address{};
  std::uint64_t incarnation = 0;
};

/// Makes the connection the link between two sessions, on which either may then call the other.
struct Greet {
  struct Reply {
    std::uint64_t incarnation = 0;
    /// If not, the caller tries again: it expected another incarnation, or the two dialled each other at once.
    bool accepted = false;
  };

  Contact from{};
  DeviceName to{};
  std::uint64_t incarnation = 0;
  /// Asks to be taken back if the callee counts the caller as lost.
  bool rejoin = false;
};

/// To task 0, which answers once it knows every task's address.
struct RegisterAddress {
  struct Reply {
    std::vector<Contact> contacts{};
  };

  std::uint64_t ticket = 0;
  /// Every task, as far as the caller knows them: a task 0 that has restarted learns them from this.
  std::vector<Contact> known{};
};

/// To the leader: its present id for each key or, once every task has asked it to `draw`, a new one.
struct GetStepIds {
  struct Reply {
    std::vector<StepId> ids{};
  };

  std::uint64_t ticket = 0;
  std::vector<std::uint64_t> keys{};
  bool draw = false;
};

/// One generation of a group.
struct GroupView {
  std::uint64_t generation = 0;
  /// Random, and never zero: it names the generation on the data plane.
  std::uint64_t id = 0;
  /// By rank.
  std::vector<Contact> members{};
};

/// Says that the caller is ready to form that generation, and is answered once the callee knows it or a later one.
struct AwaitGroupView {
  using Reply = GroupView;

  std::uint64_t ticket = 0;
  std::string group{};
  std::uint64_t generation = 0;
  /// The id of the generation that the caller is leaving, if it was a member.
  std::uint64_t previous = 0;
  std::uint32_t min_size = 0;
  /// A digest of the list of members that the caller insists on; zero if it takes whoever is there.
  std::uint64_t list = 0;
};

/// The caller no longer waits for that call. With ticket zero it only proves that the callee is alive.
struct Withdraw {
  using Reply = Done;

  std::uint64_t ticket = 0;
};

}  // namespace coterie::detail
