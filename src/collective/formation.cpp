#include "collective/formation.hpp"

#include <coterie/base/async.hpp>

#include <algorithm>
#include <map>
#include <set>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

/// FNV-1a, and never zero.
std::uint64_t digest_of(const std::vector<DeviceName>& tasks) {
  std::uint64_t hash = 0xcbf29ce484222325U;
  for (const DeviceName& task : tasks) {
    for (const char c : task.str()) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3U;
  }
  return hash | 1U;
}

Error founded_with_others(const std::string& group) {
  return {Code::invalid_argument, fmt::format("group '{}' was founded with other members", group)};
}

}  // namespace

std::vector<DeviceName> matching_tasks(const std::vector<DeviceName>& tasks, const DeviceName& pattern) {
  std::vector<DeviceName> matches = tasks;
  std::erase_if(matches, [task = pattern.task_name()](const DeviceName& name) { return !task.matches(name); });
  if (!matches.empty()) return matches;
  throw Error(Code::not_found, fmt::format("no task matches '{}'; there are {}", pattern.str(), list_names(tasks)));
}

std::vector<DeviceName> choose_founders(const std::string& group, const std::vector<DeviceName>& patterns,
                                        const std::vector<DeviceName>& tasks, const DeviceName& own) {
  std::vector<DeviceName> founders = patterns.empty() ? tasks : std::vector<DeviceName>();
  for (const DeviceName& pattern : patterns)
    std::ranges::copy(matching_tasks(tasks, pattern), std::back_inserter(founders));
  std::ranges::sort(founders);
  founders.erase(std::unique(founders.begin(), founders.end()), founders.end());
  if (std::ranges::binary_search(founders, own)) return founders;
  throw Error(Code::invalid_argument, fmt::format("the members of group '{}' leave this task out", group), own.str());
}

Formation::Formation(std::shared_ptr<Membership> membership, std::shared_ptr<GroupTable> groups, Random& random,
                     GroupRequest request)
    : membership_(std::move(membership)),
      groups_(std::move(groups)),
      random_(random),
      request_(std::move(request)),
      group_(groups_->entry({request_.updates.value_or(0), request_.name})) {}

Async<std::shared_ptr<GroupShared>> Formation::run() {
  GroupTable::Entry& group = *group_;
  // The kernels of one task cannot take turns by themselves, so a later one waits for the first one's result.
  while (request_.updates && group.forming) co_await group.changed.wait();
  if (request_.exact && group.engine) {
    if (request_.tree && !group.view->tree)
      throw Error(Code::invalid_argument, fmt::format("group '{}' was founded with another order", request_.name));
    if (group.list == 0 || group.list == digest_of(request_.founders)) co_return group.engine->shared();
    throw founded_with_others(request_.name);
  }
  if (group.forming) {
    throw Error(Code::failed_precondition,
                fmt::format("another call on this task is forming group '{}'", request_.name));
  }
  if (group.failure) throw Error(*group.failure);
  groups_->begin_forming(group);
  if (request_.exact) group.list = digest_of(request_.founders);
  if (group.engine) {
    const std::string why = fmt::format("it has left group '{}' to regroup", request_.name);
    group.engine->leave(make_failure(Error(Code::unavailable, why, membership_->own_task().str()), left_by_choice));
  }

  std::optional<Error> error;
  try {
    co_await agree();
  } catch (const std::exception&) {
    error = to_error(std::current_exception());
  }
  asking_.reset();
  groups_->end_forming(group_, !error);
  // A kernel that fails does not call again, so the others must not wait for it. The next update starts afresh.
  if (error && request_.updates && error->code() == Code::unavailable) GroupTable::give_up(group, *error);
  if (error) throw error->code() == Code::cancelled ? cancellation() : *error;
  co_return group.engine->shared();
}

Async<> Formation::agree() {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  for (bool founding = !group_->view; true;) {
    if (request_.updates && !founding) throw founded_with_others(request_.name);
    const std::uint64_t before = group_->view ? group_->view->id : 0;
    begin_round(executor, founding);
    if (joining_) co_await join();
    for (bool adopted = joining_; !adopted;) {
      adopted = co_await follow();
      if (!adopted) adopted = co_await coordinate();
    }
    // A round that brought no view has found that every member is dead or has closed the group. One whose view leaves
    // this task out is followed by a round as a joiner.
    founding = !group_->view || group_->view->id == before;
    if (!founding && group_->engine) co_return;
  }
}

