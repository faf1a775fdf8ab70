#include "server/service.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "base/text.hpp"
#include "session/peer_session.hpp"

namespace coterie::detail {

using namespace std::chrono_literals;

namespace {

/// A context's client is told that the task has gone, so nothing is lost in silence if this gives up.
Async<> flush_context(std::shared_ptr<SessionCore> session) { co_await SessionCore::flush(std::move(session)); }

}  // namespace

Service::Service(std::shared_ptr<Strand> strand, ServerOptions options)
    : strand_(std::move(strand)),
      links_(detail::link_options(std::move(options.secret), options.transport, options.tls, options.log)),
      log_(std::move(options.log)),
      metric_sink_(std::move(options.metrics)),
      metrics_period_(options.metrics_period),
      long_wait_(options.long_wait),
      meters_(metric_sink_ ? std::make_shared<Meters>() : nullptr),
      device_set_(std::make_shared<DeviceSet>(std::move(options.ops), static_cast<std::size_t>(options.cpu_devices),
                                              options.max_memory, options.threads, std::move(options.compute),
                                              std::move(options.devices), options.quotas, meters_)),
      incarnation_(strand_->random().identifier()),
      admissions_(strand_->clock(), options.quotas.strangers, log_),
      head_(std::make_shared<Head>(strand_->executor(), incarnation_, log_)),
      enlisted_(strand_->executor()),
      serving_(strand_->executor()),
      closing_links_(strand_->executor()),
      stopping_(strand_->executor()),
      guarded_(options.insecure || !links_.secret.empty() || links_.tls) {}

Async<Address> Service::listen(std::shared_ptr<Service> self, Address address) {
  const std::shared_ptr<Network> network = Network::of(self->strand_->executor());
  self->listener_ = co_await network->listen(std::move(address), self->guarded_);
  self->host_ = network->host();
  self->strand_->keep(self);
  self->serving_.spawn(accept_all(self));
  self->report_metrics();
  if (self->metric_sink_) self->serving_.spawn(keep_reporting(self));
  co_return self->listener_->address();
}

void Service::host_session(std::shared_ptr<PeerSession> session) {
  own_session_ = std::move(session);
  if (log_ && long_wait_ > Duration::zero()) serving_.spawn(log_long_waits(shared_from_this()));
  if (!std::exchange(trimming_, true)) serving_.spawn(trim_memory(shared_from_this()));
}

Async<> Service::accept_all(std::shared_ptr<Service> self) {
  const auto is_over = [&] { return self->stop_begun_ && !self->own_session_; };
  LineBudget error_lines(1);
  for (int failures = 0; !is_over();) {
    Result<std::unique_ptr<Stream>> stream = co_await attempt(self->listener_->accept());
    if (is_over()) co_return;
    if (stream) {
      self->serving_.spawn(admit(self, std::move(*stream)));
      failures = 0;
      continue;
    }
    if (failures == 0) {
      error_lines.spend(self->log_, self->strand_->clock().now(), LogLevel::error,
                        "cannot accept connections: " + stream.error().message());
    }
    // Out of descriptors, most likely. The connection stays in the backlog, so trying again at once would spin. If that
    // lasts, a peer must be told, since it may have no timeout of its own.
    constexpr int most_failures = 20;
    failures = std::min(failures + 1, most_failures);
    self->admissions_.make_room();
    if (failures == most_failures && self->own_session_ && stream.error().code() == Code::resource_exhausted)
      self->listener_->turn_away(hello_without_descriptors());
    co_await sleep(50ms);
  }
}

Async<> Service::admit(std::shared_ptr<Service> self, std::unique_ptr<Stream> stream) {
  const std::string peer = stream->peer();
  const auto asked_status = std::make_shared<bool>(false);
  Link::Service service = [weak = self->weak_from_this(), asked_status](std::shared_ptr<Link> link, Request request) {
    if (std::holds_alternative<GetStatus>(request)) *asked_status = true;
    return answer(weak, std::move(link), std::move(request));
  };
  const LinkHold accepted =
      co_await self->admissions_.admit(peer, Link::accept(std::move(stream), self->links_, std::move(service)));
  const std::shared_ptr<Link>& link = accepted.link();
  if (!link) co_return;

  co_await attempt(within(Admissions::handshake_timeout, link->ended()));
  if (link->ever_owned() || *asked_status) co_return;
  const Error cause = link->error().value_or(Error(Code::deadline_exceeded, "it named no context in time"));
  if (cause.code() != Code::cancelled) self->admissions_.refuse(peer, cause);
}

Async<Reply> Service::answer(std::weak_ptr<Service> weak, std::shared_ptr<Link> link, Request request) {
  const auto self = weak.lock();
  if (auto* greet = std::get_if<Greet>(&request); greet != nullptr && self && self->own_session_) {
    co_return co_await PeerSession::serve_greeting(self->own_session_, std::move(link), std::move(*greet));
  }
  if (!self || self->stop_begun_) throw Error(Code::unavailable, "the worker is stopping");
  if (const auto* list = std::get_if<ListWorkers>(&request))
    co_return co_await Head::list(self->head_, std::move(link), list->version);
  const auto serve = [&](const auto& call) -> Reply {
    if constexpr (requires { self->on(link, call); }) return self->on(link, call);
    throw Error(Code::failed_precondition,
                "the server there was started without a cluster, or the connection has no session for that call");
  };
  co_return std::visit(serve, request);
}

/// Serves the calls on a context's links that its session does not serve itself.
Async<Reply> Service::answer_in_context(std::weak_ptr<Service> weak, Key key, MemberId from, Request request) {
  const auto self = weak.lock();
  if (!self || self->stop_begun_) throw Error(Code::unavailable, "the worker is stopping");
  if (from != client_member) throw Error(Code::failed_precondition, "this connection serves a context already");
  if (std::holds_alternative<GetStats>(request)) co_return self->stats();
  if (!std::holds_alternative<CloseContext>(request)) {
    const auto lease = self->leases_.find(key);
    if (lease == self->leases_.end()) throw self->why_gone(key);
    co_return co_await answer(weak, lease->second.link, std::move(request));
  }
  self->end_lease(key, Code::aborted, "the context was closed", LogLevel::info);
  co_return Done{};
}

Reply Service::on(const std::shared_ptr<Link>& link, const CreateContext& request) {
  const Key key{request.settings.context, request.member};
  if (draining_) throw Error(Code::unavailable, "the worker is draining");
  if (link->ever_owned()) throw Error(Code::failed_precondition, "this connection serves a context already");
  if (request.settings.context == 0) throw Error(Code::invalid_argument, "a context's id cannot be zero");
  if (request.member == client_member) throw Error(Code::invalid_argument, "a worker cannot take the client's place");
  if (const auto earlier = leases_.find(key); earlier != leases_.end()) {
    if (earlier->second.attempt >= request.attempt)
      throw Error(Code::aborted, "a later attempt has created the context");
    end_lease(key, Code::aborted, "the context was created afresh", LogLevel::debug);
  }
  if (leases_.size() >= quotas().contexts) {
    ++totals_.refused_contexts;
    const std::string why =
        fmt::format("the worker serves as many contexts as it may (the quota contexts is {})", quotas().contexts);
    quota_lines_.spend(log_, strand_->clock().now(), LogLevel::warning,
                       fmt::format("refused a context from {}: {}", link->peer(), why));
    throw Error(Code::resource_exhausted, why);
  }

  const auto on_broken = [this, key](MemberId /*client*/, const Error& error) {
    if (leases_.contains(key)) ++totals_.broken_contexts;
    end_lease(key, Code::unavailable, "the link to the client ended: " + error.message(), LogLevel::warning);
  };
  LinkOptions links = links_;
  if (links.transport == Transport::automatic) links.transport = request.settings.transport;
  const auto on_call = [weak = weak_from_this(), key](MemberId from, Request call) {
    return answer_in_context(weak, key, from, std::move(call));
  };
  const ContextSettings& settings = request.settings;
  const auto membership = std::make_shared<ContextMembership>(settings, request.member, request.view, on_broken);
  const auto session = SessionCore::start(
      {strand_, device_set_, membership, links, settings.limits, settings.peer_timeout, on_call, settings.context});
  membership->links().adopt(client_member, link);
  Lease& lease = leases_[key] = {session,
                                 membership,
                                 link,
                                 request.attempt,
                                 membership->own_task().str(),
                                 std::make_unique<Scope>(strand_->executor())};
  ++totals_.contexts;
  if (request.settings.keep_alive > Duration::zero()) {
    lease.watch->spawn(watch_lease(shared_from_this(), key, link, request.settings.keep_alive));
  }
  if (!std::exchange(trimming_, true)) serving_.spawn(trim_memory(shared_from_this()));
  log(log_, LogLevel::info,
      fmt::format("context {:016x} from {}: this is {}", alias_of(key.first), link->peer(), lease.task));

  return CreateContext::Reply{incarnation_,
                              host_,
                              device_set_->cpu_devices(),
                              device_set_->signatures(),
                              device_set_->device_types(),
                              quotas().frame_bytes,
                              quotas().function_ops,
                              static_cast<std::uint32_t>(device_set_->devices().front().threads->count())};
}

Reply Service::on(const std::shared_ptr<Link>& link, const Attach& request) {
  const auto found = leases_.find({request.context, request.to});
  if (found == leases_.end()) throw why_gone({request.context, request.to});
  if (link->ever_owned()) throw Error(Code::failed_precondition, "this connection serves a context already");
  return Attach::Reply{found->second.membership->attach(request, link)};
}

Reply Service::on(const std::shared_ptr<Link>& /*link*/, const Explain& request) {
  if (request.incarnation != incarnation_)
    throw Error(Code::aborted, "the worker restarted, and its contexts are gone");
  if (!leases_.contains({request.context, request.member})) throw why_gone({request.context, request.member});
  return Done{};
}

Reply Service::on(const std::shared_ptr<Link>& /*link*/, const GetStatus& request) { return status(request.waits); }

Reply Service::on(const std::shared_ptr<Link>& link, const Enlist& request) {
  head_->enlist(link, request.worker);
  return Done{};
}

Async<> Service::join(Enlistment enlistment) {
  const Future<> listed;
  enlisted_.spawn(stay_enlisted(std::move(enlistment), listed.promise()));
  return listed.get();
}

Error Service::why_gone(Key key) const {
  const auto found =
      std::find_if(ended_.rbegin(), ended_.rend(), [&](const auto& entry) { return entry.first == key; });
  return found != ended_.rend() ? found->second : Error(Code::aborted, "the context never existed here");
}

Async<> Service::watch_lease(std::shared_ptr<Service> self, Key key, std::shared_ptr<Link> link, Duration keep_alive) {
  Ticker ticker(Silence::beat_for(keep_alive));
  for (Silence silence(keep_alive); !silence.beat(link->heard());) co_await ticker.tick();
  if (const auto lease = self->leases_.find(key); lease == self->leases_.end() || lease->second.link != link) co_return;
  ++self->totals_.expired_leases;
  self->end_lease(key, Code::aborted,
                  fmt::format("the context's lease expired after {} of silence (keep_alive)", describe(keep_alive)),
                  LogLevel::warning);
}

void Service::end_lease(Key key, Code code, const std::string& why, LogLevel level) {
  const auto node = leases_.extract(key);
  if (!node) return;
  const Lease& lease = node.mapped();
  const Error reason(code, why, lease.task);
  constexpr std::size_t remembered = 1024;
  if (ended_.size() == remembered) ended_.pop_front();
  ended_.emplace_back(key, reason);
  log(log_, level, fmt::format("context {:016x} ended: {}", alias_of(key.first), plain_text(why)));
  totals_.keep_traffic_of(*lease.session);
  closing_links_.spawn(close_links(lease.session->end(reason), reason));
}

/// Closes the client's link last: the client then declares this task lost, and the others stop reading from it.
Async<> Service::close_links(Links links, Error reason) {
  const auto client = links.extract(client_member);
  for (const auto& [member, link] : links) link->close(reason);
  for (const auto& [member, link] : links) co_await link->ended();
  if (!client) co_return;
  client.mapped()->close(reason);
  co_await client.mapped()->ended();
}

/// Runs only while there is memory that may become spare, so that an idle worker never wakes.
Async<> Service::trim_memory(std::shared_ptr<Service> self) {
  for (int idle_rounds = 0; idle_rounds < 2;
       idle_rounds = self->leases_.empty() && !self->own_session_ ? idle_rounds + 1 : 0) {
    co_await sleep(1s);
    self->device_set_->allocator()->trim();
  }
  self->trimming_ = false;
}

Stats Service::stats() const {
  Stats stats;
  device_set_->add_to(stats);
  if (own_session_) own_session_->core()->add_to(stats);
  for (const auto& [key, lease] : leases_) lease.session->add_to(stats);
  return stats;
}

TaskStatus Service::status(bool with_waits) const {
  StatusBuilder builder(with_waits);
  if (own_session_) own_session_->core()->add_to(builder);
  for (const auto& [key, lease] : leases_) lease.session->add_to(builder);
  if (with_waits) mailboxes()->add_to(builder);
  TaskStatus status = std::move(builder).finish();
  status.uptime = strand_->clock().now() - started_;
  status.stats = stats();
  return status;
}

Async<> Service::drain(std::shared_ptr<Service> self, Duration grace) {
  if (!self->stop_begun_ && !std::exchange(self->draining_, true)) self->serving_.spawn(drain_and_stop(self, grace));
  co_await self->stopped_.wait();
}

Async<> Service::drain_and_stop(std::shared_ptr<Service> self, Duration grace) {
  self->enlisted_.cancel();
  std::vector<Async<>> drains;
  for (const auto& [key, lease] : self->leases_) drains.push_back(SessionCore::drain(lease.session));
  if (self->own_session_) drains.push_back(SessionCore::drain(self->own_session_->core()));
  const Result<> drained = co_await attempt(within(grace, all(std::move(drains))));
  if (!drained && self->stats().pending_ops != 0) {
    log(self->log_, LogLevel::warning,
        fmt::format("drain: {} ops and calls had not ended within {}", self->stats().pending_ops, describe(grace)));
  }
  self->stop_unattended();
}

void Service::stop_unattended() {
  if (std::exchange(stop_begun_, true)) return;
  enlisted_.cancel();
  head_->close();
  // With a session of its own, the server listens until that has stopped: a peer whose dial is refused counts this task
  // as lost, and drops what is still to be sent to it.
  if (!own_session_) {
    listener_->close();
    serving_.cancel();
  }
  stopping_.spawn(shut_down(shared_from_this()));
}

Async<> Service::shut_down(std::shared_ptr<Service> self) {
  std::vector<Async<>> flushes;
  for (const auto& [key, lease] : self->leases_) flushes.push_back(flush_context(lease.session));
  if (self->own_session_) flushes.push_back(PeerSession::stop(self->own_session_));
  co_await all(std::move(flushes));
  if (const auto session = std::exchange(self->own_session_, nullptr)) self->totals_.keep_traffic_of(*session->core());
  self->listener_->close();
  self->serving_.cancel();
  while (!self->leases_.empty()) {
    self->end_lease(self->leases_.begin()->first, Code::unavailable, "the worker was stopped", LogLevel::info);
  }
  co_await attempt(self->closing_links_.join());
  co_await attempt(self->serving_.join());
  self->device_set_->retire(Error(Code::aborted, "the server was stopped"));
  self->report_metrics();
  self->strand_->keep(nullptr);
  self->stopped_.open();
}

Async<> Service::stop(std::shared_ptr<Service> self) {
  self->stop_unattended();
  co_await self->stopped_.wait();
}

void Service::abandon() noexcept {
  stop_begun_ = true;
  head_->close();
  listener_->close();
  leases_.clear();
  if (const auto session = std::exchange(own_session_, nullptr)) session->core()->abandon();
  device_set_->retire(loop_has_ended());
}

}  // namespace coterie::detail
