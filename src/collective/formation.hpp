#pragma once

#include <coterie/base/scope.hpp>

#include <string>
#include <vector>

#include "collective/groups.hpp"

namespace coterie::detail {

/// One call of `Session::group` or `Session::regroup`: it agrees with the other tasks on a group's next lineup.
///
/// The *candidates* are the members of the latest lineup or, to found the group, the tasks that are expected. Each
/// calls the candidates before it, until it has a live one. The first live one coordinates: it calls all the others, to
/// learn who is dead, and draws up the lineup once the rest have called it. A call is answered by whoever knows a newer
/// lineup, so if a coordinator dies while it hands one out, its successor adopts that one if any survivor has. A task
/// that is no candidate is a joiner: it calls them all, and believes a lineup only when all its live members do.
class Formation : public std::enable_shared_from_this<Formation> {
 public:
  struct GroupRequest {
    std::string name;
    /// Sorted. For when there is no lineup, or all its members are dead.
    std::vector<DeviceName> founders;
    /// Whether the group must be founded with exactly those, and an existing generation will do.
    bool exact = false;
    std::uint32_t min_size = 1;
  };

  Formation(std::shared_ptr<Mesh> mesh, std::shared_ptr<Groups> groups, Random& random, GroupRequest request)
      : mesh_(std::move(mesh)),
        groups_(std::move(groups)),
        random_(random),
        wanted_(std::move(request)),
        entry_(groups_->entry(wanted_.name)) {}

  static Async<std::shared_ptr<GroupShared>> run(std::shared_ptr<Formation> self);
  const std::vector<DeviceName>& awaited() const noexcept { return awaited_; }

 private:
  struct Candidate {
    /// A founder's incarnation is zero: any process in the task's place will do.
    Contact contact;
    bool asked = false;
    MemberId member = 0;  // once it has been reached
    std::optional<Error> failure{};
    std::optional<GroupView> answer{};
  };

  static Async<> agree(std::shared_ptr<Formation> self);
  static Async<> ask(std::shared_ptr<Formation> self, std::shared_ptr<Candidate> candidate, AwaitGroupView request);
  static Async<GroupView> ask_once(std::shared_ptr<Formation> self, std::shared_ptr<Candidate> candidate,
                                   AwaitGroupView request);
  static Async<> widen_search(std::shared_ptr<Formation> self);

  void begin_round(const asio::any_io_executor& executor, bool founding);
  void start_asking(const std::shared_ptr<Candidate>& candidate);
  bool is_self(const Candidate& candidate) const;
  /// Each is true once the round is over.
  bool take_answer();
  bool follow_or_coordinate();
  bool coordinate();
  const Groups::Waiter* waiter_of(const Candidate& candidate) const;
  [[noreturn]] void refuse_all(const Error& error);
  Error cancellation() const;

  const std::shared_ptr<Mesh> mesh_;
  const std::shared_ptr<Groups> groups_;
  Random& random_;
  const GroupRequest wanted_;
  Groups::Entry& entry_;

  // Of the present round.
  std::vector<std::shared_ptr<Candidate>> candidates_;
  AwaitGroupView request_;
  std::unique_ptr<Scope> asking_;

  bool joining_ = false;
  std::vector<DeviceName> awaited_;
  std::string lacking_ = "its members";
};

}  // namespace coterie::detail
