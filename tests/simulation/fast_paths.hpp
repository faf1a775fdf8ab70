#pragma once

#include <cstddef>
#include <string>

#include <fmt/format.h>

#include "simulation/dice.hpp"

namespace simulation {

/// Which of the runtime's fast paths a run makes possible. The defaults rule them all out.
struct FastPathPlan {
  static FastPathPlan draw(Dice& dice) {
    FastPathPlan plan;
    plan.own_loop_percent = dice.pick<std::size_t>({0, 50, 100, 100});
    plan.lending_percent = dice.pick<std::size_t>({0, 0, 50, 100});
    plan.loses_descriptors = plan.lending_percent != 0 && dice.one_in(2);
    return plan;
  }

  bool any() const noexcept { return own_loop_percent != 0 || lending_percent != 0; }
  std::string str() const {
    return fmt::format("own loops {}%, lending {}%, loses descriptors {}", own_loop_percent, lending_percent,
                       loses_descriptors);
  }

  /// The chance that a process runs on an `OwnLoop`, and not on a plain `io_context`.
  std::size_t own_loop_percent = 0;
  /// The chance that two hosts share memory, so that their links lend large tensors.
  std::size_t lending_percent = 0;
  /// Whether some of the descriptors that a link sends are refused, or do not arrive.
  bool loses_descriptors = false;
};

/// How often each fast path was taken. The first three are counted only in the drills: see drills.hpp.
struct FastPathCounts {
  FastPathCounts& operator+=(const FastPathCounts& other) noexcept {
    direct_sends += other.direct_sends;
    inline_collectives += other.inline_collectives;
    early_batches += other.early_batches;
    waits_in_place += other.waits_in_place;
    regions_lent += other.regions_lent;
    descriptors_lost += other.descriptors_lost;
    return *this;
  }
  friend bool operator==(const FastPathCounts&, const FastPathCounts&) = default;

  std::string str() const {
    return fmt::format(
        "{} direct sends, {} inline collectives, {} early batches, {} waits in place, {} regions lent, "
        "{} descriptors lost",
        direct_sends, inline_collectives, early_batches, waits_in_place, regions_lent, descriptors_lost);
  }

  std::size_t direct_sends = 0;
  std::size_t inline_collectives = 0;
  std::size_t early_batches = 0;
  /// Waits that ended without suspending.
  std::size_t waits_in_place = 0;
  /// Descriptors that a borrower took. It maps each region once, however many tensors are then lent from it.
  std::size_t regions_lent = 0;
  /// Descriptors that a borrower looked for in vain, so that it had to ask for the tensor's bytes.
  std::size_t descriptors_lost = 0;
};

}  // namespace simulation
