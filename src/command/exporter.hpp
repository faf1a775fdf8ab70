#pragma once

#include <coterie/base/metrics.hpp>

#include <memory>

#include "cluster/address.hpp"

namespace coterie::detail {

/// Serves the latest snapshot at `/metrics`, by prometheus-cpp and on its threads.
class Exporter {
 public:
  /// Throws `failed_precondition` if this build has no prometheus-cpp.
  static void require();

  /// The host must be an IP address. Throws `unavailable` if it cannot listen there.
  explicit Exporter(Address address);

  /// The listening address, with the port that was really bound.
  const Address& address() const noexcept { return address_; }
  /// The sink that takes each snapshot. The sink may outlive this object.
  const MetricSink& sink() const noexcept { return sink_; }

 private:
  Address address_;
  MetricSink sink_;
  std::shared_ptr<void> exposer_;
};

}  // namespace coterie::detail