Async<bool> Formation::follow() {
  while (!adopt_best_answer()) {
    const Candidate* coordinator = find_coordinator();
    if (coordinator == nullptr) co_return false;
    awaited_ = {coordinator->contact.task};
    refuse_other_lists(*coordinator);
    ask_rivals_before(coordinator->contact.task);
    co_await await_change();
  }
  co_return true;
}

Async<bool> Formation::coordinate() {
  for (const CandidatePtr& candidate : candidates_) start_asking(candidate);
  while (!adopt_best_answer()) {
    if (find_coordinator() != nullptr) co_return false;  // an earlier candidate has answered after all
    ask_rivals_before(membership_->own_task());
    awaited_.clear();
    std::set<std::optional<MemberId>> callers;
    for (const GroupTable::Waiter& waiter : group_->waiters) {
      if (waiter.request.generation == call_.generation && groups_->is_waiting(waiter)) callers.emplace(waiter.from);
    }
    for (const CandidatePtr& candidate : candidates_) {
      if (!is_self(*candidate) && !candidate->failure && !callers.contains(candidate->member))
        awaited_.push_back(candidate->contact.task);
    }
    if (awaited_.empty()) {
      if (call_.list != 0) check_founders();
      if (std::optional<GroupView> view = draft_view()) {
        groups_->adopt(*group_, std::move(*view), membership_->self());
        break;
      }
      ask_everyone_else();
    }
    co_await await_change();
  }
  co_return true;
}

Async<> Formation::join() {
  for (const CandidatePtr& candidate : candidates_) start_asking(candidate);
  for (;;) {
    // A view without this task only says whom to ask next. One with it counts once all its live members have it.
    const Candidate* best = best_answer();
    if (best != nullptr && !groups_->includes_self(*best->answer)) break;
    awaited_.clear();
    for (const CandidatePtr& candidate : candidates_) {
      const DeviceName& task = candidate->contact.task;
      const bool counts = best == nullptr || std::ranges::count(best->answer->members, task, &Contact::task) != 0;
      if (counts && !candidate->answer && !candidate->failure) awaited_.push_back(task);
    }
    if (awaited_.empty()) break;
    co_await await_change();
  }
  const auto has_closed = [](const CandidatePtr& candidate) {
    return candidate->member && candidate->failure && candidate->failure->code() == Code::aborted;
  };
  if (!adopt_best_answer() && std::ranges::any_of(candidates_, has_closed)) groups_->forget_view(*group_);
}

Async<> Formation::await_change() {
  co_await group_->changed.wait();
  membership_->check_open();
}

void Formation::begin_round(const asio::any_io_executor& executor, bool founding) {
  const std::optional<GroupView>& view = group_->view;
  asking_ = std::make_unique<Scope>(executor);
  joining_ = !founding && !group_->engine;
  call_ = {.group = request_.name,
           .generation = view ? view->generation + 1 : 0,
           .previous = view ? view->id : 0,
           .min_size = request_.min_size,
           .list = founding && request_.exact ? group_->list : 0,
           .updates = group_->key.first,
           .closed = groups_->forgotten_view(group_->key),
           .site = request_.site,
           .tree = view ? view->tree : request_.tree};
  candidates_.clear();
  rivals_.clear();
  if (founding) {
    for (const DeviceName& task : request_.founders)
      candidates_.push_back(std::make_shared<Candidate>(Candidate{{task}}));
    asking_->spawn(widen_search(shared_from_this()));
  } else {
    for (const Contact& member : view->members) candidates_.push_back(std::make_shared<Candidate>(Candidate{member}));
  }
}

bool Formation::is_self(const Candidate& candidate) const {
  return !joining_ && candidate.contact.task == membership_->own_task();
}

void Formation::start_asking(const CandidatePtr& candidate) {
  if (!is_self(*candidate) && !std::exchange(candidate->asked, true))
    asking_->spawn(ask(shared_from_this(), candidate, call_));
}

