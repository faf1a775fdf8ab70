#include "collective/formation.hpp"

#include <coterie/base/async.hpp>

#include <algorithm>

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

}  // namespace

Async<std::shared_ptr<GroupShared>> Formation::run(std::shared_ptr<Formation> self) {
  Groups::Entry& entry = self->entry_;
  const GroupRequest& request = self->wanted_;
  if (request.exact && entry.engine) {
    if (entry.list == 0 || entry.list == digest_of(request.founders)) co_return entry.engine->shared();
    throw Error(Code::invalid_argument, fmt::format("group '{}' was founded with other members", request.name));
  }
  if (std::exchange(entry.forming, true)) {
    throw Error(Code::failed_precondition,
                fmt::format("another call on this task is forming group '{}'", request.name));
  }
  entry.expecting = true;
  if (request.exact) entry.list = digest_of(request.founders);
  if (entry.engine) {
    const std::string task = self->mesh_->contact_of(self->mesh_->self())->task.str();
    entry.engine->leave(Error(Code::unavailable, fmt::format("it has left group '{}' to regroup", request.name), task));
  }

  std::optional<Error> error;
  try {
    co_await agree(self);
  } catch (const std::exception&) {
    error = to_error(std::current_exception());
  }
  self->asking_.reset();
  entry.forming = false;
  if (error) throw error->code() == Code::cancelled ? self->cancellation() : *error;
  entry.expecting = false;
  self->groups_->abort_unknown_groups();
  co_return entry.engine->shared();
}

Async<> Formation::agree(std::shared_ptr<Formation> self) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  Groups::Entry& entry = self->entry_;
  for (bool founding = !entry.view;;) {
    if (const std::optional<Error> stopped = self->mesh_->failure_of(self->mesh_->self())) throw Error(*stopped);
    const std::uint64_t before = entry.view ? entry.view->id : 0;
    self->begin_round(executor, founding);
    while (!self->take_answer() && (self->joining_ || !self->follow_or_coordinate())) {
      const Future<> changed;
      entry.changed = changed.promise();
      co_await changed.get();
      if (const std::optional<Error> stopped = self->mesh_->failure_of(self->mesh_->self())) throw Error(*stopped);
    }
    // A round that brought no lineup has found every member dead.
    founding = entry.view->id == before;
    if (!founding && entry.engine) co_return;
  }
}

void Formation::begin_round(const asio::any_io_executor& executor, bool founding) {
  asking_ = std::make_unique<Scope>(executor);

  joining_ = !founding && !entry_.engine;
  request_ = {.group = wanted_.name,
              .generation = entry_.view ? entry_.view->generation + 1 : 0,
              .previous = entry_.view ? entry_.view->id : 0,
              .min_size = wanted_.min_size,
              .list = founding && wanted_.exact ? entry_.list : 0};
  candidates_.clear();
  if (founding) {
    for (const DeviceName& task : wanted_.founders)
      candidates_.push_back(std::make_shared<Candidate>(Candidate{{task}}));
    asking_->spawn(widen_search(shared_from_this()));
  } else {
    for (const Contact& member : entry_.view->members)
      candidates_.push_back(std::make_shared<Candidate>(Candidate{member}));
  }
  if (!joining_) return;
  for (const auto& candidate : candidates_) start_asking(candidate);
}

bool Formation::is_self(const Candidate& candidate) const {
  return !joining_ && candidate.contact.task == mesh_->contact_of(mesh_->self())->task;
}

void Formation::start_asking(const std::shared_ptr<Candidate>& candidate) {
  if (!is_self(*candidate) && !std::exchange(candidate->asked, true))
    asking_->spawn(ask(shared_from_this(), candidate, request_));
}

/// A founder cannot tell a task that has yet to start from one that is gone, beside which the group may be running.
Async<> Formation::widen_search(std::shared_ptr<Formation> self) {
  const std::vector<std::shared_ptr<Candidate>> candidates = self->candidates_;
  const auto is_live = [](const auto& candidate) { return candidate->member != 0 && !candidate->failure; };
  const auto own = std::ranges::find_if(candidates, [&](const auto& candidate) { return self->is_self(*candidate); });
  for (std::size_t width = 2; width < 2 * candidates.size();) {
    co_await sleep(Duration(0.1));
    if (candidates != self->candidates_) co_return;
    if (std::any_of(candidates.begin(), own, is_live)) continue;
    for (std::size_t i = 0; i < std::min(width, candidates.size()); ++i) self->start_asking(candidates[i]);
    width *= 2;
  }
}

Async<GroupView> Formation::ask_once(std::shared_ptr<Formation> self, std::shared_ptr<Candidate> candidate,
                                     AwaitGroupView request) {
  Mesh& mesh = *self->mesh_;
  const Contact& wanted = candidate->contact;
  const auto restarted = [&] { return Error(Code::unavailable, "the task has restarted", wanted.task.str()); };
  // Only to learn where it listens: a member that is lost must stay lost unless it answers.
  if (wanted.incarnation != 0) {
    const bool possible = co_await Mesh::introduce(self->mesh_, wanted, self->entry_.told_by);
    if (!possible) throw restarted();
  }
  const MemberId member = co_await Mesh::reach(self->mesh_, wanted.task, true);
  if (wanted.incarnation != 0 && mesh.contact_of(member)->incarnation != wanted.incarnation) throw restarted();
  candidate->member = member;
  candidate->failure.reset();
  self->entry_.changed.set();
  co_return co_await mesh.call(member, std::move(request));
}

