#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <cstddef>

namespace coterie {

/// The most that a server takes from its clients and peers, whatever their own `Limits`. A refusal is
/// `resource_exhausted`, and names the quota.
struct Quotas {
  /// The bytes in one tensor, whether it arrives or an op makes it. Past this, the put or the op fails.
  std::size_t tensor_bytes = std::size_t{256} << 30U;
  /// The axes of a tensor that arrives; at most `Shape::max_rank`. Past this, the put or the receive fails.
  std::size_t tensor_rank = 32;
  /// The bytes in one message, not counting its tensor; from 4 MiB to 1 GiB. A function's part for this task may take 2
  /// MiB less than this, and calling a larger one throws.
  std::size_t frame_bytes = std::size_t{8} << 20U;
  /// The instructions in one message; at least 256, which is the most that Coterie's client sends.
  std::size_t batch_ops = 65'536;
  /// The ops and transfers in a function's part for this task. Calling a larger one throws.
  std::size_t function_ops = 1'000'000;
  /// The contexts that are open at one time. Past this, `connect` throws.
  std::size_t contexts = 16'384;
  /// The handles of one context. Further puts and ops fail until some are dropped. A context may have as many
  /// functions, and loses its link if it has more.
  std::size_t handles = 100'000'000;
  /// The connections that have not yet authenticated. Past this, the oldest is dropped.
  std::size_t strangers = 1024;
  /// The events that tracing buffers for one context. Further ones are counted as dropped.
  std::size_t trace_events = 4'000'000;
};

namespace detail {

/// The bytes of a frame that are reserved for a batch, in addition to a function's part.
inline constexpr std::size_t batch_reserve = std::size_t{2} << 20U;

/// Throws `invalid_argument`, naming the quota that is out of its range.
void check(const Quotas& quotas);

}  // namespace detail
}  // namespace coterie
