#include "collective/group_table.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "base/on_exit.hpp"

namespace coterie::detail {
namespace {

bool includes(const GroupView& view, const Contact& process) {
  const auto found = std::ranges::lower_bound(view.members, process.task, {}, &Contact::task);
  return found != view.members.end() && found->task == process.task && found->incarnation == process.incarnation;
}

Error was_updated(const std::string& name, const DeviceName& task) {
  return {Code::aborted,
          fmt::format("group '{}' is from before an update of the cluster: get it again from Call::group, in ops that "
                      "are all issued between the same two updates",
                      name),
          task.str()};
}

}  // namespace

std::shared_ptr<GroupTable::Entry> GroupTable::entry(const Key& key) {
  constexpr std::size_t longest_name = 1024;
  membership_->check_open();
  if (key.first < oldest_updates_) throw was_updated(key.second, membership_->own_task());
  if (key.second.size() > longest_name) {
    throw Error(Code::invalid_argument,
                fmt::format("a group's name has {} bytes, and the limit is {}", key.second.size(), longest_name));
  }
  if (entries_.size() == most_groups && !entries_.contains(key)) {
    throw Error(Code::resource_exhausted, fmt::format("a session has at most {} groups", most_groups));
  }
  std::shared_ptr<Entry>& group = entries_[key];
  if (!group) group = std::make_shared<Entry>(Entry{key});
  return group;
}

bool GroupTable::includes_self(const GroupView& view) const {
  return includes(view, *membership_->contact_of(membership_->self()));
}

void GroupTable::begin_forming(Entry& group) {
  group.forming = true;
  group.before_forming = membership_->view();
  group.expiry.reset();
  if (!std::exchange(group.expecting, true)) engines_.expect_group();
}

void GroupTable::end_forming(const std::shared_ptr<Entry>& group, bool succeeded) {
  group->forming = false;
  group->before_forming.reset();
  group->changed.notify();
  if (succeeded) return stop_expecting(*group);
  // The others may have formed a generation with this task just as its call failed. A prompt retry must find that
  // generation whole, but without one the others must not wait for this task for ever.
  constexpr Duration time_to_retry{2.0};
  Clock& clock = strand_->clock();
  group->expiry = clock.set_alarm(strand_->executor(), later(clock.now(), time_to_retry),
                                  [table = weak_from_this(), weak = std::weak_ptr(group)] {
                                    const auto self = table.lock();
                                    const auto expired = weak.lock();
                                    if (!self || !expired || expired->forming) return;
                                    self->stop_expecting(*expired);
                                    self->erase_if_unused(expired);
                                  });
}

void GroupTable::stop_expecting(Entry& group) {
  if (std::exchange(group.expecting, false)) engines_.stop_expecting_group();
}

void GroupTable::adopt(Entry& group, GroupView view, MemberId told_by) {
  const std::string& name = group.key.second;
  if (const GroupEngine* other = engines_.find(view.id); other != nullptr && other != group.engine.get())
    throw Error(Code::data_loss, fmt::format("group '{}' was given the id of another group", name));
  if (const auto old = std::exchange(group.engine, nullptr)) {
    engines_.close_group(
        *old, Error(Code::aborted, fmt::format("group '{}' has regrouped: use the group that regroup gave", name)));
    // A process that the new view leaves out may still be in the old generation.
    const FailurePtr left = make_failure(
        Error(Code::unavailable, fmt::format("it has left group '{}' to regroup", name), membership_->own_task().str()),
        left_by_choice);
    for (const Contact& member : group.view->members) {
      if (!includes(view, member)) engines_.send_when_linked(name, member, {group.view->id, left});
    }
  }
  group.told_by = told_by;
  const GroupView& adopted = group.view.emplace(std::move(view));
  if (includes_self(adopted)) {
    const auto shared = std::make_shared<GroupShared>();
    shared->name = name;
    shared->generation = group.key.first + adopted.generation;
    shared->peer_steps = peer_steps_;
    shared->close = [table = weak_from_this(), key = group.key, id = adopted.id] {
      if (const auto self = table.lock()) self->close(key, id);
    };
    std::vector<MemberId> members;
    std::uint32_t rank = 0;
    for (const Contact& contact : adopted.members) {
      members.push_back(membership_->member_for(contact, told_by, *group.before_forming));
      if (members.back() == membership_->self()) rank = static_cast<std::uint32_t>(shared->members.size());
      shared->members.push_back(contact.task);
    }
    shared->topology = {static_cast<std::uint32_t>(members.size()), rank, adopted.sites, adopted.tree};
    group.engine = engines_.open_group(shared, adopted.id, std::move(members));
  }
  for (Waiter& waiter : group.waiters) waiter.answerable.notify();
  review(group);
}

Async<Reply> GroupTable::await_view(std::shared_ptr<GroupTable> self, MemberId from, AwaitGroupView request) {
  const std::shared_ptr<Entry> group = self->entry({request.updates, request.group});
  const auto waiter = group->waiters.insert(group->waiters.end(), Waiter{from, std::move(request), group->failure});
  const OnExit withdraw([&] {
    group->waiters.erase(waiter);
    self->review(*group);
    self->erase_if_unused(group);
  });
  self->review(*group);
  const AwaitGroupView& call = waiter->request;
  while (!group->view || group->view->generation < call.generation || group->view->id == call.closed) {
    if (waiter->refusal) throw Error(*waiter->refusal);
    if (call.previous != 0 && call.previous == self->forgotten_view(group->key))
      throw was_closed(call.group, self->membership_->own_task());
    co_await waiter->answerable.wait();
  }
  co_return *group->view;
}

void GroupTable::close(const Key& key, std::uint64_t id) {
  const auto found = entries_.find(key);
  if (found == entries_.end() || !found->second->engine || found->second->view->id != id) return;
  const std::shared_ptr<Entry> group = found->second;
  if (group->forming) throw Error(Code::failed_precondition, fmt::format("group '{}' is regrouping", key.second));
  std::exchange(group->engine, nullptr)->close();
  group->list = 0;
  stop_expecting(*group);
  forget_view(*group);
  erase_if_unused(group);
}

void GroupTable::forget_view(Entry& group) {
  constexpr std::size_t remembered = 1024;
  if (forgotten_in_order_.size() == remembered) {
    const auto& [key, oldest] = forgotten_in_order_.front();
    if (forgotten_view(key) == oldest) forgotten_.erase(key);
    forgotten_in_order_.pop_front();
  }
  const std::uint64_t id = forgotten_[group.key] = std::exchange(group.view, std::nullopt)->id;
  forgotten_in_order_.emplace_back(group.key, id);
  for (Waiter& waiter : group.waiters) waiter.answerable.notify();
}

std::uint64_t GroupTable::forgotten_view(const Key& key) const {
  const auto found = forgotten_.find(key);
  return found != forgotten_.end() ? found->second : 0;
}

void GroupTable::erase_if_unused(const std::shared_ptr<Entry>& group) {
  // A `Formation` or a call that is being served holds a third reference.
  const bool unused = group.use_count() <= 2 && !group->view && !group->failure && !group->expecting;
  if (const auto found = entries_.find(group->key); unused && found != entries_.end() && found->second == group)
    entries_.erase(found);
}

/// Tells the engine whether a task is waiting to join, and wakes the formation.
void GroupTable::review(Entry& group) {
  group.changed.notify();
  if (!group.engine) return;
  bool joiners = false;
  for (const Waiter& waiter : group.waiters) {
    if (waiter.request.generation <= group.view->generation || !is_waiting(waiter)) continue;
    const std::optional<Contact> caller = membership_->contact_of(waiter.from);
    const bool from_other_view = waiter.request.previous != group.view->id;
    if (caller && !includes(*group.view, *caller)) {
      // Rank 0 coordinates the next regroup, so only rank 0 flags a waiting joiner. Any rank flags a joiner whose
      // `previous` is another view.
      joiners = joiners || group.engine->shared()->topology.rank == 0 || from_other_view;
    } else if (caller && from_other_view && waiter.request.generation == group.view->generation + 1) {
      // A partition has made two views of one generation, and this one counts on a task that took the other.
      group.engine->collapse(
          make_failure(Error(Code::unavailable, "it is in another part of the group", caller->task.str())));
    }
  }
  group.engine->set_joiners(joiners);
}

void GroupTable::on_membership_change() {
  for (const auto& [key, group] : entries_) review(*group);
}

void GroupTable::give_up(Entry& group, const Error& error) {
  group.failure = error;
  group.engine.reset();
  for (Waiter& waiter : group.waiters) waiter.refuse(error);
  group.changed.close(error);
}

void GroupTable::retire_before(std::uint64_t updates) {
  oldest_updates_ = updates;
  while (!entries_.empty() && entries_.begin()->first.first < updates) {
    const std::shared_ptr<Entry> group = entries_.extract(entries_.begin()).mapped();
    const Error reason = was_updated(group->key.second, membership_->own_task());
    if (group->engine) {
      group->engine->leave(make_failure(reason));
      engines_.close_group(*group->engine, reason);
    }
    stop_expecting(*group);
    give_up(*group, reason);
  }
}

void GroupTable::end(const Error& reason) {
  for (const auto& [key, group] : std::exchange(entries_, {})) {
    give_up(*group, reason);
    group->expecting = false;
    group->expiry.reset();
  }
}

}  // namespace coterie::detail
