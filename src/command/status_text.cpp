#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/text.hpp"
#include "command/status_report.hpp"
#include "command/wait_graph.hpp"

namespace coterie::detail {
namespace {

using Row = std::vector<std::string>;

/// Formats `rows` as aligned columns. A row's last cell may be of any length, and widens no column.
std::string lay_out(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i) text += row[i] + std::string(widths[i] - row[i].size() + 2, ' ');
    text += row.back() + '\n';
  }
  return text;
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t longest = 300;
  return plain_text(text.substr(0, longest)) + (text.size() > longest ? "..." : "");
}

std::string size_for_people(std::size_t bytes) {
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < units.size(); ++unit) amount /= 1024;
  return fmt::format("{:.1f} {}", amount, units[unit]);
}

std::string time_for_people(Duration duration) {
  const double seconds = duration.count() > 0 ? std::min(duration.count(), 1e12) : 0;
  if (seconds < 1) return fmt::format("{}ms", static_cast<int>(seconds * 1000));
  if (seconds < 60) return fmt::format("{:.1f}s", seconds);
  const auto whole = static_cast<std::int64_t>(seconds);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  if (whole < 86'400) return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
  return fmt::format("{}d{:02}h", whole / 86'400, whole / 3600 % 24);
}

/// A task's name without the replica, which is always zero.
std::string short_name(const DeviceName& task) {
  if (task == DeviceName()) return "?";
  if (!task.job() || !task.task() || task.replica() != 0) return plain_text(task.str());
  return fmt::format("/job:{}/task:{}", plain_text(*task.job()), *task.task());
}

/// Lists tasks compactly, as in `/job:ps/task:0 /job:worker/task:1,2,5`.
std::string short_names(std::span<const DeviceName> tasks) {
  constexpr std::size_t most = 16;
  std::string text;
  for (std::size_t i = 0; i < std::min(tasks.size(), most); ++i) {
    if (i != 0 && tasks[i].task() && tasks[i - 1].task() && tasks[i].job() == tasks[i - 1].job()) {
      text += fmt::format(",{}", *tasks[i].task());
    } else {
      text += (i != 0 ? " " : "") + short_name(tasks[i]);
    }
  }
  return tasks.size() > most ? fmt::format("{} and {} more", text, tasks.size() - most) : text;
}

std::string session_name(std::uint64_t context) { return context != 0 ? fmt::format("{:016x}", context) : "peers"; }

std::string path_of(const LinkStatus& link) {
  return std::string(to_string(link.transport)) + (link.encrypted ? "+tls" : "");
}

std::string count_links(const TaskStatus& status) {
  std::map<std::string, std::size_t> counts;
  for (const LinkStatus& link : status.links) ++counts[path_of(link)];
  std::string text;
  for (const auto& [path, count] : counts) text += fmt::format("{}{} {}", text.empty() ? "" : ", ", count, path);
  return text.empty() ? "0" : text;
}

std::string table_of_tasks(std::span<const TaskStatus> statuses) {
  std::vector<Row> rows{
      {"TASK", "ADDRESS", "STATE", "VERSION", "UPTIME", "CONTEXTS", "HANDLES", "BYTES", "PENDING", "LINKS"}};
  for (const TaskStatus& status : statuses) {
    Row& row = rows.emplace_back(Row{short_name(status.task), plain_text(status.address)});
    row.emplace_back(liveness_of(status));
    if (status.error) {
      row.push_back(excerpt(status.error->message()));
      continue;
    }
    const Stats& stats = status.stats;
    row.insert(row.end(), {printable(status.version, 20), time_for_people(status.uptime),
                           std::to_string(stats.contexts), std::to_string(stats.handles), size_for_people(stats.bytes),
                           std::to_string(stats.pending_ops), count_links(status)});
  }
  return lay_out(rows);
}

std::string table_of_links(std::span<const TaskStatus> statuses) {
  std::vector<Row> rows{{"TASK", "LINK TO", "SESSION", "TRANSPORT", "UNSENT"}};
  for (const TaskStatus& status : statuses) {
    for (const LinkStatus& link : status.links) {
      rows.push_back({short_name(status.task), short_name(link.peer), session_name(link.context), path_of(link),
                      size_for_people(link.unsent_bytes)});
    }
  }
  return rows.size() > 1 ? '\n' + lay_out(rows) : "";
}

std::string table_of_waits(std::span<const TaskStatus> statuses) {
  std::multimap<Duration, Row, std::greater<>> waits;
  std::string unlisted;
  for (const TaskStatus& status : statuses) {
    for (const Wait& wait : status.waits) {
      waits.emplace(wait.waited, Row{time_for_people(wait.waited), short_name(status.task), session_name(wait.context),
                                     wait.step ? std::to_string(*wait.step) : "-", std::string(to_string(wait.kind)),
                                     wait.awaited.empty() ? "-" : short_names(wait.awaited), excerpt(wait.what)});
    }
    if (status.unlisted_waits == 0) continue;
    unlisted += fmt::format("{} has {} more, which are not listed.\n", short_name(status.task), status.unlisted_waits);
  }
  if (waits.empty() && unlisted.empty()) return "\nNo task that answered is waiting for anything.\n";

  std::vector<Row> rows{{"WAITED", "TASK", "SESSION", "STEP", "KIND", "WAITS FOR", "WHAT"}};
  for (auto& [waited, row] : waits) rows.push_back(std::move(row));
  return '\n' + lay_out(rows) + unlisted;
}

std::string sentence_for(const Holdup& holdup) {
  const std::string tasks = short_names(holdup.tasks);
  const std::string waiters = short_names(holdup.awaited_by);
  const std::string waited = time_for_people(holdup.waited);
  if (holdup.kind == Holdup::Kind::cycle) {
    const char* const verb = holdup.tasks.size() == 1 ? "has waited for itself" : "have waited for each other";
    return fmt::format("Cycle: {} {} for {}{}.", tasks, verb, waited,
                       waiters.empty() ? "" : ", which holds up " + waiters);
  }
  std::string state = "waits for nobody: see what its program is doing";
  if (holdup.kind == Holdup::Kind::no_answer) state = "gave no answer";
  if (holdup.kind == Holdup::Kind::busy) state = "waits for nobody, and is busy: " + excerpt(holdup.what);
  if (holdup.kind == Holdup::Kind::not_asked) state = "is not among the tasks that were asked";
  return fmt::format("{} has held up {} for {}, and {}.", tasks, waiters, waited, state);
}

std::string summary_of(std::span<const TaskStatus> statuses) {
  constexpr std::size_t most = 10;
  const std::vector<Holdup> holdups = find_holdups(statuses);
  if (holdups.empty()) {
    const bool none = std::ranges::all_of(statuses, [](const TaskStatus& status) { return status.waits.empty(); });
    return none ? "" : "\nNo task that answered is waiting for another.\n";
  }
  const bool one_session =
      std::ranges::all_of(holdups, [&](const Holdup& holdup) { return holdup.context == holdups.front().context; });
  std::string text = "\n";
  for (const Holdup& holdup : std::span(holdups).first(std::min(holdups.size(), most))) {
    text += (one_session ? "" : "[" + session_name(holdup.context) + "] ") + sentence_for(holdup) + '\n';
  }
  return holdups.size() > most ? fmt::format("{}--json has {} more.\n", text, holdups.size() - most) : text;
}

/// Repeats at the end which tasks gave no answer, because a long table of waits hides the table of tasks, and a chain
/// of waits may continue unseen through those tasks.
std::string note_on_unanswered(std::span<const TaskStatus> statuses) {
  std::vector<DeviceName> tasks;
  for (const TaskStatus& status : statuses) {
    if (status.error) tasks.push_back(status.task);
  }
  return tasks.empty() ? "" : fmt::format("No answer came from {}, whose waits are unknown.\n", short_names(tasks));
}

}  // namespace

std::string status_as_text(std::span<const TaskStatus> statuses, bool waits) {
  if (!waits) return table_of_tasks(statuses) + table_of_links(statuses);
  return table_of_tasks(statuses) + table_of_waits(statuses) + summary_of(statuses) + note_on_unanswered(statuses);
}

}  // namespace coterie::detail
