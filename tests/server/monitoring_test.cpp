// A server's metrics, and the quotas on who may come in.

#include <cmath>
#include <map>
#include <set>

#include "server/admissions.hpp"
#include "support/cluster.hpp"
#include "support/gate.hpp"
#include "support/sockets.hpp"

namespace {

/// Keeps the latest snapshot, by `NAME` or `NAME/LABEL`, and notes what no snapshot may do.
class Snapshots {
 public:
  co::ServerOptions options() const {
    co::ServerOptions options;
    options.metrics = [this](const std::vector<co::Metric>& metrics) { take(metrics); };
    options.metrics_period = 2ms;
    return options;
  }

  co::Metric get(const std::string& key) const {
    const std::lock_guard lock(mutex_);
    const auto found = latest_.find("coterie_" + key);
    return found != latest_.end() ? found->second : co::Metric{.value = -1};
  }
  void await(const std::string& key, double value) const {
    CAPTURE(key, value);
    eventually([&] { return get(key).value == value; });
  }
  std::set<std::string> faults() const {
    const std::lock_guard lock(mutex_);
    return faults_;
  }

 private:
  void take(const std::vector<co::Metric>& metrics) const {
    const std::lock_guard lock(mutex_);
    std::map<std::string, co::Metric> next;
    std::set<std::string> names;
    std::string last_name;
    for (const co::Metric& metric : metrics) {
      const std::string key = metric.name + (metric.labels.empty() ? "" : "/" + metric.labels[0].second);
      if (!next.emplace(key, metric).second) faults_.insert(key + " came twice");
      if (!names.insert(metric.name).second && metric.name != last_name) faults_.insert(key + " stood apart");
      last_name = metric.name;
    }
    for (const auto& [key, before] : latest_) {
      if (before.kind != co::Metric::Kind::gauge && next[key].value < before.value) faults_.insert(key + " fell");
    }
    latest_ = std::move(next);
  }

  mutable std::mutex mutex_;
  mutable std::map<std::string, co::Metric> latest_;
  mutable std::set<std::string> faults_;
};

}  // namespace

TEST_CASE("gauges follow what a server holds, and counters outlast its sessions", "[metrics]") {
  const Snapshots seen;
  const Gate gate;
  co::ServerOptions options = seen.options();
  options.ops = gate.added_to();
  Cluster c(1, {}, options);
  for (int round = 1; round <= 2; ++round) {
    const co::Handle held = c.worker(0).run("Hold", ramp(4096));
    if (round == 1) seen.await("pending_ops", 1);
    gate.open();
    CHECK(c.fetch(held) == ramp(4096));
    seen.await("contexts", 1);
    seen.await("handle_bytes", 4096);
    CHECK(c.error_of(c.worker(0).run("MatMul", held, number(1)).ready()).code() == co::Code::invalid_argument);
    c.wait(c.ctx.close());
    seen.await("contexts", 0);
    CHECK(seen.get("handles").value == 0);
    CHECK(seen.get("contexts_started_total").value == round);
    CHECK(seen.get("received_bytes_total").value == 4100 * round);
    CHECK(seen.get("sent_bytes_total").value == 4096 * round);
    CHECK(seen.get("ops_total/Hold").value == round);
    CHECK(seen.get("op_failures_total/Hold").value == 0);
    CHECK(seen.get("op_failures_total/MatMul").value == round);
    c.connect();
  }
  const co::Metric times = seen.get("op_run_seconds/Hold");
  CHECK(times.value > 0);
  CHECK(std::ranges::is_sorted(times.buckets, {}, &co::Metric::Bucket::count));
  REQUIRE(std::isinf(times.buckets.back().bound));
  CHECK(times.buckets.back().count == 2);
  CHECK(seen.get("contexts_broken_total").value == 0);
  CHECK(seen.faults().empty());
}

TEST_CASE("a sink hears of the start and the stop, and of a peer's collectives", "[metrics]") {
  const Snapshots seen;
  Cluster c;
  const std::array ports{Socket::reserve(), Socket::reserve()};
  const auto cluster = co::ClusterSpec::parse("worker=" + ports[0].address() + "," + ports[1].address());
  co::ServerOptions options = seen.options();
  options.metrics_period = 24h;
  options.cluster = cluster;
  options.task = task(0);
  const co::Session first = c.add_server(options).session();
  const co::Session second = c.add_server({.cluster = cluster, .task = task(1)}).session();
  CHECK(seen.get("sent_bytes_total").value == 0);

  const auto [ours, theirs] = c.wait(co::all(first.group("all"), second.group("all")));
  c.wait(co::all(ours.all_reduce(number(1)), theirs.all_reduce(number(2))));
  c.wait(co::all(first.rendezvous().send(task(1), "x", ramp(4096)), second.rendezvous().recv(task(0), "x")));
  c.wait(c.servers[0].stop());
  CHECK(seen.get("sent_bytes_total").value >= 4096);
  const co::Metric times = seen.get("collective_seconds/all_reduce");
  REQUIRE_FALSE(times.buckets.empty());
  CHECK(times.buckets.back().count == 1);
}

