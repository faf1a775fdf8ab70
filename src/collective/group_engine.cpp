#include "collective/group_engine.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "collective/agreement.hpp"

namespace coterie::detail {
namespace {

/// Large enough that a message's own cost is small beside it, and small enough to stay in a core's cache.
constexpr std::size_t segment_bytes = std::size_t{256} << 10U;

Error step_is_over(StepId step, const std::string& task = {}) {
  return {Code::aborted, fmt::format("step {} has ended", unmarked(step)), task};
}

}  // namespace

struct GroupEngine::SendGuard {
  SendGuard(std::shared_ptr<GroupShared> lender, CollectiveId of, std::uint32_t number, Buffer lent)
      : shared(std::move(lender)), turn(of), move(number), buffer(std::move(lent)) {}
  SendGuard(const SendGuard&) = delete;
  SendGuard& operator=(const SendGuard&) = delete;
  ~SendGuard() {
    buffer = {};
    shared->strand->post_internal([weak = shared->engine, turn = turn, move = move] {
      if (const auto engine = weak.lock()) engine->on_returned(turn, move);
    });
  }

  std::shared_ptr<GroupShared> shared;
  CollectiveId turn;
  std::uint32_t move;
  Buffer buffer;
};

GroupEngine::GroupEngine(std::shared_ptr<GroupShared> shared, std::uint64_t id, std::vector<MemberId> members,
                         std::shared_ptr<Allocator> allocator, Combine combine, Owner& owner)
    : shared_(std::move(shared)),
      id_(id),
      members_(std::move(members)),
      owner_(owner),
      setting_{*this,
               {static_cast<std::uint32_t>(members_.size()), shared_->rank},
               shared_->tasks,
               std::move(allocator),
               combine} {
  for (std::uint32_t rank = 0; rank < members_.size(); ++rank) {
    if (rank != shared_->rank) ranks_.emplace(members_[rank], rank);
  }
}

void GroupEngine::watch_neighbours() {
  for (const auto& [member, rank] : ranks_) {
    if (setting_.opening.is_neighbour(rank)) owner_.watch(member);
  }
}

std::optional<std::uint32_t> GroupEngine::rank_of(MemberId member) const noexcept {
  const auto found = ranks_.find(member);
  return found != ranks_.end() ? std::optional(found->second) : std::nullopt;
}

void GroupEngine::send(Collective& from, std::uint32_t rank, Piece&& piece) {
  piece.group = id_;
  piece.turn = from.turn;
  owner_.send(members_[rank], std::move(piece));
}

std::shared_ptr<void> GroupEngine::lend(Collective& from, std::uint32_t move, Buffer buffer) {
  return std::allocate_shared<SendGuard>(Recycled<SendGuard>(), shared_, from.turn, move, std::move(buffer));
}

std::shared_ptr<const Plan> GroupEngine::plan(const CollectiveSpec& spec) {
  if (!last_plan_ || last_plan_->first != spec) {
    const auto [ranks, rank] = setting_.opening;
    last_plan_.emplace(spec, std::make_shared<Plan>(spec, ranks, rank, segment_bytes / size_of(spec.dtype)));
  }
  return last_plan_->second;
}

GroupEngine::Runs::iterator GroupEngine::find_or_add(CollectiveId turn) {
  auto run = runs_.lower_bound(turn);
  if (run != runs_.end() && run->first == turn) return run;
  if (spare_runs_.empty()) {
    run = runs_.emplace_hint(run, turn, std::make_unique<Run>(setting_));
  } else {
    spare_runs_.back().key() = turn;
    run = runs_.insert(run, std::move(spare_runs_.back()));
    spare_runs_.pop_back();
  }
  run->second->turn = turn;
  run->second->stale = false;
  keep_time();
  return run;
}

GroupEngine::Runs::iterator GroupEngine::remove(Runs::iterator run) {
  constexpr std::size_t most_spares = 4;
  if (spare_runs_.size() == most_spares) return runs_.erase(run);
  run->second->reset();
  run->second->promise = {};
  spare_runs_.push_back(runs_.extract(run++));
  return run;
}

GroupEngine::Runs::iterator GroupEngine::fail(Runs::iterator run, const Error& error) {
  Run& failed = *run->second;
  if (failed.started()) {
    failed.promise.fail(Error(error.code(), error.message(), error.task(), std::string(to_string(failed.kind()))));
    if (broken_) to_tell_ = std::max(to_tell_, failed.is_small() ? Telling::neighbours : Telling::everyone);
  }
  return remove(run);
}

/// Applies `f` to a collective, and hands out its result if it is then done.
template <class F>
void GroupEngine::drive(Runs::iterator run, F f) {
  Run& driven = *run->second;
  try {
    f(driven);
  } catch (const std::exception&) {
    // The others cannot know, so the group cannot go on.
    const Error error = blame(to_error(std::current_exception()), shared_->tasks[shared_->rank].str());
    if (!broken_) broken_ = error;
    fail(run, error);
    to_tell_ = Telling::everyone;
    return;
  }
  has_work_ = has_work_ || driven.has_work();
  if (!driven.done()) return;
  const Promise<Finished> promise = std::move(driven.promise);
  const std::optional<Error> refusal = driven.refusal();
  const CollectiveSpec::Kind kind = driven.kind();
  if (meters_ != nullptr) meters_->collectives[to_string(kind)].add(std::chrono::steady_clock::now() - driven.called);
  Finished finished{driven.take_result(), driven.joiners()};
  remove(run);  // first, so that nothing shares the result
  if (refusal) {
    promise.fail(blame(*refusal, {}, to_string(kind)));
  } else {
    promise.offer(finished);
  }
}

void GroupEngine::start(StepId step, CollectiveSpec spec, Tensor tensor, Promise<Finished> promise) {
  const auto refuse = [&](const Error& error) {
    promise.fail(Error(error.code(), error.message(), error.task(), std::string(to_string(spec.kind))));
  };
  if (broken_) return refuse(*broken_);
  if (step != 0 && owner_.has_ended(step)) return refuse(step_is_over(step));
  StepCounter& counter = counters_[step];
  const CollectiveId turn{step, counter.next++};
  if (turn.number >= counter.limit) return refuse(*counter.why);
  const auto run = find_or_add(turn);
  run->second->promise = std::move(promise);
  run->second->called = meters_ != nullptr ? std::chrono::steady_clock::now() : rough_now();
  drive(run, [&](Run& started) { started.start(std::move(spec), std::move(tensor), joiners_); });
  owner_.turn();
}

void GroupEngine::cancel(const Promise<Finished>& promise) {
  const auto run = std::ranges::find_if(runs_, [&](const auto& entry) { return entry.second->promise == promise; });
  if (run == runs_.end()) return;
  std::vector<DeviceName> missing;
  for (const std::uint32_t rank : run->second->missing()) missing.push_back(shared_->tasks[rank]);
  promise.fail(cancelled_while(fmt::format("group '{}' was waiting for {}", shared_->name,
                                           missing.empty() ? "its sends to be taken" : list_names(missing)),
                               missing.empty() ? "" : missing.front().str(),
                               std::string(to_string(run->second->kind()))));
}

void GroupEngine::on_piece(MemberId from, Piece&& piece) {
  const std::optional<std::uint32_t> rank = rank_of(from);
  if (!rank) return;
  const CollectiveId turn = piece.turn;
  auto run = runs_.find(turn);
  if (run == runs_.end()) {
    if (broken_) return;
    if (turn.step != 0 && owner_.has_ended(turn.step)) return give_up_step(turn);
    const StepCounter& counter = counters_[turn.step];
    if (turn.number < counter.next || turn.number >= counter.limit) return;
    run = find_or_add(turn);
  }
  drive(run, [&](Run& running) { running.on_piece(*rank, std::move(piece)); });
}

Tensor GroupEngine::place_for(MemberId from, const Piece& piece, DType dtype, std::size_t length) const {
  const std::optional<std::uint32_t> rank = rank_of(from);
  const auto run = runs_.find(piece.turn);
  if (!rank || piece.opening || run == runs_.end()) return {};
  return run->second->place_for(*rank, piece.index, dtype, length);
}

void GroupEngine::on_returned(CollectiveId turn, std::uint32_t move) {
  const auto run = runs_.find(turn);
  if (run == runs_.end()) return;
  drive(run, [&](Run& running) { running.on_returned(move); });
  owner_.turn_soon();
}

bool GroupEngine::do_work() {
  if (std::exchange(has_work_, false)) {
    for (auto next = runs_.begin(); next != runs_.end() && !has_work_;) {
      drive(next++, [](Run& running) { running.work(segment_bytes); });
    }
  }
  if (broken_) settle();
  return has_work_;
}

/// Fails what can no longer end, and tells those who may be waiting for it.
void GroupEngine::settle() {
  for (auto run = runs_.begin(); run != runs_.end();) {
    const auto has_given_up = [&](const auto& halted) {
      return std::ranges::count(halted.second, run->first) == 0 && run->second->needs(halted.first);
    };
    run = !run->second->started() || std::ranges::any_of(halted_, has_given_up) ? fail(run, *broken_) : std::next(run);
  }
  const Telling telling = std::exchange(to_tell_, Telling::nobody);
  if (telling == Telling::nobody) return;
  const CollectiveAbort message = halt();
  for (const auto& [member, rank] : ranks_) {
    if (telling == Telling::everyone || setting_.opening.is_neighbour(rank)) owner_.send(member, message);
  }
}

CollectiveAbort GroupEngine::halt() const {
  CollectiveAbort message{id_, make_failure(*broken_)};
  for (const auto& [turn, run] : runs_) {
    if (run->started()) message.running.push_back(turn);
  }
  return message;
}

void GroupEngine::leave(const Error& reason) {
  if (!broken_) {
    broken_ = reason;
    to_tell_ = std::max(to_tell_, Telling::neighbours);
  }
  owner_.turn_soon();
}

void GroupEngine::collapse(const Error& reason) {
  leave(reason);
  for (auto run = runs_.begin(); run != runs_.end();) run = fail(run, *broken_);
}

void GroupEngine::on_lost(MemberId member, const Error& error) {
  const std::optional<std::uint32_t> rank = rank_of(member);
  if (!rank) return;
  halted_[*rank].clear();
  leave(Error(Code::unavailable, error.message(), error.task()));
}

void GroupEngine::on_linked(MemberId member, const DeviceName& task) {
  if (!broken_ || !std::ranges::binary_search(shared_->tasks, task)) return;
  // A member that has come back under a new number gets no more pieces from here.
  owner_.send(member, ranks_.contains(member) ? halt() : CollectiveAbort{id_, make_failure(*broken_)});
}

void GroupEngine::on_abort(MemberId from, const CollectiveAbort& halt) {
  const StepId step = halt.first.step;
  if (step == 0) {
    if (const std::optional<std::uint32_t> rank = rank_of(from)) halted_[*rank] = halt.running;
    return leave(halt.failure->error);
  }
  if (owner_.has_ended(step)) return;
  StepCounter& counter = counters_[step];
  counter.limit = std::min(counter.limit, halt.first.number);
  if (!counter.why) counter.why = halt.failure->error;
  for (auto run = runs_.lower_bound(halt.first); run != runs_.end() && run->first.step == step;)
    run = fail(run, *counter.why);
}

void GroupEngine::end_step(StepId step) {
  counters_.erase(step);
  auto run = runs_.lower_bound({step, 0});
  if (run == runs_.end() || run->first.step != step) return;
  give_up_step(run->first);
  while (run != runs_.end() && run->first.step == step) run = fail(run, step_is_over(step));
}

void GroupEngine::give_up_step(CollectiveId from) {
  if (last_given_up_ && last_given_up_->step == from.step && last_given_up_->number <= from.number) return;
  last_given_up_ = from;
  const CollectiveAbort message{id_, make_failure(step_is_over(from.step, shared_->tasks[shared_->rank].str())), from};
  for (const auto& [member, rank] : ranks_) owner_.send(member, message);
  owner_.turn_soon();
}

/// Hurries the collectives that have lasted a whole beat. Up to three ranks pass nothing on.
void GroupEngine::keep_time() {
  if (alarm_ || members_.size() <= 3) return;
  const Strand& strand = *shared_->strand;
  const Instant when = later(strand.clock().now(), Duration(0.01));
  alarm_ = strand.clock().set_alarm(strand.executor(), when, [weak = weak_from_this()] {
    const auto self = weak.lock();
    if (!self || self->shared_->ended) return;
    self->alarm_.reset();
    bool fresh = false;
    for (const auto& [turn, run] : self->runs_) {
      if (run->stale) run->hurry();
      fresh = !std::exchange(run->stale, true) || fresh;
    }
    if (fresh) self->keep_time();
    self->owner_.turn();
  });
}

void GroupEngine::end(const Error& reason) {
  shared_->ended = reason;
  shared_->engine.reset();
  alarm_.reset();
  for (auto run = runs_.begin(); run != runs_.end();) run = fail(run, reason);
  if (broken_) settle();  // a member that the next generation leaves out may be waiting for what was running
}

void GroupEngine::add_to(StatusBuilder& status_builder) const {
  for (const auto& [turn, run] : runs_) {
    if (!run->started()) continue;
    std::vector<DeviceName> missing;
    for (const std::uint32_t rank : run->missing()) missing.push_back(shared_->tasks[rank]);
    status_builder.add_wait(
        Wait::Kind::collective,
        fmt::format("{}, number {} of group '{}'", to_string(run->kind()), turn.number + 1, shared_->name), turn.step,
        run->called, std::move(missing));
  }
}

void GroupEngine::add_to(Stats& stats) const {
  stats.pending_ops += runs_.size();
  stats.steps += counters_.size() - counters_.count(0);
  for (const auto& [turn, run] : runs_) stats.buffered_bytes += run->held_bytes();
}

}  // namespace coterie::detail
