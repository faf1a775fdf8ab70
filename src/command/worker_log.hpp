#pragma once

#include <coterie/base/log.hpp>

#include <memory>
#include <string_view>
#include <thread>

#include "command/values.hpp"

namespace coterie::detail {

/// A worker's log. A dedicated thread writes the lines, so that a stalled reader holds up no op and no lease. Lines
/// that find the backlog full are dropped, and a later line says how many.
class WorkerLog {
 public:
  WorkerLog(int descriptor, LogLevel least, LogFormat format);
  WorkerLog(const WorkerLog&) = delete;
  WorkerLog& operator=(const WorkerLog&) = delete;
  /// Waits for the backlog to be written, but only a second for a reader who has stalled.
  ~WorkerLog();

  /// The sink may outlive this object, and then drops what it is given.
  LogSink sink() const;
  /// Logs why the program ends: in JSON an `error` line, and in text just `line`, as from any other command.
  void log_fatal(std::string_view line) const;

 private:
  class Backlog;

  const std::shared_ptr<Backlog> backlog_;
  const LogLevel least_;
  std::thread writer_;
};

}  // namespace coterie::detail