TEST_CASE("a sink that throws is logged once, and harms nothing", "[metrics]") {
  const Log log;
  std::atomic<int> calls{0};
  co::ServerOptions options{.log = log.sink()};
  options.metrics_period = 1ms;
  options.metrics = [&](const std::vector<co::Metric>& /*metrics*/) {
    if (++calls % 2 == 1) throw std::runtime_error("disk\nfull");
    throw 42;
  };
  const Cluster c(1, {}, options);
  eventually([&] { return calls > 3; });
  CHECK(c.fetch(c.worker(0).run("MatMul", matrix_m(), matrix_m())) == m_times_m());
  c.wait(c.servers[0].stop());
  CHECK(log.count("sink threw") == 1);
  CHECK(log.count("disk\\x0afull") == 1);
}

TEST_CASE("a bad quota or period stops a start", "[limits]") {
  const Cluster c;
  check_error(c.error_of(co::Server::start({.quotas = {.contexts = 0}})), co::Code::invalid_argument, "contexts");
  check_error(c.error_of(co::Server::start({.quotas = {.strangers = 0}})), co::Code::invalid_argument, "strangers");
  check_error(c.error_of(co::Server::start({.metrics_period = 0s})), co::Code::invalid_argument, "metrics_period");
}

TEST_CASE("a context past the quota is refused at once, and leaves nothing on other tasks", "[limits]") {
  const Snapshots seen;
  co::ServerOptions options = seen.options();
  options.quotas.contexts = 1;
  Cluster c(1, {}, options);
  c.spec.set("worker", 1, c.add_server().address());
  check_error(c.error_of(co::Context::connect(c.spec, {.connect_timeout = 2 * patience})), co::Code::resource_exhausted,
              task(0), "the quota contexts is 1");
  seen.await("contexts_refused_total", 1);
  c.await_stats(1, [](const co::Stats& stats) { return stats.contexts == 0; });
  CHECK(c.fetch(c.worker(0).put(number(1))) == number(1));
  c.wait(c.ctx.close());
  c.connect();
}

TEST_CASE("past the quota the oldest stranger goes, and no link that has shaken hands", "[limits]") {
  const Snapshots seen;
  const Log log;
  co::ServerOptions options = seen.options();
  options.log = log.sink();
  options.quotas.strangers = 3;
  Cluster c(1, {}, options);
  const co::Handle earlier = c.worker(0).put(number(1));
  const co::Context first = c.ctx;

  std::vector<Socket> crowd;
  crowd.reserve(8);
  for (int i = 0; i < 8; ++i) crowd.push_back(Socket::dial(c.servers[0].address()));
  for (std::size_t i = 0; i < 5; ++i) CHECK(crowd[i].hung_up());
  seen.await("refused_connections_total/strangers", 5);
  log.await("from " + crowd[0].address() + ": too many have yet to finish their handshake (the quota strangers is 3)");

  c.connect();
  CHECK(c.fetch(earlier) == number(1));
  crowd.clear();
  seen.await("strangers", 0);
  CHECK(seen.get("connections_total").value >= 10);
  CHECK(seen.faults().empty());
}

TEST_CASE("refused connections are counted by their reason", "[metrics][refusal]") {
  const Snapshots seen;
  co::ServerOptions options = seen.options();
  options.secret = "ours";
  Cluster c;
  const std::string address = c.add_server(options).address();
  Socket::dial(address);
  seen.await("refused_connections_total/hangup", 1);
  Socket::dial(address).write("junk");
  seen.await("refused_connections_total/protocol", 1);
  c.error_of(co::Context::connect(co::ClusterSpec::parse("worker=" + address), {.secret = "theirs"}));
  seen.await("refused_connections_total/unauthenticated", 1);
}

TEST_CASE("a budget of lines is renewed each period, and owns up to what it left out", "[refusal]") {
  const Log log;
  co::detail::LineBudget budget(2);
  const co::detail::Instant start;
  for (const auto time : {0s, 1s, 2s, 9s, 9s}) budget.spend(log.sink(), start + time, co::LogLevel::warning, "early");
  for (const auto time : {10s, 11s, 12s}) budget.spend(log.sink(), start + time, co::LogLevel::warning, "late");
  CHECK(log.count("early") == 2);
  CHECK(log.count("late") == 2);
  CHECK(log.count("left out") == 1);
  CHECK(log.count("late [after 3 such lines") == 1);
}
