#include "session/session_core.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace coterie::detail {

using namespace std::chrono_literals;

SessionCore::SessionCore(Setup setup)
    : setup_(std::move(setup)), view_(std::make_shared<View>()), background_(setup_.strand->executor()) {}

SessionCore::~SessionCore() {
  if (ended_ || !peers_) return;
  for (const auto& [member, link] : end(loop_has_ended())) link->cut(loop_has_ended());
}

std::shared_ptr<SessionCore> SessionCore::start(Setup setup) {
  const View::Member* place = setup.view->find(setup.self);
  if (place == nullptr) throw Error(Code::invalid_argument, "the task has no place in the cluster that it was sent");
  const auto self = std::make_shared<SessionCore>(std::move(setup));
  const Setup& given = self->setup_;
  const std::weak_ptr<SessionCore> weak = self;

  ChannelTable::Outlet& outlet = *self;
  self->channels_ = std::make_shared<ChannelTable>(
      given.self, given.settings.limits, given.view,
      [strand = given.strand, weak] {
        strand->post([weak] {
          if (const auto session = weak.lock()) session->turn();
        });
      },
      given.strand, outlet);
  self->executor_ = std::make_shared<Executor>(given.self, place->task, given.device_set, given.strand, self->channels_,
                                               self->transfers_, *self);
  Peers::Owner& owner = *self;
  self->peers_ = std::make_shared<Peers>(Peers::Setup{given.strand->executor(), given.settings, given.self, given.links,
                                                      given.device_set->allocator(), given.device_set->quotas()},
                                         owner);
  self->apply(given.view);
  self->background_.spawn(keep_time(weak, Silence::beat_for(given.settings.peer_timeout)));
  return self;
}

Async<> SessionCore::keep_time(std::weak_ptr<SessionCore> weak, Duration period) {
  for (Ticker ticker(period);;) {
    co_await ticker.beat();
    const auto self = weak.lock();
    if (!self || self->ended_) co_return;
    self->channels_->flush_acks();
    self->report_now();
    self->peers_->beat();
  }
}

void SessionCore::apply(ViewPtr view) {
  if (ended_ || (!view_->members.empty() && view->revision <= view_->revision)) return;
  if (view->find(setup_.self) == nullptr) throw Error(Code::invalid_argument, "the view leaves this task out");
  if (view->next_member < view_->next_member) {
    // What has left stays gone, such as a candidate of the view that this task was created with.
    view = std::make_shared<const View>(View{view->revision, view_->next_member, view->members});
  }
  const ViewPtr before = std::exchange(view_, std::move(view));
  for (const View::Member& member : view_->members) {
    if (member.lost) failures_.try_emplace(member.id, make_failure(*member.lost, origin_of(member.id)));
  }
  for (const View::Member& member : before->members) {
    if (view_->find(member.id) == nullptr) note_departure(member);
  }

  const auto gone = [this](MemberId member) { return failure_of(member); };
  peers_->apply(view_);
  channels_->apply(view_, gone);
  transfers_.fail(gone, false);
  turn_soon();
}

void SessionCore::note_departure(const View::Member& member) {
  const bool replaced =
      std::ranges::any_of(view_->members, [&](const auto& other) { return other.task == member.task; });
  const Error error = replaced
                          ? Error(Code::aborted, "the task was replaced, and what it held is gone", member.task.str())
                          : Error(Code::unavailable, "the task was removed from the cluster", member.task.str());
  failures_.insert_or_assign(member.id, make_failure(error, origin_of(member.id)));

  constexpr std::size_t remembered = 256;
  if (failures_.size() <= remembered + view_->members.size()) return;
  failures_.erase(std::ranges::find_if(failures_, [this](const auto& entry) { return !view_->find(entry.first); }));
}

FailurePtr SessionCore::failure_of(MemberId member) {
  if (const auto found = failures_.find(member); found != failures_.end()) return found->second;
  if (member >= view_->next_member || view_->find(member) != nullptr) return nullptr;
  return make_failure(Error(Code::unavailable, "the task that held the tensor left the cluster long ago"),
                      origin_of(member));
}

std::string SessionCore::task_of(MemberId member) const {
  const View::Member* known = view_->find(member);
  return known != nullptr ? known->task.str() : std::string();
}

void SessionCore::send(MemberId to, DataMessage&& message) {
  if (to == setup_.self) return on_message(to, std::move(message));
  if (to == client_member) report_exactly_ = true;  // it costs no write of its own
  if (Recorder& recorder = executor_->recorder(); recorder.on()) {
    if (const auto* value = std::get_if<Value>(&message)) recorder.add_transfer(TraceRecord::Kind::sent, to, *value);
  }
  peers_->send(to, std::move(message));
}

void SessionCore::on_message(MemberId from, DataMessage&& message) {
  if (ended_) return;
  if (auto* value = std::get_if<Value>(&message)) return on_value(from, std::move(*value));
  if (const auto* claims = std::get_if<Acks>(&message)) return channels_->on_acks(from, *claims);
  if (const auto* abort = std::get_if<Abort>(&message)) return channels_->on_abort(*abort);
  if (auto* batch = std::get_if<Batch>(&message); batch != nullptr && from == client_member) {
    executor_->install(std::move(*batch));
    // While the batch is still in cache. What is left over runs in the turn that follows.
    executor_->run();
  } else if (const auto* cancel = std::get_if<Cancel>(&message); cancel != nullptr && from == client_member) {
    executor_->cancel(cancel->step);
    channels_->on_abort({cancel->step, cancellation_of(cancel->step, {})});
  } else if (auto* report = std::get_if<Report>(&message); report != nullptr && setup_.on_report) {
    setup_.on_report(from, std::move(*report));
  } else {
    throw Error(Code::data_loss, "a message came from a task that has no business sending it");
  }
}

