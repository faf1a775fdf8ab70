// The program that every peer runs. The members of a generation draw its acts from dice that they all seed alike.

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "simulation/exercise.hpp"
#include "simulation/troupe.hpp"

namespace simulation::peers {
namespace {

/// For the waits that a member that has left would never end.
constexpr Time patience = 7s;

/// One member's part in one generation. An act throws a `co::Error`, already judged, when the member should regroup.
class Role {
 public:
  Role(Troupe& troupe, Player& player, co::Group group)
      : troupe_(troupe),
        player_(player),
        session_(player.server.session()),
        group_(std::move(group)),
        rank_(static_cast<std::size_t>(group_.rank())),
        size_(static_cast<std::size_t>(group_.size())) {}

  /// True after the finale, and false when a task wants to join.
  co::Async<bool> play() {
    if (troupe_.casting.brief != 0) {
      script_ = Dice(troupe_.casting.brief);
      if (!script_.one_in(5)) co_await overlap(false);
      if (script_.one_in(2)) co_await say_last_words();
      co_return true;
    }
    const co::Tensor serials = co_await judged("the roll call", group_.all_gather(co::Tensor::scalar(player_.serial)));
    Digest digest;
    digest.add(group_.generation());
    for (const std::uint32_t serial : serials.values<std::uint32_t>()) digest.add(serial);
    key_ = digest.value();
    script_ = Dice(key_);
    for (std::size_t i = 0; i < troupe_.casting.acts; ++i) co_await act(troupe_.casting.faults == 0);

    for (Time rest = 1ms;; rest = std::min<Time>(4 * rest, 1s)) {
      const Time began = troupe_.world.now();
      std::array vote{troupe_.finale};
      co_await judged("the vote", group_.all_reduce_into(vote, vote, co::Reduce::bit_and));
      troupe_.agree(player_, "joiners_waiting", script_.roll(), group_.joiners_waiting() ? 1 : 0);
      if (vote[0]) break;
      if (group_.joiners_waiting()) co_return false;
      player_.idle_in = key_;
      player_.voted_at = began;
      co_await co::sleep(rest);
    }
    expect(!group_.joiners_waiting(), "joiners_waiting is true with nobody waiting");
    co_await talk(true);
    co_await act(true);
    co_await overlap(false);
    if (troupe_.casting.stops_at_once && script_.one_in(2)) co_await say_last_words();
    co_return true;
  }

  /// Ends the waits of those who count on this member's sends.
  void give_up(const co::Error& error) {
    if (!step_) return;
    troupe_.excuse(player_);
    session_.rendezvous(*step_).abort(co::Error(co::Code::aborted, error.message(), name_of(player_.task).str()));
    session_.end_step(*step_);
  }

 private:
  void expect(bool holds, const std::string& otherwise) { troupe_.expect(player_, holds, otherwise); }

  template <class T>
  co::Async<co::Result<T>> watched(std::string what, co::Async<T> wait) {
    player_.awaited = std::move(what);
    player_.waiting_since = troupe_.world.now();
    co::Result<T> result = co_await co::attempt(std::move(wait));
    player_.awaited.clear();
    if (result) ++troupe_.successes;
    co_return result;
  }

  [[noreturn]] void fail(const std::string& what, const co::Error& error) {
    troupe_.judge(player_, what, error);
    throw co::Error(error);
  }

  template <class T>
  co::Async<T> judged(std::string what, co::Async<T> wait) {
    co::Result<T> result = co_await watched(what, std::move(wait));
    if (!result) fail(what, result.error());
    if constexpr (!std::is_void_v<T>) co_return std::move(*result);
  }

