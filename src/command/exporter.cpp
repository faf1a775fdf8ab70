#include "command/exporter.hpp"

#include "command/features.hpp"
#include "command/terminal.hpp"

#include <csignal>
#include <cstdint>
#include <exception>
#include <mutex>
#include <utility>
#include <vector>

#if COTERIE_HAS_PROMETHEUS
#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>
#endif

namespace coterie::detail {

#if COTERIE_HAS_PROMETHEUS

namespace {

prometheus::MetricType type_of(Metric::Kind kind) {
  if (kind == Metric::Kind::histogram) return prometheus::MetricType::Histogram;
  return kind == Metric::Kind::counter ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge;
}

/// Sets the value for every kind of metric. The family's type decides which of them prometheus-cpp reads.
prometheus::ClientMetric series_of(const Metric& metric) {
  prometheus::ClientMetric series;
  for (const auto& [name, value] : metric.labels) series.label.push_back({name, value});
  series.counter.value = series.gauge.value = series.histogram.sample_sum = metric.value;
  for (const Metric::Bucket& bucket : metric.buckets) {
    series.histogram.bucket.push_back({bucket.count, bucket.bound});
    series.histogram.sample_count = bucket.count;
  }
  return series;
}

class LatestSnapshot final : public prometheus::Collectable {
 public:
  void set(std::vector<Metric> metrics) {
    auto next = std::make_shared<const std::vector<Metric>>(std::move(metrics));
    const std::lock_guard lock(mutex_);
    metrics_.swap(next);
  }

  std::vector<prometheus::MetricFamily> Collect() const override {
    std::vector<prometheus::MetricFamily> families;
    const auto metrics = get();
    for (const Metric& metric : *metrics) {
      if (families.empty() || families.back().name != metric.name) {
        families.push_back({metric.name, metric.help, type_of(metric.kind), {}});
      }
      families.back().metric.push_back(series_of(metric));
    }
    return families;
  }

 private:
  std::shared_ptr<const std::vector<Metric>> get() const {
    const std::lock_guard lock(mutex_);
    return metrics_;
  }

  mutable std::mutex mutex_;
  std::shared_ptr<const std::vector<Metric>> metrics_ = std::make_shared<const std::vector<Metric>>();
};

}  // namespace

void Exporter::require() {}

Exporter::Exporter(Address address) : address_(std::move(address)) {
  // Each thread of the HTTP server sets SIGPIPE to be ignored as it starts, which a process that a kernel starts would
  // inherit. Nothing tells when they have all started, so every snapshot restores the old handler.
  struct sigaction on_broken_pipe{};
  sigaction(SIGPIPE, nullptr, &on_broken_pipe);
  const auto latest = std::make_shared<LatestSnapshot>();
  sink_ = [latest, on_broken_pipe](const std::vector<Metric>& metrics) {
    sigaction(SIGPIPE, &on_broken_pipe, nullptr);
    latest->set(metrics);
  };

  // A connection that sends nothing holds a thread until it times out.
  std::vector<std::string> options{"listening_ports", address_.str(), "num_threads", "4", "request_timeout_ms", "3000"};
  try {
    const BlockedSignals inherited;
    const auto exposer = std::make_shared<prometheus::Exposer>(std::move(options));
    exposer->RegisterCollectable(latest);
    address_.port = static_cast<std::uint16_t>(exposer->GetListeningPorts().at(0));
    exposer_ = exposer;
  } catch (const std::exception& error) {
    const bool is_ipv6 = address_.host.find(':') != std::string::npos;
    const std::string why = is_ipv6 ? "prometheus-cpp's HTTP server seems to be built without IPv6" : error.what();
    throw Error(Code::unavailable, "cannot listen on " + address_.str() + ": " + why);
  }
}

#else

void Exporter::require() {
  throw Error(Code::failed_precondition,
              "this build has no prometheus-cpp: install it, and configure with -Dprometheus=enabled");
}

Exporter::Exporter(Address address) : address_(std::move(address)) { require(); }

#endif

}  // namespace coterie::detail
