#pragma once

#include <coterie/kernel/registry.hpp>

#include <string>

/// A name with a line break, an escape sequence, a quote, a C1 control and a byte that is no UTF-8.
inline constexpr const char* odd_name = "odd\n\x1b[2J\"\\ \xc2\x9b\xff é";

/// `Recv`, which the client below runs.
void add_stuck_ops(coterie::Registry& ops);

/// Says `stuck` once task 0 of `cluster` has been told to receive what task 1 never sends.
void run_stuck_client(const std::string& cluster, double keep_alive);

/// For three ranks under a launcher; each prints its rank, its process id and the cluster. In the scene `collective`
/// the last never calls the others' all-reduce, and in `ring` each receives from the next.
void run_stuck_peer(const std::string& scene);
