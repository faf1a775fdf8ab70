#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace bench {

using Samples = std::vector<double>;

/// Of at least one sample.
double median(Samples samples);

/// One figure. It is shown as the median, the least and the greatest of its samples.
struct Row {
  std::string workload;
  Samples samples;
  std::string unit;
  std::optional<std::size_t> bytes{};
  /// How many processes took part, the client included.
  std::optional<int> ranks = 2;
  std::string note{};
};

/// Prints each row to standard output as it comes: in a table, or as one JSON object a line.
class Report {
 public:
  Report(std::string peer, bool json) : peer_(std::move(peer)), json_(json) {}

  void add(Row row);

 private:
  std::string peer_;
  bool json_;
  bool has_heading_ = false;
};

}  // namespace bench
