#pragma once

#include <coterie/base/error.hpp>
#include <coterie/cluster/step_id.hpp>

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "base/checked_mutex.hpp"

namespace coterie::detail {

/// The present id of each step sequence on one task. Thread-safe.
class StepIds {
 public:
  void set(std::uint64_t key, StepId id) {
    const std::lock_guard lock(mutex_);
    ids_[key] = id % step_id_count;
  }

  /// Throws `failed_precondition` if there is none.
  StepId get(std::uint64_t key) const {
    const std::lock_guard lock(mutex_);
    const auto found = ids_.find(key);
    if (found != ids_.end() && found->second) return *found->second;
    const char* why = found == ids_.end() ? " has no id before a refresh"
                                          : " needs a refresh, because an id other than its present one was retired";
    throw Error(Code::failed_precondition, "step sequence " + std::to_string(key) + why);
  }

  void retire(std::uint64_t key, StepId id) {
    const std::lock_guard lock(mutex_);
    const auto found = ids_.find(key);
    if (found == ids_.end()) return;
    found->second = found->second == id ? std::optional((id + 1) % step_id_count) : std::nullopt;
  }

 private:
  mutable CheckedMutex mutex_;
  std::map<std::uint64_t, std::optional<StepId>> ids_;
};

}  // namespace coterie::detail
