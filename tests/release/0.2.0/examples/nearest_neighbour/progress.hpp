#pragma once

#include <unistd.h>

#include <cinttypes>
#include <cstdint>
#include <cstdio>
#include <string>

/// A bar on standard error. It is redrawn on a terminal, and grows by appending in a log.
class Progress {
 public:
  Progress(std::int64_t total, std::int64_t workers) : total_(total) {
    std::fflush(stdout);
    std::fprintf(stderr, "searching on %" PRId64 " worker%s\n[", workers, workers == 1 ? "" : "s");
    show(0);
  }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { std::fputs(terminal_ ? "\n" : "]\n", stderr); }

  void show(std::int64_t done) {
    const auto filled = static_cast<std::size_t>(done * width / total_);
    if (terminal_) {
      std::fprintf(stderr, "\r[%-*s] %3d%%", width, std::string(filled, '#').c_str(),
                   static_cast<int>(done * 100 / total_));
    } else {
      std::fputs(std::string(filled - filled_, '#').c_str(), stderr);
    }
    filled_ = filled;
  }

 private:
  static constexpr int width = 40;

  std::int64_t total_;
  std::size_t filled_ = 0;
  bool terminal_ = isatty(STDERR_FILENO) != 0;
};
