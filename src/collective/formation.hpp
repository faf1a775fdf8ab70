#pragma once

#include <coterie/base/scope.hpp>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "collective/group_table.hpp"

namespace coterie::detail {

/// The arguments of `group` or `regroup`.
struct GroupRequest {
  std::string name;
  /// Sorted. They found the group if it has no view, or if all the members of its view are dead.
  std::vector<DeviceName> founders;
  /// Whether the group must be founded with exactly `founders`, and its present generation will do.
  bool exact = false;
  std::uint32_t min_size = 1;
  /// Set for a kernel's call: the `View::updates` that its op was issued under. Such a group has one generation.
  std::optional<std::uint64_t> updates{};
  /// Whether a group that this call founds has `ReduceOrder::tree`.
  bool tree = false;
  /// This task's.
  Site site{};
};

/// The `tasks` that match any of `patterns`, sorted. Throws `not_found` for a pattern that matches none, and
/// `invalid_argument` if `own` is not among the matches.
std::vector<DeviceName> choose_founders(const std::string& group, const std::vector<DeviceName>& patterns,
                                        const std::vector<DeviceName>& tasks, const DeviceName& own);
/// The `tasks` that match. Throws `not_found` if none does.
std::vector<DeviceName> matching_tasks(const std::vector<DeviceName>& tasks, const DeviceName& pattern);

/// One call of `group` or `regroup`: it agrees with the other tasks on a group's next `GroupView`.
///
/// The *candidates* are the members of the latest view or, to found the group, the founders. Each candidate `follow`s
/// the first live candidate before it, by calling it. The first live one of all `coordinate`s: it calls all the others
/// to learn who is dead, and draws up the view once the live ones have called it. Whoever knows a newer view answers a
/// call with it, so if a coordinator dies while it hands a view out, its successor adopts that view if any survivor
/// has. A task that is no candidate `join`s: it calls them all, and believes a view only when all its live members do.
class Formation : public std::enable_shared_from_this<Formation> {
 public:
  Formation(std::shared_ptr<Membership> membership, std::shared_ptr<GroupTable> groups, Random& random,
            GroupRequest request);

  /// The caller keeps the formation alive.
  Async<std::shared_ptr<GroupShared>> run();
  const std::vector<DeviceName>& awaited() const noexcept { return awaited_; }

 private:
  struct Candidate {
    /// A founder's incarnation is zero: any process in the task's place will do.
    Contact contact;
    bool asked = false;
    /// Set once it has been reached.
    std::optional<MemberId> member{};
    std::optional<Error> failure{};
    std::optional<GroupView> answer{};
  };
  using CandidatePtr = std::shared_ptr<Candidate>;

  Async<> agree();
  /// These two give true once a view is adopted, and false when it is the other's turn.
  Async<bool> follow();
  Async<bool> coordinate();
  Async<> join();
  Async<> await_change();

  static Async<> ask(std::shared_ptr<Formation> self, CandidatePtr candidate, AwaitGroupView call);
  Async<GroupView> ask_once(CandidatePtr candidate, AwaitGroupView call);
  static Async<> widen_search(std::shared_ptr<Formation> self);

  void begin_round(const asio::any_io_executor& executor, bool founding);
  void start_asking(const CandidatePtr& candidate);
  bool is_self(const Candidate& candidate) const;
  const Candidate* find_coordinator();
  void ask_rivals_before(const DeviceName& coordinator);
  void ask_everyone_else();
  const Candidate* best_answer() const;
  bool adopt_best_answer();
  const GroupTable::Waiter* waiter_of(const Candidate& candidate) const;
  void refuse_other_lists(const Candidate& coordinator);
  void check_founders();
  std::optional<GroupView> draft_view();
  Error cancellation() const;

  const std::shared_ptr<Membership> membership_;
  const std::shared_ptr<GroupTable> groups_;
  Random& random_;
  const GroupRequest request_;
  const std::shared_ptr<GroupTable::Entry> group_;

  // Of the present round.
  std::vector<CandidatePtr> candidates_;
  /// See `ask_rivals_before`.
  std::vector<CandidatePtr> rivals_;
  AwaitGroupView call_;
  std::unique_ptr<Scope> asking_;
  bool joining_ = false;

  // What a cancelled call was waiting for.
  std::vector<DeviceName> awaited_;
  std::string lacking_ = "its members";
};

}  // namespace coterie::detail