  /// For a wait that the group knows nothing of, and that must end by itself if `partner` is down.
  template <class T>
  co::Async<T> judged_apart(std::string what, std::size_t partner, co::Async<T> wait) {
    co::Result<T> result = co_await watched(what, co::within(patience, std::move(wait)));
    if (!result) {
      troupe_.excuse(player_);
      if (result.error().code() != co::Code::deadline_exceeded) fail(what, result.error());
      troupe_.world.note(fmt::format("task {}: {} runs out of time", player_.task, what));
      troupe_.world.remark(fmt::format("    partner {}: {}", partner, result.error().what()));
      const bool plain = !troupe_.casting.breaks_links && troupe_.time_down(partner) > patience - 1s;
      expect(!troupe_.calm() && !plain, what + " does not end");
      throw co::Error(result.error());
    }
    if constexpr (!std::is_void_v<T>) co_return std::move(*result);
  }

  co::Async<> verify(Exercise exercise, co::Group group, co::Async<co::Tensor> started) {
    const co::Tensor result = co_await judged(exercise.name(), std::move(started));
    const co::Tensor expected = exercise.result(static_cast<std::size_t>(group.rank()));
    expect(expected ? result == expected : !result, exercise.name() + " gave a wrong result");
    troupe_.agree(player_, "joiners_waiting", key_ + exercise.salt, group.joiners_waiting() ? 1 : 0);
  }

  co::StepId use_step(co::StepId step) {
    troupe_.steps.insert(step);
    return step_.emplace(step);
  }
  void end_step() { session_.end_step(std::exchange(step_, std::nullopt).value_or(0)); }

  /// `safe` says that no fault will come.
  co::Async<> act(bool safe) {
    troupe_.cue(Cue::act, player_);
    if (player_.dice.one_in(4)) co_await co::sleep(up_to(player_.dice, 30ms));
    const bool knows_all = !troupe_.casting.outsiders;
    const std::size_t choice = script_.below(12);
    if (choice == 0 && size_ > 1) co_await mismatch();
    if (choice == 1 && size_ > 1) co_await cancel(safe);
    if (choice == 2 || choice == 3) co_await talk(safe);
    if (choice == 4 && knows_all && size_ == troupe_.casting.tasks) co_await follow_sequence();
    if (choice == 5 && knows_all && safe) co_await form_side_group();
    if (choice == 6) co_await split();
    if (choice == 7 && knows_all && safe && size_ > 1) co_await give_up_forming();
    if (choice > 7) co_await overlap(choice == 8);
  }

  /// What was accepted before `stop` arrives, with no barrier after it, although its receiver is busy or late.
  co::Async<> say_last_words() {
    const Exercise message(script_.fork(), size_, true);
    const Exercise last(script_.fork(), size_, true);
    const bool collective = script_.one_in(2);
    if (script_.below(size_) == rank_ && collective) troupe_.stall(player_);
    if (collective) co_return co_await verify(last, group_, last.start(group_, last.input(rank_)));
    const std::size_t partner = rank_ ^ 1U;
    if (partner == size_) co_return;
    const co::DeviceName other = group_.members()[partner];
    if (rank_ < partner)
      co_return co_await judged("a last send", session_.rendezvous().send(other, "last", message.input(rank_)));
    if (player_.dice.one_in(2)) troupe_.stall(player_);
    co_await co::sleep(player_.dice.one_in(2) ? 1ms : 2000ms);
    const co::Tensor tensor = co_await judged("a last receive", session_.rendezvous().recv(other, "last"));
    expect(tensor == message.input(partner), "a last send gave the wrong tensor");
  }

  /// One member's `group` times out at about the moment when the others get theirs, and it does not call again. They
  /// must not go on waiting for it.
  co::Async<> give_up_forming() {
    const std::string name = std::to_string(script_.roll());
    const bool hasty = script_.below(size_) == rank_;
    const Time limit = hasty ? 1us + up_to(player_.dice, 6 * troupe_.casting.weather.latency) : 1s;
    co_await judged("a barrier", group_.barrier());
    const co::Result<co::Group> side =
        co_await watched("a hasty group", co::within(limit, session_.group(name, group_.members())));
    expect(side || side.error().code() == co::Code::deadline_exceeded, "a hasty group fails without cause");
    co::Result<> passed = co::Error(co::Code::unavailable, "there is no group");
    if (side) passed = co_await watched("a barrier in a hasty group", side->barrier());
    std::array formed{static_cast<bool>(side)};
    co_await judged("the count of groups", group_.all_reduce_into(formed, formed, co::Reduce::bit_and));
    expect(formed[0] ? static_cast<bool>(passed) : !passed && passed.error().code() == co::Code::unavailable,
           "a barrier in a hasty group ends wrongly");
  }

