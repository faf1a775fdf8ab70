#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace coterie {

/// One series, at one moment. The terms are those of Prometheus; docs/operations.md lists the series of a server.
struct Metric {
  /// How `value` is to be read.
  enum class Kind : std::uint8_t {
    counter,    ///< A total since the server started, which never falls.
    gauge,      ///< How much there is now.
    histogram,  ///< The sum of what was observed since the server started; `buckets` has the counts.
  };
  /// How many observations were no greater than `bound`, those of the earlier buckets included.
  struct Bucket {
    double bound = 0;
    std::uint64_t count = 0;
  };

  /// The metric's name, such as `coterie_ops_total`.
  std::string name{};
  /// A description in one sentence, the same for all series of a name.
  std::string help{};
  Kind kind = Kind::gauge;
  /// Names and values, which tell the series of one name apart. A value is UTF-8 with no control character.
  std::vector<std::pair<std::string, std::string>> labels{};
  double value = 0;
  /// A histogram's buckets, by rising bound. The last bound is infinite.
  std::vector<Bucket> buckets{};
};

/// Receives all the series at once, those of one name side by side. The sink is called on the server's loop, which it
/// must not block. What the sink throws is logged, and changes nothing else.
using MetricSink = std::function<void(const std::vector<Metric>&)>;

}  // namespace coterie
