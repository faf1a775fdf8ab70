#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <cstdint>
#include <functional>
#include <string_view>

namespace coterie {

/// How much a line matters. `info` tells of contexts and placement, `warning` of lost tasks and dropped connections,
/// and `error` of a server that cannot accept connections, or of work that a close or a stop abandons. A sink gets
/// every level.
enum class LogLevel : std::uint8_t { debug, info, warning, error };

/// Receives one line at a time, perhaps from several threads. Coterie says nothing unless it is given a sink.
using LogSink = std::function<void(LogLevel, std::string_view)>;

namespace detail {

void log(const LogSink& sink, LogLevel level, std::string_view line) noexcept;

}  // namespace detail
}  // namespace coterie
