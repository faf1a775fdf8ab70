#pragma once

#include <algorithm>
#include <iterator>
#include <map>

#include "wire/messages.hpp"

namespace coterie::detail {

/// A set of steps, kept as ranges: steps are numbered consecutively, so it grows only with those still open.
class StepSet {
 public:
  bool contains(StepId step) const noexcept {
    const auto after = ranges_.upper_bound(step);
    return after != ranges_.begin() && step <= std::prev(after)->second;
  }

  /// Both ends count.
  void insert(StepId first, StepId last) {
    auto next = ranges_.upper_bound(first);
    if (next != ranges_.begin() && touches(std::prev(next)->second, first)) --next;
    while (next != ranges_.end() && touches(last, next->first)) {
      first = std::min(first, next->first);
      last = std::max(last, next->second);
      next = ranges_.erase(next);
    }
    ranges_.emplace_hint(next, first, last);
  }

  /// First to last.
  const std::map<StepId, StepId>& ranges() const noexcept { return ranges_; }

 private:
  static bool touches(StepId last, StepId next_first) noexcept { return next_first <= last || next_first - last == 1; }

  std::map<StepId, StepId> ranges_;
};

}  // namespace coterie::detail
