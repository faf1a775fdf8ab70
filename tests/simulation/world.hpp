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

#include "base/own_loop.hpp"
#include "simulation/dice.hpp"
#include "simulation/fast_paths.hpp"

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

/// One simulated process: a loop and compute threads, which run only when the world gives them a turn. The loop is
/// the library's `OwnLoop`, or else a plain `io_context` such as a host program has.
class Process final : public std::enable_shared_from_this<Process>, private co::detail::OwnLoop::Stepper {
 public:
  Process(World& world, std::string name, bool own_loop);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() = default;

  const std::string& name() const noexcept { return name_; }
  bool alive() const noexcept { return alive_; }
  asio::execution_context& loop() { return own_loop_ ? own_loop_->context() : *plain_loop_; }
  asio::any_io_executor executor();
  /// Runs each kernel as an event of its own, after a random wait.
  co::Compute compute();

  /// Queues `handler` as the kernel's completion of a read or a timer would.
  void post(std::function<void()> handler);
  /// Says that a stream which the loop polls has become ready.
  void on_stream_ready();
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

  /// The turns that the process has begun, and its writes to sockets.
  std::uint64_t turns() const noexcept { return turns_; }
  std::uint64_t writes() const noexcept { return writes_; }
  void count_write() noexcept { ++writes_; }

 private:
  friend class World;
  class Clock;

  void post(const asio::any_io_executor& target, std::function<void()> handler);
  void wake();
  /// False if there was nothing to do.
  bool take_turn();
  bool step_plain_loop();
  bool step_own_loop();
  bool on_idle_poll() override;
  void on_waited_in_place() override;

  World& world_;
  const std::string name_;
  const std::uint64_t number_;
  // A live process has one of these two.
  std::unique_ptr<asio::io_context> plain_loop_;
  std::unique_ptr<co::detail::OwnLoop> own_loop_;
  std::deque<co::Job> jobs_;
  int pauses_ = 0;
  Time paused_at_{};
  Time time_paused_{};
  bool alive_ = true;
  bool queued_ = false;
  std::uint64_t turns_ = 0;
  std::uint64_t writes_ = 0;

  /// Whether the loop's thread is in `on_idle_poll`, further up the stack.
  bool waiting_in_place_ = false;
  /// Whether that wait should poll again.
  bool has_event_ = false;
  /// Ends all the waits in place of the present turn, as a tick of the coarse clock does on a real loop.
  std::optional<Time> wait_deadline_;
};

/// Virtual time, and the seeded order in which processes run. While a coroutine waits in place, the world goes on
/// inside that wait, on the same stack.
class World {
 public:
  World(Dice dice, FastPathPlan plan, bool trace) : fast_paths(plan), dice_(dice), trace_(trace) {}
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World() = default;

  /// A run that takes more is taken to spin.
  std::uint64_t most_steps = 20'000'000;

  Time now() const noexcept { return now_; }
  std::shared_ptr<Process> start_process(std::string name);
  /// Runs `event` outside any process. Waits in place end first, so `event` may pause or kill a process.
  void after(Time delay, std::function<void()> event);
  /// Like `after`, for an `event` that only hands something to a process, and so may run inside a wait in place.
  void deliver_after(Time delay, std::function<void()> event);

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

  const FastPathPlan fast_paths;
  FastPathCounts taken;

 private:
  friend class Process;

  struct Event {
    std::function<void()> run;
    bool is_delivery;
  };

  /// Runs one event or one turn, or else moves the time on. Returns false if `deadline` has come, or if the next event
  /// must wait for the end of the waits in place.
  bool step(Time deadline);
  void run_a_process();

  Dice dice_;
  const bool trace_;
  Time now_{};
  std::multimap<Time, Event> events_;
  std::vector<std::shared_ptr<Process>> runnable_;
  /// Of the waits in place that are on the stack, the innermost last.
  std::vector<Time> wait_deadlines_;
  std::uint64_t processes_ = 0;
  std::uint64_t steps_ = 0;
  Digest digest_;
  std::optional<std::string> violation_;
};

}  // namespace simulation
