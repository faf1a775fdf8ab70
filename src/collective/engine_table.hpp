#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "collective/group_engine.hpp"
#include "membership/membership.hpp"

namespace coterie::detail {

/// A session's `GroupEngine`s. It routes pieces and aborts to them, keeps the messages that come before their engine
/// is opened, and gives time to the engines that have work. Used on the session's strand.
///
/// An engine serves either a generation of a named group, or one rank of one collective of `coterie::ops`. The ranks of
/// such an op have consecutive instruction ids, and the id of rank 0 names the collective on the wire.
class EngineTable final : private GroupEngine::Owner {
 public:
  /// The session. See `GroupEngine::Owner` for each method.
  class Host {
   public:
    virtual bool has_ended(StepId step) const = 0;
    virtual void turn_soon() = 0;
    virtual bool observed() const noexcept = 0;
    virtual void record(CollectiveSpec::Kind kind, StepId step, Instant start, std::size_t bytes, bool failed) = 0;

   protected:
    ~Host() = default;
  };

  /// `membership` and `host` are used until `end`.
  EngineTable(std::shared_ptr<Strand> strand, Membership& membership, std::shared_ptr<Allocator> allocator,
              Combine combine, Host& host);

  // For named groups.

  /// `shared` needs no strand or engine yet.
  std::shared_ptr<GroupEngine> open_group(std::shared_ptr<GroupShared> shared, std::uint64_t id,
                                          std::vector<MemberId> members) override;
  GroupEngine* find(std::uint64_t key) const noexcept;
  /// Ends the engine. Later messages for it are dropped.
  void close_group(GroupEngine& engine, const Error& reason) override;
  /// While any group is being formed here, a generation that includes this task may be on its way. At other times, a
  /// message for an unknown generation is answered with an abort: a partition can leave a rank that counts on this
  /// task in a generation that this task will never open.
  void expect_group() noexcept { ++expected_groups_; }
  void stop_expecting_group();
  /// Sends `abort` to a process once it is linked.
  void send_when_linked(const std::string& group, const Contact& process, CollectiveAbort abort);

  // For ops, by the ids of their instructions.

  /// Called when the instruction arrives. `deliver` is called once after `start_op`, unless the op is abandoned.
  void open_op(Id op, std::uint32_t rank, std::span<const Place> places, std::function<void(Outcome)> deliver);
  void start_op(Id op, CollectiveSpec spec, Tensor tensor);
  /// Makes the other ranks fail with `failure`. It does nothing if the op has been delivered.
  void abandon_op(Id op, const FailurePtr& failure);
  std::vector<DeviceName> awaited_by_op(Id op) const;

  // For the session.

  /// The key of the engine that a `Round`, a `Piece` or a `CollectiveAbort` is for. Zero for any other message.
  static std::uint64_t key_of(const DataMessage& message) noexcept;
  /// For a message that has a key.
  void on_message(MemberId from, DataMessage&& message);
  Tensor place_for(MemberId from, const Piece& piece, const Payload& payload) const;
  void on_lost(MemberId member, const FailurePtr& failure);
  /// The link to a live member was reset, and what was on it is lost.
  void on_reset(MemberId member, const FailurePtr& failure);
  void on_linked(MemberId member);
  /// `GroupEngine::leave`, for every named group.
  void leave_all(const FailurePtr& reason);
  void end_step(StepId step);
  bool has_work() const noexcept { return !ready_.empty() || !local_.empty(); }
  void work();
  void end(const Error& reason);
  void add_to(Stats& stats) const;
  void add_to(StatusBuilder& status) const;

 private:
  struct Op {
    std::shared_ptr<GroupEngine> engine;
    /// Empty once the op has been delivered or abandoned. The engine then lasts only until its aborts are sent.
    std::function<void(Outcome)> deliver;
  };

  void send(MemberId to, DataMessage&& message) override;
  /// Says that the group will never open here, to whoever has sent or sends something for it.
  void refuse_group(std::uint64_t id, const FailurePtr& failure) override;
  /// As `expect_group`, for the one id that a running `split` will give this member's part.
  void expect_part(std::uint64_t id, bool expected) override;
  std::size_t open_groups() const noexcept override { return groups_.size(); }
  void watch(MemberId member) override { membership_.watch(member); }
  LinkTable& links() const noexcept override { return membership_.links(); }
  bool has_ended(StepId step) const override { return host_.has_ended(step); }
  void schedule(GroupEngine& engine) override { ready_.push_back(engine.shared_from_this()); }
  void flush() override;
  void turn_soon() override { host_.turn_soon(); }
  bool observed() const noexcept override { return host_.observed(); }
  void record(CollectiveSpec::Kind kind, StepId step, Instant start, std::size_t bytes, bool failed) override {
    host_.record(kind, step, start, bytes, failed);
  }

  std::shared_ptr<GroupEngine> open(GroupEngine::Setup setup);
  void catch_up(GroupEngine& engine, std::uint64_t key, std::span<const MemberId> members);
  void keep_early(std::uint64_t id, MemberId from, DataMessage&& message);
  void abort_unknown_groups();
  void drop_early_from(MemberId member, const FailurePtr& failure);

  const std::shared_ptr<Strand> strand_;
  Membership& membership_;
  const std::shared_ptr<Allocator> allocator_;
  const Combine combine_;
  Host& host_;

  std::map<std::uint64_t, std::shared_ptr<GroupEngine>> groups_;
  std::map<Id, Op> ops_;
  /// Ops arrive in the order of their ids, so a message for an unknown op up to this one is late, not early.
  Id last_op_ = 0;
  std::vector<std::shared_ptr<GroupEngine>> ready_;
  /// Messages between two ranks on this task.
  std::vector<DataMessage> local_;

  /// By the generation's id, or the op's.
  std::map<std::uint64_t, std::vector<std::pair<MemberId, DataMessage>>> early_;
  /// The latest generations that were aborted before they were opened here.
  std::deque<CollectiveAbort> early_aborts_;
  /// The latest generations that were closed.
  std::deque<std::uint64_t> closed_;
  /// Generations that are not known here, each with a member that has sent something for it.
  std::set<std::pair<std::uint64_t, MemberId>> unknown_senders_;
  std::size_t expected_groups_ = 0;
  std::set<std::uint64_t> expected_parts_;
  /// By task and group: the incarnation that is to get the abort.
  std::map<DeviceName, std::map<std::string, std::pair<std::uint64_t, CollectiveAbort>>> unsent_aborts_;
};

}  // namespace coterie::detail
