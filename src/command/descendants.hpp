#pragma once

// The processes below this one. They stay below it, even if their parents end, once it has called `adopt_orphans`.

#include <sys/types.h>

#include <span>
#include <vector>

namespace coterie::detail {

struct Descendant {
  pid_t id = 0;
  pid_t parent = 0;
  pid_t group = 0;
};

void adopt_orphans();

/// All but `spared` and what is below those. None are found without a `/proc` of this PID namespace.
std::vector<Descendant> descendants(std::span<const Descendant> spared = {});

/// Kills those, and returns once they have ended and are reaped.
void kill_descendants(std::span<const Descendant> spared = {});

}  // namespace coterie::detail
