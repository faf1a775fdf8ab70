#include "command/values.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/text.hpp"

namespace coterie::detail {
namespace {

constexpr std::array<std::string_view, 4> level_names{"debug", "info", "warning", "error"};

constexpr std::array<std::pair<std::string_view, std::size_t Quotas::*>, 9> quota_fields{{
    {"tensor_bytes", &Quotas::tensor_bytes},
    {"tensor_rank", &Quotas::tensor_rank},
    {"frame_bytes", &Quotas::frame_bytes},
    {"batch_ops", &Quotas::batch_ops},
    {"function_ops", &Quotas::function_ops},
    {"contexts", &Quotas::contexts},
    {"handles", &Quotas::handles},
    {"strangers", &Quotas::strangers},
    {"trace_events", &Quotas::trace_events},
}};
static_assert(sizeof(Quotas) == quota_fields.size() * sizeof(std::size_t), "every quota needs its name here");

std::optional<double> bytes_in(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const std::size_t place = std::string_view("kmgt").find(unit.front());
  unit.remove_prefix(1);
  if (place == std::string_view::npos || (!unit.empty() && unit != "i" && unit != "ib" && unit != "b")) return {};
  return std::pow(unit == "b" ? 1000.0 : 1024.0, static_cast<double>(place + 1));
}

bool is_enclosed(std::string_view text, char first, char last) {
  return text.size() >= 2 && text.front() == first && text.back() == last;
}

/// Parses comma-separated numbers. Returns nothing if an item is not a number.
std::optional<AttributeValue> read_list(std::string_view text) {
  std::vector<std::int64_t> integers;
  std::vector<double> reals;
  for (text = trim(text); !text.empty();) {
    const std::size_t comma = std::min(text.find(','), text.size());
    const std::string_view item = trim(text.substr(0, comma));
    text.remove_prefix(std::min(comma + 1, text.size()));
    const std::optional<double> real = read_number<double>(item);
    if (!real) return {};
    reals.push_back(*real);
    if (const auto integer = read_number<std::int64_t>(item)) integers.push_back(*integer);
  }
  if (integers.size() == reals.size()) return integers;
  return reals;
}

AttributeValue read_value(std::string_view text) {
  if (is_enclosed(text, '"', '"') || is_enclosed(text, '\'', '\'')) return std::string(text.substr(1, text.size() - 2));
  if (text == "true" || text == "True") return true;
  if (text == "false" || text == "False") return false;
  if (const auto large = parse_digits<std::uint64_t>(text)) return attr("", *large).value;
  if (const auto integer = read_number<std::int64_t>(text)) return *integer;
  if (const auto real = read_number<double>(text)) return *real;

  if (text.starts_with('[') || text.starts_with('(')) {
    const bool closed = is_enclosed(text, '[', ']') || is_enclosed(text, '(', ')');
    auto list = closed ? read_list(text.substr(1, text.size() - 2)) : std::nullopt;
    if (!list) refuse_value(text, "is no list of numbers, such as [2,3]");
    return std::move(*list);
  }
  if (text.find(',') == std::string_view::npos) return std::string(text);
  return read_list(text).value_or(std::string(text));
}

}  // namespace

int parse_count(std::string_view text, int most) {
  const int count = parse_digits<int>(text).value_or(0);
  if (count < 1 || count > most) refuse_value(text, fmt::format("is no whole number from 1 to {}", most));
  return count;
}

std::size_t parse_size(std::string_view text) {
  const auto [number, unit] = read_quantity(text);
  const std::optional<double> scale = bytes_in(unit);
  if (!number || !scale) refuse_value(text, "is no size, such as 512M or 2GiB");
  const double bytes = *number * *scale;
  if (bytes >= 0x1p63 || (bytes > 0 && bytes < 1)) refuse_value(text, "is out of range");
  return static_cast<std::size_t>(std::llround(bytes));
}

LogFormat parse_log_format(std::string_view text) {
  const std::string name = lower_case(std::string(text));
  if (name != "text" && name != "json") refuse_value(text, "is neither text nor json");
  return name == "json" ? LogFormat::json : LogFormat::text;
}

LogLevel parse_log_level(std::string_view text) {
  for (std::size_t level = 0; level < level_names.size(); ++level) {
    if (lower_case(std::string(text)) == level_names[level]) return static_cast<LogLevel>(level);
  }
  refuse_value(text, "is none of debug, info, warning and error");
}

std::string_view to_string(LogLevel level) noexcept { return level_names[static_cast<std::size_t>(level)]; }

Attribute parse_attribute(std::string_view text) {
  const std::size_t equals = text.find('=');
  const std::string_view name = trim(text.substr(0, equals));
  if (equals == std::string_view::npos || name.empty()) refuse_value(text, "is not NAME=VALUE, such as k=3");
  return {std::string(name), read_value(trim(text.substr(equals + 1)))};
}

void parse_quota(std::string_view text, Quotas& quotas) {
  const std::size_t equals = text.find('=');
  if (equals == std::string_view::npos) {
    refuse_value(text, "is not NAME=VALUE, such as tensor_bytes=64M; the names are " + quota_names());
  }
  const std::string_view name = trim(text.substr(0, equals));
  const std::string_view value = trim(text.substr(equals + 1));
  for (const auto& [known, field] : quota_fields) {
    if (known != name) continue;
    if (value.find('.') != std::string_view::npos && is_digit(value.back())) refuse_value(value, "is no whole number");
    quotas.*field = parse_size(value);
    return check(quotas);
  }
  refuse_value(name, "is no quota; the names are " + quota_names());
}

std::string quota_names() {
  std::string names;
  for (const auto& [name, field] : quota_fields) names += fmt::format("{}{}", names.empty() ? "" : ", ", name);
  return names;
}

}  // namespace coterie::detail
