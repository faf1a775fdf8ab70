#pragma once

#include <coterie/client/remote_call.hpp>

#include <memory>
#include <vector>

#include "base/checked_mutex.hpp"
#include "base/id_map.hpp"
#include "client/outbox.hpp"
#include "client/unseen_failures.hpp"

namespace coterie::detail {

struct DeviceState;

/// A context's calls of procedures: it writes them to the outbox, and matches the answers of those that are in flight.
class CallTable final : public CallPort {
 public:
  /// The driver. It is used on the strand.
  class Host {
   public:
    virtual const Members& members() const noexcept = 0;
    virtual UnseenFailures& unseen_failures() noexcept = 0;
    /// Sends the request behind all that has been written to the outbox.
    virtual void send_withdraw(MemberId to, Withdraw request) = 0;
    /// `reconnects` may give more than it did.
    virtual void on_reconnect_wanted() = 0;

   protected:
    ~Host() = default;
  };

  CallTable(std::shared_ptr<Strand> strand, std::shared_ptr<Outbox> outbox)
      : strand_(std::move(strand)), outbox_(std::move(outbox)) {}

  /// Issues a call on one device, in order with this thread's ops. A fault ends the call, and is not thrown.
  void issue(const DeviceState& device, const CallPtr& call, const CallOptions& options);

  void prepare(RemoteCall& call, const CallOptions& options) override;
  void watch_deadline(const CallPtr& call) override;
  void cancel(CallPtr call) override;
  void mark_seen(std::uint64_t origin) override;
  void subscribe(std::weak_ptr<CallListener> listener, const DeviceName& tasks, bool reconnect) override;
  void post(std::function<void()> task) override { strand_->post_internal(std::move(task)); }
  bool on_strand() const noexcept override { return strand_->running_here(); }

  // The rest is for the strand.

  std::vector<Worker> workers(const DeviceName& tasks) const override;
  std::uint32_t holder_of(const Handle& handle) const override;
  void start(std::uint32_t worker, const CallPtr& call) override;
  void send_early() override;
  void recall(const RemoteCall& call) override;
  Instant now() const override { return strand_->clock().now(); }
  Clock::Alarm set_alarm(Instant when, std::function<void()> ring) override;

  /// `host` is used until `close`.
  void open(Host& host);
  /// Takes over the calls of a batch that is about to be sent, or fails them if its member is gone.
  void take_calls(OutgoingBatch& outgoing);
  void on_answer(MemberId from, Answer&& answer);
  void on_departure(const Member& member, CallListener::Departure departure);
  void on_workers_changed();
  /// Whether a pool wants that task back when it is lost.
  bool reconnects(const DeviceName& task);
  void close(const Error& reason);

 private:
  struct InFlight {
    CallPtr call;
    MemberId member = 0;
  };
  struct Subscription {
    std::weak_ptr<CallListener> listener;
    DeviceName tasks;
    bool reconnect;
  };

  std::shared_ptr<CallTable> self() { return std::static_pointer_cast<CallTable>(shared_from_this()); }
  /// `device` has the step and the turn, and is null for a pool's call.
  void write(Outbox::Writer& writer, const std::shared_ptr<Member>& member, std::uint16_t index,
             const DeviceState* device, const CallPtr& call, std::vector<std::string>& log);
  void give_up(RemoteCall& call, const Error& error);
  std::vector<std::shared_ptr<CallListener>> listeners();

  const std::shared_ptr<Strand> strand_;
  const std::shared_ptr<Outbox> outbox_;
  std::atomic<std::uint64_t> last_id_{0};
  Host* host_ = nullptr;
  IdMap<InFlight> in_flight_;
  bool should_send_ = false;

  CheckedMutex mutex_;
  std::vector<Subscription> subscriptions_;
  std::optional<Error> closed_;
};

}  // namespace coterie::detail
