#pragma once

#include <coterie/cluster/cluster_spec.hpp>
#include <coterie/server/server.hpp>
#include <optional>
#include <set>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "simulation/plan.hpp"

namespace simulation {

/// The mailbox that every worker reads, slowly.
inline constexpr const char* inbox = "inbox";

/// The simulated machines, with a real server on each worker's. It is driven from outside the processes.
class Cluster {
 public:
  Cluster(Plan drawn, Dice dice, bool trace);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster();

  co::ClusterSpec first_spec() const;
  co::ContextOptions context_options();
  const std::shared_ptr<Process>& process(Host host) const { return machines_.at(host).process; }
  /// Whether the worker is running, and has not been told to stop.
  bool serving(Host host) const { return machines_.at(host).serving; }

  /// What the worker's present process has taken from its `inbox`.
  const std::vector<co::Tensor>& mail(Host host) const { return *machines_.at(host).mail; }

  /// Starts a fresh process, in place of any that is there.
  void start(Host host);
  void crash(Host host);
  /// `Server::stop`, or with a `grace` `Server::drain`, and then the process exits.
  void stop(Host host, std::optional<Time> grace = {});

  /// Runs the world until `body` has ended on the host. It is a violation if that takes longer than `limit`.
  void complete(Host host, const std::string& what, co::Async<> body, Time limit);
  /// What `stats` shows of a task that should hold nothing but `contexts` sessions; empty if that is so.
  std::string leftovers(Host host, const co::Stats& stats, std::size_t contexts);
  /// Gives the workers `limit` to hold nothing but `contexts(host)` sessions.
  void expect_idle(const std::function<std::size_t(Host)>& contexts, Time limit);
  /// Stops every server, and checks that no socket is left.
  void shut_down();

  const Plan plan;
  World world;
  Wires wires;
  Damage damage;
  /// Resources that were made and are not known to be dropped.
  std::map<std::pair<Host, co::Lifetime>, std::size_t> deposits;
  /// For each call of a pool that has run, by its id, the attempts that have.
  std::map<std::uint64_t, std::set<std::uint32_t>> runs;

 private:
  struct Machine {
    std::shared_ptr<Process> process;
    std::shared_ptr<co::Server> server;
    std::shared_ptr<std::vector<co::Tensor>> mail;
    bool serving = false;
  };

  co::LogSink log_of(Host host);

  std::vector<Machine> machines_;
};

}  // namespace simulation
