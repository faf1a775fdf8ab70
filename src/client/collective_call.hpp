#pragma once

#include <span>
#include <vector>

#include "client/state.hpp"

namespace coterie::detail {

/// One collective of `coterie::ops`, whose arguments have been checked.
struct CollectiveCall {
  struct Rank {
    std::shared_ptr<const DeviceState> device;
    /// Either may be empty. `input` is on `device`, and `after` anywhere.
    Handle input{};
    Handle after{};
  };

  CollectiveSpec spec;
  std::vector<Rank> ranks;
};

/// Issues one instruction for each rank, or records the call in this thread's trace. `results` are by rank.
void issue_collective(const CollectiveCall& call, std::span<Handle> results);

}  // namespace coterie::detail
