#pragma once

// Finds a process's place in its cluster from a launcher's environment variables; docs/launching.md has the rules.

#include <coterie/cluster/cluster_spec.hpp>

#include <string>

#include "cluster/variables.hpp"

namespace coterie::detail {

/// A process's task, with either `cluster`, or else `meet_at` and `size`. The fields are those of `ServerOptions`.
struct TaskPlace {
  DeviceName task{};
  ClusterSpec cluster{};
  std::string meet_at{};
  int size = 0;
  std::string listen{};
  std::string advertise{};
  DeviceName leader{};
  bool cluster_in_any_order = false;
};

/// Whether the variables mean to give this process a place, well formed or not.
bool has_place(const Variables& variables);

/// Throws `failed_precondition` for a variable that is missing and `invalid_argument` for a bad one, naming it.
TaskPlace find_place(const Variables& variables);

}  // namespace coterie::detail
