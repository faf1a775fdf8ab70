#include "report.hpp"

#include <fmt/format.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cstdio>

namespace bench {
namespace {

using Json = nlohmann::ordered_json;

double four_digits(double value) { return std::stod(fmt::format("{:.4g}", value)); }

/// By nearest rank, so the 99th of fewer than 100 samples is the greatest.
double percentile(const Samples& sorted, std::size_t percent) {
  return sorted.at(((sorted.size() * percent + 99) / 100) - 1);
}

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

std::string cell(const Json& value) {
  if (value.is_null()) return "-";
  return value.is_string() ? value.get<std::string>() : fmt::format("{:.10g}", value.get<double>());
}

template <class Cell>
void print_line(const Cell& at, std::string_view transport, const std::string& note) {
  fmt::print("{:<30} {:<5} {:>10} {:>5} {:>9} {:<6} {:>9} {:>9} {:>5} {:>9} {:>9}{}{}\n", at("workload"), transport,
             at("bytes"), at("ranks"), at("value"), at("unit"), at("min"), at("max"), at("n"), at("p50"), at("p99"),
             note.empty() ? "" : "  ", note);
}

}  // namespace

double median(Samples samples) {
  std::ranges::sort(samples);
  return (samples.at((samples.size() - 1) / 2) + samples.at(samples.size() / 2)) / 2;
}

std::string size_text(std::size_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB"};
  std::size_t unit = 0;
  for (; unit + 1 < units.size() && bytes != 0 && bytes % 1024 == 0; ++unit) bytes /= 1024;
  return fmt::format("{} {}", bytes, units[unit]);
}

void Report::begin(std::string stage, std::string_view transport) {
  stage_ = std::move(stage);
  transport_ = transport;
  progress("");
}

void Report::progress(std::string_view detail) {
  if (!shows_progress_ || form_ == Form::nothing) return;
  clear_progress();
  has_open_line_ = isatty(STDERR_FILENO) != 0;
  fmt::print(stderr, "{}, {}{}{}{}", stage_, transport_, detail.empty() ? "" : ": ", detail,
             has_open_line_ ? "" : "\n");
}

void Report::clear_progress() {
  if (std::exchange(has_open_line_, false)) std::fputs("\r\033[K", stderr);
}

void Report::add(Row row) {
  if (form_ == Form::nothing) return;
  std::ranges::sort(row.samples);
  std::ranges::sort(row.singles);
  const std::size_t n = row.samples.size();
  Json fields{{"peer", "coterie-" + transport_},
              {"workload", row.workload},
              {"bytes", or_null(row.bytes)},
              {"ranks", or_null(row.ranks)},
              {"value", n == 0 ? Json() : Json(four_digits(median(row.samples)))},
              {"unit", row.unit},
              {"min", n == 0 ? Json() : Json(four_digits(row.samples.front()))},
              {"max", n == 0 ? Json() : Json(four_digits(row.samples.back()))},
              {"n", n}};
  if (!row.singles.empty()) {
    fields["p50"] = four_digits(percentile(row.singles, 50));
    fields["p99"] = four_digits(percentile(row.singles, 99));
    fields["singles"] = row.singles.size();
  }

  clear_progress();
  if (form_ == Form::json) {
    if (!row.note.empty()) fields["note"] = row.note;
    fmt::print("{}\n", fields.dump());
  } else {
    if (!std::exchange(has_heading_, true)) print_line([](const char* name) { return name; }, "via", "note");
    print_line([&](const char* name) { return cell(fields[name]); }, transport_, row.note);
  }
  std::fflush(stdout);
}

}  // namespace bench
