#pragma once

// How a call of `Group` reaches its engine, and waits for it.

#include "collective/group_engine.hpp"

namespace coterie::detail {

using Finishing = Future<Finished>;

[[noreturn]] void refuse_empty_group();

inline const GroupState& checked_group(const std::shared_ptr<GroupState>& state) {
  if (!state) refuse_empty_group();
  return *state;
}

/// Starts the collective, or has the strand start it. Any thread may call it.
Finishing submit(const std::shared_ptr<GroupState>& state, CollectiveSpec&& spec, Operands&& operands);

/// Whether the wait can end without suspending. A group of one waits for nobody, and must still let the loop run.
inline bool ends_in_place(const GroupShared& shared, const Finishing& finished) {
  return shared.topology.ranks != 1 && finished.ready_soon();
}

/// Suspends until the collective has ended, or has answered a cancellation. Both arguments must outlive the wait.
Async<> suspend_for(const std::shared_ptr<GroupShared>& shared, const Finishing& finished);

/// Throws if the wait has failed.
inline Finished& take_finished(GroupShared& shared, const Finishing& finished) {
  Finished& result = finished.value();
  shared.joiners_waiting.store(result.joiners, std::memory_order_relaxed);
  return result;
}

}  // namespace coterie::detail
