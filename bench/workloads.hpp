#pragma once

#include <array>
#include <chrono>
#include <string>
#include <string_view>

#include "report.hpp"

namespace bench {

/// How long to measure. The defaults are the method by which other systems are measured too.
struct Method {
  std::chrono::duration<double> least_batch_time{0.15};
  int batches = 7;
  /// For what can be timed only once in a process. One more comes first, to warm the page cache.
  int fresh_processes = 5;
  std::chrono::duration<double> idle_time{1};
  int soak_seconds = 60;
  /// Shortens whatever else is long, at the price of figures that mean little.
  bool brief = false;
};

/// What a workload is given. It throws if a result is wrong.
struct Bench {
  Method method;
  Report report;
  /// The paths of this program and of `coterie`.
  std::string self, coterie;
};

void op_roundtrip(Bench& bench);
void op_throughput(Bench& bench);
void pingpong(Bench& bench);
void function_call(Bench& bench);
void user_op(Bench& bench);
void scaling(Bench& bench);
void context_create(Bench& bench);
void cluster_update(Bench& bench);
void failure_kill(Bench& bench);
void failure_stop(Bench& bench);
void footprint(Bench& bench);
void soak(Bench& bench);

struct Workload {
  std::string_view name;
  void (*run)(Bench&);
  bool by_default = true;
};

inline constexpr std::array workloads{
    Workload{"op_roundtrip", op_roundtrip},
    Workload{"op_throughput", op_throughput},
    Workload{"pingpong", pingpong},
    Workload{"function_call", function_call},
    Workload{"user_op", user_op},
    Workload{"scaling", scaling},
    Workload{"context_create", context_create},
    Workload{"cluster_update", cluster_update},
    Workload{"failure_kill", failure_kill},
    Workload{"failure_stop", failure_stop},
    Workload{"footprint", footprint},
    Workload{.name = "soak", .run = soak, .by_default = false},
};

/// A part that a workload has a fresh process play, as `coterie-bench --role NAME ARGUMENT`.
struct Role {
  std::string_view name;
  void (*play)(const Bench& bench, const std::string& argument);
};

void new_client(const Bench& bench, const std::string& cluster);
void updating_client(const Bench& bench, const std::string& cluster);
void bereft_client(const Bench& bench, const std::string& signal);
void scaling_client(const Bench& bench, const std::string& trial_and_count);

inline constexpr std::array roles{Role{"new_client", new_client}, Role{"updating_client", updating_client},
                                  Role{"bereft_client", bereft_client}, Role{"scaling_client", scaling_client}};

/// `coterie-bench worker`: `coterie worker` with two more ops. `Empty` returns its input, and `Receive` waits for the
/// client to send it "value" through the rendezvous.
int worker_with_own_ops(int argc, char** argv);

}  // namespace bench
