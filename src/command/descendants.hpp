#pragma once

// Lists and kills this process's descendants. After `adopt_orphans` they remain descendants even if their parents end.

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

/// Lists all descendants except `spared` and their descendants. Finds none without a `/proc` of this PID namespace.
std::vector<Descendant> descendants(std::span<const Descendant> spared = {});

/// Kills `descendants(spared)`, and returns once they have ended and are reaped.
void kill_descendants(std::span<const Descendant> spared = {});

}  // namespace coterie::detail
