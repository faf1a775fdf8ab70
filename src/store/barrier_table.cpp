#include "store/barrier_table.hpp"

#include <algorithm>

#include "base/refuse.hpp"
#include "base/text.hpp"

namespace coterie::detail {
namespace {

Error lacks(const std::string& barrier, const Error& loss) {
  return {Code::unavailable, fmt::format("barrier {} lacks this task: {}", quote(barrier), loss.message()),
          loss.task()};
}

std::string names_of(const std::map<MemberId, DeviceName>& tasks) {
  std::vector<DeviceName> names;
  names.reserve(tasks.size());
  for (const auto& [member, task] : tasks) names.push_back(task);
  return list_names(names);
}

}  // namespace

BarrierTable::Tasks BarrierTable::resolve(const std::string& name, const std::vector<DeviceName>& patterns) const {
  const ViewPtr view = membership_.view();
  std::map<DeviceName, const View::Member*> by_name;
  for (const View::Member& member : view->members) by_name.emplace(member.task, &member);

  Tasks tasks;
  const auto add = [&](const View::Member& member) {
    if (member.lost) throw lacks(name, *member.lost);
    tasks.emplace(member.id, member.task);
  };
  for (const DeviceName& given : patterns.empty() ? std::vector<DeviceName>(1) : patterns) {
    const DeviceName pattern = given.task_name();
    if (const auto exact = by_name.find(pattern); exact != by_name.end()) {
      add(*exact->second);
      continue;
    }
    bool matched = false;
    for (const View::Member& member : view->members) {
      if (!pattern.matches(member.task) || (in_context_ && member.id == client_member && !pattern.job())) continue;
      add(member);
      matched = true;
    }
    if (!matched) refuse<Code::not_found>("barrier {}: no task matches '{}'", quote(name), given.str());
  }
  return tasks;
}

Future<> BarrierTable::arrive(MemberId from, const StoreCall& call) {
  constexpr std::size_t most_barriers = 65'536;
  constexpr std::size_t most_waits_of_a_task = 1024;
  const auto known = barriers_.find(call.key);
  const bool is_first = known == barriers_.end();
  if (is_first && barriers_.size() == most_barriers)
    refuse<Code::resource_exhausted>("tasks wait at {} barriers, which is the limit", most_barriers);
  Tasks given = is_first || known->second.patterns != call.tasks ? resolve(call.key, call.tasks) : Tasks();
  const Tasks& tasks = is_first ? given : known->second.tasks;
  if (!given.empty() && given != tasks)
    refuse("barrier {} is for {}, but others wait at it for {}", quote(call.key), names_of(given), names_of(tasks));
  if (!tasks.contains(from))
    refuse("barrier {} is for {}, which leaves this task out", quote(call.key), names_of(tasks));

  if (!is_first && known->second.waits.contains(from) && known->second.waits.at(from).size() == most_waits_of_a_task)
    refuse<Code::resource_exhausted>("this task waits at barrier {} {} times at once", quote(call.key),
                                     most_waits_of_a_task);

  // The patterns are kept only to spare later callers `resolve`, so a list that repeats itself is not.
  const bool is_plain = call.tasks.size() <= given.size();
  Barrier& barrier = is_first
                         ? barriers_[call.key] = {is_plain ? std::optional(call.tasks) : std::nullopt, std::move(given)}
                         : known->second;
  if (is_first) {
    for (const auto& [member, task] : barrier.tasks) membership_.watch(member);
  }
  const Future<> passed;
  barrier.waits[from].insert_or_assign(call.number, passed.promise());
  if (barrier.waits.size() < barrier.tasks.size()) return passed;
  for (const auto& [member, waits] : barrier.waits) {
    for (const auto& [number, wait] : waits) wait.set();
  }
  barriers_.erase(call.key);
  return passed;
}

std::vector<std::string> BarrierTable::leave(MemberId from, const StoreCall& call) {
  const auto found = barriers_.find(call.key);
  if (found == barriers_.end()) return {};
  Barrier& barrier = found->second;
  const auto own = barrier.waits.find(from);
  if (own == barrier.waits.end() || !own->second.contains(call.number)) return {};

  std::vector<std::string> never_came;
  std::vector<std::string> left;
  for (const auto& [member, task] : barrier.tasks) {
    if (!barrier.waits.contains(member)) (barrier.left.contains(member) ? left : never_came).push_back(task.str());
  }
  own->second.extract(call.number).mapped().fail(Error(Code::cancelled, "the task has left the barrier"));
  if (own->second.empty()) barrier.waits.erase(own);
  barrier.left.insert(from);
  if (barrier.waits.empty()) barriers_.erase(found);
  return never_came.empty() ? left : never_came;
}

void BarrierTable::fail(const Barrier& barrier, const Error& error) {
  for (const auto& [member, waits] : barrier.waits) {
    for (const auto& [number, wait] : waits) wait.fail(error);
  }
}

void BarrierTable::on_gone(MemberId member) {
  std::erase_if(barriers_, [&](const auto& entry) {
    const auto& [name, barrier] = entry;
    const auto task = barrier.tasks.find(member);
    if (task == barrier.tasks.end()) return false;
    const FailurePtr failure = membership_.failure_of(member);
    const Error loss = failure ? failure->error : Error(Code::unavailable, "it has left the cluster");
    fail(barrier, blame(lacks(name, loss), task->second.str()));
    return true;
  });
}

void BarrierTable::close(const Error& reason) {
  for (const auto& [name, barrier] : std::exchange(barriers_, {})) fail(barrier, reason);
}

}  // namespace coterie::detail
