// What a server tells its `MetricSink`. docs/operations.md has the same list.

#include <coterie/base/version.hpp>

#include <exception>
#include <limits>

#include "base/text.hpp"
#include "server/service.hpp"

namespace coterie::detail {
namespace {

class Snapshot {
 public:
  using Labels = std::vector<std::pair<std::string, std::string>>;

  template <class Number>
  void gauge(std::string_view name, std::string help, Number value, Labels labels = {}) {
    add(name, std::move(help), Metric::Kind::gauge, static_cast<double>(value), std::move(labels));
  }

  void counter(std::string_view name, std::string help, std::uint64_t value, Labels labels = {}) {
    add(name, std::move(help), Metric::Kind::counter, static_cast<double>(value), std::move(labels));
  }

  void histogram(std::string_view name, std::string help, const Histogram& times, Labels labels = {}) {
    Metric& metric = add(name, std::move(help), Metric::Kind::histogram, times.sum.count(), std::move(labels));
    std::uint64_t count = 0;
    for (std::size_t i = 0; i < times.counts.size(); ++i) {
      count += times.counts[i];
      metric.buckets.push_back(
          {i < Histogram::bounds ? Histogram::bound_in_seconds(i) : std::numeric_limits<double>::infinity(), count});
    }
  }

  std::vector<Metric> take() noexcept { return std::move(metrics_); }

 private:
  Metric& add(std::string_view name, std::string help, Metric::Kind kind, double value, Labels labels) {
    return metrics_.emplace_back(
        Metric{"coterie_" + std::string(name), std::move(help), kind, std::move(labels), value});
  }

  std::vector<Metric> metrics_;
};

void add_stats(Snapshot& out, const Stats& stats) {
  out.gauge("contexts", "Contexts that have a session here.", stats.contexts);
  out.gauge("handles", "Tensors that a client has a name for.", stats.handles);
  out.gauge("handle_bytes", "Bytes of the tensors that handles and unfinished ops hold.", stats.bytes);
  out.gauge("allocated_bytes", "Tensor memory that counts against max_memory.", stats.allocated_bytes);
  out.gauge("resources", "Resources and variables.", stats.resources);
  out.gauge("functions", "Parts of traced functions.", stats.functions);
  out.gauge("steps", "Steps that have work or resources here.", stats.steps);
  out.gauge("pending_ops", "Ops and transfers that have arrived and not ended.", stats.pending_ops);
  out.gauge("buffered_bytes", "Bytes that wait to be sent or received.", stats.buffered_bytes);
  out.gauge("lent_bytes", "Bytes that other processes of this host read in place.", stats.lent_bytes);
  out.gauge("channels", "Rendezvous channels that hold a value or a waiter.", stats.channels);
  const std::string links = "Open links, to clients and to other workers.";
  out.gauge("links", links, stats.links - stats.shared_memory_links, {{"transport", "tcp"}});
  out.gauge("links", links, stats.shared_memory_links, {{"transport", "shm"}});
}

void add_connections(Snapshot& out, const Admissions& admissions) {
  out.gauge("strangers", "Connections that have yet to finish their handshake.", admissions.strangers());
  out.counter("connections_total", "Connections that have arrived.", admissions.arrived());
  for (std::size_t i = 0; i < Admissions::refusal_names.size(); ++i) {
    out.counter("refused_connections_total", "Connections that ended before they joined a session.",
                admissions.refused()[i], {{"reason", Admissions::refusal_names[i]}});
  }
}

/// Only the ops that have run, whose names the server's own registries bound. An op of several devices is one series.
std::map<std::string, Meters::OfOp> by_op_name(const Meters& meters, const DeviceSet& device_set) {
  std::map<std::string, Meters::OfOp> named;
  for (std::size_t op = 0; op < meters.ops.size(); ++op) {
    const Meters::OfOp& own = meters.ops[op];
    if (own.ran == 0) continue;
    Meters::OfOp& all = named[plain_text(device_set.ops()[op]->name)];
    all.ran += own.ran;
    all.failed += own.failed;
    all.running.sum += own.running.sum;
    for (std::size_t i = 0; i < own.running.counts.size(); ++i) all.running.counts[i] += own.running.counts[i];
  }
  return named;
}

void add_work(Snapshot& out, const Meters& meters, const DeviceSet& device_set) {
  const std::map<std::string, Meters::OfOp> ops = by_op_name(meters, device_set);
  for (const auto& [name, op] : ops) out.counter("ops_total", "Ops whose kernel has run.", op.ran, {{"op", name}});
  for (const auto& [name, op] : ops) {
    out.counter("op_failures_total", "Ops whose kernel threw.", op.failed, {{"op", name}});
  }
  for (const auto& [name, op] : ops) {
    out.histogram("op_run_seconds", "How long kernels ran.", op.running, {{"op", name}});
  }
  out.histogram("op_wait_seconds", "From an op's arrival until its kernel starts.", meters.waiting);
  for (const auto& [kind, times] : meters.collectives) {
    out.histogram("collective_seconds", "From the call of a collective among peers to its result.", times,
                  {{"collective", std::string(kind)}});
  }
}

}  // namespace

std::vector<Metric> Service::metrics() const {
  const Stats now = stats();
  Snapshot out;
  out.gauge("build_info", "Always 1; the label names the release.", 1, {{"version", std::string(version())}});
  out.gauge("uptime_seconds", "How long ago the server started.", Duration(strand_->clock().now() - started_).count());
  add_stats(out, now);
  out.counter("contexts_started_total", "Contexts that were given a session.", totals_.contexts);
  out.counter("contexts_refused_total", "Contexts that the quota refused.", totals_.refused_contexts);
  out.counter("contexts_broken_total", "Contexts that ended because the link to their client did.",
              totals_.broken_contexts);
  out.counter("lease_expiries_total", "Contexts that ended because their client was silent.", totals_.expired_leases);
  out.counter("sent_bytes_total", "Tensor bytes sent to other tasks.", totals_.sent_bytes + now.sent_bytes);
  out.counter("received_bytes_total", "Tensor bytes received from other tasks.",
              totals_.received_bytes + now.received_bytes);
  out.counter("batches_total", "Messages with instructions from clients.", totals_.batches + now.batches);
  add_connections(out, admissions_);
  add_work(out, *meters_, *device_set_);
  return out.take();
}

void Service::report_metrics() {
  if (!metric_sink_) return;
  before_user_code("a metric sink");
  try {
    metric_sink_(metrics());
    sink_failing_ = false;
  } catch (...) {
    if (std::exchange(sink_failing_, true)) return;
    log(log_, LogLevel::warning, "the metric sink threw: " + plain_text(to_error(std::current_exception()).what()));
  }
}

Async<> Service::keep_reporting(std::shared_ptr<Service> self) {
  for (Ticker ticker(self->metrics_period_);;) {
    co_await ticker.tick();
    self->report_metrics();
  }
}

}  // namespace coterie::detail
