#include "simulation/director.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "simulation/drills.hpp"

namespace simulation {

Director::Director(Plan plan, Dice dice, bool trace)
    : cluster_(std::move(plan), dice.fork(), trace), workload_(cluster_, dice.fork()) {
  cluster_.world.note(cluster_.plan.str());
  // A run that leaves some activities out goes deeper with the rest.
  while (menu_.empty()) {
    for (const Activity& activity : repertoire().activities) {
      menu_.insert(menu_.end(), activity.weight * dice.pick<std::size_t>({0, 1, 1, 3}), &activity);
    }
  }
  if (cluster_.plan.fast_paths.any()) {
    for (const Activity& drill : client_drills()) menu_.insert(menu_.end(), drill.weight, &drill);
  }
}

// The client's coroutines refer to the workload.
Director::~Director() {
  watcher_.reset();
  cluster_.crash(client_host);
}

void Director::play(const std::string& what, co::Async<> body) {
  // Each of an actor's activities may meet a timeout or two.
  const Time limit = (cluster_.plan.peer_timeout + 1s) * static_cast<int>(20 + (8 * cluster_.plan.activities));
  const auto ended = cluster_.process(client_host)->spawn(std::move(body));
  if (!cluster_.world.run_until([&] { return *ended; }, limit))
    throw Violation(what + " hangs" + workload_.open_waits());
}

/// Lets what is on the wires arrive, and be answered.
void Director::settle() { cluster_.world.run_for(100 * cluster_.plan.weather.latency + 5ms); }

co::Async<> Director::try_to_connect() {
  Workload& w = workload_;
  w.membership.wanted = cluster_.first_spec();
  const co::Result<co::Context> context =
      co_await w.judged("connect", w.everything, co::Context::connect(w.membership.wanted, cluster_.context_options()));
  if (!context) co_return;
  w.context = *context;
  for (Host host = 1; host <= cluster_.plan.tasks; ++host) told_[host] = true;
  watcher_ = std::make_unique<co::Scope>(co_await asio::this_coro::executor);
  watcher_->spawn(watch_events());
}

void Director::connect() {
  play("connect", try_to_connect());
  if (workload_.context) return;
  workload_.faults.heal();
  cluster_.expect_idle([](Host) { return 0; }, 2s);
  cluster_.damage = {};
  play("the second connect", try_to_connect());
  cluster_.world.run_for({});
}

co::Async<> Director::watch_events() {
  Workload& w = workload_;
  for (Dice dice = w.dice.fork();;) {
    // A wait that is given up must lose no event.
    const Time limit = dice.one_in(4) ? 1000h : up_to(dice, 20ms);
    const co::Result<co::Event> event = co_await co::attempt(co::within(limit, w.context.next_event()));
    if (!event && event.error().code() == co::Code::deadline_exceeded) continue;
    if (!event) co_return w.judge("next_event", {}, event.error());

    const Host host = host_of(event->task);
    cluster_.world.note(fmt::format("event {} for host {}", static_cast<int>(event->kind), host));
    w.expect(told_.contains(host) == (event->kind != co::Event::added), "an event does not follow from those before");
    if (event->kind == co::Event::lost && !cluster_.damage.struck.test(host)) {
      cluster_.world.fail(fmt::format("a healthy task was lost: {}", event->cause ? event->cause->what() : ""));
    }
    if (event->kind == co::Event::draining) {
      w.expect(told_[host], "a lost task is draining");
      continue;
    }
    told_[host] = event->kind != co::Event::lost;
    if (event->kind == co::Event::removed) told_.erase(host);
  }
}

co::Async<> Director::act(std::size_t faults) {
  Workload& w = workload_;
  const Plan& plan = cluster_.plan;
  for (std::size_t done = 0; done < plan.activities && !w.closed; ++done) {
    if (w.dice.below(plan.actors * plan.activities) < 2 * faults) w.faults.strike_soon();
    const Activity& activity = *w.dice.pick_from(menu_);
    const std::string name(activity.name);
    cluster_.world.note(name);
    // What a call throws at once never comes from a fault.
    const co::Result<> acted = co_await co::attempt(activity.run(w));
    if (!acted) w.judge(name, {}, acted.error());
    if (w.dice.one_in(2)) co_await co::sleep(up_to(w.dice, plan.pace));
  }
}

co::Async<> Director::close_soon() {
  co_await co::sleep(up_to(workload_.dice, 4 * cluster_.plan.pace + 200 * cluster_.plan.weather.latency + 5ms));
  co_await close();
}

void Director::play_round(std::size_t faults, bool close_meanwhile) {
  std::vector<co::Async<>> actors;
  actors.reserve(cluster_.plan.actors + 1);
  for (std::size_t i = 0; i < cluster_.plan.actors; ++i) actors.push_back(act(faults));
  if (close_meanwhile) actors.push_back(close_soon());
  play("the workload", co::all(std::move(actors)));
}

co::Async<> Director::take_back_lost() {
  Workload& w = workload_;
  w.values.clear();
  w.membership.wanted = w.context.cluster();
  const std::uint64_t view = w.context.view_id();
  w.expect(view >= w.membership.least_view && view <= w.membership.most_view, "the view id does not count the updates");
  co_await w.context.update(w.membership.wanted);
  w.membership.least_view = w.membership.most_view = view + 1;
  co_await hear_errors();
}

/// Each cause is reported once, so they run out.
co::Async<> Director::hear_errors() {
  Workload& w = workload_;
  for (int causes = 0;; ++causes) {
    const co::Result<> synced = co_await w.judged("sync after healing", w.everything, w.context.sync());
    if (synced) break;
    w.expect(causes < 1000, "sync reports errors without end");
  }
}

/// A function needs no new registration to run on the replacements of its tasks.
co::Async<> Director::call_survivors() {
  Workload& w = workload_;
  Hosts present;
  present.set(client_host);
  for (const co::DeviceName& task : w.context.tasks()) present.set(host_of(task));
  for (const Routine& routine : std::exchange(w.routines, {})) {
    if (routine.captures || (routine.lineage.hosts & ~present).any() || cluster_.plan.tight) continue;
    const Value x = w.put(w.any_worker(), pattern(routine.length, 0));
    co_await w.verify(routine.call(x));
  }
  co_await hear_errors();
}

/// With no fault left, a tensor goes round the tasks both ways, and an error that nobody saw is reported once.
co::Async<> Director::probe() {
  Workload& w = workload_;
  std::vector<co::Device> ring;
  std::map<Host, bool> alive;
  for (const co::DeviceName& task : w.context.tasks()) {
    alive[host_of(task)] = ring.emplace_back(w.context.device(task)).alive();
    w.expect(ring.back().alive(), "an update did not take back " + task.str());
  }
  w.expect(alive == told_, "the events do not add up to the cluster");

  for (int lap = 0; lap < 2; ++lap, std::ranges::reverse(ring)) {
    Value token = w.put(ring.back(), pattern(2, 0));
    for (const co::Device& device : ring) token.handle = token.handle.to(device);
    co_await w.verify(std::move(token));
  }
  co_await w.judged("sync of the probe", {}, w.context.sync());
  ring.front().run("Fail", pattern(1, 0));
  const Lineage doomed = Lineage{.doomed = true}.allowing(co::Code::out_of_range);
  co_await w.judged("sync of an unseen error", doomed, w.context.sync());
  co_await w.judged("sync of a reported error", {}, w.context.sync());
}

co::Async<> Director::expect_empty() {
  const co::Context& context = workload_.context;
  for (const Host host : {client_host, host_of(context.tasks().front())}) {
    std::string left;
    for (Time pause = 1ms; pause < 4s; pause *= 2) {
      const co::Stats stats = co_await context.stats(task_of(host));
      left = cluster_.leftovers(host, stats, 1);
      if (left.empty()) break;
      co_await co::sleep(pause);
    }
    workload_.expect(left.empty(), fmt::format("by Context::stats, host {} still has{}", host, left));
  }
}

void Director::mend() {
  workload_.faults.heal();
  settle();
  play("the update after healing", take_back_lost());
  settle();
  // A link between workers that failed while nothing needed it may be reported only now.
  play("the sync after healing", take_back_lost());
  settle();
  cluster_.damage = {};
  play("calling the functions again", call_survivors());
  workload_.everything.codes.reset();

  play("Context::stats", expect_empty());
  const co::ClusterSpec spec = workload_.membership.wanted;
  cluster_.expect_idle([&](Host host) { return spec.contains("worker", static_cast<int>(host)) ? 1 : 0; }, 4s);
  play("the probe", probe());
}

co::Async<> Director::close() {
  Workload& w = workload_;
  w.closed = true;
  const Time began = cluster_.world.now();
  const Time paused = cluster_.process(client_host)->time_paused();
  co_await w.judged("close", {}, w.context.close());
  const Time took = cluster_.world.now() - began - (cluster_.process(client_host)->time_paused() - paused);
  w.expect(took < 3s, fmt::format("close took {} ms", took / 1ms));
}

co::Async<> Director::drop() {
  watcher_->cancel();
  co_await watcher_->join();
  workload_.values.clear();
  workload_.routines.clear();
  workload_.context = {};
}

void Director::finish() {
  const Plan& plan = cluster_.plan;
  Time limit = 3s;
  if (plan.ending == Plan::Ending::drop) {
    play("dropping the context", drop());
  } else if (plan.ending == Plan::Ending::client_crash || plan.ending == Plan::Ending::client_vanishes) {
    cluster_.world.note("the client crashes");
    if (plan.ending == Plan::Ending::client_vanishes) {
      for (Host host = 1; host <= plan.workers; ++host) cluster_.wires.block(client_host, host);
      limit += plan.keep_alive * 11 / 10;
    }
    watcher_.reset();
    cluster_.crash(client_host);
  } else {
    play("close", close());
  }
  workload_.faults.heal();
  cluster_.expect_idle([](Host) { return 0; }, limit);
  cluster_.shut_down();
}

}  // namespace simulation
