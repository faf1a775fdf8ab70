#pragma once

// Parsers for the values of flags. Each parser throws `invalid_argument`, with an example of what it wanted.

#include <coterie/base/log.hpp>
#include <coterie/cluster/quotas.hpp>
#include <coterie/tensor/attribute.hpp>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/quantity.hpp"

namespace coterie::detail {

/// Parses a whole number from 1 to `most`.
int parse_count(std::string_view text, int most);

/// Parses a size in bytes, as in `512M` or `1.5GiB`. As with GNU tools, `K` and `KiB` are 1024, and `KB` is 1000.
std::size_t parse_size(std::string_view text);

enum class LogFormat : std::uint8_t { text, json };

LogFormat parse_log_format(std::string_view text);
LogLevel parse_log_level(std::string_view text);
std::string_view to_string(LogLevel level) noexcept;

/// Parses `NAME=VALUE`. The value is a bool, a number or a list of numbers if it reads as one; otherwise, or if it is
/// in quotes, a string, which also serves as a dtype.
Attribute parse_attribute(std::string_view text);

/// Sets the quota of `NAME=VALUE`, whose value reads as a size does.
void parse_quota(std::string_view text, Quotas& quotas);
/// The names that `parse_quota` accepts, separated by commas.
std::string quota_names();

}  // namespace coterie::detail
