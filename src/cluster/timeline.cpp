#include <coterie/cluster/timeline.hpp>

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <ostream>
#include <queue>

#include <fmt/format.h>

#include "base/text.hpp"

namespace coterie {
namespace {

/// A viewer's row holds no events that overlap, so each device, and each sender to a task, gets as many as it needs.
class Rows {
 public:
  struct Row {
    std::size_t process;
    std::size_t thread;
  };

  Rows(const Timeline& timeline, std::string& text) : timeline_(timeline), text_(text) {}

  Row place(const Timeline::Event& event, std::int64_t start, std::int64_t end) {
    Track& track = tracks_[{event.place, event.source, event.kind}];
    if (track.process == 0) track.process = process_of(timeline_.places.at(event.place).task_name());
    std::size_t thread = 0;
    if (!track.busy.empty() && track.busy.top().first <= start) {
      thread = track.busy.top().second;
      track.busy.pop();
    } else {
      thread = ++threads_;
      const DeviceName& source = timeline_.places.at(event.source);
      const std::string device = fmt::format("{}:{}", source.type().value_or("CPU"), source.index().value_or(0));
      const std::array labels{device, "from " + source.str(), source.type() ? device + " collectives" : "collectives"};
      name("thread", track.process, thread, labels.at(static_cast<std::size_t>(event.kind)));
    }
    track.busy.emplace(end, thread);
    return {track.process, thread};
  }

 private:
  using Busy = std::pair<std::int64_t, std::size_t>;  // until when, and which thread
  struct Track {
    std::size_t process = 0;
    std::priority_queue<Busy, std::vector<Busy>, std::greater<>> busy;
  };

  std::size_t process_of(const DeviceName& task) {
    const auto [known, fresh] = processes_.try_emplace(task, processes_.size() + 1);
    if (fresh) name("process", known->second, 0, task.str());
    return known->second;
  }

  void name(std::string_view what, std::size_t process, std::size_t thread, const std::string& label) {
    text_ += fmt::format(R"({{"ph":"M","name":"{}_name","pid":{},"tid":{},"args":{{"name":{}}}}},)"
                         "\n",
                         what, process, thread, detail::json_string(label));
  }

  const Timeline& timeline_;
  std::string& text_;
  std::map<std::tuple<std::uint32_t, std::uint32_t, Timeline::Event::Kind>, Track> tracks_;
  std::map<DeviceName, std::size_t> processes_;
  /// Threads are numbered above the processes, since viewers take a thread with its process's number for the main one.
  std::size_t threads_ = timeline_.places.size();
};

std::int64_t in_nanoseconds(Duration duration) {
  constexpr Duration decade = std::chrono::hours(24 * 365 * 10);
  if (!(duration > Duration::zero())) return 0;
  return std::chrono::round<std::chrono::nanoseconds>(std::min(duration, decade)).count();
}

}  // namespace

void Timeline::write_json(std::ostream& out) const {
  constexpr std::array categories{"op", "transfer", "collective"};
  std::string text;
  Rows rows(*this, text);
  // Viewers drop what comes before zero, as another task's first events may.
  const Duration origin = events.empty() ? Duration() : std::min(events.front().start, Duration::zero());
  out << "{\"traceEvents\":[";
  const char* separator = "\n";
  for (const Event& event : events) {
    const std::int64_t start = in_nanoseconds(event.start - origin);
    const std::int64_t length = in_nanoseconds(event.duration);
    text = std::exchange(separator, ",\n");
    const Rows::Row row = rows.place(event, start, start + length);
    fmt::format_to(std::back_inserter(text),
                   R"({{"ph":"X","cat":"{}","name":{},"pid":{},"tid":{},"ts":{}.{:03},"dur":{}.{:03},)"
                   R"("args":{{"step":{},"bytes":{})",
                   categories.at(static_cast<std::size_t>(event.kind)), detail::json_string(event.name), row.process,
                   row.thread, start / 1000, start % 1000, length / 1000, length % 1000, event.step, event.bytes);
    if (event.ops != 1) text += ",\"ops\":" + std::to_string(event.ops);
    out << text << (event.failed ? ",\"failed\":true}}" : "}}");
  }
  text.clear();
  for (const DeviceName& task : missing) text += (text.empty() ? "" : ",") + detail::json_string(task.str());
  out << fmt::format(
      "\n],\"displayTimeUnit\":\"ns\",\"otherData\":{{\"dropped\":{},\"missing\":[{}],\"clock_error_ns\":{}}}}}\n",
      dropped, text, in_nanoseconds(clock_error));
  if (!out.flush()) throw Error(Code::data_loss, "the trace could not be written");
}

}  // namespace coterie
