#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "simulation/activities.hpp"
#include "simulation/workload.hpp"

namespace simulation {

/// Takes one run through its phases. Each runs the world, and throws `Violation` if a check fails.
class Director {
 public:
  Director(Plan plan, Dice dice, bool trace);
  Director(const Director&) = delete;
  Director& operator=(const Director&) = delete;
  ~Director();

  /// Connects, and if a fault prevents that, checks that nothing was left behind, heals and connects again.
  void connect();
  /// Runs the plan's actors to their end, with `faults` among them.
  void play_round(std::size_t faults, bool close_meanwhile);
  /// Runs `body` on the client. It must end.
  void play(const std::string& what, co::Async<> body);
  /// Ends all faults, takes the lost tasks back, and checks that everything works and nothing is held.
  void mend();
  /// Ends the context as the plan says, and checks that every worker lets go of it.
  void finish();

  Cluster& cluster() noexcept { return cluster_; }
  Workload& workload() noexcept { return workload_; }

 private:
  co::Async<> try_to_connect();
  co::Async<> watch_events();
  co::Async<> act(std::size_t faults);
  co::Async<> close_soon();
  co::Async<> close();
  co::Async<> drop();
  co::Async<> take_back_lost();
  co::Async<> hear_errors();
  co::Async<> call_survivors();
  co::Async<> probe();
  co::Async<> expect_empty();
  void settle();

  Cluster cluster_;
  Workload workload_;
  std::vector<const Activity*> menu_;
  std::unique_ptr<co::Scope> watcher_;
  /// Whether each task is alive, by the events alone.
  std::map<Host, bool> told_;
};

}  // namespace simulation
