#include <coterie/cluster/view.hpp>

#include <algorithm>
#include <limits>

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

}  // namespace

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
  const int index = pattern.index().value_or(0);
  const int devices = member.devices != 0 ? member.devices : std::numeric_limits<std::uint16_t>::max();
  if (pattern.type().value_or("CPU") != "CPU" || index >= devices) {
    throw Error(Code::not_found, fmt::format("no device matches '{}'; {} has only CPU devices, numbered below {}",
                                             pattern.str(), member.task.str(), devices));
  }
  return {member.id, static_cast<std::uint16_t>(index)};
}

DeviceName View::name_of(Place place) const {
  const Member* member = find(place.member);
  return member != nullptr ? member->task.with_device("CPU", place.device) : DeviceName();
}

}  // namespace coterie::detail
