#pragma once

// Work that aims at the fast paths, and counts those that the world cannot see by itself. A direct send, an inline
// collective and an early batch all show in the same way: the call writes to a socket without waiting for another turn.

#include <memory>
#include <span>

#include "simulation/activities.hpp"
#include "simulation/troupe.hpp"

namespace simulation {

/// Activities for the client, which run among the others and under the same faults.
std::span<const Activity> client_drills();

namespace peers {

/// One member's part in a run of collectives and echoes with no pause between them. No fault may strike meanwhile.
co::Async<> peer_drill(Troupe* troupe, std::shared_ptr<Player> player, co::StepId step);

}  // namespace peers
}  // namespace simulation
