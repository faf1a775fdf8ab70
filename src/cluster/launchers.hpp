#pragma once

#include <coterie/cluster/cluster_spec.hpp>

#include <string>

#include "cluster/address.hpp"
#include "cluster/variables.hpp"

namespace coterie::detail {

/// A number, and the variable that it came from.
struct ValueWithSource {
  int value = 0;
  std::string variable;
};

/// How to read one launcher's variables. Each member is used only if Coterie's own variables do not give that value.
struct Launcher {
  /// The variable that holds the rank.
  const char* rank;
  ValueWithSource (*size)(const Variables&);
  /// Where rank 0 listens.
  Address (*meeting)(const Variables&);
  /// Every task's address, or an empty cluster if they have to register. May be null.
  ClusterSpec (*cluster)(const Variables&);
};

/// The innermost launcher that has set its variables, or null.
const Launcher* find_launcher(const Variables& variables);

/// Reads a number of tasks from the variable `name`.
ValueWithSource size_in(const Variables& variables, const std::string& name);

}  // namespace coterie::detail
