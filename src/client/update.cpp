// The driver's part in membership: connecting, updating, and losing tasks.

#include <algorithm>

#include <utility>

#include <fmt/format.h>

#include "client/cluster_edits.hpp"
#include "client/driver.hpp"
#include "cluster/address.hpp"

namespace coterie::detail {
namespace {

using namespace std::chrono_literals;

/// How long an update waits for a task that it leaves unchanged. One that is paused gets the view when it resumes.
constexpr Duration reply_timeout = 1s;
constexpr int timeouts_for_cause = 4;

bool keeps(const ClusterSpec& cluster, const Member& member) {
  if (member.id == client_member) return true;
  const std::string job = member.task.job().value_or("");
  const int index = member.task.task().value_or(0);
  return cluster.contains(job, index) && cluster.address(job, index) == member.address;
}

View::Member place_of(const Member& member) {
  View::Member place{member.id, member.task, member.address, member.ops ? member.devices : std::uint16_t{0}};
  place.device_types = member.device_types;
  if (member.failure) place.lost = member.failure->error;
  return place;
}

bool as_proposed(const Candidate& candidate) { return candidate.joined() && candidate.reply.device_types.empty(); }

Async<> await_briefly(Future<Reply> reply) { co_await attempt(within(reply_timeout, reply.get())); }

Async<> await_briefly(const std::vector<Future<Reply>>& replies) {
  std::vector<Async<>> waits;
  waits.reserve(replies.size());
  for (const Future<Reply>& reply : replies) waits.push_back(await_briefly(reply));
  return all(std::move(waits));
}

Async<> close_uncommitted(std::shared_ptr<std::vector<Candidate>> candidates) {
  std::vector<std::shared_ptr<Link>> links;
  for (const Candidate& candidate : *candidates) {
    if (candidate.joined() && !candidate.hold.link()->ever_owned()) links.push_back(candidate.hold.link());
  }
  if (!links.empty()) co_await close_contexts(std::move(links));
}

}  // namespace

Async<> Driver::update(std::shared_ptr<Driver> self, ClusterSpec cluster, bool first) {
  cluster.validate();
  Change change{.edit =
                    [given = std::move(cluster), context = self->settings_.context,
                     at_call = self->outbox_->snapshot()](ClusterSpec& present) {
                      present = ClusterEdits::apply(given, context, at_call->cluster, std::move(present));
                      return true;
                    },
                .first = first};
  return apply(std::move(self), std::move(change));
}

int Driver::index_for(const ClusterSpec& cluster, const std::string& job, const std::string& address) const {
  const std::string wanted = Address::parse(address).canonical();
  const auto used = next_index_.find(job);
  std::int64_t unused = used != next_index_.end() ? used->second : 0;
  for (const ClusterSpec::Task& task : cluster.tasks()) {
    if (task.job != job) continue;
    if (Address::parse(task.address).canonical() == wanted) return task.index;
    unused = std::max(unused, std::int64_t{task.index} + 1);
  }
  if (std::in_range<int>(unused)) return static_cast<int>(unused);
  throw Error(Code::resource_exhausted, fmt::format("job '{}' has used its highest index: name one", job));
}

Async<DeviceName> Driver::add(std::shared_ptr<Driver> self, std::string job, std::optional<int> index,
                              std::string address) {
  address = Address::parse(address).str();
  Change change{.lost_at = std::set{address}, .required = Change::Required::all};
  change.edit = [&](ClusterSpec& cluster) {
    if (!index) index = self->index_for(cluster, job, address);
    const std::shared_ptr<Member> present = self->member_named(DeviceName::of_task(job, *index));
    const bool alive = present && !present->failure && present->id != client_member;
    if (alive && Address::parse(present->address).canonical() != Address::parse(address).canonical())
      throw Error(Code::already_exists, "the task is alive at " + present->address, present->task.str());
    if (!alive) cluster.set(job, *index, address);
    return !alive;
  };
  co_await apply(self, std::move(change));
  co_return DeviceName::of_task(job, index.value_or(0));
}

Async<> Driver::remove(std::shared_ptr<Driver> self, DeviceName task) {
  Change change{.lost_at = std::set<std::string>()};
  change.edit = [&](ClusterSpec& cluster) {
    const Member& member = *self->members_.at(self->membership_->view()->resolve(task.task_name()).member);
    if (member.id == client_member) throw Error(Code::invalid_argument, "the client cannot be removed");
    cluster.erase(member.task.job().value_or(""), member.task.task().value_or(0));
    return true;
  };
  co_await apply(self, std::move(change));
}

Async<> Driver::apply(std::shared_ptr<Driver> self, Change change) {
  while (const auto earlier = self->change_ended_) co_await earlier->wait();
  self->check_open();

  // The change runs in a scope of its own, which `close` can cancel.
  const auto ended = self->change_ended_ = std::make_shared<Latch>();
  Scope scope(self->strand_->executor());
  self->change_ = &scope;
  scope.spawn(ping_and_change(self, std::move(change)));
  std::exception_ptr thrown;
  try {
    co_await scope.join();
  } catch (...) {
    thrown = std::current_exception();
  }
  self->change_ = nullptr;
  self->change_ended_.reset();
  ended->open();
  self->check_open();
  if (thrown) std::rethrow_exception(thrown);
}

Async<> Driver::ping_and_change(std::shared_ptr<Driver> self, Change change) {
  // Ping first: a worker may have restarted so recently that its broken link has not been noticed.
  self->collect();
  std::vector<Future<Reply>> replies;
  for (const auto& [id, member] : self->members_) {
    if (const auto link = self->link_to(id)) replies.push_back(link->tell(Ping{}));
  }
  co_await await_briefly(replies);

  ClusterSpec cluster = self->outbox_->snapshot()->cluster;
  if (!change.edit(cluster)) co_return;
  cluster.validate();
  if (cluster.contains("client", 0)) throw Error(Code::invalid_argument, "task 0 of job 'client' is the context's own");
  const auto candidates = std::make_shared<std::vector<Candidate>>();
  co_await finally(join_and_commit(self, std::move(cluster), std::move(change), candidates),
                   close_uncommitted(candidates));
}

Async<> Driver::join_and_commit(std::shared_ptr<Driver> self, ClusterSpec cluster, Change change,
                                Candidates candidates) {
  const ContextOptions& options = self->options_;
  const ViewPtr proposed = self->propose(cluster, change, *candidates);
  JoinOptions join_options{self->settings_, proposed, self->link_options_, options.connect_timeout, options.log};
  co_await join_candidates(candidates, std::move(join_options), self->background_);
  if (self->closed_) co_return;
  self->check_joined(cluster, *candidates);
  for (const Candidate& candidate : *candidates) {
    const DeviceName& task = candidate.place.task;
    if (candidate.optional && !candidate.joined() && !self->member_named(task))
      cluster.erase(task.job().value_or(""), task.task().value_or(0));
  }
  cluster = ClusterEdits::begin(std::move(cluster), self->settings_.context);

  std::vector<Async<>> notifications;
  notifications.push_back(close_contexts(self->commit(std::move(cluster), *candidates, proposed)));
  // At a connect that found everyone, and only CPU devices, each task has the view already.
  if (!change.first || !std::ranges::all_of(*candidates, as_proposed)) {
    notifications.push_back(await_briefly(self->send_view_changes()));
  }
  // The update is committed, so it is too late to cancel it.
  co_await asio::this_coro::throw_if_cancelled(false);
  co_await shielded(all(std::move(notifications)));
}

/// Tells each live worker how the view differs from the one that it has.
std::vector<Future<Reply>> Driver::send_view_changes() {
  const ViewPtr& view = membership_->view();
  std::map<ViewPtr, Request> requests;  // nearly all workers have the same view
  std::vector<Future<Reply>> replies;
  for (const auto& [id, member] : members_) {
    const std::shared_ptr<Link> link = link_to(id);
    if (!link) continue;
    const auto [request, fresh] = requests.try_emplace(std::exchange(member->known_view, view));
    if (fresh) request->second = UpdateView{delta_between(*request->first, *view)};
    replies.push_back(link->tell(request->second));
  }
  return replies;
}

std::shared_ptr<Member> Driver::member_named(const DeviceName& task) const {
  const auto found = std::ranges::find_if(members_, [&](const auto& entry) { return entry.second->task == task; });
  return found != members_.end() ? found->second : nullptr;
}

/// Lists who must join, and gives the view that there would be if all of them did.
ViewPtr Driver::propose(const ClusterSpec& cluster, const Change& change, std::vector<Candidate>& candidates) {
  View view{.updates = change.first ? 0 : membership_->view()->updates + 1};
  for (const auto& [id, member] : members_) {
    if (keeps(cluster, *member) && !member->failure) view.members.push_back(place_of(*member));
  }
  for (const ClusterSpec::Task& task : cluster.tasks()) {
    const std::shared_ptr<Member> present = member_named(task.name());
    const bool same_address = present && present->address == task.address;
    if (same_address && (!present->failure || (change.lost_at && !change.lost_at->contains(task.address)))) continue;
    view.members.push_back({next_member_++, task.name(), task.address});
    const auto needed = same_address ? Change::Required::all : Change::Required::new_tasks;
    candidates.push_back({.place = view.members.back(), .optional = change.required < needed});
  }
  view.next_member = next_member_;
  return std::make_shared<const View>(std::move(view));
}

void Driver::check_joined(const ClusterSpec& cluster, std::vector<Candidate>& candidates) const {
  std::map<std::uint64_t, View::Member> servers;
  for (const auto& [id, member] : members_) {
    if (link_to(id) && keeps(cluster, *member)) servers.emplace(member->incarnation, place_of(*member));
  }
  std::vector<const Candidate*> missing;
  for (Candidate& candidate : candidates) {
    if (!candidate.joined()) {
      if (const auto& link = candidate.hold.link()) candidate.error = link->error().value_or(candidate.error);
      if (!candidate.optional) missing.push_back(&candidate);
    } else if (const auto [other, fresh] = servers.emplace(candidate.reply.incarnation, candidate.place); !fresh) {
      // So that a pool gives up on it, and its later changes can succeed.
      if (const auto lost = member_named(candidate.place.task);
          lost && lost->failure && lost->address == candidate.place.address)
        lost->is_alias = true;
      throw Error(
          Code::invalid_argument,
          fmt::format("one address is used twice: {} at {} and {} at {} are the same server", other->second.task.str(),
                      other->second.address, candidate.place.task.str(), candidate.place.address));
    }
  }
  if (missing.empty() || options_.allow_missing) return;

  std::string text = fmt::format("{} task{} did not join within {} (connect_timeout)", missing.size(),
                                 missing.size() == 1 ? "" : "s", describe(options_.connect_timeout));
  for (const Candidate* candidate : missing) {
    text += fmt::format("; {} at {}: {}", candidate->place.task.str(), candidate->place.address,
                        candidate->error.message());
  }
  throw Error(Code::unavailable, text, missing.front()->place.task.str());
}

/// The commit point. It returns the links of the members that have left.
std::vector<std::shared_ptr<Link>> Driver::commit(ClusterSpec cluster, std::vector<Candidate>& candidates,
                                                  const ViewPtr& proposed) {
  collect();
  std::map<DeviceName, Candidate*> successors;
  for (Candidate& candidate : candidates) {
    if (candidate.joined() || !candidate.optional) successors.emplace(candidate.place.task, &candidate);
  }

  std::vector<std::shared_ptr<Link>> leaving;
  for (const auto& [id, member] : std::map(members_)) {
    const auto successor = successors.find(member->task);
    if (successor == successors.end() && keeps(cluster, *member)) continue;
    Error error(Code::unavailable, "the task was removed from the cluster", member->task.str());
    if (successor != successors.end()) {
      const Candidate& next = *successor->second;
      const bool restarted =
          next.joined() && next.place.address == member->address && member->incarnation != next.reply.incarnation;
      error = Error(Code::aborted,
                    restarted ? "the worker restarted and the task was replaced: what it held is gone"
                              : "the task was replaced, and what it held is gone",
                    member->task.str());
    }
    if (auto link = membership_->links().release(id, error)) leaving.push_back(std::move(link));
    if (!member->failure && successor == successors.end() && followed_.erase(member->address) != 0)
      dismissed_.insert(member->incarnation);
    retire(*member, error, CallListener::Departure::removed);
    cause_unknown_.erase(id);
    members_.erase(id);
  }

  for (const auto& [task, candidate] : successors) add_member(*candidate, proposed);
  publish(std::move(cluster), proposed->updates);
  for (const auto& [task, candidate] : successors) {
    if (!candidate->joined()) continue;
    membership_->links().adopt(candidate->place.id, candidate->hold.link());
    for (const StepId step : cancelled_) session_->send(candidate->place.id, Cancel{step});
  }
  calls_->on_workers_changed();
  return leaving;
}

void Driver::add_member(Candidate& candidate, const ViewPtr& proposed) {
  const View::Member& place = candidate.place;
  const auto member = std::make_shared<Member>(Member{.id = place.id, .task = place.task, .address = place.address});
  members_.emplace(place.id, member);
  std::int64_t& next_index = next_index_[place.task.job().value_or("")];
  next_index = std::max(next_index, std::int64_t{place.task.task().value_or(0)} + 1);
  if (candidate.joined()) {
    member->incarnation = candidate.reply.incarnation;
    member->host = candidate.reply.host;
    member->frame_bytes = candidate.reply.frame_bytes;
    member->function_ops = candidate.reply.function_ops;
    member->threads = candidate.reply.threads;
    member->devices = candidate.reply.devices;
    member->ops = std::make_unique<OpTable>(candidate.reply.ops);
    member->device_types = candidate.reply.device_types;
    for (std::size_t i = 0; i < member->device_types.size(); ++i) {
      member->device_ops.push_back(
          std::make_unique<OpTable>(candidate.reply.ops, static_cast<std::uint16_t>(member->devices + i)));
    }
    member->known_view = proposed;
    return;
  }
  const Error missing(Code::unavailable,
                      fmt::format("the task is missing at {}: {}", place.address, candidate.error.message()),
                      place.task.str());
  member->failure = make_failure(missing, origin_of(place.id));
  log(options_.log, LogLevel::warning, missing.what());
}

void Driver::on_lost(MemberId id, const Error& cause) {
  Member& member = *members_.at(id);
  // A worker that ends the context itself says why. Everything else is a loss.
  const Error error =
      cause.code() == Code::aborted
          ? Error(Code::aborted, cause.message(), member.task.str())
          : Error(Code::unavailable, fmt::format("the task at {} is lost: {}", member.address, cause.message()),
                  member.task.str());
  if (cause.code() == Code::unavailable) cause_unknown_.emplace(id, timeouts_for_cause);
  log(options_.log, member.finished_draining ? LogLevel::info : LogLevel::warning, error.what());
  retire(member, error, member.finished_draining ? CallListener::Departure::drained : CallListener::Departure::lost);
  publish(outbox_->snapshot()->cluster, membership_->view()->updates);
  send_view_changes();
  calls_->on_workers_changed();
}

void Driver::on_drain(MemberId from, Drain notice) {
  Member& member = *members_.at(from);
  member.finished_draining = member.finished_draining || notice.finished;
  if (std::exchange(member.draining, true)) return;
  log(options_.log, LogLevel::info, member.task.str() + " is draining");
  calls_->on_workers_changed();
}

void Driver::retire(Member& member, const Error& error, CallListener::Departure departure) {
  const FailurePtr failure = make_failure(error, origin_of(member.id));
  if (outbox_->fail(member, failure)) unseen_failures_.record_again(failure);
  calls_->on_departure(member, departure);
  std::erase_if(generations_,
                [&](const auto& entry) { return entry.first.first == member.id || entry.first.second == member.id; });
  for (auto& [id, pending] : pending_barriers_) {
    if (pending.waiting.contains(member.id)) pending.changed.notify();
  }
  if (holding_for_ && holding_for_->first == member.id) on_barrier(member.id, holding_for_->second);
}

void Driver::publish(ClusterSpec cluster, std::uint64_t updates) {
  // Do not use `next_member_`: workers would take the candidates of an update in progress for members that have left.
  const MemberId next_member = std::max(membership_->view()->next_member, members_.rbegin()->first + 1);
  View view{.next_member = next_member, .updates = updates};
  ClusterSnapshot snapshot{std::move(cluster)};
  std::erase_if(slots_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [id, member] : members_) {
    view.members.push_back(place_of(*member));
    std::weak_ptr<TaskSlot>& known = slots_[member->task];
    std::shared_ptr<TaskSlot>& slot = snapshot.slots[id] = known.lock();
    if (!slot) known = slot = std::make_shared<TaskSlot>();
  }
  snapshot.view = std::make_shared<const View>(std::move(view));
  membership_->apply(snapshot.view);
  outbox_->publish(std::make_shared<const ClusterSnapshot>(std::move(snapshot)), members_);
  wake_follower();
}

}  // namespace coterie::detail
