#pragma once

#include <coterie/base/promise.hpp>
#include <coterie/cluster/stats.hpp>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/meters.hpp"
#include "base/strand.hpp"
#include "cluster/status_builder.hpp"
#include "collective/collective.hpp"
#include "wire/messages.hpp"

namespace coterie::detail {

class GroupEngine;

/// What users' `Group`s of one generation share. It may outlive the loop.
struct GroupShared {
  std::string name;
  std::uint64_t generation = 0;
  std::vector<DeviceName> tasks;
  std::uint32_t rank = 0;
  std::shared_ptr<Strand> strand;
  std::weak_ptr<GroupEngine> engine{};  // locked only on the strand
  /// Why the circle has gone; on the strand.
  std::optional<Error> ended{};
  /// Calls that are on their way to the strand, and that a call made on it must not overtake.
  std::atomic<std::uint32_t> posted{0};
  std::atomic<bool> joiners_waiting{false};
};

struct GroupState {
  std::shared_ptr<GroupShared> shared;
  StepId step = 0;
};

/// One generation of a group on one member: it gives collectives their turns, and decides which can no longer end.
///
/// A member that learns of a loss starts nothing more, and tells its neighbours which collectives it is still running;
/// they do the same. A running collective fails only when someone that it still needs has given it up. So the loss
/// reaches everyone, and yet a member that leaves after its last collective fails nobody who is still finishing that.
/// It is used on one strand.
class GroupEngine final : public std::enable_shared_from_this<GroupEngine>, private Collective::Host {
 public:
  class Owner : public MessageSink {
   public:
    virtual void watch(MemberId member) = 0;
    virtual bool has_ended(StepId step) const = 0;
    /// Asks for `work`, and for what was sent to be written: now, or from the loop.
    virtual void turn() = 0;
    virtual void turn_soon() = 0;
    /// Null unless somebody reads them.
    virtual Meters* meters() const noexcept = 0;

   protected:
    ~Owner() = default;
  };

  struct Finished {
    Tensor tensor;
    bool joiners = false;
  };

  /// `members` are by rank. `owner` is used until `end`.
  GroupEngine(std::shared_ptr<GroupShared> shared, std::uint64_t id, std::vector<MemberId> members,
              std::shared_ptr<Allocator> allocator, Combine combine, Owner& owner);

  const std::shared_ptr<GroupShared>& shared() const noexcept { return shared_; }
  void watch_neighbours();
  void set_joiners(bool waiting) noexcept { joiners_ = waiting; }

  void start(StepId step, CollectiveSpec spec, Tensor tensor, Promise<Finished> promise);
  /// Ends the wait, saying who is missing. The collective goes on.
  void cancel(const Promise<Finished>& promise);

  void on_piece(MemberId from, Piece&& piece);
  void on_abort(MemberId from, const CollectiveAbort& halt);
  Tensor place_for(MemberId from, const Piece& piece, DType dtype, std::size_t length) const;
  void on_lost(MemberId member, const Error& error);
  /// The task may have missed a `CollectiveAbort`.
  void on_linked(MemberId member, const DeviceName& task);
  /// True if there is more to do.
  bool work() { return (has_work_ || broken_) && do_work(); }

  /// Starts nothing more, here or anywhere.
  void leave(const Error& reason);
  /// The same, and fails what is running.
  void collapse(const Error& reason);
  void end_step(StepId step);
  /// Fails everything, and says nothing more.
  void end(const Error& reason);
  void add_to(Stats& stats) const;
  void add_to(StatusBuilder& status_builder) const;

 private:
  struct Run final : Collective {
    using Collective::Collective;
    Promise<Finished> promise;
    bool stale = false;
    Instant called;
  };
  using Runs = std::map<CollectiveId, std::unique_ptr<Run>>;

  struct StepCounter {
    std::uint64_t next = 0;
    /// The turn from which a member has given the step up.
    std::uint64_t limit = ~std::uint64_t{0};
    std::optional<Error> why{};
  };

  struct SendGuard;

  void send(Collective& from, std::uint32_t rank, Piece&& piece) override;
  void expect(std::uint32_t rank) override { owner_.watch(members_[rank]); }
  std::shared_ptr<void> lend(Collective& from, std::uint32_t move, Buffer buffer) override;
  std::shared_ptr<const Plan> plan(const CollectiveSpec& spec) override;

  std::optional<std::uint32_t> rank_of(MemberId member) const noexcept;
  Runs::iterator find_or_add(CollectiveId turn);
  template <class F>
  void drive(Runs::iterator run, F f);
  Runs::iterator remove(Runs::iterator run);
  Runs::iterator fail(Runs::iterator run, const Error& error);
  void on_returned(CollectiveId turn, std::uint32_t move);
  bool do_work();
  void settle();
  CollectiveAbort halt() const;
  void give_up_step(CollectiveId from);
  void keep_time();

  const std::shared_ptr<GroupShared> shared_;
  const std::uint64_t id_;
  const std::vector<MemberId> members_;
  std::map<MemberId, std::uint32_t> ranks_;
  Owner& owner_;
  Meters* const meters_ = owner_.meters();
  const Collective::Setting setting_;

  Runs runs_;
  std::vector<Runs::node_type> spare_runs_;
  std::map<StepId, StepCounter> counters_;
  std::optional<std::pair<CollectiveSpec, std::shared_ptr<const Plan>>> last_plan_;
  bool joiners_ = false;
  bool has_work_ = false;
  Clock::Alarm alarm_;

  /// The first reason for which nothing more starts.
  std::optional<Error> broken_;
  /// For each rank that has halted or is lost, the collectives that it is still running.
  std::map<std::uint32_t, std::vector<CollectiveId>> halted_;
  enum class Telling : std::uint8_t { nobody, neighbours, everyone };
  Telling to_tell_ = Telling::nobody;
  std::optional<CollectiveId> last_given_up_;
};

}  // namespace coterie::detail
