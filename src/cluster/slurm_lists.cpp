#include "cluster/slurm_lists.hpp"

#include <coterie/base/error.hpp>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <utility>

#include <fmt/format.h>

#include "base/text.hpp"

namespace coterie::detail {
namespace {

using Names = std::vector<std::string>;

constexpr std::size_t longest_node_name = 253;

[[noreturn]] void refuse_entry(std::string_view entry, std::string_view why) {
  throw Error(Code::invalid_argument, fmt::format("{} {}", quote(entry), why));
}

void check_count(std::string_view entry, std::uint64_t count) {
  if (count > most_tasks) refuse_entry(entry, fmt::format("goes past the limit of {}", most_tasks));
}

/// Splits at the commas that are outside square brackets.
std::vector<std::string_view> entries_of(std::string_view list) {
  std::vector<std::string_view> entries;
  std::size_t begin = 0;
  bool inside = false;
  for (std::size_t i = 0; i <= list.size(); ++i) {
    if (i == list.size() || (list[i] == ',' && !inside)) {
      entries.push_back(trim(list.substr(begin, i - begin)));
      if (entries.back().empty()) refuse_entry(list, "has an empty entry");
      begin = i + 1;
    } else if (list[i] == '[' || list[i] == ']') {
      if (inside == (list[i] == '[')) refuse_entry(list, fmt::format("has a stray '{}' at position {}", list[i], i));
      inside = !inside;
    }
  }
  if (inside) refuse_entry(list, "has no closing ']'");
  return entries;
}

/// Expands the text between square brackets, as in `001,003-004`.
Names expand_ranges(std::string_view ranges) {
  Names numbers;
  for (const std::string_view range : entries_of(ranges)) {
    const std::size_t dash = range.find('-');
    const std::string_view low = range.substr(0, dash);
    const auto first = parse_digits<std::int64_t>(low);
    const auto last = dash == std::string_view::npos ? first : parse_digits<std::int64_t>(range.substr(dash + 1));
    if (!first || !last || low.size() > longest_node_name) refuse_entry(range, "is no number or range, such as 3-7");
    if (*last < *first) refuse_entry(range, "is a reversed range");
    check_count(range, numbers.size() + static_cast<std::uint64_t>(*last - *first) + 1);
    for (std::int64_t i = 0; i <= *last - *first; ++i) numbers.push_back(fmt::format("{:0{}}", *first + i, low.size()));
  }
  return numbers;
}

/// Expands one entry of a host list. The last brackets vary fastest.
Names expand_pattern(std::string_view pattern) {
  Names names(1);
  for (std::string_view rest = pattern; !rest.empty();) {
    const bool bracketed = rest.front() == '[';
    const std::string_view part = rest.substr(0, bracketed ? rest.find(']') + 1 : rest.find('['));
    rest.remove_prefix(part.size());
    const Names endings = bracketed ? expand_ranges(part.substr(1, part.size() - 2)) : Names(1, std::string(part));
    check_count(pattern, names.size() * endings.size());
    Names longer;
    for (const std::string& name : names) {
      for (const std::string& ending : endings) {
        if (name.size() + ending.size() > longest_node_name) refuse_entry(pattern, "is too long for a host's name");
        longer.push_back(name + ending);
      }
    }
    names = std::move(longer);
  }
  return names;
}

}  // namespace

std::vector<std::string> expand_host_list(std::string_view text) {
  Names hosts;
  for (const std::string_view pattern : entries_of(text)) {
    std::ranges::move(expand_pattern(pattern), std::back_inserter(hosts));
    check_count(text, hosts.size());
  }
  return hosts;
}

std::vector<int> expand_task_counts(std::string_view text) {
  std::vector<int> counts;
  std::uint64_t total = 0;
  for (const std::string_view entry : entries_of(text)) {
    const std::size_t open = entry.ends_with(')') ? entry.find("(x") : std::string_view::npos;
    const auto count = parse_digits<int>(entry.substr(0, open));
    const auto nodes =
        parse_digits<int>(open == std::string_view::npos ? "1" : entry.substr(open + 2, entry.size() - open - 3));
    if (!count || nodes.value_or(0) == 0) refuse_entry(entry, "is no count of tasks, such as 3 or 3(x2)");
    total += static_cast<std::uint64_t>(*count) * *nodes;
    check_count(text, std::max<std::uint64_t>(total, counts.size() + *nodes));
    counts.insert(counts.end(), *nodes, *count);
  }
  return counts;
}

}  // namespace coterie::detail
