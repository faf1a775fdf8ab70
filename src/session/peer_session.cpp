#include "session/peer_session.hpp"

#include <coterie/base/async.hpp>

#include <algorithm>

#include <fmt/format.h>

namespace coterie::detail {

using namespace std::chrono_literals;

PeerSession::PeerSession(Setup setup) : setup_(std::move(setup)), background_(setup_.strand->executor()) {}

PeerSession::~PeerSession() {
  if (groups_) abandon();
}

void PeerSession::abandon() {
  for (const auto& link : end(loop_has_ended())) link->cut(loop_has_ended());
}

std::shared_ptr<PeerSession> PeerSession::start(Setup setup) {
  const auto self = std::make_shared<PeerSession>(std::move(setup));
  const Setup& given = self->setup_;
  for (const Contact& contact : given.mesh.tasks) self->tasks_.push_back(contact.task);
  Mesh::Owner& mesh_owner = *self;
  self->mesh_ = std::make_shared<Mesh>(given.mesh, mesh_owner);
  self->applied_ = self->mesh_->view();
  ChannelTable::Outlet& outlet = *self;
  self->channels_ = std::make_shared<ChannelTable>(
      self->mesh_->self(), given.limits, self->applied_,
      [strand = given.strand, weak = self->weak_from_this()] {
        strand->post([weak] {
          if (const auto session = weak.lock()) session->turn();
        });
      },
      given.strand, outlet);
  if (given.leader == given.mesh.self.task) {
    self->step_leader_.emplace(*self->mesh_, self->tasks_, self->step_ids_, given.strand->random());
  }
  if (given.enrols)
    self->address_exchange_ = std::make_shared<AddressExchange>(self->mesh_, self->tasks_, given.mesh.connect_timeout);
  GroupEngine::Owner& engine_owner = *self;
  self->groups_ = std::make_shared<Groups>(given.strand, self->mesh_, given.mesh.allocator, engine_owner);
  return self;
}

Async<SessionState> PeerSession::introduce(std::shared_ptr<PeerSession> self) {
  const Setup& setup = self->setup_;
  const auto rank = static_cast<int>(std::ranges::find(self->tasks_, setup.mesh.self.task) - self->tasks_.begin());
  if (self->address_exchange_) {
    const auto listed =
        self->list_wait("start, for all tasks to register", [&] { return self->address_exchange_->awaited(); });
    co_await AddressExchange::enrol(self->address_exchange_);
    if (rank != 0) self->background_.spawn(AddressExchange::renew(self->address_exchange_));
  }
  ClusterSpec cluster;
  for (const Contact& contact : self->address_exchange_ ? self->address_exchange_->contacts() : setup.mesh.tasks) {
    Address address = Address::parse(contact.address);
    // Task 0 sees its own host's tasks come from loopback, but its cluster must serve on other hosts too.
    if (self->address_exchange_ && !cluster.empty())
      address = address.seen_through(Address::parse(cluster.address(*contact.task.job(), 0)));
    cluster.set(*contact.task.job(), *contact.task.task(), address.str());
  }
  co_return SessionState{setup.strand,       self,         self->channels_, self->step_ids_,
                         std::move(cluster), self->tasks_, setup.leader,    rank};
}

Async<Reply> PeerSession::greeted(std::shared_ptr<PeerSession> self, std::shared_ptr<Link> link, Greet request) {
  co_return co_await Mesh::greeted(self->mesh_, std::move(link), std::move(request));
}

Async<> PeerSession::get_step_ids(std::shared_ptr<PeerSession> self, std::vector<std::uint64_t> keys, bool draw) {
  const DeviceName& leader = self->setup_.leader;
  const std::string op = draw ? "refresh" : "catch_up";
  GetStepIds::Reply reply;
  const auto awaited = [&] {
    if (!self->step_leader_) return std::vector{leader};
    std::vector<DeviceName> missing;
    if (draw) missing = self->step_leader_->missing(keys);
    std::erase(missing, leader);
    return missing;
  };
  const auto listed = self->list_wait(op + " of a step sequence", awaited);
  try {
    const MemberId member = co_await Mesh::reach(self->mesh_, leader, false);
    GetStepIds request{.keys = keys, .draw = draw};
    reply = co_await self->mesh_->call(member, std::move(request));
    if (reply.ids.size() != keys.size()) throw Error(Code::data_loss, "it gave the wrong number of ids");
  } catch (const std::exception&) {
    const Error error = to_error(std::current_exception());
    if (error.code() != Code::cancelled)
      throw Error(error.code(), "the leader failed: " + error.message(), leader.str(), op);
    std::vector<DeviceName> missing = awaited();
    std::erase(missing, leader);
    throw cancelled_while("the leader was waiting for " + (missing.empty() ? "other tasks" : list_names(missing)),
                          leader.str(), op);
  }
  // The leader's own are set when they are drawn.
  for (std::size_t i = 0; i < keys.size() && !self->step_leader_; ++i) self->step_ids_->set(keys[i], reply.ids[i]);
}

Async<std::shared_ptr<GroupShared>> PeerSession::form(std::shared_ptr<PeerSession> self,
                                                      Formation::GroupRequest request, Duration timeout) {
  std::string what = fmt::format("forming group '{}'", request.name);
  const auto formation =
      std::make_shared<Formation>(self->mesh_, self->groups_, self->setup_.strand->random(), std::move(request));
  const auto listed = self->list_wait(std::move(what), [&] { return formation->awaited(); });
  Async<std::shared_ptr<GroupShared>> formed = Formation::run(formation);
  if (timeout > Duration::zero()) co_return co_await within(timeout, std::move(formed));
  co_return co_await std::move(formed);
}

void PeerSession::end_step(StepId step) { groups_->end_step(step); }

void PeerSession::on_message(MemberId from, DataMessage&& message) {
  if (std::holds_alternative<Piece>(message) || std::holds_alternative<CollectiveAbort>(message)) {
    return groups_->on_message(from, std::move(message));
  }
  if (auto* value = std::get_if<Value>(&message); value != nullptr && value->transfer == 0) {
    // Only a tensor for which there was no memory here fails.
    if (FailurePtr& failure = value->outcome.failure)
      failure = make_failure(blame(failure->error, setup_.mesh.self.task.str()));
    return channels_->on_value(from, std::move(*value));
  }
  if (const auto* claims = std::get_if<Acks>(&message)) return channels_->on_acks(from, *claims);
  if (const auto* abort = std::get_if<Abort>(&message)) return channels_->on_abort(*abort);
  throw Error(Code::data_loss, "a message came from a task that has no business sending it");
}

void PeerSession::on_call(MemberId from, Request request, Promise<Reply> answer) {
  try {
    if (auto* lineup = std::get_if<AwaitGroupView>(&request)) return groups_->on_call(from, std::move(*lineup), answer);
    if (auto* ids = std::get_if<GetStepIds>(&request)) {
      if (step_leader_) return step_leader_->on_call(from, std::move(*ids), answer);
      throw Error(Code::failed_precondition, "it does not lead, and takes " + setup_.leader.str() + " for the leader");
    }
    const auto* enrol = std::get_if<RegisterAddress>(&request);
    if (enrol != nullptr && address_exchange_) return address_exchange_->on_call(from, *enrol, answer);
    throw Error(Code::failed_precondition, "the task was started with a cluster, and takes no registrations");
  } catch (const Error& error) {
    answer.fail(error);
  }
}

void PeerSession::on_lost(MemberId member, const Error& error) { groups_->on_lost(member, error); }

void PeerSession::on_linked(MemberId member) {
  channels_->send_aborted_steps(member);
  groups_->on_linked(member);
  if (!std::exchange(keeping_time_, true)) {
    background_.spawn(keep_time(weak_from_this(), Silence::beat_for(setup_.mesh.peer_timeout)));
  }
  turn_soon();
}

void PeerSession::on_change() {
  if (applied_ != mesh_->view()) {
    applied_ = mesh_->view();
    // A member is lost before it is replaced, so its failure is always still known.
    channels_->apply(applied_, [this](MemberId member) { return make_failure(*mesh_->failure_of(member)); });
  }
  if (step_leader_) step_leader_->settle();
  groups_->on_change();
}

void PeerSession::turn() {
  if (ended_) return;
  // First what is queued, so that peers work while this task does.
  channels_->drain(static_cast<ChannelTable::Outlet&>(*this));
  mesh_->flush();
  if (groups_->work()) turn_soon();
  mesh_->flush();
}

void PeerSession::turn_soon() {
  if (std::exchange(turn_posted_, true)) return;
  setup_.strand->post_internal([weak = weak_from_this()] {
    const auto self = weak.lock();
    if (!self) return;
    self->turn_posted_ = false;
    self->turn();
  });
}

Async<> PeerSession::keep_time(std::weak_ptr<PeerSession> weak, Duration period) {
  for (Ticker ticker(period);;) {
    co_await ticker.beat();
    const auto self = weak.lock();
    if (!self || self->ended_) co_return;
    self->channels_->flush_acks();
    self->turn();
    self->mesh_->beat();
  }
}

Async<> PeerSession::await_sent(std::shared_ptr<PeerSession> self) {
  // It always waits once: answers that are settled reach their links from the loop.
  do {
    co_await sleep(1ms);
  } while (self->channels_->has_unsent() || self->mesh_->has_unsent());
}

Async<> PeerSession::stop(std::shared_ptr<PeerSession> self) {
  self->turn();
  co_await attempt(within(1s, await_sent(self)));
  const std::vector<std::shared_ptr<Link>> links = self->end(Error(Code::aborted, "the server was stopped"));
  for (const auto& link : links)
    link->close(Error(Code::unavailable, "the task has stopped", self->setup_.mesh.self.task.str()));
  for (const auto& link : links) co_await link->ended();
}

std::vector<std::shared_ptr<Link>> PeerSession::end(const Error& reason) {
  if (std::exchange(ended_, true)) return {};
  background_.cancel();
  channels_->close(reason);
  std::vector<std::shared_ptr<Link>> links = mesh_->release_all(reason);
  groups_->end(reason);
  return links;
}

std::shared_ptr<PeerSession::ListedWait> PeerSession::list_wait(std::string what,
                                                                std::function<std::vector<DeviceName>()> awaited) {
  std::erase_if(listed_waits_, [](const auto& wait) { return wait.expired(); });
  auto wait = std::make_shared<ListedWait>();
  wait->what = std::move(what);
  wait->awaited = std::move(awaited);
  listed_waits_.push_back(wait);
  return wait;
}

void PeerSession::add_to(StatusBuilder& status_builder) const {
  status_builder.enter(0, mesh_->view());
  mesh_->add_to(status_builder);
  if (!status_builder.with_waits()) return;
  channels_->add_to(status_builder);
  groups_->add_to(status_builder);
  for (const auto& weak : listed_waits_) {
    if (const auto wait = weak.lock())
      status_builder.add_wait(Wait::Kind::collective, wait->what, 0, wait->since, wait->awaited());
  }
}

void PeerSession::add_to(Stats& stats) const {
  channels_->add_to(stats);
  mesh_->add_to(stats);
  groups_->add_to(stats);
}

}  // namespace coterie::detail
