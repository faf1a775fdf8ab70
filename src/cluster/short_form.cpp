#include <algorithm>
#include <cstdint>
#include <limits>
#include <set>
#include <string>

#include <fmt/format.h>

#include "base/refuse.hpp"
#include "base/text.hpp"
#include "cluster/paste_errors.hpp"
#include "cluster/spec_formats.hpp"

namespace coterie::detail {
namespace {

/// Calls `take` with each piece between any of `separators`, trimmed.
template <class Take>
void for_each_piece(std::string_view text, std::string_view separators, Take take) {
  for (std::size_t begin = 0; begin <= text.size();) {
    const std::size_t end = std::min(text.find_first_of(separators, begin), text.size());
    take(trim(text.substr(begin, end - begin)));
    begin = end + 1;
  }
}

/// Drops comments, and turns the line breaks that end a job into semicolons.
std::string as_one_line(std::string_view text) {
  std::string joined;
  for_each_piece(text, "\r\n", [&](std::string_view whole) {
    const std::string_view line = trim(whole.substr(0, whole.find('#')));
    if (line.empty()) return;
    if (!is_plain(line)) refuse_character(fmt::format("line {}", line_number(text, line)), line);
    if (joined.empty()) check_unwrapped(line);
    if (const std::size_t slots = line.find("slots=");
        slots != std::string_view::npos && line.find_first_of(" \t") < slots && line.find('=') > slots) {
      refuse("line {}, {}, is from an MPI hostfile, which has no ports: write worker=HOST:PORT,HOST:PORT",
             line_number(text, line), quote(line));
    }
    if (joined.empty() && line.starts_with('{')) refuse("the cluster is JSON, whose comments start with '//', not '#'");
    const bool continues = joined.ends_with(',') || joined.ends_with('=');
    if (!continues || line.substr(0, line.find(';')).find('=') != std::string_view::npos) joined += ';';
    joined += line;
  });
  return joined;
}

void read_job(ClusterSpec& cluster, std::string_view job, std::string_view list, TaskCount& count) {
  if (list.ends_with(',')) list.remove_suffix(1);
  if (list.empty()) refuse("job {} has no address", quote(job));

  constexpr int last_index = std::numeric_limits<int>::max();
  std::int64_t index = 0;
  for_each_piece(list, ",", [&](std::string_view entry) {
    count.add();
    std::string_view address = entry;
    if (const std::size_t at = entry.find('@'); at != std::string_view::npos) {
      index = parse_digits<std::int64_t>(trim(entry.substr(0, at))).value_or(-1);
      address = entry.substr(at + 1);
    }
    if (index < 0 || index > last_index) {
      refuse("in job {}, the index of {} must be a number from 0 to {}", quote(job), quote(entry), last_index);
    }
    if (address.find('=') != std::string_view::npos) {
      refuse("in job {}, {} holds another job: put ';' between jobs", quote(job), quote(entry));
    }
    if (trim(address).find_first_of(" \t") != std::string_view::npos) {
      refuse("in job {}, {} has a space in it: put ',' between addresses, and '#' before a comment", quote(job),
             quote(entry));
    }
    if (cluster.contains(job, static_cast<int>(index))) refuse("task {} of job {} is given twice", index, quote(job));
    cluster.set(job, static_cast<int>(index++), address);
  });
}

}  // namespace

ClusterSpec read_short_form(std::string_view text, std::size_t max_tasks) {
  const std::string line = as_one_line(text);
  ClusterSpec cluster;
  std::set<std::string_view> jobs;
  TaskCount count(max_tasks);
  for_each_piece(line, ";", [&](std::string_view part) {
    if (part.empty()) return;
    const std::size_t equals = part.find('=');
    if (equals == std::string_view::npos) {
      refuse("{} names no job: write JOB=HOST:PORT,HOST:PORT, with ';' between jobs", quote(part));
    }
    const std::string_view job = trim(part.substr(0, equals));
    if (!jobs.insert(job).second) refuse("job {} is given twice", quote(job));
    read_job(cluster, job, trim(part.substr(equals + 1)), count);
  });
  return cluster;
}

}  // namespace coterie::detail
