#include <coterie/base/log.hpp>

#include "base/checked_mutex.hpp"

namespace coterie::detail {

void log(const LogSink& sink, LogLevel level, std::string_view line) noexcept {
  before_user_code("a log sink");
  try {
    if (sink) sink(level, line);
  } catch (...) {  // NOLINT(bugprone-empty-catch): there is nowhere to report that reporting failed.
  }
}

}  // namespace coterie::detail
