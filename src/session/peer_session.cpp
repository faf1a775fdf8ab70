#include "session/peer_session.hpp"

#include <coterie/base/async.hpp>

#include <algorithm>

#include "base/text.hpp"

namespace coterie::detail {

PeerSession::PeerSession(const Setup& setup)
    : membership_(std::make_shared<PeerMembership>(setup.self, setup.tasks, setup.core.peer_timeout,
                                                   setup.connect_timeout, setup.any_order)),
      leader_(setup.leader),
      stop_timeout_(setup.stop_timeout),
      log_(setup.log),
      contacts_(setup.tasks),
      background_(setup.core.strand->executor()) {
  for (const Contact& contact : setup.tasks) tasks_.push_back(contact.task);
  if (leader_ == setup.self.task) step_leader_.emplace(membership_, tasks_, step_ids_, setup.core.strand->random());
  if (setup.exchanges_addresses)
    address_exchange_ = std::make_shared<AddressExchange>(membership_, tasks_, setup.connect_timeout, setup.bound);
}

std::shared_ptr<PeerSession> PeerSession::start(Setup setup) {
  auto self = std::make_shared<PeerSession>(setup);
  setup.core.membership = self->membership_;
  setup.core.store_holder = setup.leader;
  setup.core.on_call = [weak = self->weak_from_this()](MemberId from, Request request) {
    return serve(weak, from, std::move(request));
  };
  self->core_ = SessionCore::start(std::move(setup.core));
  return self;
}

Async<Reply> PeerSession::serve(std::weak_ptr<PeerSession> weak, MemberId from, Request request) {
  const auto self = weak.lock();
  if (!self) throw Error(Code::unavailable, "the task has stopped");
  if (auto* ids = std::get_if<GetStepIds>(&request)) {
    if (self->step_leader_) co_return co_await self->step_leader_->serve(from, std::move(*ids));
    throw Error(Code::failed_precondition, "it does not lead, and takes " + self->leader_.str() + " for the leader");
  }
  if (auto* address = std::get_if<RegisterAddress>(&request); address != nullptr && self->address_exchange_)
    co_return co_await self->address_exchange_->serve(from, std::move(*address));
  throw Error(Code::failed_precondition, "the task was started with a cluster, and takes no registrations");
}

Async<Reply> PeerSession::serve_greeting(std::shared_ptr<PeerSession> self, std::shared_ptr<Link> link, Greet request) {
  co_return co_await self->membership_->serve_greeting(std::move(link), std::move(request));
}

Async<> PeerSession::stay_registered(std::shared_ptr<AddressExchange> exchange) {
  co_await attempt(exchange->stay_registered());
}

Async<SessionState> PeerSession::await_cluster(std::shared_ptr<PeerSession> self) {
  const std::shared_ptr<AddressExchange>& exchange = self->address_exchange_;
  const SessionCore& core = *self->core_;
  const auto rank =
      static_cast<int>(std::ranges::find(self->tasks_, self->membership_->own_task()) - self->tasks_.begin());
  if (exchange) {
    const auto listed = self->core_->list_wait("start, for all tasks to register", [&] { return exchange->awaited(); });
    co_await exchange->exchange();
    if (rank != 0) self->background_.spawn(stay_registered(exchange));
  }
  ClusterSpec cluster;
  for (const Contact& contact : exchange ? exchange->contacts() : self->contacts_) {
    Address address = Address::parse(contact.address);
    // Task 0 sees its own host's tasks come from loopback, but its cluster must serve on other hosts too.
    if (exchange && !cluster.empty())
      address = address.seen_through(Address::parse(cluster.address(*contact.task.job(), 0)));
    cluster.set(*contact.task.job(), *contact.task.task(), address.str());
  }
  co_return SessionState{core.strand(),      self,         core.channels(), core.steps(), self->step_ids_, core.store(),
                         std::move(cluster), self->tasks_, self->leader_,   rank};
}

Async<> PeerSession::get_step_ids(std::shared_ptr<PeerSession> self, std::vector<std::uint64_t> keys, bool draw) {
  const DeviceName& leader = self->leader_;
  const std::string op = draw ? "refresh" : "catch_up";
  const auto awaited = [&] {
    if (!self->step_leader_) return std::vector{leader};
    std::vector<DeviceName> missing;
    if (draw) missing = self->step_leader_->missing(keys);
    std::erase(missing, leader);
    return missing;
  };
  const auto listed = self->core_->list_wait(op + " of a step sequence", awaited);
  GetStepIds::Reply reply;
  try {
    const Contact task{leader};
    const MemberId member = co_await self->membership_->reach(task, self->membership_->self(), false);
    GetStepIds request{.keys = keys, .draw = draw};
    reply = co_await self->membership_->call(member, std::move(request));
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
  // The leader sets its own ids when it draws them.
  for (std::size_t i = 0; i < keys.size() && !self->step_leader_; ++i) self->step_ids_->set(keys[i], reply.ids[i]);
}

std::vector<Error> PeerSession::unsent() const {
  return core_->unsent("within " + describe(stop_timeout_) + " (stop_timeout)");
}

Async<> PeerSession::flush(std::shared_ptr<PeerSession> self) {
  const bool flushed = co_await SessionCore::flush(self->core_, self->stop_timeout_, true);
  self->membership_->check_open();
  std::vector<Error> errors = self->core_->take_lost_values();
  if (errors.empty() && !flushed) errors = self->unsent();
  if (!errors.empty()) throw blame(errors.front(), {}, "flush");
}

Async<> PeerSession::stop(std::shared_ptr<PeerSession> self) {
  const Error stopped(Code::aborted, "the server was stopped");
  SessionCore& core = *self->core_;
  const auto report = [&](LogLevel level, const std::string& what) {
    log(self->log_, level, "stop: " + plain_text(what));
  };
  const Duration first = std::min(self->stop_timeout_, Duration(1.0));
  core.channels()->flush_acks();
  bool flushed = co_await SessionCore::flush(self->core_, first);
  if (!flushed && first < self->stop_timeout_) {
    core.wind_down(stopped);
    flushed = co_await SessionCore::flush(self->core_, self->stop_timeout_ - first, true);
  }
  if (const std::string channels = core.channels()->unreceived(); !channels.empty())
    report(LogLevel::warning, "values on " + channels + " were never received");
  for (const Error& error : core.take_lost_values()) report(LogLevel::warning, error.what());
  for (const Error& error : flushed ? std::vector<Error>() : self->unsent()) report(LogLevel::error, error.what());
  const Links links = self->core_->end(stopped);
  self->background_.cancel();
  if (self->address_exchange_) self->address_exchange_->close(stopped);
  for (const auto& [member, link] : links)
    link->close(Error(Code::unavailable, "the task has stopped", self->membership_->own_task().str()));
  for (const auto& [member, link] : links) co_await link->ended();
}

}  // namespace coterie::detail
