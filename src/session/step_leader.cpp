#include "session/step_leader.hpp"

#include <algorithm>
#include <set>

namespace coterie::detail {

void StepLeader::on_call(MemberId from, GetStepIds request, Promise<Reply> answer) {
  if (!request.draw) {
    GetStepIds::Reply reply;
    for (const std::uint64_t key : request.keys) reply.ids.push_back(ids_->get(key));
    answer.set(std::move(reply));
    return;
  }
  Ask& ask = asks_.emplace_back(Ask{from, std::move(request.keys), {}, std::move(answer)});
  for (const std::uint64_t key : ask.keys) ask.drawn.try_emplace(key);
  settle();
}

std::map<MemberId, StepLeader::Ask*> StepLeader::askers(std::uint64_t key) {
  std::map<MemberId, Ask*> found;
  for (Ask& ask : asks_) {
    const auto drawn = ask.drawn.find(key);
    if (drawn != ask.drawn.end() && !drawn->second && ask.answer.wanted()) found.try_emplace(ask.from, &ask);
  }
  return found;
}

std::vector<DeviceName> StepLeader::missing(const std::vector<std::uint64_t>& keys) {
  std::set<DeviceName> late;
  for (const std::uint64_t key : keys) {
    const std::map<MemberId, Ask*> asked = askers(key);
    for (const DeviceName& task : tasks_) {
      const MemberId member = mesh_.member_of(task);
      if (!asked.contains(member) && !mesh_.failure_of(member)) late.insert(task);
    }
  }
  return {late.begin(), late.end()};
}

void StepLeader::settle() {
  std::erase_if(asks_, [](const Ask& ask) { return !ask.answer.wanted(); });
  if (asks_.empty()) return;
  // Each time, since a task that is taken back meanwhile has no link by which its loss would show.
  for (const DeviceName& task : tasks_) mesh_.watch(mesh_.member_of(task));
  // The leader is never lost, so only the keys of its own asks can be complete.
  for (const Ask& own : asks_) {
    if (own.from != mesh_.self()) continue;
    for (const auto& [key, drawn] : own.drawn) {
      if (drawn || !missing({key}).empty()) continue;
      const StepId id = random_.identifier() % step_id_count;
      for (const auto& [member, ask] : askers(key)) ask->drawn[key] = id;
    }
  }
  std::erase_if(asks_, [&](Ask& ask) {
    GetStepIds::Reply reply;
    for (const std::uint64_t key : ask.keys) {
      if (!ask.drawn[key]) return false;
      reply.ids.push_back(*ask.drawn[key]);
    }
    // At once, so that a task that hears first and then catches up does not get the old id.
    if (ask.answer.set(std::move(reply)) && ask.from == mesh_.self()) {
      for (const auto& [key, id] : ask.drawn) ids_->set(key, *id);
    }
    return true;
  });
}

}  // namespace coterie::detail
