#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "base/condition.hpp"
#include "collective/engine_table.hpp"

namespace coterie::detail {

/// A session's named groups: for each, the latest `GroupView`, its engine if this task is a member, and the other
/// tasks' calls that wait for the next view. `Formation` agrees on that view. Used on the session's strand.
class GroupTable : public std::enable_shared_from_this<GroupTable> {
 public:
  /// The `View::updates` under which a context's group was asked for, and its name. Among peers the number is zero.
  using Key = std::pair<std::uint64_t, std::string>;

  /// Another task's `AwaitGroupView` that has not been answered.
  struct Waiter {
    MemberId from = 0;
    AwaitGroupView request;
    std::optional<Error> refusal{};
    /// Notified when the view that the call asks for has come, and when `refusal` is set.
    Condition answerable{};

    void refuse(const Error& error) {
      if (!refusal) refusal = error;
      answerable.notify();
    }
  };

  struct Entry {
    Key key;
    /// It may have come from a group that this task is not in. This task is a member only if there is an `engine`.
    std::optional<GroupView> view{};
    /// The member from whose place in the network the addresses in `view` are given.
    MemberId told_by = 0;
    std::shared_ptr<GroupEngine> engine{};
    /// The digest of the list of members that this task was given, once it has been given one.
    std::uint64_t list = 0;
    std::list<Waiter> waiters{};
    bool forming = false;
    /// While it is `forming`: the session's view when that began.
    ViewPtr before_forming{};
    /// Set by `give_up`.
    std::optional<Error> failure{};
    /// Whether the entry counts in `EngineTable::expect_group`, and what ends that after a failed formation.
    bool expecting = false;
    Clock::Alarm expiry{};
    /// Notified after whatever may let a `Formation` go on, and when one has ended.
    Condition changed{};
  };

  /// `engines` is used until `end`.
  GroupTable(std::shared_ptr<Strand> strand, std::shared_ptr<Membership> membership, EngineTable& engines,
             bool peer_steps)
      : strand_(std::move(strand)), membership_(std::move(membership)), engines_(engines), peer_steps_(peer_steps) {}

  /// Finds or adds it. Throws `resource_exhausted` past a limit on their number.
  std::shared_ptr<Entry> entry(const Key& key);
  /// Makes `view` the group's latest, and opens its engine if this process is in it.
  void adopt(Entry& group, GroupView view, MemberId told_by);
  bool includes_self(const GroupView& view) const;
  /// Whether the call still counts: its task is live, and it has not been refused.
  bool is_waiting(const Waiter& waiter) const { return !waiter.refusal && !membership_->failure_of(waiter.from); }
  void begin_forming(Entry& group);
  void end_forming(const std::shared_ptr<Entry>& group, bool succeeded);
  /// Drops the group's view, so that its name can be founded afresh.
  void forget_view(Entry& group);
  /// The id of the last view of that group that was forgotten here lately, or zero.
  std::uint64_t forgotten_view(const Key& key) const;
  /// Refuses the present and all later calls for the group, this task's own included.
  static void give_up(Entry& group, const Error& error);

  /// Serves another task's call.
  static Async<Reply> await_view(std::shared_ptr<GroupTable> self, MemberId from, AwaitGroupView request);
  void on_membership_change();
  /// Ends the groups that were asked for under fewer `updates`.
  void retire_before(std::uint64_t updates);
  void end(const Error& reason);

 private:
  void close(const Key& key, std::uint64_t id);
  void erase_if_unused(const std::shared_ptr<Entry>& group);
  void review(Entry& group);
  void stop_expecting(Entry& group);

  const std::shared_ptr<Strand> strand_;
  const std::shared_ptr<Membership> membership_;
  EngineTable& engines_;
  const bool peer_steps_;
  std::map<Key, std::shared_ptr<Entry>> entries_;
  /// The ids of the latest views to have been forgotten, and their order. Other members may still have them.
  std::map<Key, std::uint64_t> forgotten_;
  std::deque<std::pair<Key, std::uint64_t>> forgotten_in_order_;
  std::uint64_t oldest_updates_ = 0;
};

}  // namespace coterie::detail
