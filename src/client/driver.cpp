#include "client/driver.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "base/scoped_flag.hpp"
#include "base/text.hpp"

namespace coterie::detail {
namespace {

using namespace std::chrono_literals;

Async<> trim_memory(std::shared_ptr<Allocator> allocator) {
  for (;;) {
    co_await sleep(1s);
    allocator->trim();
  }
}

}  // namespace

Driver::Driver(std::shared_ptr<Strand> strand, std::shared_ptr<Outbox> outbox, std::shared_ptr<CallTable> calls,
               ContextOptions options)
    : strand_(std::move(strand)),
      outbox_(std::move(outbox)),
      calls_(std::move(calls)),
      options_(std::move(options)),
      link_options_(link_options(options_.secret, options_.transport, options_.tls, options_.log)),
      settings_{strand_->random().identifier(), options_.keep_alive, options_.peer_timeout, options_.limits,
                options_.transport},
      device_set_(std::make_shared<DeviceSet>(options_.ops, 1, 0, 0, options_.compute)),
      background_(strand_->executor()),
      closing_(strand_->executor()) {}

std::shared_ptr<Driver> Driver::start(std::shared_ptr<Strand> strand, std::shared_ptr<Outbox> outbox,
                                      std::shared_ptr<CallTable> calls, ContextOptions options) {
  auto self = std::make_shared<Driver>(std::move(strand), std::move(outbox), std::move(calls), std::move(options));
  const DeviceName task = DeviceName::of_task("client", 0);
  self->members_[client_member] = std::make_shared<Member>(Member{
      .task = task,
      .host = Network::of(self->strand_->executor())->host(),
      .ops = std::make_unique<OpTable>(self->device_set_->signatures()),
      .threads = self->device_set_->devices().front().threads->count(),
  });
  Driver* driver = self.get();  // the session makes no callback after it has ended
  self->membership_ = std::make_shared<ContextMembership>(
      self->settings_, client_member, std::make_shared<View>(View{.members = {{.task = task, .devices = 1}}}),
      [driver](MemberId member, const Error& error) { driver->on_lost(member, error); });
  self->session_ = SessionCore::start({
      .strand = self->strand_,
      .device_set = self->device_set_,
      .membership = self->membership_,
      .limits = self->settings_.limits,
      .peer_timeout = self->settings_.peer_timeout,
      .on_call = [weak = self->weak_from_this()](
                     MemberId from, Request request) { return reset_link(weak, from, std::move(request)); },
      .context = self->settings_.context,
      .on_report = [driver](MemberId from, const Report& report) { driver->on_report(from, report); },
      .on_answer = [driver](MemberId from, Answer&& answer) { driver->calls_->on_answer(from, std::move(answer)); },
      .on_drain = [driver](MemberId from, Drain notice) { driver->on_drain(from, notice); },
  });
  self->outbox_->set_collector(self);
  self->calls_->open(*self);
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
      if (&outgoing != taken_.data() && outgoing.batch.program.instructions.size() > 1) membership_->links().flush();
      dispatch(outgoing);
    }
    taken_.clear();
    sent_early_.clear();
    for (const auto& [member, request] : std::exchange(withdrawals_, {})) session_->send(member, request);
  }
  session_->turn();
}

/// `collect_early` may be called from a kernel or from a tensor's release callback, so it must run no op.
void Driver::collect_early() {
  if (collecting_ || holding_for_ || !held_.empty() || !outbox_->take_for_workers(taken_)) return;
  const ScopedFlag collecting(collecting_);
  for (OutgoingBatch& outgoing : taken_) {
    for (const OutgoingBatch::Put& put : outgoing.puts) sent_early_.push_back(put.outcome.tensor);
    dispatch(outgoing);
  }
  taken_.clear();
  membership_->links().flush();
}

