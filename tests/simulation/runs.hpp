#pragma once

// Whole runs, for the tests. Each throws a `std::runtime_error` that says which check failed.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "simulation/fast_paths.hpp"

namespace simulation {

struct Summary {
  /// Of every turn, write, fault and outcome, with its time.
  std::uint64_t digest = 0;
  std::uint64_t steps = 0;
  std::size_t tasks = 0;
  std::size_t successes = 0;
  std::size_t errors = 0;
  FastPathCounts taken{};
};

/// Draws a cluster, a workload and faults. With `trace` it tells the story on standard error.
Summary run_seed(std::uint64_t seed, bool trace = false);

/// The same for peer programs, which have no client.
Summary run_peers(std::uint64_t seed, bool trace = false);

/// A pool that takes lost workers back: under faults, or else through a rolling restart, which must cost no call.
Summary run_farm(std::uint64_t seed, bool trace = false);

/// For each call of a pool whose workers all have one.
struct CallCost {
  double messages = 0;
  double bytes = 0;
  double client_turns = 0;
  /// Of real time, for the client, the workers and the simulation together.
  double microseconds = 0;
};

CallCost cost_of_calls(std::size_t workers);

enum class Exchange : std::uint8_t { connect, update, transfer };

/// Plays one exchange on a small cluster, with the connection cut at byte `cut` of all that it writes, and checks
/// that the cluster recovers. Gives the size of each write.
std::vector<std::size_t> replay(Exchange exchange, std::optional<std::size_t> cut, bool trace = false);

struct Traffic {
  std::size_t messages = 0;
  std::size_t bytes = 0;
};

struct Cost {
  Traffic connect;
  /// Of adding one task and removing another.
  Traffic update;
};

/// A message is one write to a socket that has room for all of it.
Cost cost_of_membership(std::size_t tasks);

/// The most that any rank, or any machine, spends.
struct CollectiveCost {
  /// For a small all-reduce, broadcast, all-gather, reduce-scatter or barrier.
  std::size_t small_messages = 0;
  /// For a large all-reduce, as multiples of the tensor.
  double sent_by_rank = 0;
  double sent_by_machine = 0;
  /// Once all five have been run at both sizes.
  std::size_t links = 0;
};

/// The ranks meet at the first, and then form a group with default options.
CollectiveCost cost_of_collectives(std::size_t ranks, std::size_t ranks_per_machine);

}  // namespace simulation
