#include "client/driver.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "base/scoped_flag.hpp"

namespace coterie::detail {
namespace {

using namespace std::chrono_literals;

Async<> trim_memory(std::shared_ptr<Allocator> allocator) {
  for (;;) {
    co_await sleep(1s);
    allocator->trim();
  }
}

Async<> ask_why(std::string address, LinkOptions options, Explain request) {
  options.transport = Transport::tcp;
  const LinkHold hold = co_await Link::dial(std::move(address), std::move(options));
  const Result<Done> answer = co_await attempt(hold.link()->call(request));
  hold.link()->close(Error(Code::cancelled, "the question has been answered"));
  answer.value();
}

}  // namespace

Driver::Driver(std::shared_ptr<Strand> strand, std::shared_ptr<Outbox> outbox, ContextOptions options)
    : strand_(std::move(strand)),
      outbox_(std::move(outbox)),
      options_(std::move(options)),
      link_options_(link_options(options_.secret, options_.transport, options_.tls)),
      settings_{strand_->random().identifier(), options_.keep_alive, options_.peer_timeout, options_.limits,
                options_.transport},
      device_set_(std::make_shared<DeviceSet>(options_.ops, 1, 0, 0, options_.compute)),
      background_(strand_->executor()),
      closing_(strand_->executor()) {}

std::shared_ptr<Driver> Driver::start(std::shared_ptr<Strand> strand, std::shared_ptr<Outbox> outbox,
                                      ContextOptions options) {
  auto self = std::make_shared<Driver>(std::move(strand), std::move(outbox), std::move(options));
  const DeviceName task = DeviceName::of_task("client", 0);
  self->members_[client_member] = std::make_shared<Member>(Member{
      .task = task,
      .host = Network::of(self->strand_->executor())->host(),
      .ops = std::make_unique<OpTable>(self->device_set_->signatures()),
  });
  Driver* driver = self.get();  // the session calls nobody once it has ended
  self->session_ = SessionCore::start({
      .strand = self->strand_,
      .device_set = self->device_set_,
      .settings = self->settings_,
      .view = std::make_shared<View>(View{.members = {{.task = task, .devices = 1}}}),
      .links = {},
      .on_broken = [driver](MemberId member, const Error& error) { driver->on_lost(member, error); },
      .on_report = [driver](MemberId from, const Report& report) { driver->on_report(from, report); },
  });
  self->outbox_->on_mail(self);
  self->publish({}, 0);
  self->background_.spawn(trim_memory(self->device_set_->allocator()));
  self->strand_->keep(self);
  return self;
}

void Driver::collect() {
  {
    const ScopedFlag collecting(collecting_);
    for (const StepId step : outbox_->take(taken_)) cancel_step(step);
    for (; !held_.empty() && !holding_for_; held_.pop_front()) dispatch(held_.front());
    for (OutgoingBatch& outgoing : taken_) {
      if (holding_for_) {
        held_.push_back(std::move(outgoing));
        continue;
      }
      // A worker can start on the last batch while this one is encoded.
      if (&outgoing != taken_.data() && outgoing.batch.program.instructions.size() > 1) session_->peers().flush();
      dispatch(outgoing);
    }
    taken_.clear();
  }
  session_->turn();
}

/// It may be called from a kernel, or from the release of a tensor, so it runs no op.
void Driver::collect_early() {
  if (collecting_ || holding_for_ || !held_.empty() || !outbox_->take_for_workers(taken_)) return;
  const ScopedFlag collecting(collecting_);
  for (OutgoingBatch& outgoing : taken_) dispatch(outgoing);
  taken_.clear();
  session_->peers().flush();
}

void Driver::dispatch(OutgoingBatch& outgoing) {
  const MemberId member = outgoing.member->id;
  if (outgoing.member->failure) return refuse(outgoing);
  if (outgoing.barrier != 0) {
    holding_for_.emplace(member, outgoing.barrier);
    return;
  }
  for (auto& [transfer, promise] : outgoing.fetches) {
    // The receiver is then small enough not to be allocated.
    fetches_.insert(transfer, std::move(promise));
    session_->transfers().receive(transfer, member, [this, id = transfer](Outcome outcome) {
      const Promise<Tensor> fetch = fetches_.take(id);
      if (outcome.failure) return fail_wait(fetch, outcome.failure);
      fetch.offer(outcome.tensor);
    });
  }
  session_->send(member, std::move(outgoing.batch));
  for (OutgoingBatch::Put& put : outgoing.puts) {
    session_->send(member,
                   Value{.transfer = put.transfer, .channel = {.step = put.step}, .outcome = std::move(put.outcome)});
  }
}

void Driver::refuse(OutgoingBatch& outgoing) {
  const auto is_work = [](const Instruction& instruction) {
    return instruction.kind <= Instruction::Kind::receive || instruction.kind == Instruction::Kind::call;
  };
  if (std::ranges::any_of(outgoing.batch.program.instructions, is_work))
    unseen_failures_.record_again(outgoing.member->failure);
  for (auto& [transfer, promise] : outgoing.fetches) fail_with_cause(outgoing.member, std::move(promise));
}

void Driver::fail_wait(const Promise<Tensor>& wait, const FailurePtr& failure) {
  if (wait.fail(failure->error)) unseen_failures_.mark_seen(failure->origin);
}

/// A broken link does not say whether the worker has restarted since, so a later use asks whoever listens there now.
void Driver::fail_with_cause(const std::shared_ptr<Member>& member, Promise<Tensor> wait) {
  if (!explicable_.contains(member->id)) return fail_wait(wait, member->failure);
  std::vector<Promise<Tensor>>& waits = inquiries_[member->id];
  waits.push_back(std::move(wait));
  if (waits.size() == 1) background_.spawn(inquire(shared_from_this(), member));
}

Async<> Driver::inquire(std::shared_ptr<Driver> self, std::shared_ptr<Member> member) {
  const Explain request{self->settings_.context, member->id, member->incarnation};
  const Result<> answer = co_await attempt(within(250ms, ask_why(member->address, self->link_options_, request)));
  // An address that refuses at once costs nothing to ask again. One that is silent is given up after a few tries.
  const Code code = answer ? Code::unknown : answer.error().code();
  const auto open = self->explicable_.find(member->id);
  const bool settled = open != self->explicable_.end() && code != Code::unavailable &&
                       (code != Code::deadline_exceeded || --open->second == 0);
  if (settled) self->explicable_.erase(open);
  if (settled && code == Code::aborted) {
    self->outbox_->fail(*member, make_failure(blame(answer.error(), member->task.str()), origin_of(member->id)));
  }
  if (const auto waits = self->inquiries_.extract(member->id)) {
    for (const Promise<Tensor>& wait : waits.mapped()) self->fail_wait(wait, member->failure);
  }
}

void Driver::on_report(MemberId from, const Report& report) {
  outbox_->on_progress(*members_.at(from), report.ended, report.drained);
  for (const FailurePtr& failure : report.failures) {
    unseen_failures_.record(failure);
    if (failure->error.code() != Code::resource_exhausted) continue;
    Outbox::Writer writer(*outbox_);
    ++writer.exhaustions();
    ++members_.at(from)->faults;
  }
  for (const Report::Cut& cut : report.cuts) on_cut(from, cut);
  for (const Id barrier : report.barriers) on_barrier(from, barrier);
}

void Driver::on_barrier(MemberId from, Id barrier) {
  if (holding_for_ == std::pair(from, barrier)) {
    holding_for_.reset();
    strand_->post([self = shared_from_this()] { self->collect(); });
  }
  const auto found = rolls_.find(barrier);
  if (found == rolls_.end()) return;
  found->second.waiting.erase(from);
  if (found->second.waiting.empty()) on_all_answered(rolls_.extract(found).mapped());
}

void Driver::call_roll(Instruction instruction, Promise<> promise) {
  Outbox::Writer writer(*outbox_);
  instruction.id = writer.name();
  Roll& roll = rolls_[instruction.id] = {instruction, std::move(promise)};
  if (!writer.open()) return;  // closing fails the promise
  for (const auto& [id, member] : members_) {
    if (member->failure) continue;
    roll.waiting.insert(id);
    writer.add(member, instruction);
  }
}

void Driver::on_all_answered(const Roll& roll) {
  const Instruction& instruction = roll.instruction;
  if (instruction.kind == Instruction::Kind::drain_step) {
    // Only now, because an op on one task may still have needed another task's end of the rendezvous.
    return call_roll({.kind = Instruction::Kind::end_step, .step = instruction.step}, roll.promise);
  }
  cancelled_.erase(instruction.step);
  const FailurePtr unseen = instruction.kind == Instruction::Kind::barrier ? unseen_failures_.first_unseen() : nullptr;
  if (!unseen) {
    roll.promise.set();
  } else if (roll.promise.fail(unseen->error)) {
    unseen_failures_.mark_seen(unseen->origin);
  }
}

void Driver::end_step(StepId step, Promise<> promise) {
  if (closed_) {
    promise.set();  // the step goes with its context
    return;
  }
  call_roll({.kind = Instruction::Kind::drain_step, .step = step}, std::move(promise));
}

void Driver::cancel_step(StepId step) {
  // Past its drain there is nothing left to cancel.
  const auto is_ending = [&](const auto& roll) {
    return roll.second.instruction.kind == Instruction::Kind::end_step && roll.second.instruction.step == step;
  };
  if (channels()->has_ended(step) || std::ranges::any_of(rolls_, is_ending) || !cancelled_.insert(step).second) return;
  for (const auto& [id, member] : members_) {
    if (!member->failure) session_->send(id, Cancel{step});
  }
}

/// Two live workers have lost their link. Whatever was on it fails, and later transfers dial afresh.
void Driver::on_cut(MemberId from, const Report::Cut& cut) {
  if (from == cut.peer || !links_.contains(from) || !links_.contains(cut.peer)) return;
  std::uint64_t& generation = generations_[std::minmax(from, cut.peer)];
  if (cut.generation != generation) return;  // both ends report the same cut
  ++generation;
  log(options_.log, LogLevel::warning,
      fmt::format("the link from {} to {} failed: {}", members_.at(from)->task.str(), members_.at(cut.peer)->task.str(),
                  cut.reason));
  {
    const Outbox::Writer locked(*outbox_);
    if (!locked.open()) return;
    for (const MemberId end : {from, cut.peer}) {
      ++members_.at(end)->faults;
      ++members_.at(end)->issued;
    }
  }
  // Past the outbox, where `Mode::sync` would hold the resets behind an op that is waiting for them. Both halves of a
  // transfer are dispatched together, so this is the same point in both streams.
  for (const auto& [end, peer] : {std::pair(from, cut.peer), std::pair(cut.peer, from)}) {
    Batch batch;
    batch.program.instructions.push_back(
        {.kind = Instruction::Kind::reset, .attributes = 1, .peer = peer, .amount = generation});
    batch.program.attributes.push_back({"reason", cut.reason});
    session_->send(end, std::move(batch));
  }
}

void Driver::sync(Promise<> promise) {
  if (closed_) throw Error(*closed_);
  // With no worker left, a context that has expired is gone as a whole, and says so every time.
  for (const auto& [id, member] : members_) {
    const FailurePtr& failure = member->failure;
    if (links_.empty() && failure && failure->error.code() == Code::aborted) throw Error(failure->error);
  }
  call_roll({.kind = Instruction::Kind::barrier}, std::move(promise));
}

void Driver::next_event(Promise<Event> promise) {
  if (closed_) throw Error(*closed_);
  events_.pop(std::move(promise));
}

Async<Stats> Driver::stats(std::shared_ptr<Driver> self, DeviceName task) {
  if (self->closed_) throw Error(*self->closed_);
  self->collect();  // so that the answer counts the releases made before the call
  const std::shared_ptr<Member> member = self->members_.at(self->session_->view()->resolve(task).member);
  if (member->id == client_member) {
    Stats stats;
    self->device_set_->add_to(stats);
    self->session_->add_to(stats);
    co_return stats;
  }
  if (member->failure) {
    const Future<Tensor> never;
    self->fail_with_cause(member, never.promise());
    co_await never.get();
  }
  const Result<Stats> stats = co_await attempt(self->links_.at(member->id)->call(GetStats{}));
  if (stats) co_return *stats;
  if (self->closed_) throw Error(*self->closed_);
  throw member->failure ? member->failure->error : blame(stats.error(), member->task.str());
}

Async<TaskStatus> Driver::status(std::shared_ptr<Driver> self) {
  if (self->closed_) throw Error(*self->closed_);
  self->collect();
  StatusBuilder status_builder(true);
  self->session_->add_to(status_builder);
  TaskStatus status = std::move(status_builder).finish();
  status.task = self->members_.at(client_member)->task;
  status.uptime = self->strand_->clock().now() - self->started_;
  status.stats = co_await stats(self, status.task);
  co_return status;
}

void Driver::close_unattended() {
  if (closed_) return;
  collect();
  closed_.emplace(Code::aborted, "the context was closed");
  outbox_->close(*closed_);
  if (change_ != nullptr) change_->cancel();
  closing_.spawn(wind_down(shared_from_this()));
}

Async<> Driver::wind_down(std::shared_ptr<Driver> self) {
  co_await self->session_->flush();
  std::vector<std::shared_ptr<Link>> links;
  for (auto& [member, link] : self->end(Error(Code::aborted, "the context was closed")))
    links.push_back(std::move(link));
  co_await dismiss(std::move(links));
  if (const auto change = self->change_ended_) co_await change->wait();
  co_await attempt(self->background_.join());
  self->device_set_->retire(Error(Code::aborted, "the context was closed"));
  self->strand_->keep(nullptr);
  self->gone_.open();
}

Async<> Driver::close(std::shared_ptr<Driver> self) {
  self->close_unattended();
  co_await self->gone_.wait();
}

std::map<MemberId, std::shared_ptr<Link>> Driver::end(const Error& reason) {
  background_.cancel();
  events_.fail(reason);
  for (const auto& [id, roll] : std::exchange(rolls_, {})) roll.promise.fail(reason);
  for (const auto& [member, waits] : std::exchange(inquiries_, {})) {
    for (const Promise<Tensor>& wait : waits) wait.fail(reason);
  }
  for (const OutgoingBatch& outgoing : std::exchange(held_, {})) {
    for (const auto& [transfer, wait] : outgoing.fetches) wait.fail(reason);
  }
  links_.clear();
  return session_->end(reason);
}

void Driver::abandon() noexcept {
  if (!closed_) closed_ = loop_has_ended();
  outbox_->close(*closed_);
  for (const auto& [member, link] : end(*closed_)) link->cut(*closed_);
  device_set_->retire(*closed_);
}

}  // namespace coterie::detail
