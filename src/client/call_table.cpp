#include "client/call_table.hpp"

#include <coterie/client/typed_call.hpp>

#include <algorithm>

#include "base/refuse.hpp"
#include "client/placer.hpp"
#include "client/trace.hpp"

namespace coterie::detail {
namespace {

bool is_chosen(const DeviceName& pattern, const DeviceName& task) {
  return pattern.task_name().matches(task) && (pattern.job() || task != DeviceName::of_task("client", 0));
}

/// For a call that has been prepared, and has not ended. Zero for none.
std::uint64_t nanoseconds_left(const RemoteCall& call, const CallPort& port) {
  if (!call.rare || call.rare->timeout == Duration::zero()) return 0;
  return std::max<std::int64_t>(std::chrono::nanoseconds(call.rare->deadline - port.now()).count(), 1);
}

}  // namespace

PendingCall call_on(const Device& device, CallPtr call, const CallOptions& options) {
  const DeviceState& state = *state_of(device);
  if (Trace::of(*state.context) != nullptr)
    throw Error(Code::failed_precondition, "a trace records only ops, and no calls", {}, call->procedure);
  CallTable& calls = *state.context->calls;
  calls.issue(state, call, options);
  return {std::move(call), {state.context, &calls}};
}

void CallTable::open(Host& host) {
  host_ = &host;
  last_id_ = strand_->random().identifier() >> 1U;
}

void CallTable::prepare(RemoteCall& call, const CallOptions& options) {
  if (!(options.timeout >= Duration::zero())) refuse("a call's timeout must not be negative");
  if (call.handles().size() >= Op::any_number) refuse("a call takes fewer than {} handles", Op::any_number);
  for (const Handle& handle : call.handles()) {
    const auto& state = ClientAccess::state(handle);
    if (!state) refuse("an argument is an empty handle");
    if (state->device->context->calls.get() != this) refuse("an argument is a handle of another context");
    if (state->trace) Trace::refuse(*state->trace);
  }
  call.id = last_id_.fetch_add(1, std::memory_order_relaxed) + 1;
  if (options.timeout == Duration::zero()) return;
  call.extras().timeout = options.timeout;
  call.rare->deadline = later(now(), options.timeout);
}

void CallTable::issue(const DeviceState& device, const CallPtr& call, const CallOptions& options) {
  std::vector<std::string> lines;
  bool should_send = false;
  try {
    prepare(*call, options);
    for (const Handle& handle : call->handles()) {
      const DeviceState& home = *ClientAccess::state(handle)->device;
      if (device.context->placement == Placement::strict && (home.slot != device.slot || home.index != device.index))
        throw Error(Code::invalid_argument, misplaced("an argument", home.name, device.name));
    }
    Outbox::Writer writer(*outbox_, device.step_id());
    writer.check_open();
    if (device.step) device.step->check_open(writer);
    const std::shared_ptr<Member>& member = member_of(device, writer);
    writer.check_room(*member, carried_bytes(as_encoded(call->payload)));
    write(writer, member, device.index, &device, call, lines);
    if (device.context->mode == Mode::sync) writer.hold_for(member);
    should_send = writer.should_send();
  } catch (const Error& error) {
    // `sync` reports it if the caller has dropped the call, as it does any other failure.
    const FailurePtr failure = make_failure(blame(error, {}, call->procedure), Outbox::Writer(*outbox_).new_ids());
    call->fail(failure->error, failure->origin);
    post([self = self(), failure] {
      if (self->host_ != nullptr) self->host_->unseen_failures().record(failure);
    });
    return;
  }
  if (options.timeout != Duration::zero()) watch_deadline(call);
  if (should_send) outbox_->send_early();
  for (const std::string& line : lines) log(device.context->placement_log, LogLevel::info, line);
}

void CallTable::start(std::uint32_t worker, const CallPtr& call) {
  if (host_ == nullptr) throw Error(Code::aborted, "the context was closed");
  const std::shared_ptr<Member>& member = host_->members().at(worker);
  std::uint16_t device = 0;
  for (const Handle& handle : call->handles()) {
    const HandleState& state = *ClientAccess::state(handle);
    if (state.member == member && state.device->is_cpu) device = state.device->index;
  }
  std::vector<std::string> lines;
  Outbox::Writer writer(*outbox_);
  writer.check_open();
  writer.write_for_pool();
  write(writer, member, device, nullptr, call, lines);
  should_send_ = writer.should_send() || should_send_;
}

void CallTable::send_early() {
  if (std::exchange(should_send_, false)) outbox_->send_early();
}

void CallTable::write(Outbox::Writer& writer, const std::shared_ptr<Member>& member, std::uint16_t index,
                      const DeviceState* device, const CallPtr& call, std::vector<std::string>& log) {
  const OpTable* ops = member->ops_of(index);
  const std::uint32_t number =
      ops != nullptr ? ops->find_procedure(call->procedure, *call->signature, member->task) : 0;

  SmallVector<Id, 4> operands;
  operands.push_back(writer.put(member, index, as_encoded(call->payload)));
  std::optional<Placer> placer;
  for (const Handle& handle : call->handles()) {
    HandleState& state = *ClientAccess::state(handle);
    if (!placer) placer.emplace(*state.device->context, writer, log);
    operands.push_back(placer->input(state, member, index));
  }
  call->ticket = writer.new_ids();
  writer.invoke(member,
                {.kind = Instruction::Kind::invoke,
                 .device = index,
                 .inputs = static_cast<std::uint16_t>(operands.size()),
                 .op = number,
                 .id = call->ticket,
                 .step = device != nullptr ? device->step_id() : 0,
                 .amount = device != nullptr ? device->turn : 0},
                operands, {call->id, call->attempt, device == nullptr, nanoseconds_left(*call, *this)}, call);
  writer.release(member, operands[0]);
  if (placer) placer->release_temporaries();
}

void CallTable::take_calls(OutgoingBatch& outgoing) {
  const Member& member = *outgoing.member;
  for (auto& [ticket, call] : outgoing.calls) {
    if (member.failure) {
      if (!call->listener) call->fail(member.failure->error, member.failure->origin);
      continue;  // a pool has taken its call back at `on_departure`
    }
    if (call->has_ended()) host_->send_withdraw(member.id, {ticket, true});
    in_flight_.insert(ticket, {std::move(call), member.id});
  }
}

void CallTable::on_answer(MemberId from, Answer&& answer) {
  const InFlight* known = in_flight_.find(answer.id);
  if (known == nullptr || known->member != from) return;
  const CallPtr call = in_flight_.take(answer.id).call;
  call->ticket = 0;
  const FailurePtr failure = outbox_->locate(answer.outcome.failure);
  // Only with handles can a pool's call fail of an op whose error `sync` must report unless the caller sees it.
  const bool has_handles = !call->handles().empty() || (call->rare && call->rare->had_handles);
  if (call->listener) {
    if (failure && !has_handles) host_->unseen_failures().mark_seen(failure->origin);
    call->listener->on_answer(from, call, answer.declined,
                              std::chrono::duration<double, std::nano>(answer.nanoseconds));
    if (answer.declined) return;
  }
  if (call->has_ended()) return;
  const std::string task = failure || !answer.outcome.tensor ? host_->members().at(from)->task.str() : "";
  if (!failure && answer.outcome.tensor) return call->succeed(TensorAccess::buffer(answer.outcome.tensor));
  if (!failure) return call->fail(Error(Code::data_loss, "the worker's answer has no result", task));
  const FailurePtr named =
      make_failure(blame(failure->error, task, call->procedure), failure->origin != 0 ? failure->origin : answer.id);
  if (call->listener) return call->fail(named->error, has_handles ? failure->origin : 0);
  if (named->error.code() != Code::cancelled) host_->unseen_failures().record(named);
  call->fail(named->error, named->origin);
}

void CallTable::on_departure(const Member& member, CallListener::Departure departure) {
  std::vector<Id> tickets;
  in_flight_.for_each([&](Id ticket, const InFlight& entry) {
    if (entry.member == member.id) tickets.push_back(ticket);
  });
  std::ranges::sort(tickets);
  for (const Id ticket : tickets) {
    const CallPtr call = in_flight_.take(ticket).call;
    call->ticket = 0;
    if (!call->listener) call->fail(member.failure->error, member.failure->origin);
  }
  for (const auto& listener : listeners()) listener->on_departure(member.id, departure, member.failure->error);
}

void CallTable::on_workers_changed() {
  for (const auto& listener : listeners()) listener->on_workers_changed();
}

void CallTable::watch_deadline(const CallPtr& call) {
  post([self = self(), call] {
    if (call->has_ended() || self->host_ == nullptr) return;
    call->rare->alarm = self->set_alarm(call->rare->deadline, [self, weak = std::weak_ptr(call)] {
      const CallPtr late = weak.lock();
      if (!late || late->has_ended()) return;
      const InFlight* flight = self->in_flight_.find(late->ticket);
      const std::string text = fmt::format("no result within the call's timeout of {}", describe(late->rare->timeout));
      self->give_up(*late, flight != nullptr
                               ? Error(Code::deadline_exceeded, text, self->host_->members().at(flight->member)->task)
                               : Error(Code::deadline_exceeded, text + "; it was waiting for a worker"));
    });
  });
}

void CallTable::cancel(CallPtr call) {
  post([self = self(), call = std::move(call)] {
    self->give_up(*call, Error(Code::cancelled, "the call was cancelled"));
  });
}

void CallTable::give_up(RemoteCall& call, const Error& error) {
  if (call.has_ended()) return;
  if (const InFlight* flight = in_flight_.find(call.ticket)) host_->send_withdraw(flight->member, {call.ticket, true});
  call.fail(error);
}

void CallTable::recall(const RemoteCall& call) {
  if (const InFlight* flight = in_flight_.find(call.ticket)) host_->send_withdraw(flight->member, {call.ticket, false});
}

void CallTable::mark_seen(std::uint64_t origin) {
  post([self = self(), origin] {
    if (self->host_ != nullptr) self->host_->unseen_failures().mark_seen(origin);
  });
}

Clock::Alarm CallTable::set_alarm(Instant when, std::function<void()> ring) {
  return strand_->clock().set_alarm(strand_->executor(), when, std::move(ring));
}

std::vector<CallPort::Worker> CallTable::workers(const DeviceName& tasks) const {
  std::vector<Worker> found;
  if (host_ == nullptr) return found;
  for (const auto& [id, member] : host_->members()) {
    if (!member->failure && !member->draining && is_chosen(tasks, member->task))
      found.push_back({id, member->task, member->threads});
  }
  return found;
}

std::uint32_t CallTable::holder_of(const Handle& handle) const { return ClientAccess::state(handle)->member->id; }

void CallTable::subscribe(std::weak_ptr<CallListener> listener, const DeviceName& tasks, bool reconnect) {
  {
    const std::lock_guard lock(mutex_);
    if (closed_) throw Error(*closed_);
    std::erase_if(subscriptions_, [](const Subscription& old) { return old.listener.expired(); });
    subscriptions_.push_back({listener, tasks, reconnect});
  }
  post([self = self(), listener = std::move(listener), reconnect] {
    const auto pool = listener.lock();
    if (!pool || self->host_ == nullptr) return;
    pool->on_workers_changed();
    if (reconnect) self->host_->on_reconnect_wanted();
  });
}

std::vector<std::shared_ptr<CallListener>> CallTable::listeners() {
  std::vector<std::shared_ptr<CallListener>> alive;
  const std::lock_guard lock(mutex_);
  for (const Subscription& subscription : subscriptions_) {
    if (auto listener = subscription.listener.lock()) alive.push_back(std::move(listener));
  }
  return alive;
}

bool CallTable::reconnects(const DeviceName& task) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(subscriptions_, [&](const Subscription& pool) {
    return pool.reconnect && !pool.listener.expired() && is_chosen(pool.tasks, task);
  });
}

void CallTable::close(const Error& reason) {
  if (std::exchange(host_, nullptr) == nullptr) return;
  {
    const std::lock_guard lock(mutex_);
    closed_ = reason;
  }
  std::exchange(in_flight_, {}).for_each([&](Id /*ticket*/, const InFlight& entry) { entry.call->fail(reason); });
  for (const auto& listener : listeners()) listener->on_closed(reason);
}

}  // namespace coterie::detail
