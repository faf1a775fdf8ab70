#include "session/step_leader.hpp"

#include <algorithm>
#include <set>

#include "base/on_exit.hpp"

namespace coterie::detail {

bool StepLeader::Refresh::complete() const {
  return std::ranges::all_of(ids, [](const auto& entry) { return entry.second.has_value(); });
}

Async<Reply> StepLeader::serve(MemberId from, GetStepIds request) {
  GetStepIds::Reply reply;
  if (!request.draw) {
    for (const std::uint64_t key : request.keys) reply.ids.push_back(ids_->get(key));
    co_return reply;
  }
  const auto refresh = refreshes_.insert(refreshes_.end(), Refresh{from});
  const OnExit withdraw([&] {
    refreshes_.erase(refresh);
    membership_->changed().notify();
  });
  for (const std::uint64_t key : request.keys) refresh->ids.try_emplace(key);
  membership_->changed().notify();

  if (from == membership_->self()) co_await draw_for(&*refresh);
  while (!refresh->complete()) co_await refresh->drawn.wait();
  for (const std::uint64_t key : request.keys) reply.ids.push_back(*refresh->ids[key]);
  co_return reply;
}

/// The leader is never lost, so no key can be drawn without it. Its own call therefore draws for everyone.
Async<> StepLeader::draw_for(Refresh* own) {
  for (;;) {
    // Each time, since a task that has been taken back meanwhile has no link by which its loss would show.
    for (const DeviceName& task : tasks_) membership_->watch(membership_->member_of(task));
    for (const auto& [key, drawn] : own->ids) {
      if (drawn || !missing({key}).empty()) continue;
      const std::map<MemberId, Refresh*> asking = askers(key);
      if (asking.at(own->from) != own) continue;  // an earlier call of the leader's comes first
      const StepId id = random_.identifier() % step_id_count;
      for (const auto& [member, refresh] : asking) {
        refresh->ids[key] = id;
        refresh->drawn.notify();
      }
      membership_->changed().notify();
    }
    if (own->complete()) break;
    co_await membership_->changed().wait();
  }
  // Before any other task hears of the new ids, so that one that catches up straight after does not get the old ones.
  for (const auto& [key, id] : own->ids) ids_->set(key, *id);
}

std::map<MemberId, StepLeader::Refresh*> StepLeader::askers(std::uint64_t key) {
  std::map<MemberId, Refresh*> found;
  for (Refresh& refresh : refreshes_) {
    const auto id = refresh.ids.find(key);
    if (id != refresh.ids.end() && !id->second) found.try_emplace(refresh.from, &refresh);
  }
  return found;
}

std::vector<DeviceName> StepLeader::missing(const std::vector<std::uint64_t>& keys) {
  std::set<DeviceName> late;
  for (const std::uint64_t key : keys) {
    const std::map<MemberId, Refresh*> asked = askers(key);
    for (const DeviceName& task : tasks_) {
      const MemberId member = membership_->member_of(task);
      if (!asked.contains(member) && !membership_->failure_of(member)) late.insert(task);
    }
  }
  return {late.begin(), late.end()};
}

}  // namespace coterie::detail
