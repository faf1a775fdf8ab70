#include "command/descendants.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <map>
#include <sstream>
#include <string>
#include <system_error>

#include "base/file.hpp"
#include "base/text.hpp"

namespace coterie::detail {
namespace {

std::multimap<pid_t, Descendant> processes_by_parent() {
  namespace fs = std::filesystem;
  std::multimap<pid_t, Descendant> found;
  std::error_code error;
  // If /proc belongs to another PID namespace, its ids would name the wrong processes.
  if (fs::read_symlink("/proc/self", error) != std::to_string(getpid())) return found;
  for (fs::directory_iterator entry("/proc", error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const auto id = parse_digits<pid_t>(entry->path().filename().native());
    if (!id) continue;
    try {
      // `ID (NAME) STATE PARENT GROUP ...`, where the name may hold anything.
      const std::string line = read_small_file(entry->path() / "stat", 4096);
      std::istringstream fields(line.substr(line.rfind(')') + 1));
      Descendant process{.id = *id};
      char state = 0;
      if (fields >> state >> process.parent >> process.group) found.emplace(process.parent, process);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the process has just ended.
    }
  }
  return found;
}

}  // namespace

void adopt_orphans() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

std::vector<Descendant> descendants(std::span<const Descendant> spared) {
  std::multimap<pid_t, Descendant> processes = processes_by_parent();
  std::vector<Descendant> found;
  const auto take_children = [&](pid_t parent) {
    while (const auto child = processes.extract(parent)) {
      if (std::ranges::count(spared, child.mapped().id, &Descendant::id) == 0) found.push_back(child.mapped());
    }
  };
  take_children(getpid());
  for (std::size_t done = 0; done < found.size();) take_children(found[done++].id);
  return found;
}

void kill_descendants(std::span<const Descendant> spared) {
  // A process that one round misses, because it was only just forked, is a child of this process by the next round.
  for (bool any = true; any;) {
    std::vector<pid_t> children;
    for (const Descendant& process : descendants(spared)) {
      if (kill(process.id, SIGKILL) == 0 && process.parent == getpid()) children.push_back(process.id);
    }
    for (const pid_t child : children) waitpid(child, nullptr, 0);
    any = !children.empty();
  }
}

}  // namespace coterie::detail