  /// One collective in a part of the group. A member that fails drops its part, which ends the others' waits in it.
  co::Async<> split() {
    const int colours = static_cast<int>(script_.between(1, 3));
    const int colour = group_.rank() % colours;
    const Dice dice = script_.fork();
    const co::Group part = co_await judged("a split", group_.split(colour, -group_.rank()));
    expect(part.size() == (group_.size() - colour + colours - 1) / colours &&
               part.rank() == part.size() - 1 - (group_.rank() / colours),
           "a split gave the wrong place");
    const Exercise exercise(dice, static_cast<std::size_t>(part.size()), true);
    co_await verify(exercise, part, exercise.start(part, exercise.input(static_cast<std::size_t>(part.rank()))));
  }

  /// Up to three collectives at once, awaited in any order. Those in a step may be called in any order, too.
  co::Async<> overlap(bool in_step) {
    const co::Group stepped = in_step ? group_.in_step(use_step(script_.roll() >> 7U)) : group_;
    std::vector<std::pair<Exercise, co::Group>> calls;
    for (std::size_t i = script_.between(1, 3); i != 0; --i) {
      calls.emplace_back(Exercise(script_.fork(), size_, true), calls.empty() ? stepped : group_);
    }
    if (in_step && player_.dice.one_in(2)) std::ranges::rotate(calls, calls.begin() + 1);
    std::vector<co::Async<>> waits;
    std::vector<std::pair<const Exercise*, co::Tensor>> kept;
    for (const auto& [exercise, group] : calls) {
      co::Tensor tensor = exercise.input(rank_);
      if (player_.dice.one_in(3)) kept.emplace_back(&exercise, tensor);
      const bool receives = (exercise.kind == Exercise::Kind::broadcast || exercise.kind == Exercise::Kind::scatter) &&
                            exercise.root != group.rank();
      if (receives && player_.dice.one_in(2)) tensor = {};
      waits.push_back(verify(exercise, group, exercise.start(group, std::move(tensor), player_.dice.one_in(2))));
    }
    if (player_.dice.one_in(2)) std::ranges::reverse(waits);
    for (co::Async<>& wait : waits) co_await std::move(wait);
    for (const auto& [exercise, tensor] : kept) expect(tensor == exercise->input(rank_), "a shared input was changed");
    if (in_step) end_step();
  }

  co::Async<> mismatch() {
    Exercise exercise(script_.fork(), size_, true);
    const std::size_t odd = script_.below(size_);
    const std::size_t field = script_.below(4);
    using enum Exercise::Kind;
    if (odd == rank_) {
      if (field == 0 || exercise.kind == barrier || exercise.kind == lists) {
        exercise.kind = exercise.kind == all_gather ? barrier : all_gather;
      } else if (field == 1) {
        exercise.dtype = co::DType::i32;
      } else if (field == 2 && exercise.kind == broadcast) {
        ++exercise.root;
      } else if (field == 2 && exercise.kind == all_reduce) {
        exercise.reduce = co::Reduce::min;
      } else {
        exercise.rows = exercise.rows > 100 ? 1 : exercise.rows + 1;
      }
    }
    const co::Result<co::Tensor> result = co_await watched("a mismatch", exercise.start(group_, exercise.input(rank_)));
    expect(!result, "a mismatch went unnoticed");
    if (result) co_return;
    if (result.error().code() != co::Code::invalid_argument) fail("a mismatch", result.error());
    expect(size_ == 2 || result.error().task() == group_.members()[odd].str(), "a mismatch blames the wrong task");
  }

