#pragma once

#include <coterie/base/log.hpp>

#include <csignal>
#include <string>
#include <string_view>

#include "command/values.hpp"

namespace coterie::detail {

/// Writes all of `text`, waiting for room even if the stream is set not to block. Returns zero, or else `errno`.
int write_text(int descriptor, std::string_view text) noexcept;

/// Writes `text` as plain text, and a line break, unbuffered and in one piece. A stream that nobody reads is no error.
void print_line(int descriptor, std::string_view text);

/// The present time in UTC, as in `2026-01-31T12:00:00.000Z`.
std::string timestamp();

/// One whole line of a log, whatever bytes `text` holds. A very long text is cut short.
std::string log_line(LogFormat format, LogLevel level, std::string_view text);

/// Prints lines of `least` level and above to standard error, after the time in UTC and their level.
LogSink log_to_stderr(LogLevel least);

/// Opens `/dev/null` as each standard stream that is closed. A socket would otherwise get that descriptor, and receive
/// the text meant for the stream.
void fill_closed_streams() noexcept;

/// Blocks every signal on this thread while the object exists. Threads started meanwhile inherit the mask for good.
class BlockedSignals {
 public:
  BlockedSignals() noexcept;
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals();

 private:
  sigset_t before_{};
};

}  // namespace coterie::detail
