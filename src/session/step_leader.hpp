#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "membership/peer_membership.hpp"
#include "rendezvous/step_ids.hpp"

namespace coterie::detail {

/// The leader's side of step sequences: it draws a key's new id once every task that is not lost has asked for one. The
/// caller of `serve` keeps this object alive.
class StepLeader {
 public:
  StepLeader(std::shared_ptr<PeerMembership> membership, std::vector<DeviceName> tasks, std::shared_ptr<StepIds> ids,
             Random& random)
      : membership_(std::move(membership)), tasks_(std::move(tasks)), ids_(std::move(ids)), random_(random) {}

  /// Serves a task's call, the leader's own included.
  Async<Reply> serve(MemberId from, GetStepIds request);
  /// The tasks that have not asked for all of `keys`.
  std::vector<DeviceName> missing(const std::vector<std::uint64_t>& keys);

 private:
  /// A call that waits for new ids.
  struct Refresh {
    MemberId from = 0;
    /// Without an id until that key has been drawn.
    std::map<std::uint64_t, std::optional<StepId>> ids{};
    Condition drawn{};

    bool complete() const;
  };

  /// For each member, its oldest call that waits for `key`.
  std::map<MemberId, Refresh*> askers(std::uint64_t key);
  Async<> draw_for(Refresh* own);

  const std::shared_ptr<PeerMembership> membership_;
  const std::vector<DeviceName> tasks_;
  const std::shared_ptr<StepIds> ids_;
  Random& random_;
  std::list<Refresh> refreshes_;
};

}  // namespace coterie::detail
