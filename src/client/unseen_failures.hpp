#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>

#include "cluster/view.hpp"

namespace coterie::detail {

/// The failures that nobody has seen, so that `sync` can report each cause once. A wait may see a failure before its
/// own task's report arrives, or after. Past a few thousand, more add nothing and are dropped.
class UnseenFailures {
 public:
  void record(const FailurePtr& failure) {
    if (!seen_.contains(failure->origin) && unseen_.size() < most) unseen_.emplace(failure->origin, failure);
  }
  /// Records `failure` even if it was seen before. For new work on a lost task, whose failure nobody knows of yet.
  void record_again(const FailurePtr& failure) {
    seen_.erase(failure->origin);
    record(failure);
  }

  void mark_seen(std::uint64_t origin) {
    unseen_.erase(origin);
    seen_.insert(origin);
    if (seen_.size() > most) seen_.erase(seen_.begin());
  }

  /// The failure of the earliest op, with lost tasks after all ops; null if there is none.
  FailurePtr first_unseen() const { return unseen_.empty() ? nullptr : unseen_.begin()->second; }

 private:
  static constexpr std::size_t most = 4096;

  std::map<std::uint64_t, FailurePtr> unseen_;
  std::set<std::uint64_t> seen_;
};

}  // namespace coterie::detail
