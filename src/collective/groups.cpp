#include "collective/groups.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "kernel/combine.hpp"

namespace coterie::detail {
namespace {

constexpr std::size_t remembered_views = 1024;

bool has_seat(const GroupView& view, const Contact& contact) {
  const auto found = std::ranges::lower_bound(view.members, contact.task, {}, &Contact::task);
  return found != view.members.end() && found->task == contact.task && found->incarnation == contact.incarnation;
}

}  // namespace

Groups::Entry& Groups::entry(const std::string& name) {
  constexpr std::size_t longest_name = 1024;
  constexpr std::size_t most_groups = 65'536;
  if (name.size() > longest_name) {
    throw Error(Code::invalid_argument,
                fmt::format("a group's name has {} bytes, and the limit is {}", name.size(), longest_name));
  }
  if (entries_.size() == most_groups && !entries_.contains(name)) {
    throw Error(Code::resource_exhausted, fmt::format("a session has at most {} groups", most_groups));
  }
  return entries_[name];
}

bool Groups::includes_self(const GroupView& view) const { return has_seat(view, *mesh_->contact_of(mesh_->self())); }

void Groups::retire(std::uint64_t id) {
  engines_.erase(id);
  if (retired_.size() == remembered_views) retired_.pop_front();
  retired_.push_back(id);
}

void Groups::adopt(const std::string& name, GroupView view, MemberId told_by) {
  Entry& group = entry(name);
  if (const auto old = std::exchange(group.engine, nullptr)) {
    old->end(Error(Code::aborted, fmt::format("group '{}' has regrouped: use the group that regroup gave", name)));
    retire(group.view->id);
    const Error left(Code::unavailable, fmt::format("it has left group '{}' to regroup", name),
                     mesh_->contact_of(mesh_->self())->task.str());
    for (const Contact& member : group.view->members) {
      if (has_seat(view, member)) continue;
      group.unsent_aborts[member.task] = {member.incarnation, CollectiveAbort{group.view->id, make_failure(left)}};
    }
  }
  group.told_by = told_by;
  const GroupView& adopted = group.view.emplace(std::move(view));
  if (includes_self(adopted)) {
    const auto shared = std::make_shared<GroupShared>();
    shared->name = name;
    shared->generation = adopted.generation;
    shared->strand = strand_;
    std::vector<MemberId> members;
    for (const Contact& contact : adopted.members) {
      members.push_back(mesh_->meet(contact, told_by));
      if (members.back() == mesh_->self()) shared->rank = static_cast<std::uint32_t>(shared->tasks.size());
      shared->tasks.push_back(contact.task);
    }
    shared->engine = group.engine =
        std::make_shared<GroupEngine>(shared, adopted.id, members, allocator_, combine, owner_);
    engines_[adopted.id] = group.engine.get();
    std::erase_if(unknown_senders_, [&](const auto& stray) { return stray.first == adopted.id; });
    group.engine->watch_neighbours();
    if (const auto early = early_.extract(adopted.id)) {
      for (auto& [from, message] : early.mapped()) on_message(from, std::move(message));
    }
    if (const auto halt = std::ranges::find(early_aborts_, adopted.id, &CollectiveAbort::group);
        halt != early_aborts_.end()) {
      group.engine->leave(halt->failure->error);
    }
    for (std::size_t rank = 0; rank < members.size(); ++rank) {
      if (const std::optional<Error> gone = mesh_->failure_of(members[rank])) {
        group.engine->collapse(blame(*gone, shared->tasks[rank].str()));
      }
    }
  }
  owner_.turn_soon();
  review(group);
}

/// Answers the waiters that can be, and notes whether any of the rest wants to join.
void Groups::review(Entry& entry) {
  bool joiners = false;
  std::erase_if(entry.waiters, [&](const Waiter& waiter) {
    if (entry.view && entry.view->generation >= waiter.request.generation) waiter.answer.set(*entry.view);
    const Contact* caller = mesh_->contact_of(waiter.from);
    if (caller == nullptr || !waiter.answer.wanted()) return true;
    if (!entry.engine || waiter.request.generation != entry.view->generation + 1) return false;
    if (!has_seat(*entry.view, *caller)) {
      // The first member would take it in, so only that one counts it, unless it knows another lineup's members.
      joiners = joiners || entry.engine->shared()->rank == 0 || waiter.request.previous != entry.view->id;
    } else if (waiter.request.previous != entry.view->id) {
      // A partition has made two lineups of one generation, and this one counts on a task that took the other.
      entry.engine->collapse(Error(Code::unavailable, "it is in another part of the group", caller->task.str()));
    }
    return false;
  });
  if (entry.engine) entry.engine->set_joiners(joiners);
  entry.changed.set();
}

void Groups::on_call(MemberId from, AwaitGroupView request, Promise<Reply> answer) {
  Entry& group = entry(request.group);
  group.waiters.push_back({from, std::move(request), std::move(answer)});
  review(group);
}

void Groups::on_change() {
  for (auto& [name, group] : entries_) review(group);
}

void Groups::on_message(MemberId from, DataMessage&& message) {
  auto* piece = std::get_if<Piece>(&message);
  const std::uint64_t id = piece != nullptr ? piece->group : std::get<CollectiveAbort>(message).group;
  const auto found = engines_.find(id);
  if (found == engines_.end()) {
    if (std::ranges::count(retired_, id) != 0) return;
    keep_early(id, from, std::move(message));
    unknown_senders_.emplace(id, from);
    abort_unknown_groups();
  } else if (piece != nullptr) {
    found->second->on_piece(from, std::move(*piece));
  } else {
    found->second->on_abort(from, std::get<CollectiveAbort>(message));
  }
}

/// A generation that is halted before it opens here runs nothing here, and may be skipped: only the cause is kept.
void Groups::keep_early(std::uint64_t id, MemberId from, DataMessage&& message) {
  if (std::ranges::count(early_aborts_, id, &CollectiveAbort::group) != 0) return;
  const auto* halt = std::get_if<CollectiveAbort>(&message);
  if (halt == nullptr || halt->first.step != 0) {
    early_[id].emplace_back(from, std::move(message));
    return;
  }
  early_.erase(id);
  if (early_aborts_.size() == remembered_views) early_aborts_.pop_front();
  early_aborts_.push_back({id, halt->failure});
}

void Groups::abort_unknown_groups() {
  if (std::ranges::any_of(entries_, [](const auto& entry) { return entry.second.expecting; })) return;
  const std::string task = mesh_->contact_of(mesh_->self())->task.str();
  for (const auto& [id, member] : std::exchange(unknown_senders_, {})) {
    const CollectiveAbort halt{id, make_failure(Error(Code::unavailable, "it is in another part of the group", task))};
    keep_early(id, member, halt);
    owner_.send(member, halt);
    owner_.turn_soon();
  }
}

Tensor Groups::place_for(MemberId from, const Piece& piece, const Payload& payload) const {
  const auto found = engines_.find(piece.group);
  return found != engines_.end() ? found->second->place_for(from, piece, payload.dtype, payload.length) : Tensor();
}

void Groups::on_lost(MemberId member, const Error& error) {
  for (const auto& [id, engine] : engines_) engine->on_lost(member, error);
  // What it sent for a lineup that is still on its way is lost with it, which that generation must learn.
  for (auto next = early_.begin(); next != early_.end();) {
    const auto& [id, messages] = *next++;
    if (std::ranges::none_of(messages, [&](const auto& message) { return message.first == member; })) continue;
    keep_early(id, member, CollectiveAbort{id, make_failure(Error(Code::unavailable, error.message(), error.task()))});
  }
}

void Groups::on_linked(MemberId member) {
  const Contact& contact = *mesh_->contact_of(member);
  for (const auto& [id, engine] : engines_) engine->on_linked(member, contact.task);
  for (auto& [name, group] : entries_) {
    const auto unsent = group.unsent_aborts.extract(contact.task);
    if (unsent && unsent.mapped().first == contact.incarnation) owner_.send(member, unsent.mapped().second);
  }
}

void Groups::end_step(StepId step) {
  for (const auto& [id, engine] : engines_) engine->end_step(step);
}

bool Groups::work() {
  bool more = false;
  for (const auto& [id, engine] : engines_) more = engine->work() || more;
  return more;
}

void Groups::end(const Error& reason) {
  engines_.clear();
  early_.clear();
  for (auto& [name, group] : entries_) {
    if (const auto engine = std::exchange(group.engine, nullptr)) engine->end(reason);
    group.waiters.clear();
    group.changed.fail(reason);
  }
}

void Groups::add_to(StatusBuilder& status_builder) const {
  for (const auto& [id, engine] : engines_) engine->add_to(status_builder);
}

void Groups::add_to(Stats& stats) const {
  for (const auto& [id, engine] : engines_) engine->add_to(stats);
  for (const auto& [id, messages] : early_) {
    for (const auto& [from, message] : messages) stats.buffered_bytes += tensor_bytes(message);
  }
}

}  // namespace coterie::detail
