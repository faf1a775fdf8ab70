#include "base/control_group.hpp"

#include <algorithm>
#include <fstream>
#include <initializer_list>
#include <string_view>

#include "base/text.hpp"

namespace coterie::detail {
namespace {

/// The number that is word `index` of the file. Nothing for no limit, which is `max`, -1 or nearly 2^63.
std::optional<std::size_t> limit_in(const std::string& path, int index = 0) {
  std::ifstream file(path);
  std::string word;
  for (int i = 0; i <= index; ++i) file >> word;
  const std::optional<std::size_t> number = parse_digits<std::size_t>(word);
  return number && *number < (std::size_t{1} << 62U) ? number : std::nullopt;
}

/// The sum of the numbers that follow `keys`, in a file with a key at the start of each line.
std::size_t sum_in(const std::string& path, std::initializer_list<std::string_view> keys) {
  std::ifstream file(path);
  std::size_t sum = 0;
  std::size_t number = 0;
  for (std::string key, rest; file >> key >> number; std::getline(file, rest))
    sum += std::ranges::count(keys, key) != 0 ? number : 0;
  return sum;
}

}  // namespace

ControlGroup::ControlGroup(const std::string& root) {
  const std::size_t host_swap = sum_in(root + "/proc/meminfo", {"SwapTotal:"}) * 1024;
  const std::string mounts = root + "/sys/fs/cgroup/";
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    // In a container the mount often begins lower down than the path does. The walk then finds only its top.
    const std::string mount = mounts + controllers;
    for (bool at_top = false; !at_top; path.erase(std::min(path.rfind('/'), path.size()))) {
      at_top = path.find('/') == std::string::npos;
      read_cores(mount + path);
      read_memory(mount + path, host_swap);
    }
  }
}

const ControlGroup& ControlGroup::of_process() {
  static const auto* const group = new ControlGroup("");  // a static `Runtime` may need it during exit
  return *group;
}

void ControlGroup::read_cores(const std::string& folder) {
  std::optional<std::size_t> quota = limit_in(folder + "/cpu.max");
  const std::optional<std::size_t> period =
      quota ? limit_in(folder + "/cpu.max", 1) : limit_in(folder + "/cpu.cfs_period_us");
  if (!quota) quota = limit_in(folder + "/cpu.cfs_quota_us");
  if (!quota || !period || *period == 0) return;
  const double cores = static_cast<double>(*quota) / static_cast<double>(*period);
  cores_ = std::min(cores, cores_.value_or(cores));
}

void ControlGroup::read_memory(const std::string& folder, std::size_t host_swap) {
  std::optional<std::size_t> limit = limit_in(folder + "/memory.max");
  if (!limit) limit = limit_in(folder + "/memory.limit_in_bytes");
  if (!limit) return;
  *limit += std::min(host_swap, limit_in(folder + "/memory.swap.max").value_or(host_swap));
  *limit = std::min(*limit, limit_in(folder + "/memory.memsw.limit_in_bytes").value_or(*limit));
  if (memory_ && *memory_ <= *limit) return;
  memory_ = limit;
  memory_folder_ = folder;
}

std::size_t ControlGroup::memory_in_use() const {
  // The first version has the names that begin with `total_`, and a `shmem` that leaves out the groups below.
  const std::string path = memory_folder_ + "/memory.stat";
  const std::size_t first_version = sum_in(path, {"total_rss", "total_shmem"});
  return first_version != 0 ? first_version : sum_in(path, {"anon", "shmem"});
}

}  // namespace coterie::detail
