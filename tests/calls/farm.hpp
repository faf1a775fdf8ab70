#pragma once

#include <coterie/base/completions.hpp>
#include <coterie/remote/pool.hpp>

#include "calls/procedures.hpp"
#include "support/cluster.hpp"

/// Workers that have `procedures::all` and one thread each.
struct Farm : Cluster {
  Farm() = default;
  explicit Farm(int workers, co::ContextOptions options = {})
      : Cluster(workers, std::move(options), worker_options()) {}

  static co::ServerOptions worker_options() { return {.ops = procedures::all(), .threads = 1}; }

  std::int64_t counter(const std::string& key) const { return wait(ctx.store().add(key, 0)); }
  /// These two are for `procedures::hold`.
  void await_begun(const std::string& key, std::int64_t runs = 1) const {
    eventually([&] { return counter(key + "/began") == runs; });
  }
  void release(const std::string& key) const { wait(ctx.store().set(key + "/go", "")); }
};

inline std::vector<int> numbers_below(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}
