#include "simulation/troupe.hpp"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

#include "simulation/drills.hpp"
#include "simulation/runs.hpp"

namespace simulation::peers {
namespace {

co::Async<> sweep_up(co::Server server, std::set<co::StepId> steps, std::shared_ptr<std::string> left) {
  for (const co::StepId step : steps) server.session().end_step(step);
  for (Time pause = 1ms; pause < 3s; pause *= 2) {
    co_await co::sleep(pause);
    const co::Stats stats = co_await server.stats();
    *left = fmt::format("buffered_bytes={} pending_ops={} channels={} steps={} allocated_bytes={}",
                        stats.buffered_bytes, stats.pending_ops, stats.channels, stats.steps, stats.allocated_bytes);
    if (stats.buffered_bytes + stats.pending_ops + stats.channels + stats.steps + stats.allocated_bytes == 0) {
      co_return left->clear();
    }
  }
}

}  // namespace

Casting Casting::draw(Dice dice) {
  Casting c;
  c.tasks = dice.between(1, dice.pick<std::size_t>({3, 4, 5, 5, 6, 6, 8, 8, 10, 16}));
  if (c.tasks == 1 && !dice.one_in(4)) c.tasks = 4;
  if (dice.one_in(100) || std::getenv("COTERIE_LARGE_CASTS") != nullptr) c.tasks = dice.between(17, 33);
  c.enrols = dice.one_in(3);
  c.founders = dice.one_in(4) ? c.tasks - dice.below(std::min<std::size_t>(c.tasks, 3)) : c.tasks;
  c.outsiders = c.founders < c.tasks && !c.enrols && dice.one_in(2);
  if (dice.one_in(2)) c.leader = dice.below(std::max<std::size_t>(c.founders, 1));
  if (dice.one_in(10)) c.secret = "open sesame";
  c.weather.latency = dice.pick<Time>({2us, 50us, 50us, 1ms});
  c.weather.buffer = dice.pick<std::size_t>({20'000, 100'000, std::size_t{1} << 20U});
  c.weather.choppy = dice.one_in(4);
  c.acts = c.tasks > 8 ? dice.between(1, 2) : dice.between(1, 4);
  c.faults = dice.pick<std::size_t>({0, 0, 1, 2, 2, 2, 3, 3, 4, 6});
  c.breaks_links = c.faults != 0 && dice.one_in(2);
  if (c.tasks <= 8 && dice.one_in(c.breaks_links ? 2 : 6)) c.peer_timeout = 2s;
  // Only a majority keeps a partition from leaving two groups.
  if (c.breaks_links || dice.one_in(4)) c.min_size = static_cast<int>((c.tasks / 2) + 1);
  // `group` counts no majority, so the joiners alone must be none.
  if (c.breaks_links) c.founders = std::max(c.founders, (c.tasks + 1) / 2);
  c.stops_at_once = dice.one_in(2);
  if (c.faults == 0 && c.founders == c.tasks && c.stops_at_once) c.brief = dice.roll();
  c.fast_paths = FastPathPlan::draw(dice);
  c.weather.hosts_per_machine = dice.pick<std::size_t>({1, 2, 3, 1000, 1000});
  if (dice.one_in(4)) c.peer_bytes = 1000;
  return c;
}

Troupe::Troupe(Casting drawn, Dice dice, bool trace)
    : casting(std::move(drawn)),
      world(dice.fork(), casting.fast_paths, trace),
      dice_(dice.fork()),
      wires_(world, dice.fork(), casting.weather),
      players_(casting.tasks),
      down_since_(casting.tasks),
      faults_left_(casting.faults) {
  for (std::size_t task = 0; task < casting.tasks; ++task) hosts_.push_back(task);
}

Troupe::~Troupe() {
  for (std::size_t task = 0; task < casting.tasks; ++task) kill(task);
}

co::ServerOptions Troupe::options_of(const Player& player) const {
  co::ServerOptions options{.ops = co::Registry(),
                            .task = name_of(player.task),
                            .leader = name_of(casting.leader),
                            .secret = casting.secret,
                            .threads = 1,
                            .peer_timeout = casting.peer_timeout,
                            .connect_timeout = connect_timeout};
  options.compute = player.process->compute();
  options.limits.peer_bytes = casting.peer_bytes;
  options.stop_timeout = stop_timeout;
  if (casting.enrols) {
    options.meet_at = Wires::address_of(0);
    options.cluster_size = static_cast<int>(casting.tasks);
    return options;
  }
  const bool knows_all = !casting.outsiders || player.restarted || player.task >= casting.founders;
  for (std::size_t task = 0; task < (knows_all ? casting.tasks : casting.founders); ++task) {
    options.cluster.set("worker", static_cast<int>(task), Wires::address_of(hosts_[task]));
  }
  return options;
}

void Troupe::start(std::size_t task, bool may_move) {
  std::shared_ptr<Player>& player = players_[task];
  if (player && player->process->alive()) return;
  // A task that was cut off finds the group only if some other task is still where it was.
  const auto is_first_host = [](Host host) { return host < hosts_apart; };
  const bool is_needed = casting.breaks_links && casting.tasks > 2 && is_first_host(hosts_[task]) &&
                         std::ranges::count_if(hosts_, is_first_host) <= 2;
  if (may_move && !(casting.enrols && task == 0) && dice_.one_in(3) && !is_needed) hosts_[task] += hosts_apart;
  world.note(fmt::format("task {} starts on host {}", task, hosts_[task]));
  const bool restarted = player || harmed_.contains(task);
  player = std::make_shared<Player>(Player{task, hosts_[task], ++serials_, restarted, dice_.fork()});
  player->process = world.start_process(fmt::format("task {}", task));
  wires_.plug(player->host, player->process);
  player->process->spawn(peer_program(this, player));
}

void Troupe::kill(std::size_t task) {
  const std::shared_ptr<Player> player = players_[task];
  if (!player || !player->process->alive()) return;
  down_since_[task] = world.now();
  wires_.unplug(player->host);
  player->process->kill();
}

Time Troupe::time_down(std::size_t task) const {
  return players_[task] && players_[task]->process->alive() ? Time::zero() : world.now() - down_since_[task];
}

// The record.

void Troupe::expect(const Player& player, bool holds, const std::string& otherwise) {
  if (!holds) world.fail(fmt::format("task {}: {}", player.task, otherwise));
}

void Troupe::judge(const Player& player, const std::string& what, const co::Error& error) {
  ++errors;
  world.note(fmt::format("task {}: {} fails with {}", player.task, what, co::to_string(error.code())));
  world.remark(std::string("    ") + error.what());
  if (player.stopping) return;
  const auto names = [&](const std::set<std::size_t>& tasks) {
    return std::ranges::any_of(tasks, [&](std::size_t task) { return name_of(task).str() == error.task(); });
  };
  // A leader that has restarted has no id to catch up with.
  const bool lost = error.code() == co::Code::unavailable ||
                    (error.code() == co::Code::failed_precondition && error.op() == "catch_up");
  const bool left = error.code() == co::Code::aborted || error.message().starts_with("it has left group");
  const bool split = casting.breaks_links && error.message() == "it is in another part of the group";
  expect(player, !calm() && ((lost && names(harmed_)) || (left && names(gave_up_)) || split),
         fmt::format("{} failed without cause: {}: {}", what, co::to_string(error.code()), error.what()));
}

void Troupe::agree(const Player& player, const std::string& what, std::uint64_t subject, std::uint64_t value) {
  expect(player, agreed_.try_emplace({what, subject}, value).first->second == value, "the members differ on " + what);
}

void Troupe::stall(const Player& player) {
  world.after({}, [this, task = player.task] { pause(task, 1600ms); });
}

void Troupe::on_group(Player& player, const co::Group& group) {
  const std::vector<co::DeviceName> members = group.members();
  std::string text;
  for (const co::DeviceName& member : members) text += fmt::format(" {}", host_of(member));
  world.note(fmt::format("task {} is in generation {} of{}", player.task, group.generation(), text));
  expect(player, std::ranges::is_sorted(members) && members.at(group.rank()) == name_of(player.task), "a wrong rank");
  expect(player, player.groups.empty() || player.groups.rbegin()->first < group.generation(), "an old generation");
  expect(player, group.generation() < 100, "the group regroups without end");
  player.groups.emplace(group.generation(), members);
  player.latest_group = group;
  if (casting.breaks_links || player.stopping) return;
  for (const auto& other : players_) {
    if (!other || !other->live() || other->groups.empty() || other->groups.begin()->first > group.generation())
      continue;
    const auto theirs = other->groups.find(group.generation());
    expect(player, theirs == other->groups.end() || theirs->second == members,
           fmt::format("task {} got other members for generation {}", other->task, group.generation()));
    expect(player, std::ranges::count(members, name_of(other->task)) == 1,
           fmt::format("generation {} leaves out task {}, which lives", group.generation(), other->task));
  }
}

void Troupe::on_false_start(const Player& player) {
  harmed_.insert(player.task);
  world.after({}, [this, task = player.task, serial = player.serial] {
    if (players_[task]->serial != serial) return;
    kill(task);
    world.after(200ms, [this, task] { start(task, false); });
  });
}

// The run.

bool Troupe::settled(Time since) const {
  std::vector<const Player*> present;
  for (const auto& player : players_) {
    if (player && player->live() && player->server) present.push_back(player.get());
  }
  return std::ranges::all_of(present, [&](const Player* player) {
    return player->idle_in && player->idle_in == present.front()->idle_in && player->voted_at > since &&
           player->groups.rbegin()->second.size() == present.size();
  });
}

bool Troupe::watch_until(const std::function<bool()>& done, Time limit) {
  constexpr Time longest_wait = 15s;
  const Time deadline = world.now() + limit;
  for (Time stride = 1ms; !done(); stride = std::min<Time>(2 * stride, 100ms)) {
    if (world.now() >= deadline) return false;
    world.run_for(stride);
    for (const auto& player : players_) {
      if (!player || !player->live() || player->process->paused() || player->awaited.empty()) continue;
      if (world.now() - player->waiting_since > longest_wait) throw Violation("a wait does not end:" + whereabouts());
    }
  }
  return true;
}

std::string Troupe::whereabouts() const {
  std::string text;
  for (const auto& player : players_) {
    if (!player || !player->live()) continue;
    const std::string place = !player->server ? "start" : (player->awaited.empty() ? "regroup" : player->awaited);
    text += fmt::format(" task {} in {};", player->task, player->ended ? "nothing" : place);
  }
  return text;
}

/// Faults that last must not keep any wait from ending nor, if they are crashes, the survivors from regrouping.
void Troupe::endure_faults() {
  const auto quiet = [this] {
    const auto playing = [](const auto& player) { return player && player->live() && player->server; };
    const auto present = std::ranges::count_if(players_, playing);
    const bool begun = std::ranges::none_of(players_, [](const auto& player) { return !player; });
    return begun && (present < casting.min_size ? !calm() && world.now() > last_fault_ + 10ms : settled(last_fault_));
  };
  for (;;) {
    if (casting.breaks_links) {
      watch_until([&] { return quiet() && settled(last_fault_); }, dice_.pick<Time>({1s, 4s, 4s, 8s, 16s}));
    } else if (!watch_until(quiet, 60s)) {
      throw Violation("the survivors do not regroup:" + whereabouts());
    }
    if (!std::exchange(ambush_, std::nullopt)) return;
    strike(dice_.below(casting.tasks));  // its cue has not come
  }
}

void Troupe::recover() {
  world.note("healing");
  healed_ = true;
  ambush_.reset();
  wires_.forget_cuts();
  for (const auto& [number, undo] : std::exchange(undos_, {})) undo();
  const Time since = world.now() + (10 * casting.weather.latency);
  const auto whole = [&] {
    const auto playing = [](const auto& player) { return player && player->live() && player->server; };
    return std::ranges::all_of(players_, playing) && settled(since);
  };
  if (!watch_until(whole, 60s)) throw Violation("the group does not recover:" + whereabouts());
  harmed_.clear();
  gave_up_.clear();
}

/// Runs `peer_drill` on every member of the recovered group, beside the program's votes.
void Troupe::drill() {
  world.note("the drill");
  const co::StepId step = dice_.roll() >> 7U;
  steps.insert(step);
  std::vector<std::shared_ptr<const bool>> ends;
  ends.reserve(players_.size());
  for (const auto& player : players_) ends.push_back(player->process->spawn(peer_drill(this, player, step)));
  const auto all_ended = [&] { return std::ranges::all_of(ends, [](const auto& ended) { return *ended; }); };
  if (!watch_until(all_ended, 20s)) throw Violation("the drill does not end");
}

void Troupe::finish() {
  world.note("the finale");
  finale = true;
  const auto over = [this] {
    return std::ranges::all_of(players_, [](const auto& player) { return player && player->ended; });
  };
  if (!watch_until(over, 20s)) throw Violation("the finale does not end:" + whereabouts());
  std::vector<std::shared_ptr<const bool>> ends;
  const auto all_ended = [&] { return std::ranges::all_of(ends, [](const auto& ended) { return *ended; }); };
  if (!casting.stops_at_once) {
    std::vector<std::shared_ptr<std::string>> leftovers;
    for (const auto& player : players_) {
      leftovers.push_back(std::make_shared<std::string>("no stats"));
      ends.push_back(player->process->spawn(sweep_up(player->server, steps, leftovers.back())));
    }
    world.run_until(all_ended, 5s);
    for (const auto& player : players_) {
      expect(*player, leftovers[player->task]->empty(), "it is left with " + *leftovers[player->task]);
    }
  }
  for (const auto& player : players_) ends.push_back(player->process->spawn(player->server.stop()));
  if (!world.run_until(all_ended, 2500ms)) throw Violation("Server::stop did not end in time");
  if (!world.run_until([this] { return wires_.open_sockets() == 0; }, 1s)) {
    throw Violation(fmt::format("{} sockets are still open at the end", wires_.open_sockets()));
  }
}

void Troupe::perform() {
  world.note(fmt::format("{} tasks, {} founders{}{}, leader {}, peer_timeout {} s, min_size {}; {}", casting.tasks,
                         casting.founders, casting.outsiders ? " that know no others" : "",
                         casting.enrols ? ", by meet_at" : "", casting.leader, casting.peer_timeout / 1s,
                         casting.min_size, casting.fast_paths.str()));
  const Time stagger = dice_.pick<Time>({1us, 1ms, 1ms, 20ms, 1s});
  for (std::size_t task = 0; task < casting.tasks; ++task) {
    const Time wait = up_to(dice_, task < casting.founders ? stagger : 500ms);
    world.after(wait, [this, task] { start(task, false); });
  }
  lay_ambush(true);
  if (casting.brief == 0) {
    endure_faults();
    recover();
    if (casting.fast_paths.any()) drill();
  }
  finish();
}

}  // namespace simulation::peers

simulation::Summary simulation::run_peers(std::uint64_t seed, bool trace) {
  Dice dice(seed);
  const peers::Casting casting = peers::Casting::draw(dice.fork());
  peers::Troupe troupe(casting, dice.fork(), trace);
  troupe.perform();
  return {troupe.world.digest(), troupe.world.steps(), casting.tasks,
          troupe.successes,      troupe.errors,        troupe.world.taken};
}
