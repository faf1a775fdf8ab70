#pragma once

#include <coterie/cluster/stats.hpp>
#include <coterie/cluster/step_id.hpp>
#include <coterie/rendezvous/resources.hpp>

#include <map>
#include <memory>
#include <mutex>

#include "base/checked_mutex.hpp"
#include "rendezvous/step_set.hpp"

namespace coterie::detail {

/// A session's steps: which have ended, and the resources of those that have not. Channels, collectives and ops all ask
/// this table whether their step has ended, and `SessionCore::end_step` ends it for all three.
class StepTable {
 public:
  // From any thread.

  bool has_ended(StepId step) const {
    if (step == 0) return false;
    const std::lock_guard lock(mutex_);
    return ended_.contains(step);
  }
  void mark_ended(StepId step) {
    const std::lock_guard lock(mutex_);
    ended_.insert(step, step);
  }

  // On the strand.

  /// Finds or adds the step's state.
  const std::shared_ptr<StepScope>& open(StepId step) {
    std::shared_ptr<StepScope>& scope = open_[step];
    if (!scope) scope = std::make_shared<StepScope>(step);
    return scope;
  }
  void free(StepId step) {
    if (const auto scope = open_.extract(step)) scope.mapped()->resources.clear();
  }
  void free_all() { open_.clear(); }

  void add_to(Stats& stats) const {
    stats.steps += open_.size();
    for (const auto& [id, scope] : open_) stats.resources += scope->resources.size();
    const std::lock_guard lock(mutex_);
    stats.ended_step_runs += ended_.runs();
  }

 private:
  mutable CheckedMutex mutex_;
  StepSet ended_;
  std::map<StepId, std::shared_ptr<StepScope>> open_;
};

}  // namespace coterie::detail
