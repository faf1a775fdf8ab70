#pragma once

#include <coterie/base/async.hpp>
#include <coterie/base/job.hpp>

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "simulation/dice.hpp"

namespace simulation {

namespace co = coterie;
using namespace std::chrono_literals;

/// Virtual time, in whole numbers so that it is the same everywhere.
using Time = std::chrono::nanoseconds;

inline Time up_to(Dice& dice, Time most) { return Time(dice.any_scale(static_cast<std::size_t>(most.count()))); }

/// A check did not hold.
struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class World;

/// One simulated process: a loop and compute threads, which run only when the world gives them a turn.
class Process : public std::enable_shared_from_this<Process> {
 public:
  Process(World& world, std::string name);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() = default;

  const std::string& name() const noexcept { return name_; }
  bool alive() const noexcept { return alive_; }
  asio::io_context& loop() { return *loop_; }
  /// Runs each kernel as an event of its own, after a random wait.
  co::Compute compute();

  void post(std::function<void()> handler);
  /// What `body` throws is a violation. The flag is set once it has ended.
  std::shared_ptr<const bool> spawn(co::Async<> body);

  // Pauses nest.
  void pause();
  void resume();
  bool paused() const noexcept { return pauses_ != 0; }
  /// The length of all the pauses that have ended.
  Time time_paused() const noexcept { return time_paused_; }
  /// Destroys the loop with all that waits on it.
  void kill();

 private:
  friend class World;
  class Clock;

  void wake();
  /// False if there was nothing to do.
  bool take_turn();

  World& world_;
  const std::string name_;
  const std::uint64_t number_;
  std::unique_ptr<asio::io_context> loop_;
  std::deque<co::Job> jobs_;
  int pauses_ = 0;
  Time paused_at_{};
  Time time_paused_{};
  bool alive_ = true;
  bool queued_ = false;
};

/// Virtual time, and the seeded order in which processes run.
class World {
 public:
  World(Dice dice, bool trace) : dice_(dice), trace_(trace) {}
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World() = default;

  Time now() const noexcept { return now_; }
  std::shared_ptr<Process> start_process(std::string name);
  /// Runs `event` outside any process.
  void after(Time delay, std::function<void()> event);

  /// False if `limit` passed first. Throws the first violation.
  bool run_until(const std::function<bool()>& done, Time limit);
  void run_for(Time time);

  /// Adds a line to the digest and the trace.
  void note(const std::string& line);
  void note(std::uint64_t word) noexcept { digest_.add(word); }
  /// Adds a line to the trace alone, for text that depends on the libraries' versions.
  void remark(const std::string& line) const;
  bool tracing() const noexcept { return trace_; }
  /// Ends the run at the next step. Unlike an exception, nothing in the runtime can swallow it.
  void fail(const std::string& violation);

  std::uint64_t digest() const noexcept { return digest_.value(); }
  std::uint64_t steps() const noexcept { return steps_; }

 private:
  friend class Process;

  void run_a_process();

  Dice dice_;
  const bool trace_;
  Time now_{};
  std::multimap<Time, std::function<void()>> events_;
  std::vector<std::shared_ptr<Process>> runnable_;
  std::uint64_t processes_ = 0;
  std::uint64_t steps_ = 0;
  Digest digest_;
  std::optional<std::string> violation_;
};

}  // namespace simulation
