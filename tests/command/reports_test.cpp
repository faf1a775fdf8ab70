// What the command makes of statuses and of log lines, with no task behind them.

#include "command/status_report.hpp"
#include "command/terminal.hpp"
#include "command/wait_graph.hpp"
#include "command/worker_log.hpp"

#include "base/file.hpp"
#include "command/shell.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <limits>
#include <string>
#include <vector>

namespace {

using co::detail::find_holdups;
using co::detail::Holdup;
using Names = std::vector<co::DeviceName>;

co::DeviceName rank(int index) { return co::DeviceName::of_task("worker", index); }

std::vector<co::TaskStatus> idle_tasks(int count) {
  std::vector<co::TaskStatus> statuses;
  statuses.reserve(static_cast<std::size_t>(count));
  for (int index = 0; index < count; ++index) statuses.push_back({.task = rank(index)});
  return statuses;
}

co::Wait receive_from(int index, double seconds, std::uint64_t context = 0) {
  return {.kind = co::Wait::Kind::receive,
          .what = "channel 'from " + std::to_string(index) + "'",
          .context = context,
          .awaited = {rank(index)},
          .waited = co::Duration(seconds)};
}

}  // namespace

TEST_CASE("a chain of waits ends at a task that is down, busy, idle or unknown", "[command]") {
  auto tasks = idle_tasks(5);
  tasks[0].waits = {receive_from(1, 9)};
  tasks[1].waits = {receive_from(9, 8), receive_from(4, 7), receive_from(3, 6), receive_from(2, 5), receive_from(2, 1)};
  tasks[2].error = co::Error(co::Code::unavailable, "gone");
  tasks[3].waits = {{.what = "MatMul, running"}};

  const std::vector<Holdup> found = find_holdups(tasks);
  REQUIRE(found.size() == 4);
  const std::array kinds{Holdup::Kind::no_answer, Holdup::Kind::busy, Holdup::Kind::idle, Holdup::Kind::not_asked};
  const std::array culprits{2, 3, 4, 9};
  for (std::size_t i = 0; i < found.size(); ++i) {
    CHECK(found[i].kind == kinds[i]);
    CHECK(found[i].tasks == Names{rank(culprits[i])});
    CHECK(found[i].awaited_by == Names{rank(1)});
    CHECK(found[i].waited.count() == static_cast<double>(5 + i));
  }
  const std::string text = co::detail::status_as_text(tasks, true);
  CHECK(has(text, "is busy: MatMul, running.\n"));
  CHECK(text.ends_with("No answer came from /job:worker/task:2, whose waits are unknown.\n"));
}

TEST_CASE("a cycle lies within one session, and is as old as its latest wait", "[command]") {
  auto tasks = idle_tasks(4);
  tasks[0].waits = {receive_from(1, 9, 7)};
  tasks[1].waits = {receive_from(0, 4, 8)};
  for (const Holdup& holdup : find_holdups(tasks)) CHECK(holdup.kind == Holdup::Kind::idle);
  CHECK(has(co::detail::status_as_text(tasks, true), "[0000000000000008] /job:worker/task:0 has held up"));

  tasks[1].waits[0].context = 7;
  tasks[2].waits = {receive_from(0, 20, 7)};
  tasks[3].waits = {receive_from(3, 1, 7)};
  const std::vector<Holdup> found = find_holdups(tasks);
  REQUIRE(found.size() == 2);
  CHECK(found[0].kind == Holdup::Kind::cycle);
  CHECK(found[0].tasks == Names{rank(0), rank(1)});
  CHECK(found[0].awaited_by == Names{rank(2)});
  CHECK(found[0].waited.count() == 4);
  CHECK(found[1].kind == Holdup::Kind::cycle);
  CHECK(found[1].tasks == Names{rank(3)});
}