/// A founder cannot tell a task that has yet to start from one that is gone while the group runs without it. So until
/// it has reached a candidate before itself, it asks twice as many candidates every 100 ms.
Async<> Formation::widen_search(std::shared_ptr<Formation> self) {
  const std::vector<CandidatePtr> candidates = self->candidates_;
  const auto is_live = [](const auto& candidate) { return candidate->member && !candidate->failure; };
  const auto own = std::ranges::find_if(candidates, [&](const auto& candidate) { return self->is_self(*candidate); });
  for (std::size_t width = 2; width < 2 * candidates.size();) {
    co_await sleep(Duration(0.1));
    if (candidates != self->candidates_ || !self->asking_) co_return;
    if (std::any_of(candidates.begin(), own, is_live)) continue;
    for (std::size_t i = 0; i < std::min(width, candidates.size()); ++i) self->start_asking(candidates[i]);
    width *= 2;
  }
}

Async<GroupView> Formation::ask_once(CandidatePtr candidate, AwaitGroupView call) {
  const MemberId member = co_await membership_->reach(candidate->contact, group_->told_by, true);
  candidate->member = member;
  candidate->failure.reset();
  group_->changed.notify();
  co_return co_await membership_->call(member, std::move(call));
}

/// Calls the candidate until it answers or refuses, or the round ends.
Async<> Formation::ask(std::shared_ptr<Formation> self, CandidatePtr candidate, AwaitGroupView call) {
  for (;;) {
    Result<GroupView> answer = co_await attempt(self->ask_once(candidate, call));
    self->group_->changed.notify();
    if (answer) {
      candidate->answer = std::move(*answer);
      co_return;
    }
    // A link that breaks does not prove that its task is dead, and a task that cannot be reached now may be later.
    const bool link_broke = candidate->member && self->membership_->failure_of(*candidate->member);
    if (!link_broke) candidate->failure = answer.error();
    if (!link_broke && candidate->member) co_return;
    candidate->member.reset();
    co_await sleep(Duration(link_broke ? 0.001 : 1.0));
  }
}

/// The first candidate before this task that has not failed, which is then asked. Null if there is none.
const Formation::Candidate* Formation::find_coordinator() {
  for (const CandidatePtr& candidate : candidates_) {
    if (is_self(*candidate)) break;
    start_asking(candidate);
    if (!candidate->failure) return candidate.get();
    // A candidate that was reached has refused. In a context, one that cannot be reached never will be.
    if (candidate->member || request_.updates) throw Error(*candidate->failure);
  }
  return nullptr;
}

/// A partition can leave two views of one generation that share members. Each view's coordinator then waits for tasks
/// that follow the other. So a task also calls the callers from the other view that sort before its own `coordinator`,
/// and the first coordinator of all hears from everyone that it needs.
void Formation::ask_rivals_before(const DeviceName& coordinator) {
  for (const GroupTable::Waiter& waiter : group_->waiters) {
    const std::uint64_t previous = waiter.request.previous;
    if (waiter.request.generation != call_.generation || previous == call_.previous || !groups_->is_waiting(waiter))
      continue;
    const Contact caller = *membership_->contact_of(waiter.from);
    const auto is_caller = [&](const CandidatePtr& rival) { return rival->contact.task == caller.task; };
    if (caller.task < coordinator && std::ranges::none_of(rivals_, is_caller))
      start_asking(rivals_.emplace_back(std::make_shared<Candidate>(Candidate{caller})));
  }
}

/// While this task was cut off, the group may have gone on or been founded anew, by the lost members' replacements or
/// by tasks that this one's view leaves out.
void Formation::ask_everyone_else() {
  bool any_lost = false;
  std::set<DeviceName> asked;
  for (const CandidatePtr& candidate : candidates_) {
    const bool lost = candidate->failure && candidate->contact.incarnation != 0;
    any_lost = any_lost || lost;
    if (!lost) asked.insert(candidate->contact.task);
  }
  if (!any_lost) return;
  for (const CandidatePtr& rival : rivals_) asked.insert(rival->contact.task);
  const auto ask_anyone_at = [&](const DeviceName& task) {
    if (asked.insert(task).second) start_asking(rivals_.emplace_back(std::make_shared<Candidate>(Candidate{{task}})));
  };
  for (const CandidatePtr& candidate : candidates_) ask_anyone_at(candidate->contact.task);
  for (const DeviceName& task : request_.founders) ask_anyone_at(task);
}

const Formation::Candidate* Formation::best_answer() const {
  const Candidate* best = nullptr;
  const auto worth = [&](const Candidate& candidate) {
    return std::pair(!membership_->failure_of(*candidate.member), candidate.answer->generation);
  };
  for (const std::vector<CandidatePtr>* asked : {&candidates_, &rivals_}) {
    for (const CandidatePtr& candidate : *asked) {
      if (candidate->answer && (best == nullptr || worth(*candidate) > worth(*best))) best = candidate.get();
    }
  }
  return best;
}