void SessionCore::on_value(MemberId from, Value&& value) {
  // Only a tensor for which there was no memory here fails without a task's name.
  if (FailurePtr& failure = value.outcome.failure; failure && failure->error.task().empty()) {
    failure = make_failure(blame(failure->error, task_of(setup_.self)), failure->origin);
  }
  if (Recorder& recorder = executor_->recorder(); recorder.on() && from != setup_.self)
    recorder.add_transfer(TraceRecord::Kind::arrived, from, value);
  if (value.transfer != 0) {
    transfers_.arrive(value.transfer, from, std::move(value.outcome));
  } else {
    channels_->on_value(from, std::move(value));
  }
}

void SessionCore::on_broken(MemberId peer, std::uint64_t generation, const Error& error) {
  const auto self = shared_from_this();
  if (setup_.self == client_member || peer == client_member) return setup_.on_broken(peer, error);
  // Only the client can tell a lost peer from a broken link, and put both ends back in step.
  cuts_.push_back({peer, generation, error.message()});
  turn_soon();
}

void SessionCore::on_reset(MemberId member, std::uint64_t generation, const std::string& reason) {
  if (member == client_member || member == setup_.self || failure_of(member)) return;
  const auto seen_by = [&](MemberId here, MemberId there) {
    return Error(Code::unavailable, fmt::format("its link to {} failed: {}", task_of(here), reason), task_of(there));
  };
  const FailurePtr failure = make_failure(seen_by(setup_.self, member), origin_of(member));
  peers_->reset(member, generation);
  channels_->reset(member, failure, make_failure(seen_by(member, setup_.self)));
  transfers_.fail([&](MemberId from) { return from == member ? failure : nullptr; }, false);
}

void SessionCore::turn() {
  if (ended_) return;
  const auto self = shared_from_this();
  if (executor_->run()) turn_soon();
  channels_->drain(static_cast<Executor::Host&>(*this));
  report();
  peers_->flush();
}

void SessionCore::turn_soon() {
  if (std::exchange(turn_posted_, true)) return;
  setup_.strand->post_internal([weak = weak_from_this()] {
    const auto self = weak.lock();
    if (!self) return;
    self->turn_posted_ = false;
    self->turn();
  });
}

void SessionCore::report_now() {
  report_exactly_ = true;
  turn();
}

/// Progress is told in steps that are small beside the limits of `throttle`, which therefore always hears enough.
void SessionCore::report() {
  const Limits& limits = setup_.settings.limits;
  const bool exactly = std::exchange(report_exactly_, false) || setup_.self == client_member;
  const std::uint64_t ops = executor_->ended() - reported_ended_;
  // Unsigned, since the sizes that a client announces may add up to anything.
  const auto change = static_cast<std::uint64_t>(executor_->drained()) - static_cast<std::uint64_t>(reported_drained_);
  const std::uint64_t bytes = std::min(change, -change);
  bool due = ops > (exactly ? 0 : limits.throttle_ops / 8) || bytes > (exactly ? 0 : limits.throttle_bytes / 8);
  while (!ended_ && (std::exchange(due, false) || executor_->has_news() || !cuts_.empty())) {
    Report report{.cuts = std::exchange(cuts_, {})};
    executor_->fill(report);
    reported_ended_ = report.ended;
    reported_drained_ = report.drained;
    if (setup_.self == client_member) {
      setup_.on_report(client_member, std::move(report));
    } else {
      peers_->send(client_member, std::move(report));
    }
  }
}

Async<> SessionCore::await_sent(std::shared_ptr<SessionCore> self) {
  while (!self->ended_ && (self->channels_->has_unsent() || self->peers_->has_unsent())) co_await sleep(1ms);
}

Async<> SessionCore::flush() {
  turn();
  if (channels_->has_unsent() || peers_->has_unsent()) co_await attempt(within(1s, await_sent(shared_from_this())));
}

std::map<MemberId, std::shared_ptr<Link>> SessionCore::end(const Error& reason) {
  if (std::exchange(ended_, true)) return {};
  background_.cancel();
  channels_->close(reason);
  transfers_.fail([failure = make_failure(reason, origin_of(setup_.self))](MemberId) { return failure; }, true);
  executor_->close();
  return peers_->release_all();
}

void SessionCore::add_to(StatusBuilder& status_builder) const {
  status_builder.enter(alias_of(setup_.settings.context), view_);
  peers_->add_to(status_builder);
  if (!status_builder.with_waits()) return;
  executor_->add_to(status_builder);
  channels_->add_to(status_builder);
}

void SessionCore::add_to(Stats& stats) {
  ++stats.contexts;
  executor_->add_to(stats);
  transfers_.add_to(stats);
  channels_->add_to(stats);
  peers_->add_to(stats);
}

}  // namespace coterie::detail
