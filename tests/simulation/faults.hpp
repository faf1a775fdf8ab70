#pragma once

#include <cstddef>
#include <functional>
#include <map>

#include "simulation/cluster.hpp"

namespace simulation {

/// Draws faults, and records in the cluster's `Damage` whom each may harm.
class Faults {
 public:
  Faults(Cluster& cluster, Dice dice) : cluster_(cluster), dice_(dice) {}

  /// Allows `count` more, until the next `heal`.
  void arm(std::size_t count);
  /// One fault, if any is left, within a few round trips from now.
  void strike_soon();
  /// Ends every fault and restarts the workers that are down.
  void heal();

 private:
  void strike();
  void cut(Host host);
  void partition(Host host);
  void pause(Host host);
  void stall_client(Host host);
  void crash(Host host);
  void vanish(Host host);
  void stop(Host host);

  /// A share of the time that all delays together may take without harm.
  Time harmless();
  /// Too long to go unnoticed, or near the line; perhaps until `heal`.
  Time harmful();
  void restart_later(Host host);
  void undo_after(Time time, std::function<void()> undo);

  Cluster& cluster_;
  Dice dice_;
  std::size_t left_ = 0;
  Time slack_{};
  std::size_t heals_ = 0;
  std::size_t next_undo_ = 0;
  std::map<std::size_t, std::function<void()>> undos_;
};

}  // namespace simulation
