// The driver's waits for tasks to reach a point in their instructions: `sync`, and the end of a step.

#include "base/on_exit.hpp"
#include "client/driver.hpp"

namespace coterie::detail {

/// Appends `instruction` to the stream of each live one of `members`, and waits until they have all reported it. With
/// `OnLoss::stop_waiting` it gives the failure of the first that is lost meanwhile. The caller keeps the driver alive.
Async<FailurePtr> Driver::ask_all(Instruction instruction, Members members, OnLoss on_loss) {
  const auto is_lost = [](const auto& entry) { return entry.second->failure != nullptr; };
  std::erase_if(members, is_lost);
  {
    Outbox::Writer writer(*outbox_);
    writer.check_open();
    instruction.id = writer.new_ids();
    for (const auto& [id, member] : members) writer.add(member, instruction);
  }
  PendingBarrier& pending = pending_barriers_[instruction.id];
  const OnExit forget([this, id = instruction.id] { pending_barriers_.erase(id); });
  pending.waiting = std::move(members);

  while (!pending.waiting.empty()) {
    co_await pending.changed.wait();
    const auto lost = std::ranges::find_if(pending.waiting, is_lost);
    if (lost != pending.waiting.end() && on_loss == OnLoss::stop_waiting) co_return lost->second->failure;
    std::erase_if(pending.waiting, is_lost);
  }
  co_return nullptr;
}

void Driver::on_barrier(MemberId from, Id barrier) {
  if (holding_for_ == std::pair(from, barrier)) {
    holding_for_.reset();
    strand_->post([self = shared_from_this()] { self->collect(); });
  }
  const auto found = pending_barriers_.find(barrier);
  if (found == pending_barriers_.end()) return;
  found->second.waiting.erase(from);
  if (found->second.waiting.empty()) found->second.changed.notify();
}

Async<> Driver::sync(std::shared_ptr<Driver> self) {
  self->check_open();
  // If no worker is left and a lease has expired, the whole context is gone, and every `sync` throws that error.
  const auto is_live_worker = [](const auto& entry) { return entry.first != client_member && !entry.second->failure; };
  if (std::ranges::none_of(self->members_, is_live_worker)) {
    for (const auto& [id, member] : self->members_) {
      if (member->failure && member->failure->error.code() == Code::aborted) throw Error(member->failure->error);
    }
  }
  const Instruction barrier{.kind = Instruction::Kind::barrier};
  FailurePtr failure = co_await self->ask_all(barrier, self->members_, OnLoss::stop_waiting);
  if (!failure) failure = self->unseen_failures_.first_unseen();
  if (!failure) co_return;
  self->unseen_failures_.mark_seen(failure->origin);
  throw Error(failure->error);
}

void Driver::end_step(StepId step, Promise<> ended) {
  if (closed_) {
    ended.set();  // the step goes with its context
  } else {
    closing_.spawn(run_end_of_step(shared_from_this(), step, std::move(ended)));
  }
}

Async<> Driver::run_end_of_step(std::shared_ptr<Driver> self, StepId step, Promise<> ended) {
  try {
    // No task may end the step before all its ops have, since one may need another task's end of the rendezvous.
    Members touched = Outbox::Writer(*self->outbox_).take_members_of(step);
    const Instruction drain{.kind = Instruction::Kind::drain_step, .step = step};
    co_await self->ask_all(drain, touched, OnLoss::skip_member);

    // The client ends the step first, so that tasks that join from now on are not told of its abort or cancellation.
    self->session_->end_step(step);
    self->cancelled_.erase(step);
    touched.erase(client_member);
    const Instruction end{.kind = Instruction::Kind::end_step, .step = step};
    {
      // The other tasks have no op of the step, but may hold values that were sent in it. Nobody waits for them.
      Outbox::Writer writer(*self->outbox_);
      writer.check_open();
      for (const auto& [id, member] : self->members_) {
        if (id != client_member && !member->failure && !touched.contains(id)) writer.add(member, end);
      }
    }
    co_await self->ask_all(end, std::move(touched), OnLoss::skip_member);
    ended.set();
  } catch (const Error& error) {
    ended.fail(error);
  }
}

void Driver::cancel_step(StepId step) {
  if (session_->steps()->has_ended(step) || !cancelled_.insert(step).second) return;
  for (const auto& [id, member] : members_) {
    if (!member->failure) session_->send(id, Cancel{step});
  }
}

}  // namespace coterie::detail
