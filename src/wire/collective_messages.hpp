#pragma once

// The data messages between the members of a group.

#include <coterie/cluster/step_id.hpp>
#include <coterie/tensor/tensor.hpp>

#include <array>
#include <compare>
#include <cstdint>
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

  Kind kind = Kind::barrier;
  std::uint8_t reduce = 0;
  bool has_tensor = false;
  DType dtype = DType::f32;
  std::int32_t root = 0;
  /// A list collective has no tensor here, and the length of its list as the one extent.
  Shape shape{};

  friend bool operator==(const CollectiveSpec&, const CollectiveSpec&) = default;
};

/// By `CollectiveSpec::Kind`, the name of the method of `Group`.
inline constexpr auto collective_names =
    std::to_array<std::string_view>({"barrier", "all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all",
                                     "reduce", "gather", "scatter", "all_gather_list", "all_to_all_list", "split"});

inline std::string_view to_string(CollectiveSpec::Kind kind) noexcept {
  return collective_names[static_cast<std::size_t>(kind)];
}

/// One message of a collective.
struct Piece {
  std::uint64_t group = 0;
  CollectiveId collective{};
  /// If set, the piece has the `spec` of rank `index`, and that rank's tensor if it is small, or its table of shapes.
  /// If not, `index` is the plan's tag for a run of elements, and `joiners` and `spec` are not sent.
  bool has_spec = false;
  /// Whether rank `index` knows of a task that wants to join.
  bool joiners = false;
  std::uint32_t index = 0;
  CollectiveSpec spec{};
  Outcome outcome{};
  /// The ranks of the sender and the receiver.
  std::uint32_t source = 0, target = 0;
};

/// Says that the sender has abandoned collectives of the group. It never overtakes a `Piece` on its link.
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
