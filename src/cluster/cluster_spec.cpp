#include <coterie/cluster/cluster_spec.hpp>

#include <cstdint>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/refuse.hpp"
#include "base/text.hpp"
#include "cluster/address.hpp"

namespace coterie {

void ClusterSpec::set(std::string_view job, int index, std::string_view address) {
  const DeviceName name = DeviceName::of_task(std::string(job), index);
  detail::Address parsed;
  try {
    parsed = detail::Address::parse(address);
  } catch (const Error& error) {
    throw detail::blame(error, name.str());
  }
  if (parsed.port == 0) {
    throw Error(Code::invalid_argument,
                fmt::format("address '{}' has port 0: give the port that the server reports", parsed.str()),
                name.str());
  }
  if (origin_ != 0) edited_.emplace(job, index);
  jobs_[std::string(job)][index] = parsed.str();
}

void ClusterSpec::erase(std::string_view job, int index) {
  address(job, index);  // throws if there is no such task
  if (origin_ != 0) edited_.emplace(job, index);
  const auto found = jobs_.find(job);
  found->second.erase(index);
  if (found->second.empty()) jobs_.erase(found);
}

bool ClusterSpec::contains(std::string_view job, int index) const noexcept {
  const auto found = jobs_.find(job);
  return found != jobs_.end() && found->second.contains(index);
}

std::string ClusterSpec::address(std::string_view job, int index) const {
  const auto found = jobs_.find(job);
  if (found == jobs_.end()) {
    detail::refuse<Code::not_found>("the cluster has no job {}; it has {}", detail::quote(job),
                                    empty() ? "none" : fmt::to_string(fmt::join(jobs(), ", ")));
  }
  const auto& addresses = found->second;
  if (const auto task = addresses.find(index); task != addresses.end()) return task->second;
  detail::refuse<Code::not_found>("job '{}' has no task {}; it has {}, with indices from {} to {}", job, index,
                                  addresses.size(), addresses.begin()->first, addresses.rbegin()->first);
}

std::vector<std::string> ClusterSpec::jobs() const {
  std::vector<std::string> names;
  names.reserve(jobs_.size());
  for (const auto& [job, addresses] : jobs_) names.push_back(job);
  return names;
}

std::vector<ClusterSpec::Task> ClusterSpec::tasks() const {
  std::vector<Task> all;
  for (const auto& [job, addresses] : jobs_) {
    for (const auto& [index, address] : addresses) all.push_back({job, index, address});
  }
  return all;
}

std::vector<ClusterSpec::Task> ClusterSpec::tasks(std::string_view job) const {
  std::vector<Task> some;
  if (const auto found = jobs_.find(job); found != jobs_.end()) {
    for (const auto& [index, address] : found->second) some.push_back({found->first, index, address});
  }
  return some;
}

std::size_t ClusterSpec::size() const noexcept {
  std::size_t count = 0;
  for (const auto& [job, addresses] : jobs_) count += addresses.size();
  return count;
}

void ClusterSpec::validate() const {
  std::map<std::string, Task> owners;
  for (const Task& task : tasks()) {
    const auto [owner, fresh] = owners.try_emplace(detail::Address::parse(task.address).canonical(), task);
    if (fresh) continue;
    detail::refuse("address {} is used twice: by {} and by {}", task.address, owner->second.name().str(),
                   task.name().str());
  }
}

std::string ClusterSpec::str() const {
  std::vector<std::string> parts;
  for (const auto& [job, addresses] : jobs_) {
    std::vector<std::string> entries;
    std::int64_t implied = 0;
    for (const auto& [index, address] : addresses) {
      entries.push_back(index == implied ? address : fmt::format("{}@{}", index, address));
      implied = std::int64_t{index} + 1;
    }
    parts.push_back(fmt::format("{}={}", job, fmt::join(entries, ",")));
  }
  return fmt::to_string(fmt::join(parts, ";"));
}

std::string ClusterSpec::to_json() const {
  // `set` admits no character that JSON would have to escape.
  std::vector<std::string> parts;
  for (const auto& [job, addresses] : jobs_) {
    const bool dense = std::cmp_equal(addresses.rbegin()->first, addresses.size() - 1);
    std::vector<std::string> entries;
    for (const auto& [index, address] : addresses) {
      entries.push_back(dense ? fmt::format(R"("{}")", address) : fmt::format(R"("{}":"{}")", index, address));
    }
    parts.push_back(dense ? fmt::format(R"("{}":[{}])", job, fmt::join(entries, ","))
                          : fmt::format(R"("{}":{{{}}})", job, fmt::join(entries, ",")));
  }
  return fmt::format("{{{}}}", fmt::join(parts, ","));
}

}  // namespace coterie
