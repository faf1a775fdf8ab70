#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <cstddef>

namespace coterie {

/// The bounds on a context's queues. They hold on every task of the context.
struct Limits {
  /// `throttle` waits while one task has this many unfinished ops and transfers.
  std::size_t throttle_ops = 16'384;
  /// `throttle` also waits while one task has this many bytes that are on their way to it, or that only its unfinished
  /// ops still hold.
  std::size_t throttle_bytes = std::size_t{64} << 20U;
  /// Past this many unfinished ops and transfers, or past `pending_bytes`, `put`, `run` and `to` throw
  /// `resource_exhausted`. One tensor alone may always be larger.
  std::size_t pending_ops = 2'000'000;
  /// The bound on bytes that goes with `pending_ops`.
  std::size_t pending_bytes = std::size_t{16} << 30U;

  /// A rendezvous `send` waits while its channel holds this many bytes that nobody has received.
  std::size_t channel_bytes = std::size_t{16} << 20U;
  /// Past this many unreceived bytes at one peer, further tensors stay with their sender until they are asked for.
  std::size_t peer_bytes = std::size_t{128} << 20U;
  /// Past this many channels with unreceived values at one peer, `send` throws `resource_exhausted`.
  std::size_t peer_channels = 65'536;

  /// Past this many values in a function, with those of the functions that it calls, `trace` throws
  /// `resource_exhausted`.
  std::size_t function_values = 100'000;
  /// Past this many nested calls, `trace` throws `resource_exhausted`, so that a runaway recursion ends in an error.
  std::size_t function_nesting = 256;
  /// Past this many bytes in the `Store`, its writes throw `resource_exhausted`. Each key counts for 128 beside its own
  /// and its value's. The limit of the task that holds the store applies.
  std::size_t store_bytes = std::size_t{256} << 20U;
};

}  // namespace coterie
