#include "simulation/world.hpp"

#include <coterie/base/loop.hpp>

#include <algorithm>
#include <cstdio>

#include "base/scoped_flag.hpp"

namespace simulation {
namespace {

using co::detail::OwnLoop;

/// Handlers take time, so that arrivals and alarms can fall between two of them.
constexpr Time handler_time = 200ns;
constexpr Time longest_kernel = 2ms;
/// Bounds the stack: each of these waits runs the world inside the one before.
constexpr std::size_t most_nested_waits = 6;

class SeededRandom final : public co::detail::Random {
 public:
  explicit SeededRandom(Dice dice) : dice_(dice) {}
  void fill(std::span<std::byte> bytes) override {
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(dice_.roll());
  }

 private:
  Dice dice_;
};

}  // namespace

class Process::Clock final : public co::detail::Clock {
 public:
  explicit Clock(Process& process) : world_(process.world_), process_(process.weak_from_this()) {}

  co::detail::Instant now() const override { return co::detail::Instant(world_.now()); }

  Alarm set_alarm(const asio::any_io_executor& executor, co::detail::Instant when,
                  std::function<void()> ring) override {
    auto alarm = std::make_shared<Ringer>(Ringer{executor, std::move(ring)});
    world_.deliver_after(when - now(), [weak = std::weak_ptr(alarm), owner = process_] {
      const auto ringer = weak.lock();
      const auto process = owner.lock();
      if (ringer && process) process->post(ringer->executor, std::move(ringer->ring));
    });
    return alarm;
  }

 private:
  struct Ringer {
    asio::any_io_executor executor;
    std::function<void()> ring;
  };

