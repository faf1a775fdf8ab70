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
void context_create(Bench& bench);
void footprint(Bench& bench);

struct Workload {
  std::string_view name;
  void (*run)(Bench&);
};

inline constexpr std::array workloads{
    Workload{"op_roundtrip", op_roundtrip}, Workload{"op_throughput", op_throughput},
    Workload{"pingpong", pingpong},         Workload{"context_create", context_create},
    Workload{"footprint", footprint},
};

/// A part that a workload has a fresh process play, as `coterie-bench --role NAME ARGUMENT`.
struct Role {
  std::string_view name;
  void (*play)(const std::string& argument);
};

void new_client(const std::string& cluster);

inline constexpr std::array roles{Role{"new_client", new_client}};

}  // namespace bench
