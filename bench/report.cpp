#include "report.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstdio>

namespace bench {
namespace {

using Json = nlohmann::ordered_json;

double four_digits(double value) { return std::stod(fmt::format("{:.4g}", value)); }

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

std::string cell(const Json& value) {
  if (value.is_null()) return "-";
  return value.is_string() ? value.get<std::string>() : fmt::format("{:.10g}", value.get<double>());
}

template <class Cell>
void print_line(const Cell& at, const std::string& note) {
  fmt::print("{:<27} {:>9} {:>5} {:>11} {:<6} {:>11} {:>11} {:>2}{}{}\n", at("workload"), at("bytes"), at("ranks"),
             at("value"), at("unit"), at("min"), at("max"), at("n"), note.empty() ? "" : "  ", note);
}

}  // namespace

double median(Samples samples) {
  std::ranges::sort(samples);
  return (samples.at((samples.size() - 1) / 2) + samples.at(samples.size() / 2)) / 2;
}

void Report::add(Row row) {
  std::ranges::sort(row.samples);
  const std::size_t n = row.samples.size();
  Json fields{{"peer", peer_},
              {"workload", row.workload},
              {"bytes", or_null(row.bytes)},
              {"ranks", or_null(row.ranks)},
              {"value", n == 0 ? Json() : Json(four_digits(median(row.samples)))},
              {"unit", row.unit},
              {"min", n == 0 ? Json() : Json(four_digits(row.samples.front()))},
              {"max", n == 0 ? Json() : Json(four_digits(row.samples.back()))},
              {"n", n}};
  if (json_) {
    if (!row.note.empty()) fields["note"] = row.note;
    fmt::print("{}\n", fields.dump());
  } else {
    if (!std::exchange(has_heading_, true)) print_line([](const char* name) { return name; }, "note");
    print_line([&](const char* name) { return cell(fields.at(name)); }, row.note);
  }
  std::fflush(stdout);
}

}  // namespace bench
