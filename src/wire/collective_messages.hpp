#pragma once

// The data messages between the members of a group.

#include <coterie/cluster/step_id.hpp>
#include <coterie/tensor/tensor.hpp>

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "cluster/view.hpp"

namespace coterie::detail {

/// A tensor, or the failure that took its place, or neither: an op without outputs ends with neither.
struct Outcome {
  Tensor tensor{};
  FailurePtr failure{};
};

/// Names one collective of a group. Each step numbers its collectives separately.
struct CollectiveId {
  StepId step = 0;
  std::uint64_t number = 0;

  friend auto operator<=>(const CollectiveId&, const CollectiveId&) = default;
};

/// The arguments with which one member called a collective. The members compare them to detect a mismatch.
struct CollectiveSpec {
  enum class Kind : std::uint8_t {
    barrier,
    all_reduce,
    broadcast,
    all_gather,
    reduce_scatter,
    all_to_all,
    reduce,
    gather,
    scatter,
    all_gather_list,
    all_to_all_list,
    split,
  };

  enum class Gives : std::uint8_t {
    nothing,
    tensor,
    room,     // for a result of `dtype`, with as many elements as `shape` has
    refusal,  // the call was invalid, and the entry's data says why
  };

  Kind kind = Kind::barrier;
  std::uint8_t reduce = 0;
  Gives gives = Gives::nothing;
  DType dtype = DType::f32;
  std::int32_t root = 0;
  /// A list collective has no tensor here, and the length of its list as the one extent.
  Shape shape{};
  /// Not zero if the caller gave counts that the default split would not give: see `Counts::digest`.
  std::uint64_t counts = 0;

  void describe(const Tensor& tensor) {
    gives = tensor ? Gives::tensor : Gives::nothing;
    dtype = tensor.dtype();
    shape = tensor.shape();
  }

  friend bool operator==(const CollectiveSpec&, const CollectiveSpec&) = default;
};

/// By `CollectiveSpec::Kind`, the name of the method of `Group`.
inline constexpr auto collective_names =
    std::to_array<std::string_view>({"barrier", "all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all",
                                     "reduce", "gather", "scatter", "all_gather_list", "all_to_all_list", "split"});

inline std::string_view to_string(CollectiveSpec::Kind kind) noexcept {
  return collective_names[static_cast<std::size_t>(kind)];
}

/// The start of one member's entry in a `Round`, as it lies on the wire. Its spec follows, packed, and then its data:
/// its tensor if that is small, or a table of shapes or of counts.
struct EntryHead {
  std::uint32_t rank : 21 = 0;
  /// Whether the member knows of a task that wants to join.
  std::uint32_t joiners : 1 = 0;
  std::uint32_t spec_bytes : 10 = 0;
  std::uint32_t data_bytes = 0;
};

/// One message of the `SpecExchange` that opens every collective.
struct Round {
  std::uint64_t group = 0;
  CollectiveId collective{};
  /// The ranks of the sender and the receiver.
  std::uint32_t source = 0, target = 0;
  /// The entries' bytes, in two parts, of which a round that has arrived or been kept has only the first. They are
  /// valid only during the call that is given the round, unless it has been kept.
  std::span<const std::byte> entries{};
  std::span<const std::byte> tail{};
  Buffer kept{};

  void keep() {
    if (kept) return;
    kept = Buffer(entries.size() + tail.size());
    std::ranges::copy(tail, std::ranges::copy(entries, kept.data()).out);
    entries = {kept.data(), kept.size()};
    tail = {};
  }
};

/// A run of elements that a collective's `Plan` sends.
struct Piece {
  std::uint64_t group = 0;
  CollectiveId collective{};
  std::uint32_t tag = 0;
  Outcome outcome{};
  /// The ranks of the sender and the receiver.
  std::uint32_t source = 0, target = 0;
};

/// Says that the sender has abandoned collectives of the group. It never overtakes a `Round` or a `Piece` on its link.
struct CollectiveAbort {
  std::uint64_t group = 0;
  FailurePtr failure{};
  /// If `first.step` is not zero, that step has ended at the sender, which abandons `first` and the step's later
  /// collectives. Otherwise it abandons all that are not in `running`.
  CollectiveId first{};
  std::vector<CollectiveId> running{};
  /// The ranks of the sender and the receiver.
  std::uint32_t source = 0, target = 0;
};

}  // namespace coterie::detail
