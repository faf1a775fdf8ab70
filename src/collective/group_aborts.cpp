// The part of `GroupEngine` that passes a loss, or a rank's leaving, from rank to rank.

#include <algorithm>

#include "collective/group_engine.hpp"

namespace coterie::detail {

/// Fails the collectives that can no longer end, and tells the ranks that may be waiting for them.
void GroupEngine::spread_failure() {
  for (auto run = runs_.begin(); run != runs_.end();) {
    bool blocked = !run->second->started();
    for (const auto& [rank, aborted] : aborted_ranks_) {
      if (std::ranges::count(aborted.running, run->first) != 0 || !run->second->needs(rank)) continue;
      blocked = true;
      // A member that leaves by choice finishes what it has started, so a loss is the truer cause.
      if (run->second->started() && broken_->origin == left_by_choice) broken_ = aborted.why;
    }
    run = blocked ? fail(run, broken_) : std::next(run);
  }
  if (to_tell_ != Audience::nobody) send_abort(make_abort(), std::exchange(to_tell_, Audience::nobody));
}

CollectiveAbort GroupEngine::make_abort() const {
  CollectiveAbort abort{id_, broken_};
  for (const auto& [id, run] : runs_) {
    if (run->started()) abort.running.push_back(id);
  }
  return abort;
}

void GroupEngine::send_abort(CollectiveAbort abort, Audience audience) {
  abort.source = own_rank();
  for (abort.target = 0; abort.target < members_.size(); ++abort.target) {
    const bool hears = audience == Audience::everyone || setting_.topology.is_neighbour(abort.target) ||
                       dependants_.contains(abort.target);
    if (hears && abort.target != abort.source) owner_.send(members_[abort.target], abort);
  }
}

void GroupEngine::set_broken(FailurePtr reason) {
  broken_ = std::move(reason);
  broke_.close(broken_->error);
}

void GroupEngine::leave(const FailurePtr& reason) {
  if (!broken_) {
    set_broken(reason);
    to_tell_ = std::max(to_tell_, Audience::neighbours);
  }
  schedule();
  owner_.turn_soon();
}

void GroupEngine::collapse(const FailurePtr& reason) {
  leave(reason);
  for (auto run = runs_.begin(); run != runs_.end();) run = fail(run, broken_);
}

void GroupEngine::close() {
  const Error closed = was_closed(shared_->name, shared_->members[own_rank()]);
  leave(make_failure(Error(Code::unavailable, closed.message(), closed.task()), left_by_choice));
  owner_.close_group(*this, closed);
}

void GroupEngine::on_lost(MemberId member, const FailurePtr& failure) {
  if (!has_member(member)) return;
  for (std::uint32_t rank = 0; rank < members_.size(); ++rank) {
    if (members_[rank] == member) aborted_ranks_[rank] = {failure};
  }
  leave(failure);
}

void GroupEngine::on_linked(MemberId member, const DeviceName& task) {
  if (!runs_.empty()) schedule();  // see `drive`
  if (!broken_ || std::ranges::count(shared_->members, task) == 0) return;
  // A task that has come back under a new member id gets no more pieces, so nothing counts as running for it.
  owner_.send(member, has_member(member) ? make_abort() : CollectiveAbort{id_, broken_});
}

void GroupEngine::on_abort(MemberId from, const CollectiveAbort& abort) {
  const StepId step = abort.first.step;
  if (step == 0) {
    if (const std::optional<std::uint32_t> rank = rank_of(from, abort.source))
      aborted_ranks_[*rank] = {abort.failure, abort.running};
    return leave(abort.failure);
  }
  if (owner_.has_ended(step)) return;
  StepCounter& counter = counters_[step];
  counter.limit = std::min(counter.limit, abort.first.number);
  if (!counter.why) counter.why = abort.failure;
  for (auto run = runs_.lower_bound(abort.first); run != runs_.end() && run->first.step == step;)
    run = fail(run, counter.why);
  if (broken_) schedule();
}

}  // namespace coterie::detail
