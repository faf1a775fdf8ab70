#pragma once

#include <deque>
#include <list>
#include <map>
#include <set>
#include <string>

#include "collective/group_engine.hpp"
#include "membership/mesh.hpp"

namespace coterie::detail {

/// A session's groups: for each name the latest lineup and the calls that wait for the next, and for each lineup that
/// this task is in, its `GroupEngine`. It is used on one strand.
class Groups {
 public:
  /// A task that is ready for a generation that is not known here yet.
  struct Waiter {
    MemberId from = 0;
    AwaitGroupView request;
    Promise<Reply> answer;
  };

  struct Entry {
    /// It may be hearsay: this task is a member only if there is a `engine`.
    std::optional<GroupView> view;
    /// Whose view of the network the lineup's addresses are.
    MemberId told_by = 0;
    std::shared_ptr<GroupEngine> engine;
    /// The digest of the list of members that `Session::group` was given here, once it has been.
    std::uint64_t list = 0;
    std::list<Waiter> waiters;
    /// For processes that a lineup has left out, by incarnation: what ends the generation that they may still be in.
    std::map<DeviceName, std::pair<std::uint64_t, CollectiveAbort>> unsent_aborts;
    bool forming = false;
    /// From a call that forms the group until one succeeds: only then can a lineup for this task be on its way.
    bool expecting = false;
    /// Wakes the call that is forming the group.
    Promise<> changed;
  };

  Groups(std::shared_ptr<Strand> strand, std::shared_ptr<Mesh> mesh, std::shared_ptr<Allocator> allocator,
         GroupEngine::Owner& owner)
      : strand_(std::move(strand)), mesh_(std::move(mesh)), allocator_(std::move(allocator)), owner_(owner) {}

  /// Throws `resource_exhausted` past a limit on their number.
  Entry& entry(const std::string& name);
  /// Makes `view` the latest, opens its circle if this process is in it, and answers the waiters.
  void adopt(const std::string& name, GroupView view, MemberId told_by);
  bool includes_self(const GroupView& view) const;
  /// Halts the lineups that count on this task but that it will never take, as a partition can make them.
  void abort_unknown_groups();

  void on_call(MemberId from, AwaitGroupView request, Promise<Reply> answer);
  void on_change();
  /// A `Piece` or a `CollectiveAbort`. It is kept if its lineup has yet to arrive.
  void on_message(MemberId from, DataMessage&& message);
  Tensor place_for(MemberId from, const Piece& piece, const Payload& payload) const;
  void on_lost(MemberId member, const Error& error);
  void on_linked(MemberId member);
  void end_step(StepId step);
  /// True if there is more to do.
  bool work();
  void end(const Error& reason);
  void add_to(Stats& stats) const;
  void add_to(StatusBuilder& status_builder) const;

 private:
  void review(Entry& entry);
  void retire(std::uint64_t id);
  void keep_early(std::uint64_t id, MemberId from, DataMessage&& message);

  const std::shared_ptr<Strand> strand_;
  const std::shared_ptr<Mesh> mesh_;
  const std::shared_ptr<Allocator> allocator_;
  GroupEngine::Owner& owner_;
  std::map<std::string, Entry> entries_;
  std::map<std::uint64_t, GroupEngine*> engines_;
  std::map<std::uint64_t, std::vector<std::pair<MemberId, DataMessage>>> early_;
  /// Lineups that were given up before they arrived, if they ever do; the latest.
  std::deque<CollectiveAbort> early_aborts_;
  /// Who has sent something for which lineup that is not known here.
  std::set<std::pair<std::uint64_t, MemberId>> unknown_senders_;
  std::deque<std::uint64_t> retired_;  // the latest
};

}  // namespace coterie::detail
