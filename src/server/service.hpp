#pragma once

#include <coterie/server/server_options.hpp>

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/latch.hpp"
#include "server/admissions.hpp"
#include "server/head.hpp"
#include "session/session_core.hpp"

namespace coterie::detail {

class PeerSession;

/// A running server, on its strand: it accepts links, answers their calls, and holds a lease for each context.
class Service final : public LoopOwned, public std::enable_shared_from_this<Service> {
 public:
  Service(std::shared_ptr<Strand> strand, ServerOptions options);

  /// Starts serving, and gives the bound address. From then on the loop owns the service, until it is stopped.
  static Async<Address> listen(std::shared_ptr<Service> self, Address address);
  /// Makes the service accept the links of `session` too, and stop it when the server stops.
  void host_session(std::shared_ptr<PeerSession> session);
  /// Ends once the head has listed the server. It stays listed until it drains or stops.
  Async<> join(Enlistment enlistment);
  static Async<> drain(std::shared_ptr<Service> self, Duration grace);
  static Async<> stop(std::shared_ptr<Service> self);
  /// Begins to stop the service, and does not wait.
  void stop_unattended();
  Stats stats() const;
  TaskStatus status(bool with_waits) const;
  const Quotas& quotas() const noexcept { return device_set_->quotas(); }
  const std::shared_ptr<const DeviceSet>& device_set() const noexcept { return device_set_; }
  std::uint64_t incarnation() const noexcept { return incarnation_; }
  const LinkOptions& link_options() const noexcept { return links_; }
  const std::shared_ptr<Mailboxes>& mailboxes() const noexcept { return device_set_->mailboxes(); }

 private:
  using Key = std::pair<std::uint64_t, MemberId>;  // the context, and this task's place in it

  struct Lease {
    std::shared_ptr<SessionCore> session;
    std::shared_ptr<ContextMembership> membership;
    std::shared_ptr<Link> link;
    std::uint32_t attempt = 0;
    std::string task;
    std::unique_ptr<Scope> watch;
  };

  /// Counts since the server started. The traffic is that of ended sessions, which `stats` no longer includes.
  struct Totals {
    std::uint64_t contexts = 0;
    std::uint64_t refused_contexts = 0;
    std::uint64_t broken_contexts = 0;
    std::uint64_t expired_leases = 0;
    std::uint64_t sent_bytes = 0;
    std::uint64_t received_bytes = 0;
    std::uint64_t batches = 0;

    void keep_traffic_of(const SessionCore& session) {
      Stats last;
      session.add_to(last);
      sent_bytes += last.sent_bytes;
      received_bytes += last.received_bytes;
      batches += last.batches;
    }
  };

  static Async<> accept_all(std::shared_ptr<Service> self);
  static Async<> admit(std::shared_ptr<Service> self, std::unique_ptr<Stream> stream);
  static Async<Reply> answer(std::weak_ptr<Service> weak, std::shared_ptr<Link> link, Request request);
  static Async<Reply> answer_in_context(std::weak_ptr<Service> weak, Key key, MemberId from, Request request);
  static Async<> watch_lease(std::shared_ptr<Service> self, Key key, std::shared_ptr<Link> link, Duration keep_alive);
  static Async<> close_links(Links links, Error reason);
  static Async<> log_long_waits(std::shared_ptr<Service> self);
  static Async<> trim_memory(std::shared_ptr<Service> self);
  static Async<> keep_reporting(std::shared_ptr<Service> self);
  static Async<> drain_and_stop(std::shared_ptr<Service> self, Duration grace);
  static Async<> shut_down(std::shared_ptr<Service> self);

  Reply on(const std::shared_ptr<Link>& link, const CreateContext& request);
  Reply on(const std::shared_ptr<Link>& link, const Attach& request);
  Reply on(const std::shared_ptr<Link>& link, const Explain& request);
  Reply on(const std::shared_ptr<Link>& link, const GetStatus& request);
  Reply on(const std::shared_ptr<Link>& link, const Enlist& request);

  Error why_gone(Key key) const;
  void end_lease(Key key, Code code, const std::string& why, LogLevel level);
  std::vector<Metric> metrics() const;
  void report_metrics();
  void abandon() noexcept override;

  const std::shared_ptr<Strand> strand_;
  const LinkOptions links_;
  const LogSink log_;
  const Instant started_ = strand_->clock().now();
  const MetricSink metric_sink_;
  const Duration metrics_period_;
  const Duration long_wait_;
  const std::shared_ptr<Meters> meters_;
  const std::shared_ptr<const DeviceSet> device_set_;
  const std::uint64_t incarnation_;
  Admissions admissions_;
  LineBudget quota_lines_{1};
  Totals totals_;
  std::string host_;
  std::unique_ptr<Listener> listener_;
  std::map<Key, Lease> leases_;
  std::shared_ptr<PeerSession> own_session_;
  std::deque<std::pair<Key, Error>> ended_;  // the latest, to tell late callers why
  const std::shared_ptr<Head> head_;
  Scope enlisted_;
  Scope serving_;
  Scope closing_links_;
  Scope stopping_;
  /// Whether the server may listen beyond loopback.
  const bool guarded_;
  Latch stopped_;
  bool stop_begun_ = false;
  bool draining_ = false;
  bool trimming_ = false;
  bool sink_failing_ = false;
};

}  // namespace coterie::detail
