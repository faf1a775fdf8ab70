#pragma once

// Reads Slurm's variables, for its `Launcher`.

#include "cluster/launchers.hpp"

namespace coterie::detail {

ValueWithSource slurm_size(const Variables& variables);
Address slurm_meeting(const Variables& variables);
/// The addresses are right as a set, and this task has its own. With several nodes, the others' may be in the wrong
/// order: Slurm may rank the nodes by their topology, and no variable says so.
ClusterSpec slurm_cluster(const Variables& variables);

}  // namespace coterie::detail
