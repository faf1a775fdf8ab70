#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <cstddef>
#include <cstdint>

namespace coterie {

/// What a task holds, summed over all the contexts that it serves. Whatever is no longer reachable leaves these counts.
struct Stats {
  /// Tensors, finished or not, that a client has a name for.
  std::size_t handles = 0;
  /// The sizes of those tensors, and of the ones that only unfinished ops still need.
  std::size_t bytes = 0;
  /// Values on their way: sent or posted here and not yet received, or accepted here and not yet sent.
  std::size_t buffered_bytes = 0;
  /// Sessions: one for each context that has a lease here.
  std::size_t contexts = 0;
  /// Ops and transfers that have arrived and not ended.
  std::size_t pending_ops = 0;
  /// Rendezvous channels that hold a value or a waiter.
  std::size_t channels = 0;
  /// Resources and variables, of every lifetime.
  std::size_t resources = 0;
  /// Parts of traced functions that are registered here.
  std::size_t functions = 0;
  /// Steps that have work or resources here, and have not ended.
  std::size_t steps = 0;
  /// Open links, to clients and to other workers.
  std::size_t links = 0;
  /// Tensor memory that counts against `ServerOptions::max_memory`.
  std::size_t allocated_bytes = 0;
  /// Tensor bytes that the present sessions have sent to other tasks, and received from them.
  std::uint64_t sent_bytes = 0;
  std::uint64_t received_bytes = 0;
  /// Messages with instructions that the present sessions have had from their clients.
  std::uint64_t batches = 0;
  /// Those of `links` that use shared memory; the rest use TCP.
  std::size_t shared_memory_links = 0;
  /// Runs of consecutive steps that have ended. A session remembers them, at 16 bytes each, to drop late messages.
  std::size_t ended_step_runs = 0;
  /// Tensors that other processes of this host read in place, and that are kept here until those drop them.
  std::size_t lent_bytes = 0;

  friend bool operator==(const Stats&, const Stats&) = default;
};

}  // namespace coterie
