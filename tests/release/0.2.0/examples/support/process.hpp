#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace support {

/// A child process whose output is read by lines. It never outlives this object, nor the thread that started it,
/// however that thread ends.
class Process {
 public:
  enum class Capture { output, output_and_errors };

  /// Starts `command`, whose first word is a path. Throws `std::system_error` if it cannot.
  explicit Process(const std::vector<std::string>& command, Capture capture = Capture::output);
  Process(Process&& other) noexcept;
  Process& operator=(Process&&) = delete;
  ~Process();

  pid_t id() const noexcept { return id_; }

  /// The next line, or nothing once every writer has gone. Throws `std::runtime_error` after a silence of `patience`.
  std::optional<std::string> read_line(std::chrono::seconds patience = std::chrono::seconds(60));

  /// Waits for the end, and gives the exit code, or 128 plus the signal that ended the process.
  int wait();
  /// Ends the process at once, and gives what `wait` gives.
  int kill();
  /// Returns once the process has stopped running, as if its machine hung.
  void freeze() const;

 private:
  pid_t id_ = -1;
  int output_ = -1;
  std::string unread_;
};

}  // namespace support