  World& world_;
  std::weak_ptr<Process> process_;
};

Process::Process(World& world, std::string name, bool own_loop)
    : world_(world), name_(std::move(name)), number_(world.processes_++) {
  if (own_loop) {
    own_loop_ = std::make_unique<OwnLoop>(static_cast<OwnLoop::Stepper*>(this));
  } else {
    plain_loop_ = std::make_unique<asio::io_context>(1);
  }
}

asio::any_io_executor Process::executor() {
  if (own_loop_) return OwnLoop::Executor(*own_loop_);
  return plain_loop_->get_executor();
}

co::Compute Process::compute() {
  return [weak = weak_from_this(), &world = world_](co::Job job) {
    world.deliver_after(up_to(world.dice_, longest_kernel), [weak, job = std::move(job)] {
      const auto self = weak.lock();
      if (!self || !self->alive_) return;
      self->jobs_.push_back(job);
      self->wake();
    });
  };
}

void Process::post(std::function<void()> handler) {
  if (alive_) post(executor(), std::move(handler));
}

void Process::post(const asio::any_io_executor& target, std::function<void()> handler) {
  if (!alive_) return;
  if (own_loop_) {
    // An `OwnLoop` learns of a completion only when it polls Asio's reactor, so none ends a wait in place.
    asio::post(OwnLoop::Executor(*own_loop_).query(asio::execution::context),
               [target, handler = std::move(handler)]() mutable { asio::post(target, std::move(handler)); });
  } else {
    asio::post(target, std::move(handler));
  }
  wake();
}

void Process::on_stream_ready() {
  has_event_ = true;
  wake();
}

std::shared_ptr<const bool> Process::spawn(co::Async<> body) {
  auto ended = std::make_shared<bool>(false);
  asio::co_spawn(executor(), std::move(body), [this, ended](const std::exception_ptr& thrown) {
    *ended = true;
    if (thrown) world_.fail(name_ + " met an unexpected error: " + co::detail::to_error(thrown).what());
  });
  wake();
  return ended;
}

void Process::pause() {
  if (pauses_++ == 0) paused_at_ = world_.now();
}

void Process::resume() {
  if (--pauses_ == 0) time_paused_ += world_.now() - paused_at_;
  wake();
}

void Process::kill() {
  alive_ = false;
  jobs_.clear();
  plain_loop_.reset();
  own_loop_.reset();
}

void Process::wake() {
  if (alive_ && pauses_ == 0 && !std::exchange(queued_, true)) world_.runnable_.push_back(shared_from_this());
}

bool Process::take_turn() {
  if (!alive_ || pauses_ != 0) return false;
  // While the loop's thread waits in place, only the compute threads can take a turn.
  if (!waiting_in_place_ && (jobs_.empty() || world_.dice_.one_in(2))) {
    ++turns_;
    if (own_loop_ ? step_own_loop() : step_plain_loop()) return true;
  }
  if (jobs_.empty()) return false;
  const co::Job job = std::move(jobs_.front());
  jobs_.pop_front();
  job();
  has_event_ = true;  // the job may have settled what the loop waits for
  return true;
}

bool Process::step_plain_loop() {
  if (plain_loop_->stopped()) plain_loop_->restart();
  return plain_loop_->poll_one() != 0;
}

/// A real loop chooses its next phase by the clock, so every order is possible.
bool Process::step_own_loop() {
  using enum OwnLoop::Phase;
  wait_deadline_.reset();
  const OwnLoop::Phase first = world_.dice_.pick({task, task, task, task, pollers, reactor});
  for (const OwnLoop::Phase phase : {first, task, pollers, reactor}) {
    if (own_loop_->step(phase)) return true;
  }
  if (world_.dice_.one_in(8)) own_loop_->step(park);
  return false;
}

bool Process::on_idle_poll() {
  std::vector<Time>& deadlines = world_.wait_deadlines_;
  if (deadlines.size() == most_nested_waits) return false;
  // Far longer than a real wait, so that a reply can come in time on the slower networks too.
  if (!wait_deadline_) wait_deadline_ = world_.now() + world_.dice_.pick<Time>({5us, 100us, 1ms, 1ms});
  const Time deadline = deadlines.empty() ? *wait_deadline_ : std::min(*wait_deadline_, deadlines.back());

  const OwnLoop::Current other_threads(nullptr);
  const co::detail::ScopedFlag waiting(waiting_in_place_);
  deadlines.push_back(deadline);
  has_event_ = false;
  while (!has_event_ && own_loop_->is_free() && world_.step(deadline)) {
  }
  deadlines.pop_back();
  wake();  // the world may have found the process idle meanwhile
  return has_event_;
}

void Process::on_waited_in_place() { ++world_.taken.waits_in_place; }

std::shared_ptr<Process> World::start_process(std::string name) {
  const bool own_loop = fast_paths.own_loop_percent != 0 && dice_.below(100) < fast_paths.own_loop_percent;
  if (own_loop) note(name + " runs on an OwnLoop");
  auto process = std::make_shared<Process>(*this, std::move(name), own_loop);
  const auto loop = co::detail::Loop::of(process->loop());
  loop->replace_sources(std::make_shared<Process::Clock>(*process), std::make_shared<SeededRandom>(dice_.fork()));
  loop->promise_one_thread();
  return process;
}

void World::after(Time delay, std::function<void()> event) {
  events_.emplace(now_ + std::max(delay, Time::zero()), Event{std::move(event), false});
}

void World::deliver_after(Time delay, std::function<void()> event) {
  events_.emplace(now_ + std::max(delay, Time::zero()), Event{std::move(event), true});
}

void World::run_a_process() {
  const std::size_t chosen = dice_.below(runnable_.size());
  const std::shared_ptr<Process> process = runnable_[chosen];
  if (process->take_turn()) {
    now_ += handler_time;
    digest_.add((static_cast<std::uint64_t>(now_.count()) << 10U) + process->number_);
    return;
  }
  process->queued_ = false;
  runnable_[chosen] = runnable_.back();
  runnable_.pop_back();
}

bool World::step(Time deadline) {
  if (++steps_ == most_steps) fail("something spins: the run took too many steps");
  if (violation_ || now_ >= deadline) return false;
  if (!events_.empty() && events_.begin()->first <= now_) {
    if (!wait_deadlines_.empty() && !events_.begin()->second.is_delivery) return false;
    events_.extract(events_.begin()).mapped().run();
  } else if (!runnable_.empty()) {
    run_a_process();
  } else {
    now_ = events_.empty() ? deadline : std::min(deadline, events_.begin()->first);
  }
  return true;
}

bool World::run_until(const std::function<bool()>& done, Time limit) {
  for (const Time deadline = now_ + limit;; step(deadline)) {
    if (violation_) throw Violation(*violation_);
    if (done()) return true;
    if (now_ >= deadline) return false;
  }
}

void World::run_for(Time time) {
  run_until([] { return false; }, time);
}

void World::note(const std::string& line) {
  digest_.add(line);
  remark(line);
}

void World::remark(const std::string& line) const {
  if (trace_) std::fprintf(stderr, "%12.6f  %s\n", co::Duration(now_).count(), line.c_str());
}

void World::fail(const std::string& violation) {
  remark("VIOLATION: " + violation);
  if (!violation_) violation_ = violation;
}

}  // namespace simulation
