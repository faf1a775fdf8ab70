#pragma once

#include <coterie/cluster/cluster_spec.hpp>

#include <optional>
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
bool has_launcher(const Variables& variables);

// For the readers of launchers' variables.

inline constexpr int last_port = 65535;
inline constexpr const char* loopback_host = "127.0.0.1";

/// Reads `COTERIE_PORT`.
std::optional<int> chosen_port(const Variables& variables);
/// Derives the first port of a job from its id. The ports lie below those that the kernel hands out, and below
/// torchrun's 29400 and 29500. Any 70 jobs in a row are at least 257 ports apart, and so are the first 8 steps of any 8
/// jobs in a row.
int port_of_job(std::uint64_t job, std::uint64_t step = 0);
Address address_at(const std::string& host, int port);
/// Reads a number of tasks from the variable `name`.
ValueWithSource size_in(const Variables& variables, const std::string& name);

}  // namespace coterie::detail
