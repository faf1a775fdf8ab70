#pragma once

// The scenario for peer programs: tasks that all run `peer_program`, with no client.

#include <coterie/server/server.hpp>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "simulation/wires.hpp"

namespace simulation::peers {

inline constexpr Time connect_timeout = 3s;
inline constexpr Time stop_timeout = 4s;
/// A task that moves gets a host of this much higher a number.
inline constexpr Host hosts_apart = 100;

/// What a seed decides before anything runs.
struct Casting {
  std::size_t tasks = 1;
  /// The first so many tasks found the group, and the rest join it later.
  std::size_t founders = 1;
  /// Whether the founders' cluster leaves the others out.
  bool outsiders = false;
  bool enrols = false;
  std::size_t leader = 0;
  std::string secret;
  Weather weather;
  FastPathPlan fast_paths;
  Time peer_timeout{};
  int min_size = 1;
  /// In each generation.
  std::size_t acts = 0;
  std::size_t faults = 0;
  /// Otherwise the faults are crashes, stops and harmless delays, and the tasks can always tell who is alive.
  bool breaks_links = false;
  /// Otherwise the servers stay up until their counters have been read.
  bool stops_at_once = false;
  /// If not zero, it seeds the programs' only collectives, after which they stop while links are still being made.
  std::uint64_t brief = 0;

  /// Small enough, in some runs, that tensors stay with their senders until they are received.
  std::size_t peer_bytes = co::Limits().peer_bytes;

  static Casting draw(Dice dice);
};

/// One process in one task's place.
struct Player {
  std::size_t task = 0;
  Host host = 0;
  /// No other process has it.
  std::uint32_t serial = 0;
  bool restarted = false;
  Dice dice{0};
  std::shared_ptr<Process> process{};
  co::Server server{};

  /// What `group` and `regroup` gave it, by generation.
  std::map<std::uint64_t, std::vector<co::DeviceName>> groups{};
  co::Group latest_group{};
  /// Names the generation in which it has nothing left to do but vote, and when its latest vote began.
  std::optional<std::uint64_t> idle_in{};
  Time voted_at{};
  /// The wait that it is in, unless that may rightly last as long as the faults do.
  std::string awaited{};
  Time waiting_since{};
  bool stopping = false;
  bool ended = false;

  bool live() const { return process->alive() && !stopping; }
};

/// The moments of a program at which a fault may be aimed.
enum class Cue : std::uint8_t { start, act, regrouping, regrouped };

/// The processes, the faults that strike them, and the record that their programs are checked against.
class Troupe {
 public:
  Troupe(Casting drawn, Dice dice, bool trace);
  Troupe(const Troupe&) = delete;
  Troupe& operator=(const Troupe&) = delete;
  ~Troupe();

  /// The whole run. Throws a `Violation`.
  void perform();

  // For the programs.

  co::ServerOptions options_of(const Player& player) const;
  void cue(Cue moment, const Player& player);
  /// Fails the run unless `holds`.
  void expect(const Player& player, bool holds, const std::string& otherwise);
  /// Whether nothing has been harmed since the group was last whole.
  bool calm() const noexcept { return harmed_.empty(); }
  /// The error needs a cause.
  void judge(const Player& player, const std::string& what, const co::Error& error);
  /// The player leaves what the others may be waiting for, so their errors may name it.
  void excuse(const Player& player) { gave_up_.insert(player.task); }
  /// Everyone who reports on `subject` must report the same.
  void agree(const Player& player, const std::string& what, std::uint64_t subject, std::uint64_t value);
  /// Stops the player's process for a moment that is longer than a second, and harms nobody.
  void stall(const Player& player);
  void on_group(Player& player, const co::Group& group);
  /// `Server::start` has failed, so the process exits and is started again.
  void on_false_start(const Player& player);
  /// For how long the task has had no process.
  Time time_down(std::size_t task) const;

  const Casting casting;
  World world;
  /// The programs vote on it, and then play their last acts.
  bool finale = false;
  /// All that any program has used.
  std::set<co::StepId> steps;
  std::size_t successes = 0;
  std::size_t errors = 0;

 private:
  struct Ambush {
    Cue moment;
    std::size_t countdown;
  };

  void start(std::size_t task, bool may_move);
  void kill(std::size_t task);
  void lay_ambush(bool first);
  void strike(std::size_t cued);
  void crash(std::size_t task);
  void crash_several(std::size_t task);
  void stop(std::size_t task);
  void vanish(std::size_t task);
  void cut(std::size_t task);
  void delay(std::size_t task);
  void isolate(std::size_t task);
  void block(Host from, Host to, Time time);
  void pause(std::size_t task, Time time);
  void restart_later(std::size_t task);
  void undo_after(Time time, std::function<void()> undo);
  Time harmful();

  /// Whether every process with a server is idle in one group of them all, and has voted there since then.
  bool settled(Time since) const;
  /// Like `World::run_until`, and no wait may last too long meanwhile.
  bool watch_until(const std::function<bool()>& done, Time limit);
  std::string whereabouts() const;
  void endure_faults();
  void recover();
  void drill();
  void finish();

  Dice dice_;
  Wires wires_;
  std::vector<std::shared_ptr<Player>> players_;
  std::vector<Host> hosts_;
  std::vector<Time> down_since_;
  std::uint32_t serials_ = 0;

  std::set<std::size_t> harmed_;
  std::set<std::size_t> gave_up_;
  std::map<std::pair<std::string, std::uint64_t>, std::uint64_t> agreed_;
  std::optional<Ambush> ambush_;
  std::size_t faults_left_;
  bool healed_ = false;
  Time last_fault_{};
  /// What harmless delays may still add up to.
  Time slack_ = 1s;
  std::map<std::uint64_t, std::function<void()>> undos_;
  std::uint64_t next_undo_ = 0;
};

inline co::DeviceName name_of(std::size_t task) { return co::DeviceName::of_task("worker", static_cast<int>(task)); }

co::Async<> peer_program(Troupe* troupe, std::shared_ptr<Player> player);

}  // namespace simulation::peers
