#include "simulation/world.hpp"

#include <coterie/base/loop.hpp>

#include <algorithm>
#include <cstdio>

namespace simulation {
namespace {

/// Handlers take time, so that arrivals and alarms can fall between two of them.
constexpr Time handler_time = 200ns;
constexpr Time longest_kernel = 2ms;
constexpr std::uint64_t most_steps = 20'000'000;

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
    world_.after(when - now(), [weak = std::weak_ptr(alarm), owner = process_] {
      const auto ringer = weak.lock();
      const auto process = owner.lock();
      if (!ringer || !process || !process->alive()) return;
      asio::post(ringer->executor, std::move(ringer->ring));
      process->wake();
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

Process::Process(World& world, std::string name)
    : world_(world),
      name_(std::move(name)),
      number_(world.processes_++),
      loop_(std::make_unique<asio::io_context>(1)) {}

co::Compute Process::compute() {
  return [weak = weak_from_this(), &world = world_](co::Job job) {
    world.after(up_to(world.dice_, longest_kernel), [weak, job = std::move(job)] {
      const auto self = weak.lock();
      if (!self || !self->alive_) return;
      self->jobs_.push_back(job);
      self->wake();
    });
  };
}

void Process::post(std::function<void()> handler) {
  if (!alive_) return;
  asio::post(*loop_, std::move(handler));
  wake();
}

std::shared_ptr<const bool> Process::spawn(co::Async<> body) {
  auto ended = std::make_shared<bool>(false);
  asio::co_spawn(*loop_, std::move(body), [this, ended](const std::exception_ptr& thrown) {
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
  loop_.reset();
}

void Process::wake() {
  if (alive_ && pauses_ == 0 && !std::exchange(queued_, true)) world_.runnable_.push_back(shared_from_this());
}

bool Process::take_turn() {
  if (!alive_ || pauses_ != 0) return false;
  if (jobs_.empty() || world_.dice_.one_in(2)) {
    if (loop_->stopped()) loop_->restart();
    if (loop_->poll_one() != 0) return true;
  }
  if (jobs_.empty()) return false;
  const co::Job job = std::move(jobs_.front());
  jobs_.pop_front();
  job();
  return true;
}

std::shared_ptr<Process> World::start_process(std::string name) {
  auto process = std::make_shared<Process>(*this, std::move(name));
  const auto loop = co::detail::Loop::of(process->loop());
  loop->replace_sources(std::make_shared<Process::Clock>(*process), std::make_shared<SeededRandom>(dice_.fork()));
  loop->promise_one_thread();
  return process;
}

void World::after(Time delay, std::function<void()> event) {
  events_.emplace(now_ + std::max(delay, Time::zero()), std::move(event));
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

bool World::run_until(const std::function<bool()>& done, Time limit) {
  for (const Time deadline = now_ + limit;;) {
    if (++steps_ == most_steps) fail("something spins: the run took too many steps");
    if (violation_) throw Violation(*violation_);
    if (done()) return true;
    if (now_ >= deadline) return false;
    if (!events_.empty() && events_.begin()->first <= now_) {
      events_.extract(events_.begin()).mapped()();
    } else if (!runnable_.empty()) {
      run_a_process();
    } else {
      now_ = events_.empty() ? deadline : std::min(deadline, events_.begin()->first);
    }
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
