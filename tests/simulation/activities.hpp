#pragma once

// What the simulated client does. Each file of activities has one subject, and adds its own kernels.

#include <coterie/base/asio.hpp>
#include <coterie/kernel/registry.hpp>

#include <cstddef>
#include <string_view>
#include <vector>

namespace simulation {

class Workload;

/// One thing to do. It runs beside others, under faults, and leaves nothing behind but the values that it keeps.
struct Activity {
  std::string_view name;
  std::size_t weight;
  coterie::Async<> (*run)(Workload&);
};

struct Repertoire {
  std::vector<Activity> activities{};
  coterie::Registry ops = coterie::Registry::standard();
};

void add_calls(Repertoire& repertoire);
void add_collectives(Repertoire& repertoire);
void add_dataflow(Repertoire& repertoire);
void add_functions(Repertoire& repertoire);
void add_membership(Repertoire& repertoire);
void add_messages(Repertoire& repertoire);
void add_state(Repertoire& repertoire);

inline const Repertoire& repertoire() {
  static const Repertoire whole = [] {
    Repertoire parts;
    add_calls(parts);
    add_collectives(parts);
    add_dataflow(parts);
    add_functions(parts);
    add_membership(parts);
    add_messages(parts);
    add_state(parts);
    return parts;
  }();
  return whole;
}

}  // namespace simulation
