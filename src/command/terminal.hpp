#pragma once

#include <coterie/base/log.hpp>

#include <string>
#include <string_view>

namespace coterie::detail {

/// `text` with its control characters spelt out, so that what a peer sent can neither forge a line nor drive a
/// terminal. Other UTF-8 stays as it is.
std::string escape_controls(std::string_view text);

/// Writes `text`, escaped, and a line break, unbuffered and in one piece. A stream that nobody reads is no error.
void print_line(int descriptor, std::string_view text);

/// Prints lines of `least` level and above to standard error, after the time in UTC and their level.
LogSink log_to_stderr(LogLevel least);

/// Opens `/dev/null` as each standard stream that is closed. A socket would otherwise get its number, and its text.
void fill_closed_streams() noexcept;

}  // namespace coterie::detail
