#pragma once

// What the members of a group send each other on the data plane.

#include <coterie/cluster/step_id.hpp>
#include <coterie/tensor/tensor.hpp>

#include <compare>
#include <cstdint>
#include <vector>

#include "cluster/view.hpp"

namespace coterie::detail {

/// A tensor, or the failure that took its place, or neither: an op without outputs ends with neither.
struct Outcome {
  Tensor tensor{};
  FailurePtr failure{};
};

/// One collective of a group: each step counts its own.
struct CollectiveId {
  StepId step = 0;
  std::uint64_t number = 0;

  friend auto operator<=>(const CollectiveId&, const CollectiveId&) = default;
};

/// What one member asks of a collective.
struct CollectiveSpec {
  enum class Kind : std::uint8_t { barrier, all_reduce, broadcast, all_gather, reduce_scatter, all_to_all };

  Kind kind = Kind::barrier;
  std::uint8_t reduce = 0;
  bool has_tensor = false;
  DType dtype = DType::f32;
  std::int32_t root = 0;
  Shape shape{};

  friend bool operator==(const CollectiveSpec&, const CollectiveSpec&) = default;
};

struct Piece {
  std::uint64_t group = 0;
  CollectiveId turn{};
  /// In the opening exchange: the intent of rank `index`, and its tensor if that is small. Otherwise `index` is the
  /// plan's tag for a run of elements.
  bool opening = false;
  /// Whether that rank knows of a task that wants to join.
  bool joiners = false;
  std::uint32_t index = 0;
  CollectiveSpec spec{};
  Outcome outcome{};
};

/// The sender gives up on collectives of the group. It never overtakes a piece.
struct CollectiveAbort {
  std::uint64_t group = 0;
  FailurePtr failure{};
  /// If its step is not zero: on this turn and the later ones of that step, which has ended there. Otherwise on all
  /// that are not `running`.
  CollectiveId from{};
  std::vector<CollectiveId> running{};
};

}  // namespace coterie::detail
