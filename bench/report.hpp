#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace bench {

using Samples = std::vector<double>;

/// Of at least one sample.
double median(Samples samples);

/// As in `64 KiB`.
std::string size_text(std::size_t bytes);

/// One figure. It is shown as the median, the least and the greatest of its samples.
struct Row {
  std::string workload;
  Samples samples;
  std::string unit;
  std::optional<std::size_t> bytes{};
  /// How many processes took part, the client included.
  std::optional<int> ranks = 2;
  std::string note{};
  /// The times of single operations, which are shown as their median and their 99th percentile.
  Samples singles{};
};

/// Prints each row to standard output as it comes, and what is being measured meanwhile to standard error.
class Report {
 public:
  enum class Form { table, json, nothing };

  Report(Form form, bool shows_progress) : form_(form), shows_progress_(shows_progress) {}

  /// The rows that follow were measured over `transport`, as a part of `stage`.
  void begin(std::string stage, std::string_view transport);
  void progress(std::string_view detail);
  /// Takes the line of progress off the terminal.
  void clear_progress();
  void add(Row row);

 private:
  Form form_;
  bool shows_progress_;
  bool has_heading_ = false;
  bool has_open_line_ = false;
  std::string stage_, transport_;
};

}  // namespace bench
