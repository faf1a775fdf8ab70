#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/text.hpp"
#include "command/status_report.hpp"
#include "command/wait_graph.hpp"

namespace coterie::detail {
namespace {

/// Keys, and values that are JSON already.
using JsonFields = std::vector<std::pair<std::string_view, std::string>>;

std::string json_object(const JsonFields& fields) {
  std::string text = "{";
  for (const auto& [key, value] : fields) text += fmt::format("{}\"{}\":{}", text.size() > 1 ? "," : "", key, value);
  return text + '}';
}

template <class Items, class Write>
std::string json_array(const Items& items, Write write) {
  std::string text = "[";
  for (const auto& item : items) text += (text.size() > 1 ? "," : "") + write(item);
  return text + ']';
}

std::string json_bool(bool value) { return value ? "true" : "false"; }

std::string json_seconds(Duration duration) {
  return fmt::format("{:.3f}", std::isfinite(duration.count()) ? duration.count() : 0.0);
}

std::string json_task_name(const DeviceName& task) { return json_string(task.str()); }

// Ids are strings, because many readers round a number past 2^53.
std::string json_context(std::uint64_t context) { return context != 0 ? fmt::format("\"{:016x}\"", context) : "null"; }

std::string json_link(const LinkStatus& link) {
  return json_object({{"peer", json_task_name(link.peer)},
                      {"context", json_context(link.context)},
                      {"transport", json_string(to_string(link.transport))},
                      {"encrypted", json_bool(link.encrypted)},
                      {"unsent_bytes", std::to_string(link.unsent_bytes)}});
}

std::string json_wait(const Wait& wait) {
  return json_object({{"kind", json_string(to_string(wait.kind))},
                      {"what", json_string(wait.what)},
                      {"context", json_context(wait.context)},
                      {"step", wait.step ? fmt::format("\"{}\"", *wait.step) : "null"},
                      {"awaited", json_array(wait.awaited, json_task_name)},
                      {"waited_seconds", json_seconds(wait.waited)}});
}

std::string json_holdup(const Holdup& holdup) {
  constexpr std::array kinds{"no_answer", "cycle", "busy", "idle", "not_asked"};
  return json_object({{"kind", json_string(kinds.at(static_cast<std::size_t>(holdup.kind)))},
                      {"context", json_context(holdup.context)},
                      {"tasks", json_array(holdup.tasks, json_task_name)},
                      {"awaited_by", json_array(holdup.awaited_by, json_task_name)},
                      {"waited_seconds", json_seconds(holdup.waited)}});
}

std::string json_task(const TaskStatus& status, bool waits) {
  JsonFields fields{{"task", json_task_name(status.task)},
                    {"address", json_string(status.address)},
                    {"alive", json_bool(!status.error)},
                    {"state", json_string(liveness_of(status))}};
  if (status.error) {
    fields.emplace_back("error", json_object({{"code", json_string(to_string(status.error->code()))},
                                              {"message", json_string(status.error->message())}}));
    return json_object(fields);
  }
  fields.emplace_back("version", json_string(status.version));
  fields.emplace_back("uptime_seconds", json_seconds(status.uptime));
  const auto count = [&](std::string_view key, std::uint64_t value) {
    fields.emplace_back(key, std::to_string(value));
  };
  const Stats& stats = status.stats;
  count("contexts", stats.contexts);
  count("handles", stats.handles);
  count("bytes", stats.bytes);
  count("allocated_bytes", stats.allocated_bytes);
  count("buffered_bytes", stats.buffered_bytes);
  count("lent_bytes", stats.lent_bytes);
  count("pending_ops", stats.pending_ops);
  count("channels", stats.channels);
  count("resources", stats.resources);
  count("functions", stats.functions);
  count("steps", stats.steps);
  count("sent_bytes", stats.sent_bytes);
  count("received_bytes", stats.received_bytes);
  fields.emplace_back("links", json_array(status.links, json_link));
  if (waits) {
    fields.emplace_back("waits", json_array(status.waits, json_wait));
    count("unlisted_waits", status.unlisted_waits);
  }
  return json_object(fields);
}

}  // namespace

std::string status_as_json(std::span<const TaskStatus> statuses, bool waits, std::string_view time) {
  const auto write_task = [waits](const TaskStatus& status) { return json_task(status, waits); };
  JsonFields fields{{"time", json_string(time)}, {"tasks", json_array(statuses, write_task)}};
  if (waits) fields.emplace_back("holdups", json_array(find_holdups(statuses), json_holdup));
  return json_object(fields) + '\n';
}

}  // namespace coterie::detail
