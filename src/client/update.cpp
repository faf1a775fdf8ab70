// The driver's part in membership: connecting, updating, and losing tasks.

#include <algorithm>

#include <fmt/format.h>

#include "client/driver.hpp"

namespace coterie::detail {
namespace {

using namespace std::chrono_literals;

/// How long an update waits for a task that it leaves unchanged. One that is paused gets the view when it resumes.
constexpr Duration patience = 1s;
constexpr int silent_inquiries = 4;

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

UpdateView update_to(const View& view) { return {{view.revision, view.next_member, view.updates, view.members}}; }

Async<> await_briefly(Future<Reply> reply) { co_await attempt(within(patience, reply.get())); }

Async<> dismiss_strays(std::shared_ptr<std::vector<Candidate>> candidates) {
  std::vector<std::shared_ptr<Link>> links;
  for (const Candidate& candidate : *candidates) {
    if (candidate.joined() && !candidate.hold.link()->ever_owned()) links.push_back(candidate.hold.link());
  }
  if (!links.empty()) co_await dismiss(std::move(links));
}

}  // namespace

Async<> Driver::change(std::shared_ptr<Driver> self, ClusterSpec cluster, bool first) {
  cluster.validate();
  if (cluster.contains("client", 0)) throw Error(Code::invalid_argument, "task 0 of job 'client' is the context's own");
  while (const auto earlier = self->change_ended_) co_await earlier->wait();
  if (self->closed_) throw Error(*self->closed_);

  // In a scope of its own, which `close` can cancel.
  const auto ended = self->change_ended_ = std::make_shared<Latch>();
  Scope scope(self->strand_->executor());
  self->change_ = &scope;
  scope.spawn(change_in_turn(self, std::move(cluster), first));
  std::exception_ptr thrown;
  try {
    co_await scope.join();
  } catch (...) {
    thrown = std::current_exception();
  }
  self->change_ = nullptr;
  self->change_ended_.reset();
  ended->open();
  if (self->closed_) throw Error(*self->closed_);
  if (thrown) std::rethrow_exception(thrown);
}

Async<> Driver::change_in_turn(std::shared_ptr<Driver> self, ClusterSpec cluster, bool first) {
  // A worker may have restarted so lately that its broken link has not been noticed.
  self->collect();
  co_await self->call_everyone(KeepAlive{});
  const auto candidates = std::make_shared<std::vector<Candidate>>();
  co_await finally(join_and_commit(self, std::move(cluster), first, candidates), dismiss_strays(candidates));
}

Async<> Driver::join_and_commit(std::shared_ptr<Driver> self, ClusterSpec cluster, bool first, Candidates candidates) {
  const ContextOptions& options = self->options_;
  Invitation invitation{self->settings_, self->propose(cluster, *candidates), self->link_options_,
                        options.connect_timeout, options.log};
  co_await invite(candidates, std::move(invitation), self->background_);
  if (self->closed_) co_return;
  self->check_joined(cluster, *candidates);

  std::vector<Async<>> news;
  news.push_back(dismiss(self->commit(std::move(cluster), *candidates, first)));
  // At a connect that found everyone, and only CPU devices, each task has the view already.
  if (!first || !std::ranges::all_of(*candidates, as_proposed)) {
    news.push_back(self->call_everyone(update_to(*self->session_->view())));
  }
  // The update is committed, so it is too late to cancel it.
  co_await asio::this_coro::throw_if_cancelled(false);
  co_await sheltered(all(std::move(news)));
}

Async<> Driver::call_everyone(const Request& request) {
  std::vector<Async<>> calls;
  calls.reserve(links_.size());
  for (const auto& [member, link] : links_) calls.push_back(await_briefly(link->tell(request)));
  return all(std::move(calls));
}

std::shared_ptr<Member> Driver::member_named(const DeviceName& task) const {
  const auto found = std::ranges::find_if(members_, [&](const auto& entry) { return entry.second->task == task; });
  return found != members_.end() ? found->second : nullptr;
}

/// Lists who must join, and gives the view that there would be if all of them did.
ViewPtr Driver::propose(const ClusterSpec& cluster, std::vector<Candidate>& candidates) {
  View view{.revision = revision_};
  for (const auto& [id, member] : members_) {
    if (keeps(cluster, *member) && !member->failure) view.members.push_back(place_of(*member));
  }
  for (const ClusterSpec::Task& task : cluster.tasks()) {
    const std::shared_ptr<Member> present = member_named(task.name());
    const bool same_address = present && present->address == task.address;
    if (same_address && !present->failure) continue;
    view.members.push_back({next_member_++, task.name(), task.address});
    candidates.push_back({.place = view.members.back(), .optional = same_address});
  }
  view.next_member = next_member_;
  return std::make_shared<const View>(std::move(view));
}

void Driver::check_joined(const ClusterSpec& cluster, std::vector<Candidate>& candidates) const {
  std::map<std::uint64_t, View::Member> servers;
  for (const auto& [id, link] : links_) {
    if (keeps(cluster, *members_.at(id))) servers.emplace(members_.at(id)->incarnation, place_of(*members_.at(id)));
  }
  std::vector<const Candidate*> missing;
  for (Candidate& candidate : candidates) {
    if (!candidate.joined()) {
      if (const auto& link = candidate.hold.link()) candidate.error = link->error().value_or(candidate.error);
      if (!candidate.optional) missing.push_back(&candidate);
    } else if (const auto [other, fresh] = servers.emplace(candidate.reply.incarnation, candidate.place); !fresh) {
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
std::vector<std::shared_ptr<Link>> Driver::commit(ClusterSpec cluster, std::vector<Candidate>& candidates, bool first) {
  collect();
  std::map<DeviceName, Candidate*> successors;
  for (Candidate& candidate : candidates) {
    if (candidate.joined() || !candidate.optional) successors.emplace(candidate.place.task, &candidate);
  }

  std::vector<std::shared_ptr<Link>> leaving;
  std::set<DeviceName> replaced;
  for (const auto& [id, member] : std::map(members_)) {
    const auto successor = successors.find(member->task);
    if (successor == successors.end() && keeps(cluster, *member)) continue;
    if (auto link = session_->peers().release(id)) leaving.push_back(std::move(link));
    const std::string task = member->task.str();
    if (successor == successors.end()) {
      retire(*member, Error(Code::unavailable, "the task was removed from the cluster", task));
      events_.push({Event::removed, member->task});
    } else {
      const Candidate& next = *successor->second;
      const bool restarted = next.optional && member->incarnation != next.reply.incarnation;
      retire(*member, Error(Code::aborted,
                            restarted ? "the worker restarted and the task was replaced: what it held is gone"
                                      : "the task was replaced, and what it held is gone",
                            task));
      replaced.insert(member->task);
    }
    explicable_.erase(id);
    members_.erase(id);
  }

  for (const auto& [task, candidate] : successors) enrol(*candidate, first, replaced.contains(task));
  publish(std::move(cluster), first ? 0 : outbox_->roster()->view_id + 1);
  for (const auto& [task, candidate] : successors) {
    if (!candidate->joined()) continue;
    session_->peers().adopt(candidate->place.id, candidate->hold.link());
    session_->channels()->send_aborted_steps(candidate->place.id);
    for (const StepId step : cancelled_) session_->send(candidate->place.id, Cancel{step});
    // It may just have been told of a step whose end has gone out to the others.
    for (auto& [id, roll] : rolls_) {
      if (roll.instruction.kind != Instruction::Kind::end_step) continue;
      roll.waiting.insert(candidate->place.id);
      Outbox::Writer(*outbox_).add(members_.at(candidate->place.id), roll.instruction);
    }
  }
  return leaving;
}

void Driver::enrol(Candidate& candidate, bool first, bool replaces) {
  const View::Member& place = candidate.place;
  const auto member = std::make_shared<Member>(Member{.id = place.id, .task = place.task, .address = place.address});
  members_.emplace(place.id, member);
  if (!first) events_.push({replaces ? Event::replaced : Event::added, place.task});
  if (candidate.joined()) {
    member->incarnation = candidate.reply.incarnation;
    member->host = candidate.reply.host;
    member->frame_bytes = candidate.reply.frame_bytes;
    member->function_ops = candidate.reply.function_ops;
    member->devices = candidate.reply.devices;
    member->ops = std::make_unique<OpTable>(candidate.reply.ops);
    member->device_types = candidate.reply.device_types;
    for (std::size_t i = 0; i < member->device_types.size(); ++i) {
      member->device_ops.push_back(
          std::make_unique<OpTable>(candidate.reply.ops, static_cast<std::uint16_t>(member->devices + i)));
    }
    links_.emplace(place.id, candidate.hold.link());
    if (tracing_.action == Tracing::Action::start) candidate.hold.link()->tell(tracing_);
    return;
  }
  const Error missing(Code::unavailable,
                      fmt::format("the task is missing at {}: {}", place.address, candidate.error.message()),
                      place.task.str());
  member->failure = make_failure(missing, origin_of(place.id));
  log(options_.log, LogLevel::warning, missing.what());
  events_.push({Event::lost, place.task, missing});
}

void Driver::on_lost(MemberId id, const Error& cause) {
  if (!links_.contains(id)) return;
  Member& member = *members_.at(id);
  // A worker that ends the context itself says why. Everything else is a loss.
  const Error error =
      cause.code() == Code::aborted
          ? Error(Code::aborted, cause.message(), member.task.str())
          : Error(Code::unavailable, fmt::format("the task at {} is lost: {}", member.address, cause.message()),
                  member.task.str());
  if (cause.code() == Code::unavailable) explicable_.emplace(id, silent_inquiries);
  log(options_.log, LogLevel::warning, error.what());
  retire(member, error);
  events_.push({Event::lost, member.task, error});
  const auto roster = outbox_->roster();
  publish(roster->cluster, roster->view_id);
  for (const auto& [other, link] : links_) link->tell(update_to(*session_->view()));
}

void Driver::retire(Member& member, const Error& error) {
  const FailurePtr failure = make_failure(error, origin_of(member.id));
  if (outbox_->fail(member, failure)) unseen_failures_.record_again(failure);
  links_.erase(member.id);
  std::erase_if(generations_,
                [&](const auto& entry) { return entry.first.first == member.id || entry.first.second == member.id; });
  // A sync fails with the task. The end of a step merely stops waiting for it.
  std::vector<Id> excused;
  std::erase_if(rolls_, [&](const auto& entry) {
    const auto& [id, roll] = entry;
    if (!roll.waiting.contains(member.id)) return false;
    if (roll.instruction.kind != Instruction::Kind::barrier) {
      excused.push_back(id);
      return false;
    }
    if (roll.promise.fail(error)) unseen_failures_.mark_seen(failure->origin);
    return true;
  });
  for (const Id id : excused) on_barrier(member.id, id);
  if (holding_for_ && holding_for_->first == member.id) on_barrier(member.id, holding_for_->second);
}

void Driver::publish(ClusterSpec cluster, std::uint64_t view_id) {
  // Not `next_member_`: to the workers, the candidates of an update in progress would seem to have left already.
  const MemberId next_member = std::max(session_->view()->next_member, members_.rbegin()->first + 1);
  View view{.revision = ++revision_, .next_member = next_member};
  Roster roster{view_id, std::move(cluster)};
  std::erase_if(slots_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [id, member] : members_) {
    view.members.push_back(place_of(*member));
    std::weak_ptr<TaskSlot>& known = slots_[member->task];
    std::shared_ptr<TaskSlot>& post = roster.slots[id] = known.lock();
    if (!post) known = post = std::make_shared<TaskSlot>();
  }
  roster.view = std::make_shared<const View>(std::move(view));
  session_->apply(roster.view);
  outbox_->publish(std::make_shared<const Roster>(std::move(roster)), members_);
}

}  // namespace coterie::detail