  /// One member comes late, and the others give up waiting. The collective keeps its turn.
  co::Async<> cancel(bool safe) {
    const Exercise exercise(script_.fork(), size_, true);
    const std::size_t late = script_.below(size_);
    co_await judged("a barrier", group_.barrier());
    if (late == rank_) {
      co_await co::sleep(300ms);
      co_return co_await verify(exercise, group_, exercise.start(group_, exercise.input(rank_)));
    }
    const co::Result<co::Tensor> result = co_await watched(
        "a cancelled wait", co::within(200ms, exercise.start(group_, exercise.input(rank_), player_.dice.one_in(2))));
    if (!result && result.error().code() != co::Code::deadline_exceeded) fail("a cancelled wait", result.error());
    expect(!safe || (!result && result.error().task() == group_.members()[late].str()),
           "a timeout does not say who is missing");
  }

  /// Each member sends a few tensors to the one that is so many ranks on.
  co::Async<> talk(bool safe) {
    const bool in_step = !safe || script_.one_in(2);
    const co::Rendezvous rendezvous =
        in_step ? session_.rendezvous(use_step(script_.roll() >> 7U)) : session_.rendezvous();
    const std::size_t distance = script_.below(size_);
    const std::size_t source = (rank_ + size_ - distance) % size_;
    const co::DeviceName from = group_.members()[source];
    const co::DeviceName to = group_.members()[(rank_ + distance) % size_];
    const std::string channel = std::to_string(script_.roll());
    // Past `peer_bytes`, `send_from` waits for its receive, so one member of each ring must not.
    const bool may_wait = rank_ + distance < size_ || troupe_.casting.peer_bytes == co::Limits().peer_bytes;
    std::vector<Exercise> messages;
    for (std::size_t i = script_.between(1, 3); i != 0; --i) messages.emplace_back(script_.fork(), size_, i == 2);
    for (const Exercise& message : messages) {
      co_await judged_apart("a send", host_of(to),
                            message.width == 1 && player_.dice.one_in(2) && may_wait
                                ? send_own(rendezvous, to, channel, message.input(rank_))
                                : rendezvous.send(to, channel, message.input(rank_)));
    }
    for (const Exercise& message : messages) {
      co::Tensor tensor;
      if (safe && player_.dice.one_in(4)) {
        co::Message any = co_await judged("recv_any", rendezvous.recv_any(channel));
        expect(any.from == from, "recv_any names the wrong sender");
        tensor = std::move(any.tensor);
      } else {
        tensor =
            co_await judged_apart("a receive", host_of(from),
                                  player_.dice.one_in(2) ? receive_own(rendezvous, from, channel, message.input(source))
                                                         : rendezvous.recv(from, channel));
      }
      expect(tensor == message.input(source), "a receive gave the wrong tensor");
    }
    if (in_step) end_step();
  }

  co::Async<> follow_sequence() {
    const co::StepSequence sequence = session_.step_sequence(script_.roll());
    co_await judged_apart("refresh", troupe_.casting.leader, sequence.refresh());
    const co::StepId step = use_step(sequence.next());
    troupe_.agree(player_, "a step's id", sequence.key(), step);
    if (player_.dice.one_in(2)) co_await judged_apart("catch_up", troupe_.casting.leader, sequence.catch_up());
    expect(sequence.next() == step, "catch_up gave another id");
    const Exercise exercise(script_.fork(), size_, false);
    const co::Group stepped = group_.in_step(step);
    co_await verify(exercise, stepped, exercise.start(stepped, exercise.input(rank_)));
    step_.reset();
    sequence.retire(step);
    expect(sequence.next() == (step + 1) % co::detail::step_id_count, "retire did not move on by one");
  }