Async<> Formation::ask(std::shared_ptr<Formation> self, std::shared_ptr<Candidate> candidate, AwaitGroupView request) {
  for (;;) {
    candidate->member = 0;
    Result<GroupView> answer = co_await attempt(ask_once(self, candidate, request));
    self->entry_.changed.set();
    if (answer) {
      candidate->answer = std::move(*answer);
      co_return;
    }
    // A link that breaks proves nothing yet, and a task that cannot be reached now may be later.
    const bool link_broke = candidate->member != 0 && self->mesh_->failure_of(candidate->member);
    if (!link_broke) candidate->failure = answer.error();
    if (!link_broke && candidate->member != 0) co_return;
    candidate->member = 0;
    co_await sleep(Duration(link_broke ? 0.001 : 1.0));
  }
}

bool Formation::take_answer() {
  awaited_.clear();
  const Candidate* best = nullptr;
  const auto worth = [&](const Candidate& candidate) {
    return std::pair(!mesh_->failure_of(candidate.member), candidate.answer->generation);
  };
  for (const auto& candidate : candidates_) {
    if (candidate->answer && (best == nullptr || worth(*candidate) > worth(*best))) best = candidate.get();
  }
  if (joining_ && (best == nullptr || groups_->includes_self(*best->answer))) {
    for (const auto& candidate : candidates_) {
      const DeviceName& task = candidate->contact.task;
      const bool counts = best == nullptr || std::ranges::count(best->answer->members, task, &Contact::task) != 0;
      if (counts && !candidate->answer && !candidate->failure) awaited_.push_back(task);
    }
    if (!awaited_.empty()) return false;
    if (best == nullptr) return true;
  }
  if (best != nullptr) groups_->adopt(wanted_.name, *best->answer, best->member);
  return best != nullptr;
}

const Groups::Waiter* Formation::waiter_of(const Candidate& candidate) const {
  const auto found = std::ranges::find_if(entry_.waiters, [&](const Groups::Waiter& waiter) {
    return waiter.from == candidate.member && waiter.request.generation == request_.generation &&
           waiter.answer.wanted();
  });
  return found != entry_.waiters.end() ? &*found : nullptr;
}

void Formation::refuse_all(const Error& error) {
  // Those who take whoever is there go on waiting, for this task to regroup or to leave.
  for (const Groups::Waiter& waiter : entry_.waiters) {
    if (waiter.request.list != 0) waiter.answer.fail(error);
  }
  throw Error(error);
}

bool Formation::follow_or_coordinate() {
  for (const auto& candidate : candidates_) {
    if (is_self(*candidate)) break;
    start_asking(candidate);
    // One that was reached, and still failed, has refused.
    if (candidate->failure && candidate->member != 0) throw Error(*candidate->failure);
    if (candidate->failure) continue;
    awaited_ = {candidate->contact.task};
    for (const Groups::Waiter& waiter : entry_.waiters) {
      const std::uint64_t list = waiter.request.list;
      if (list == 0 || request_.list == 0 || list == request_.list || waiter.from == candidate->member) continue;
      if (mesh_->contact_of(waiter.from) == nullptr || mesh_->contact_of(waiter.from)->task == candidate->contact.task)
        continue;
      waiter.answer.fail(Error(Code::invalid_argument, fmt::format("it gives group '{}' other members", wanted_.name),
                               mesh_->contact_of(mesh_->self())->task.str()));
    }
    return false;
  }
  return coordinate();
}

bool Formation::coordinate() {
  GroupView view{.generation = request_.generation};
  std::optional<Error> obstacle;
  std::uint32_t min_size = wanted_.min_size;
  for (const auto& candidate : candidates_) {
    start_asking(candidate);
    const Groups::Waiter* waiter = waiter_of(*candidate);
    if (is_self(*candidate)) {
      view.members.push_back(*mesh_->contact_of(mesh_->self()));
    } else if (candidate->failure) {
      if (!obstacle) obstacle = candidate->failure;
    } else if (waiter == nullptr) {
      awaited_.push_back(candidate->contact.task);
    } else {
      view.members.push_back(*mesh_->contact_of(waiter->from));
      min_size = std::max(min_size, waiter->request.min_size);
      if (obstacle || waiter->request.list == 0 || waiter->request.list == request_.list) continue;
      obstacle = Error(Code::invalid_argument,
                       fmt::format("it gives group '{}' other members than {} does", wanted_.name,
                                   mesh_->contact_of(mesh_->self())->task.str()),
                       candidate->contact.task.str());
    }
  }
  if (!awaited_.empty()) return false;
  if (request_.list != 0 && obstacle) refuse_all(*obstacle);

  for (const Groups::Waiter& waiter : entry_.waiters) {
    if (request_.list != 0 || waiter.request.generation < request_.generation || !waiter.answer.wanted()) continue;
    const Contact& joiner = *mesh_->contact_of(waiter.from);
    if (std::ranges::count(view.members, joiner.task, &Contact::task) != 0) continue;
    view.members.push_back(joiner);
    // It is ahead if it alone has heard of a lineup whose coordinator then died.
    view.generation = std::max(view.generation, waiter.request.generation);
    min_size = std::max(min_size, waiter.request.min_size);
  }
  if (view.members.size() < min_size && request_.list == 0) {
    lacking_ = fmt::format("{} more to join its {} (min_size)", min_size - view.members.size(), view.members.size());
    return false;
  }
  std::ranges::sort(view.members, {}, &Contact::task);
  view.id = random_.identifier();
  groups_->adopt(wanted_.name, std::move(view), mesh_->self());
  return true;
}

Error Formation::cancellation() const {
  const std::string whom = awaited_.empty() ? lacking_ : list_names(awaited_);
  return cancelled_while(fmt::format("group '{}' was waiting for {}", wanted_.name, whom),
                         awaited_.empty() ? "" : awaited_.front().str(), wanted_.exact ? "group" : "regroup");
}

}  // namespace coterie::detail
