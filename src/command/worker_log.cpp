#include "command/worker_log.hpp"

#include <poll.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstddef>
#include <deque>
#include <mutex>
#include <string>
#include <utility>

#include <fmt/format.h>

#include "base/text.hpp"
#include "command/terminal.hpp"

namespace coterie::detail {

namespace {

/// Consumes a pending SIGPIPE. A sanitizer unblocks SIGPIPE as a thread ends, and a pending one would then end the
/// process.
void discard_broken_pipe() noexcept {
  sigset_t broken_pipe{};
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  const timespec no_wait{};
  sigtimedwait(&broken_pipe, nullptr, &no_wait);
}

}  // namespace

class WorkerLog::Backlog {
 public:
  Backlog(int descriptor, LogFormat format) : descriptor_(descriptor), format_(format) {}

  LogFormat format() const noexcept { return format_; }

  void add(std::string line) {
    constexpr std::size_t most_bytes = 1U << 20U;
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    if (bytes_ >= most_bytes) {
      ++entries_.back().dropped_after;
      return;
    }
    bytes_ += line.size();
    entries_.push_back({std::move(line)});
    changed_.notify_all();
  }

  void write_until_closed() {
    std::size_t lost = 0;
    while (true) {
      const Entry entry = take();
      if (entry.line.empty()) return;
      // A line that could not be written, as on a full disk, is counted too, and reported once writing works again.
      if (!write(entry.line)) ++lost;
      lost += entry.dropped_after;
      if (lost != 0 && write(notice_of(lost))) lost = 0;
    }
  }

  /// Stops taking lines, and waits for the writer thread to finish. Returns whether it did.
  bool close() {
    constexpr int most_seconds = 10;
    std::unique_lock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
    for (int second = 0; second < most_seconds; ++second) {
      if (changed_.wait_for(lock, std::chrono::seconds(1), [this] { return ended_; })) return true;
      // If the descriptor is writable, the writer thread is only waiting for a core, so keep waiting.
      pollfd room{descriptor_, POLLOUT, 0};
      if (poll(&room, 1, 0) == 0) break;
    }
    return false;
  }

 private:
  struct Entry {
    std::string line;
    std::size_t dropped_after = 0;
  };

  /// Waits for the next entry. Returns an empty line once the backlog is closed and drained.
  Entry take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closed_ || !entries_.empty(); });
    if (entries_.empty()) {
      ended_ = true;
      changed_.notify_all();
      return {};
    }
    Entry entry = std::move(entries_.front());
    entries_.pop_front();
    bytes_ -= entry.line.size();
    return entry;
  }

  bool write(std::string_view line) const { return write_text(descriptor_, line) == 0; }

  std::string notice_of(std::size_t lost) const {
    return log_line(format_, LogLevel::warning,
                    fmt::format("lines dropped from this log, because standard error was full: {}", lost));
  }

  const int descriptor_;
  const LogFormat format_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Entry> entries_;
  std::size_t bytes_ = 0;
  bool closed_ = false;
  bool ended_ = false;
};

WorkerLog::WorkerLog(int descriptor, LogLevel least, LogFormat format)
    : backlog_(std::make_shared<Backlog>(descriptor, format)), least_(least) {
  // The writer thread inherits a mask that blocks every signal, so a failed write's SIGPIPE or SIGXFSZ stays pending.
  const BlockedSignals inherited;
  writer_ = std::thread([backlog = backlog_] {
    backlog->write_until_closed();
    discard_broken_pipe();
  });
}

WorkerLog::~WorkerLog() {
  if (backlog_->close()) {
    writer_.join();
  } else {
    writer_.detach();  // nothing interrupts a blocked write
  }
}

LogSink WorkerLog::sink() const {
  return [backlog = backlog_, least = least_](LogLevel level, std::string_view text) {
    if (level >= least) backlog->add(log_line(backlog->format(), level, text));
  };
}

void WorkerLog::log_fatal(std::string_view line) const {
  const bool json = backlog_->format() == LogFormat::json;
  backlog_->add(json ? log_line(LogFormat::json, LogLevel::error, line) : plain_text(line) + '\n');
}

}  // namespace coterie::detail