  /// Every other member runs a collective in a second group, beside one of the first.
  co::Async<> form_side_group() {
    std::vector<co::DeviceName> members;
    for (std::size_t rank = rank_ % 2; rank < size_; rank += 2) members.push_back(group_.members()[rank]);
    const std::string name = fmt::format("{} {}", script_.roll(), rank_ % 2);
    Exercise aside(script_.fork(), members.size(), false);
    aside.salt += static_cast<std::uint32_t>(rank_ % 2);
    const Exercise common(script_.fork(), size_, false);
    co::Async<co::Tensor> started = common.start(group_, common.input(rank_));
    const co::Group side = co_await judged("a second group", session_.group(name, members));
    co_await verify(aside, side, aside.start(side, aside.input(rank_ / 2)));
    co_await verify(common, group_, std::move(started));
  }

  Troupe& troupe_;
  Player& player_;
  const co::Session session_;
  const co::Group group_;
  const std::size_t rank_;
  const std::size_t size_;
  /// Stands for the generation and its processes.
  std::uint64_t key_ = 0;
  Dice script_{0};
  std::optional<co::StepId> step_;
};

/// Empty once the server has been stopped.
co::Async<co::Group> find_group(Troupe& troupe, Player& player) {
  const Casting& casting = troupe.casting;
  const co::Session session = player.server.session();
  troupe.cue(Cue::regrouping, player);
  // Founders that all restart would found it anew, unaware of those who had joined.
  const bool may_found = !player.restarted || (casting.founders == casting.tasks && player.dice.one_in(2));
  const bool founds = player.groups.empty() && player.task < casting.founders && may_found;
  if (founds) {
    std::vector<co::DeviceName> founders;
    founders.reserve(casting.founders);
    for (std::size_t task = 0; task < casting.founders; ++task) founders.push_back(name_of(task));
    const co::Result<co::Group> group = co_await co::attempt(session.group("all", std::move(founders)));
    if (group) co_return *group;
    troupe.judge(player, "group", group.error());
  }
  while (!player.stopping) {
    troupe.world.note(fmt::format("task {} regroups", player.task));
    const Time timeout = player.dice.one_in(6) ? 1us + up_to(player.dice, 20 * casting.weather.latency) : 20s;
    const co::RegroupOptions options{.min_size = casting.min_size, .timeout = timeout};
    const co::Result<co::Group> group = co_await co::attempt(session.regroup("all", options));
    if (group) co_return *group;
    troupe.world.remark(fmt::format("task {}: {}", player.task, group.error().what()));
    troupe.expect(player, player.stopping || group.error().code() == co::Code::deadline_exceeded,
                  std::string("regroup failed: ") + group.error().what());
  }
  co_return co::Group();
}

}  // namespace

co::Async<> peer_program(Troupe* troupe, std::shared_ptr<Player> player) {
  troupe->cue(Cue::start, *player);
  const co::Result<co::Server> server = co_await co::attempt(co::Server::start(troupe->options_of(*player)));
  if (!server) {
    troupe->judge(*player, "Server::start", server.error());
    co_return troupe->on_false_start(*player);
  }
  player->server = *server;
  for (bool over = false; !over && !player->stopping;) {
    player->idle_in.reset();
    const co::Group group = co_await find_group(*troupe, *player);
    if (!group) break;
    troupe->on_group(*player, group);
    troupe->cue(Cue::regrouped, *player);
    Role role(*troupe, *player, group);
    const std::size_t errors = troupe->errors;
    const co::Result<bool> played = co_await co::attempt(role.play());
    over = played && *played;
    if (played) continue;
    const bool judged = troupe->errors != errors || played.error().code() == co::Code::deadline_exceeded;
    troupe->expect(*player, judged || player->stopping, std::string("an act threw: ") + played.error().what());
    role.give_up(played.error());
  }
  if (troupe->casting.stops_at_once) co_await player->server.stop();
  player->ended = true;
}

}  // namespace simulation::peers