void Driver::dispatch(OutgoingBatch& outgoing) {
  const MemberId member = outgoing.member->id;
  if (!outgoing.calls.empty()) calls_->take_calls(outgoing);
  if (outgoing.member->failure) return fail_batch(outgoing);
  if (outgoing.barrier != 0) {
    holding_for_.emplace(member, outgoing.barrier);
    return;
  }
  for (auto& [transfer, promise] : outgoing.fetches) {
    // Keep the promise in `fetches_`, so that the callback fits in `std::function` without an allocation.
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

void Driver::send_withdraw(MemberId to, Withdraw request) {
  withdrawals_.emplace_back(to, request);
  if (withdrawals_.size() == 1) strand_->post_internal([self = shared_from_this()] { self->collect(); });
}

bool Driver::resume_fetch(Id transfer, const Promise<Tensor>& promise) {
  if (closed_) return false;
  collect();
  Promise<Tensor>* waiting = fetches_.find(transfer);
  if (waiting == nullptr || waiting->wanted()) return false;
  *waiting = promise;
  return true;
}

void Driver::fail_batch(OutgoingBatch& outgoing) {
  if (outgoing.has_own_work) unseen_failures_.record_again(outgoing.member->failure);
  for (auto& [transfer, promise] : outgoing.fetches) fail_with_cause(outgoing.member, std::move(promise));
}

void Driver::fail_wait(const Promise<Tensor>& wait, const FailurePtr& failure) {
  if (wait.fail(outbox_->locate(failure)->error)) unseen_failures_.mark_seen(failure->origin);
}

/// Fails `wait` with the loss of `member`. A broken link does not show whether the worker has restarted, so while that
/// is unknown, `ask_for_cause` first asks whoever listens at its address.
void Driver::fail_with_cause(const std::shared_ptr<Member>& member, Promise<Tensor> wait) {
  if (!cause_unknown_.contains(member->id)) return fail_wait(wait, member->failure);
  std::vector<Promise<Tensor>>& waits = awaiting_cause_[member->id];
  waits.push_back(std::move(wait));
  if (waits.size() == 1) background_.spawn(ask_for_cause(shared_from_this(), member));
}

Async<> Driver::ask_for_cause(std::shared_ptr<Driver> self, std::shared_ptr<Member> member) {
  const Explain request{self->settings_.context, member->id, member->incarnation};
  LinkOptions options = self->link_options_;
  options.transport = Transport::tcp;
  const Result<Done> answer =
      co_await attempt(within(250ms, call_once<Done>(member->address, std::move(options), request)));
  // An address that refuses at once costs nothing to ask again. One that is silent is given up after a few tries.
  const Code code = answer ? Code::unknown : answer.error().code();
  const auto open = self->cause_unknown_.find(member->id);
  const bool settled = open != self->cause_unknown_.end() && code != Code::unavailable &&
                       (code != Code::deadline_exceeded || --open->second == 0);
  if (settled) self->cause_unknown_.erase(open);
  if (settled && code == Code::aborted) {
    self->outbox_->fail(*member, make_failure(blame(answer.error(), member->task.str()), origin_of(member->id)));
  }
  if (const auto waits = self->awaiting_cause_.extract(member->id)) {
    for (const Promise<Tensor>& wait : waits.mapped()) self->fail_wait(wait, member->failure);
  }
}

void Driver::on_report(MemberId from, const Report& report) {
  outbox_->on_progress(*members_.at(from), report.ended, report.drained);
  for (const FailurePtr& failure : report.failures) {
    unseen_failures_.record(outbox_->locate(failure));
    if (failure->error.code() != Code::resource_exhausted) continue;
    Outbox::Writer writer(*outbox_);
    ++writer.exhaustions();
    ++members_.at(from)->faults;
  }
  for (const Id barrier : report.barriers) on_barrier(from, barrier);
}

/// Serves a worker's `ResetLink`, its only call to the client.
///
/// Each end of a broken link drops its messages for the other, and makes this call. The client answers the first of
/// the two by putting a `reset` instruction at the same point of both workers' streams. `ExecutorHost::on_reset` then
/// fails the transfers and collectives between the two that came before that point, and later ones dial afresh.
Async<Reply> Driver::reset_link(std::weak_ptr<Driver> weak, MemberId from, Request request) {
  const auto self = weak.lock();
  const auto* broken = std::get_if<ResetLink>(&request);
  if (broken == nullptr) throw Error(Code::failed_precondition, "a client does not take that call");
  const MemberId peer = broken->peer;
  // If either worker is lost, the next view tells the other.
  if (!self || self->closed_ || from == peer || !self->link_to(from) || !self->link_to(peer)) co_return Done{};
  std::uint64_t& generation = self->generations_[std::minmax(from, peer)];
  if (broken->generation != generation) co_return Done{};
  ++generation;
  log(self->options_.log, LogLevel::warning,
      fmt::format("the link from {} to {} failed: {}", self->members_.at(from)->task.str(),
                  self->members_.at(peer)->task.str(), broken->reason));

  // The resets bypass the outbox, where `Mode::sync` would hold them behind an op that is waiting for them. All parts
  // of a transfer or a collective are dispatched together, so nothing may suspend between these two sends.
  for (const auto& [end, other] : {std::pair(from, peer), std::pair(peer, from)}) {
    {
      const Outbox::Writer locked(*self->outbox_);
      ++self->members_.at(end)->faults;
    }
    Batch batch;
    batch.program.instructions.push_back(
        {.kind = Instruction::Kind::reset, .attributes = 1, .peer = other, .amount = generation});
    batch.program.attributes.push_back({"reason", broken->reason});
    self->session_->send(end, std::move(batch));
  }
  self->session_->turn();
  co_return Done{};
}

void Driver::check_open() const {
  if (closed_) throw Error(*closed_);
}

Async<Event> Driver::next_event(std::shared_ptr<Driver> self) {
  self->check_open();
  return self->membership_->next_event();
}

Async<> Driver::switch_tracing(std::shared_ptr<Driver> self, std::optional<TracingOptions> options) {
  self->check_open();
  self->collect();
  return TraceCollector::switch_all(self->session_->tracer(), options);
}

Async<Timeline> Driver::collect_trace(std::shared_ptr<Driver> self, std::optional<StepId> step) {
  self->check_open();
  self->collect();
  return TraceCollector::collect(self->session_->tracer(), step);
}

Async<Stats> Driver::stats(std::shared_ptr<Driver> self, DeviceName task) {
  self->check_open();
  self->collect();  // so that the answer counts the releases made before the call
  const std::shared_ptr<Member> member = self->members_.at(self->membership_->view()->resolve(task).member);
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
  const Result<Stats> stats = co_await attempt(self->membership_->call(member->id, GetStats{}));
  if (stats) co_return *stats;
  self->check_open();
  throw member->failure ? member->failure->error : blame(stats.error(), member->task.str());
}

Async<TaskStatus> Driver::status(std::shared_ptr<Driver> self) {
  self->check_open();
  self->collect();
  StatusBuilder builder(true);
  self->session_->add_to(builder);
  TaskStatus status = std::move(builder).finish();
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
  closing_.spawn(shut_down(shared_from_this()));
}

/// Logs the failures that nobody has seen, and the ops that the close cuts short.
Async<> Driver::log_unfinished(std::shared_ptr<Driver> self) {
  const auto unfinished = [&](const Member& member) {
    const Outbox::Writer locked(*self->outbox_);
    return member.failure ? 0 : member.issued - member.ended;
  };
  // A task reports its progress late, but exactly before it answers a `KeepAlive`.
  std::vector<Future<Reply>> replies;
  for (const auto& [id, member] : self->members_) {
    if (const auto link = self->link_to(id); link && unfinished(*member) != 0)
      replies.push_back(link->tell(KeepAlive{}));
  }
  const Instant until = later(self->strand_->clock().now(), 250ms);
  for (const Future<Reply>& reply : replies)
    co_await attempt(within(until - self->strand_->clock().now(), reply.get()));

  const LogSink& sink = self->options_.log;
  for (int lines = 0; const FailurePtr failure = self->unseen_failures_.first_unseen(); ++lines) {
    log(sink, LogLevel::error,
        lines == 8 ? "close: there are more errors that nobody saw"
                   : "close: nobody saw this error: " + plain_text(failure->error.what()));
    if (lines == 8) break;
    self->unseen_failures_.mark_seen(failure->origin);
  }
  for (const auto& [id, member] : self->members_) {
    if (const std::uint64_t count = unfinished(*member); count != 0 && id != client_member) {
      log(sink, LogLevel::warning,
          fmt::format("close: {} had not ended {} of its ops and transfers; await sync first to wait for them",
                      member->task.str(), count));
    }
  }
}

Async<> Driver::shut_down(std::shared_ptr<Driver> self) {
  co_await SessionCore::flush(self->session_);
  if (self->options_.log) co_await log_unfinished(self);
  std::vector<std::shared_ptr<Link>> links;
  for (auto& [member, link] : self->end(Error(Code::aborted, "the context was closed")))
    links.push_back(std::move(link));
  co_await close_contexts(std::move(links));
  if (const auto change = self->change_ended_) co_await change->wait();
  co_await attempt(self->background_.join());
  self->device_set_->retire(Error(Code::aborted, "the context was closed"));
  self->strand_->keep(nullptr);
  self->shut_down_.open();
}

Async<> Driver::close(std::shared_ptr<Driver> self) {
  self->close_unattended();
  co_await self->shut_down_.wait();
}

Links Driver::end(const Error& reason) {
  background_.cancel();
  for (auto& [id, pending] : pending_barriers_) pending.changed.close(reason);
  for (const auto& [member, waits] : std::exchange(awaiting_cause_, {})) {
    for (const Promise<Tensor>& wait : waits) wait.fail(reason);
  }
  for (const OutgoingBatch& outgoing : std::exchange(held_, {})) {
    for (const auto& [transfer, wait] : outgoing.fetches) wait.fail(reason);
    for (const auto& [ticket, call] : outgoing.calls) call->fail(reason);
  }
  calls_->close(reason);
  return session_->end(reason);
}

void Driver::abandon() noexcept {
  if (!closed_) closed_ = loop_has_ended();
  outbox_->close(*closed_);
  for (const auto& [member, link] : end(*closed_)) link->cut(*closed_);
  device_set_->retire(*closed_);
}

}  // namespace coterie::detail