bool Formation::adopt_best_answer() {
  const Candidate* best = best_answer();
  if (best != nullptr) groups_->adopt(*group_, *best->answer, *best->member);
  return best != nullptr;
}

const GroupTable::Waiter* Formation::waiter_of(const Candidate& candidate) const {
  const auto found = std::ranges::find_if(group_->waiters, [&](const GroupTable::Waiter& waiter) {
    return waiter.from == candidate.member && waiter.request.generation == call_.generation &&
           groups_->is_waiting(waiter);
  });
  return found != group_->waiters.end() ? &*found : nullptr;
}

/// A founder with another list may take this task for its coordinator, and would wait for ever.
void Formation::refuse_other_lists(const Candidate& coordinator) {
  for (GroupTable::Waiter& waiter : group_->waiters) {
    const std::uint64_t list = waiter.request.list;
    const std::optional<Contact> caller = membership_->contact_of(waiter.from);
    if (list == 0 || call_.list == 0 || list == call_.list || !caller || caller->task == coordinator.contact.task)
      continue;
    waiter.refuse(Error(Code::invalid_argument, fmt::format("it gives group '{}' other members", request_.name),
                        membership_->own_task().str()));
  }
}

/// If a founder has failed or gives another list or order, throws that, and refuses the other founders with it too.
void Formation::check_founders() {
  for (const CandidatePtr& candidate : candidates_) {
    if (is_self(*candidate)) continue;
    const std::uint64_t list = candidate->failure ? 0 : waiter_of(*candidate)->request.list;
    const bool other_order = list == call_.list && waiter_of(*candidate)->request.tree != call_.tree;
    if (!candidate->failure && (list == 0 || list == call_.list) && !other_order) continue;
    const std::string differs =
        fmt::format("it gives group '{}' {} than {} does", request_.name,
                    other_order ? "another order" : "other members", membership_->own_task().str());
    const Error error =
        candidate->failure.value_or(Error(Code::invalid_argument, differs, candidate->contact.task.str()));
    // Callers of `regroup` take whoever is there, so they go on waiting for this task to regroup or to leave.
    for (GroupTable::Waiter& waiter : group_->waiters) {
      if (waiter.request.list != 0) waiter.refuse(error);
    }
    throw Error(error);
  }
}

/// The live candidates and, for a regroup, the tasks that wait to join. Nothing if they are fewer than `min_size`.
std::optional<GroupView> Formation::draft_view() {
  GroupView view{.generation = call_.generation, .tree = call_.tree};
  std::map<DeviceName, Site> sites{{membership_->own_task(), call_.site}};
  std::uint32_t min_size = request_.min_size;
  const auto add = [&](const GroupTable::Waiter& waiter) {
    const Contact contact = *membership_->contact_of(waiter.from);
    if (!sites.emplace(contact.task, waiter.request.site).second) return;
    view.members.push_back(contact);
    // A joiner is ahead if it alone has heard of a view whose coordinator then died.
    view.generation = std::max(view.generation, waiter.request.generation);
    min_size = std::max(min_size, waiter.request.min_size);
  };
  view.members.push_back(*membership_->contact_of(membership_->self()));
  for (const CandidatePtr& candidate : candidates_) {
    if (!is_self(*candidate) && !candidate->failure) add(*waiter_of(*candidate));
  }
  if (call_.list == 0) {
    for (const GroupTable::Waiter& waiter : group_->waiters) {
      if (waiter.request.generation >= call_.generation && groups_->is_waiting(waiter)) add(waiter);
    }
    if (view.members.size() < min_size) {
      lacking_ = fmt::format("{} more to join its {} (min_size)", min_size - view.members.size(), view.members.size());
      return std::nullopt;
    }
  }
  std::ranges::sort(view.members, {}, &Contact::task);
  for (const auto& [task, site] : sites) view.sites.push_back(site);
  view.id = random_.identifier() | named_group_bit;
  return view;
}

Error Formation::cancellation() const {
  const std::string whom = awaited_.empty() ? lacking_ : list_names(awaited_);
  return cancelled_while(fmt::format("group '{}' was waiting for {}", request_.name, whom),
                         awaited_.empty() ? "" : awaited_.front().str(), request_.exact ? "group" : "regroup");
}

}  // namespace coterie::detail
