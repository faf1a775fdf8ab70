#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "report.hpp"

namespace bench {

/// Allocations, system calls and page faults, in that order. What cannot be counted here is NaN.
using Costs = std::array<double, 3>;

inline Costs difference(Costs later, const Costs& earlier) {
  for (std::size_t i = 0; i < later.size(); ++i) later[i] -= earlier[i];
  return later;
}

/// Counts what all threads of this process do while it exists. Processes that are started meanwhile count too.
class Meter {
 public:
  Meter();
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter();

  /// The totals so far, without the system calls that reading them takes.
  Costs read();

 private:
  void close_counters() noexcept;

  bool sees_allocations_ = false;
  /// One for each thread that there was at first; a new thread adds to its parent's.
  std::vector<int> counters_;
  std::uint64_t own_calls_ = 0;
};

/// Adds the three rows of what `row.workload` cost for each of `ops`, summed over the processes.
void report_costs(Report& report, const Row& row, std::span<const Costs> processes, std::int64_t ops);

}  // namespace bench