TEST_CASE("a cycle through a large cluster takes one short line", "[command]") {
  constexpr int size = 5000;
  auto tasks = idle_tasks(size);
  for (int i = 0; i < size; ++i) tasks[static_cast<std::size_t>(i)].waits = {receive_from((i + 1) % size, 61)};
  CHECK(
      co::detail::status_as_text(tasks, true).ends_with("14,15 and 4984 more have waited for each other for 1m01s.\n"));
}

TEST_CASE("the waits of all tasks are listed longest first", "[command]") {
  auto tasks = idle_tasks(2);
  tasks[0].waits = {receive_from(7, 30), receive_from(9, 0.25)};
  tasks[1].waits = {receive_from(6, 7200), receive_from(8, 2)};
  tasks[1].unlisted_waits = 12;
  const std::string text = co::detail::status_as_text(tasks, true);
  const std::array places{text.find("\n2h00m "), text.find("\n30.0s "), text.find("\n2.0s "), text.find("\n250ms "),
                          text.find("task:1 has 12 more")};
  CHECK(std::ranges::is_sorted(places));
  CHECK(places.back() != std::string::npos);
}

TEST_CASE("nothing that a task says can steer a terminal or break a line", "[command]") {
  const std::string odd = "a\n\x1b[2J\"\xff";
  auto tasks = idle_tasks(2);
  tasks[0].version = odd;
  tasks[0].uptime = co::Duration(std::numeric_limits<double>::infinity());
  tasks[0].waits = {{.what = odd}};
  tasks[1].error = co::Error(co::Code::unknown, odd);

  const std::string text = co::detail::status_as_text(tasks, true);
  CHECK(text.find_first_of("\x1b\xff") == std::string::npos);
  CHECK_FALSE(has(text, "a\n"));
  const std::string json = co::detail::status_as_json(tasks, true, "now");
  CHECK(json.find_first_of("\x1b\xff\n") == json.size() - 1);
  CHECK(has(json, R"("version":"a\\x0a\\x1b[2J\"\\xff","uptime_seconds":0.000,)"));

  using co::detail::log_line;
  using co::detail::LogFormat;
  CHECK(log_line(LogFormat::text, co::LogLevel::info, odd).ends_with("Z info: a\\x0a\\x1b[2J\"\\xff\n"));
  CHECK(has(log_line(LogFormat::json, co::LogLevel::info, odd), R"("info","message":"a\\x0a\\x1b[2J\"\\xff"})"));
  CHECK(log_line(LogFormat::json, co::LogLevel::info, std::string(1'000'000, 'x')).size() < 5000);
}

TEST_CASE("a log drops what a stalled reader has no room for, and then says how much", "[command]") {
  std::array<int, 2> ends{};
  REQUIRE(pipe2(ends.data(), O_CLOEXEC) == 0);
  const co::detail::File reading(ends[0]);
  const co::detail::File writing(ends[1]);
  const co::detail::WorkerLog log(writing.descriptor(), co::LogLevel::info, co::detail::LogFormat::text);
  constexpr std::size_t lines = 3000;
  for (std::size_t i = 0; i < lines; ++i) log.sink()(co::LogLevel::info, std::string(1000, 'x'));
  log.sink()(co::LogLevel::debug, "below the level, so neither written nor counted");

  std::size_t written = 0;
  std::size_t dropped = 0;
  for (std::string text; written + dropped < lines;) {
    std::array<char, 4096> bytes{};
    const ssize_t count = read(reading.descriptor(), bytes.data(), bytes.size());
    REQUIRE(count > 0);
    text.append(bytes.data(), static_cast<std::size_t>(count));
    for (std::size_t end = text.find('\n'); end != std::string::npos; end = text.find('\n')) {
      const std::string line = text.substr(0, end);
      text.erase(0, end + 1);
      if (line.ends_with('x')) {
        ++written;
      } else {
        REQUIRE(has(line, "warning: lines dropped"));
        dropped += std::stoul(line.substr(line.rfind(' ')));
      }
    }
  }
  CHECK(written > 1000);
  CHECK(dropped > 0);
  CHECK(written + dropped == lines);
}
