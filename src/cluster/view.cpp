#include "cluster/view.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

std::string list_tasks(const std::vector<const View::Member*>& members) {
  constexpr std::size_t most = 4;
  std::string list;
  for (std::size_t i = 0; i < std::min(members.size(), most); ++i)
    list += (i == 0 ? "" : ", ") + members[i]->task.str();
  if (members.size() > most) list += fmt::format(" and {} more", members.size() - most);
  return list;
}

std::uint16_t find_device(const View::Member& member, const DeviceName& pattern) {
  const int index = pattern.index().value_or(0);
  const int cpus = member.devices != 0 ? member.devices : std::numeric_limits<std::uint16_t>::max();
  if (pattern.type().value_or("CPU") == "CPU" && index < cpus) return static_cast<std::uint16_t>(index);
  const DeviceTypes& types = member.device_types;
  int seen = 0;
  for (std::size_t i = 0; i < types.size(); ++i) {
    if (types[i] == pattern.type() && seen++ == index) return static_cast<std::uint16_t>(member.devices + i);
  }

  std::string known = fmt::format("{}CPU devices, numbered below {}", types.empty() ? "only " : "", cpus);
  for (auto type = types.begin(); type != types.end(); ++type) {
    if (std::find(types.begin(), type, *type) != type) continue;
    known += fmt::format(", and {} devices, numbered below {}", *type, std::ranges::count(types, *type));
  }
  if (member.devices == 0) known = "not been reached, so only its CPU devices can be named";
  throw Error(Code::not_found,
              fmt::format("no device matches '{}'; {} has {}", pattern.str(), member.task.str(), known));
}

}  // namespace

DeviceName name_device(const DeviceName& task, std::uint16_t cpus, const DeviceTypes& types, std::uint16_t device) {
  if (device < cpus || std::cmp_greater_equal(device - cpus, types.size())) return task.with_device("CPU", device);
  const auto type = types.begin() + (device - cpus);
  return task.with_device(*type, static_cast<int>(std::count(types.begin(), type, *type)));
}

const View::Member* View::find(MemberId id) const noexcept {
  const auto found = std::ranges::lower_bound(members, id, {}, &Member::id);
  return found != members.end() && found->id == id ? &*found : nullptr;
}

Place View::resolve(const DeviceName& pattern) const {
  const DeviceName task = pattern.task_name();
  std::vector<const Member*> matches;
  for (const Member& member : members) {
    if (task.matches(member.task)) matches.push_back(&member);
  }
  // `/task:0` means a worker's: the client answers only to its own job.
  if (matches.size() > 1 && matches.front()->id == client_member && !task.job()) matches.erase(matches.begin());

  if (matches.empty()) {
    for (const Member& member : members) matches.push_back(&member);
    throw Error(Code::not_found, fmt::format("no task matches '{}'; there are {}", pattern.str(), list_tasks(matches)));
  }
  if (matches.size() > 1) {
    throw Error(Code::invalid_argument,
                fmt::format("'{}' is ambiguous: it matches {}", pattern.str(), list_tasks(matches)));
  }

  const Member& member = *matches.front();
  return {member.id, find_device(member, pattern)};
}

ViewDelta delta_between(const View& before, const View& now) {
  ViewDelta delta{now.next_member, now.updates};
  for (const View::Member& was : before.members) {
    if (now.find(was.id) == nullptr) delta.removed.push_back(was.id);
  }
  bool in_run = false;
  for (const View::Member& member : now.members) {
    // A member's task and address never change, nor does the cause of its loss.
    const View::Member* was = before.find(member.id);
    const bool changed =
        was == nullptr || was->lost.has_value() != member.lost.has_value() || was->device_types != member.device_types;
    const bool extends_run = std::exchange(in_run, !changed && was->devices != member.devices);
    if (changed) delta.changed.push_back(member);
    if (!in_run) continue;
    if (!extends_run || delta.device_counts.back().devices != member.devices)
      delta.device_counts.push_back({member.id, member.id, member.devices});
    delta.device_counts.back().last = member.id;
  }
  return delta;
}

ViewPtr apply_delta(const View& before, const ViewDelta& delta) {
  std::map<MemberId, View::Member> members;
  for (const View::Member& member : before.members) members.emplace_hint(members.end(), member.id, member);
  for (const MemberId id : delta.removed) members.erase(id);
  for (const View::Member& member : delta.changed) members.insert_or_assign(member.id, member);
  View now{delta.next_member, {}, delta.updates};
  auto count = delta.device_counts.begin();
  for (auto& [id, member] : members) {
    while (count != delta.device_counts.end() && count->last < id) ++count;
    if (count != delta.device_counts.end() && count->first <= id) member.devices = count->devices;
    now.members.push_back(std::move(member));
  }
  return std::make_shared<const View>(std::move(now));
}

DeviceName View::name_of(Place place) const {
  const Member* member = find(place.member);
  return member != nullptr ? member->name_of(place.device) : DeviceName();
}

}  // namespace coterie::detail
