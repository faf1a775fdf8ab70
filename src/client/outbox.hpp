#pragma once

#include <coterie/client/remote_call.hpp>

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/checked_mutex.hpp"
#include "base/strand.hpp"
#include "base/sweeps.hpp"
#include "client/member.hpp"
#include "client/sites.hpp"
#include "wire/messages.hpp"

namespace coterie::detail {

/// A batch for one member, with the client's own halves of its transfers.
struct OutgoingBatch {
  struct Put {
    Id transfer = 0;
    StepId step = 0;
    Outcome outcome{};
  };

  std::shared_ptr<Member> member;
  Batch batch{};
  List<Put> puts{};
  List<std::pair<Id, Promise<Tensor>>> fetches{};
  List<std::pair<Id, CallPtr>> calls{};
  /// See `Member::has_own_work`.
  bool has_own_work = false;
  /// In `Mode::sync`: later batches wait until the member reports this barrier.
  Id barrier = 0;
  std::size_t weight = 0;
};

/// Turns calls from any thread into batches. Its one lock puts all of a context's instructions in one order, and the
/// strand collects whatever was written while it was busy.
class Outbox {
 public:
  /// Holds the outbox's lock, so the instructions written through one `Writer` are consecutive.
  class Writer {
   public:
    /// A `Timeline` shows the transfers that this writer adds as part of `step`.
    explicit Writer(Outbox& outbox, StepId step = 0) : outbox_(outbox), lock_(outbox.mutex_), step_(step) {}
    Writer(const Writer&) = delete;
    Writer& operator=(const Writer&) = delete;
    ~Writer();

    /// If the context is closed, throws the reason.
    void check_open() const;
    bool open() const noexcept { return !outbox_.closed_; }
    /// Throws `resource_exhausted` if the member's queue is full, or would be with `bytes` more.
    void check_room(const Member& member, std::size_t bytes = 0) const;

    /// Reserves `count` consecutive ids, and returns the first.
    Id new_ids(std::size_t count = 1) noexcept { return std::exchange(outbox_.next_id_, outbox_.next_id_ + count); }
    void add(const std::shared_ptr<Member>& member, const Instruction& instruction, std::span<const Id> operands = {},
             std::span<Attribute> attributes = {});
    void release(const std::shared_ptr<Member>& member, Id id);
    /// Sends `tensor` to `member`, and returns its id there.
    Id put(const std::shared_ptr<Member>& member, std::uint16_t device, Tensor tensor);
    /// Copies the result `source` from `from` to `to`, and returns its id there. Without `with_tensor`, only its
    /// success or failure is sent.
    Id copy(const std::shared_ptr<Member>& from, Id source, const std::shared_ptr<Member>& to, std::uint16_t device,
            bool with_tensor);
    /// Returns the transfer's id.
    Id fetch(const std::shared_ptr<Member>& from, Id source, bool with_tensor, Promise<Tensor> promise);
    void invoke(const std::shared_ptr<Member>& member, const Instruction& instruction, std::span<const Id> operands,
                const CallDetails& details, CallPtr call);
    /// Says that what follows is a pool's, which deals with its loss, so that `sync` need not report that.
    void write_for_pool() noexcept { for_pool_ = true; }
    void define(const std::shared_ptr<Member>& member, std::shared_ptr<const Part> part);
    void call(const std::shared_ptr<Member>& member, const Part& part, Id base, StepId step,
              std::span<const Id> arguments);
    /// Notes that `member` has ops of `step`. `add` does so for the instruction's own step.
    void touch(const std::shared_ptr<Member>& member, StepId step);
    /// The members that have been given ops of a step that is ending.
    Members take_members_of(StepId step);
    /// Queues the cancellation of `step`. It is collected with the batches, and sent before them.
    void cancel(StepId step);
    /// Holds back everything later until all that `member` has been given has ended.
    void hold_for(const std::shared_ptr<Member>& member);

    /// Whether the caller, who has issued an op, should `send_early`.
    bool should_send() noexcept { return filled_ || (outbox_.eager_ops_ != 0 && outbox_.eager_ops_-- != 0); }
    Sites& sites() const noexcept { return outbox_.sites_; }
    /// Counts the `resource_exhausted` failures that tasks have reported. After one, an earlier put may have failed.
    std::uint64_t& exhaustions() noexcept { return outbox_.exhaustions_; }

   private:
    OutgoingBatch& batch_for(const std::shared_ptr<Member>& member);

    Outbox& outbox_;
    std::unique_lock<CheckedMutex> lock_;
    StepId step_;
    bool wake_ = false;
    bool filled_ = false;
    bool for_pool_ = false;
  };

  /// Takes the batches and sends them. It is used on the strand.
  class Collector {
   public:
    virtual void collect() = 0;
    /// Called when a producer on the strand has filled a batch, so that it is sent while the next one fills, or may
    /// compute for long before it lets the loop run.
    virtual void collect_early() = 0;

   protected:
    ~Collector() = default;
  };

  Outbox(std::shared_ptr<Strand> strand, const Limits& limits) : strand_(std::move(strand)), limits_(limits) {}
  void set_collector(std::weak_ptr<Collector> collector) { collector_ = std::move(collector); }

  std::shared_ptr<const ClusterSnapshot> snapshot() const;
  Async<> throttle();
  /// `failure`, with the line of the op that it comes from.
  FailurePtr locate(const FailurePtr& failure) const;

  /// Calls `collect_early` if this is the strand. Use it after `Writer::should_send`, once the lock is released.
  void send_early();

  // For the strand.

  /// Swaps what has been written with `batches`, which must be empty, and returns the steps that have been cancelled.
  std::vector<StepId> take(std::vector<OutgoingBatch>& batches);
  /// Like `take`, but takes nothing and returns false unless all is for live workers, with no barrier or cancellation.
  bool take_for_workers(std::vector<OutgoingBatch>& batches);
  void on_progress(Member& member, std::uint64_t ended, std::int64_t drained);
  /// Marks the member gone, and says whether it had unfinished work.
  bool fail(Member& member, FailurePtr failure);
  /// Replaces the snapshot, and points each `TaskSlot` to the member that `members` has under the same id.
  void publish(std::shared_ptr<const ClusterSnapshot> snapshot, const Members& members);
  void close(const Error& reason);

 private:
  void begin_round();
  void update_congestion(Member& member) noexcept;
  void wake_producers(std::unique_lock<CheckedMutex>& lock);

  const std::shared_ptr<Strand> strand_;
  const Limits limits_;
  std::weak_ptr<Collector> collector_;

  mutable CheckedMutex mutex_;
  std::shared_ptr<const ClusterSnapshot> snapshot_;
  std::vector<OutgoingBatch> batches_;
  std::vector<StepId> cancelled_;
  std::map<StepId, Members> members_of_steps_;
  /// Grows whenever the open batches are closed. A batch can be added to only in the round in which it was begun.
  std::uint64_t round_ = 1;
  /// Whether the last batches were taken early, so that the next are likely to fill too.
  bool streaming_ = false;
  /// When `throttle` first saw the batches that are now unsent.
  std::optional<Instant> first_seen_;
  /// When the first of those was begun, and when batches were last taken.
  Instant begun_at_;
  std::optional<Instant> taken_at_;
  /// How many more ops are sent as they are issued: see `begin_round`.
  unsigned eager_ops_ = 0;
  Id next_id_ = 1;
  std::uint64_t exhaustions_ = 0;
  std::size_t congested_ = 0;
  std::vector<Promise<>> producers_;
  Sweeps sweeps_;
  Sites sites_;
  std::optional<Error> closed_;
};

}  // namespace coterie::detail
