#pragma once

#include <list>
#include <optional>
#include <vector>

#include "membership/mesh.hpp"
#include "rendezvous/step_ids.hpp"

namespace coterie::detail {

/// The leader's side of step sequences: it draws a key's new id once every task that is not lost has asked for one.
class StepLeader {
 public:
  StepLeader(Mesh& mesh, std::vector<DeviceName> tasks, std::shared_ptr<StepIds> ids, Random& random)
      : mesh_(mesh), tasks_(std::move(tasks)), ids_(std::move(ids)), random_(random) {}

  void on_call(MemberId from, GetStepIds request, Promise<Reply> answer);
  /// Draws what nobody is missing for any longer.
  void settle();
  /// The tasks that have not asked for all of `keys`.
  std::vector<DeviceName> missing(const std::vector<std::uint64_t>& keys);

 private:
  struct Ask {
    MemberId from;
    std::vector<std::uint64_t> keys;
    std::map<std::uint64_t, std::optional<StepId>> drawn;
    Promise<Reply> answer;
  };

  /// For each member, its oldest ask that waits for `key`.
  std::map<MemberId, Ask*> askers(std::uint64_t key);

  Mesh& mesh_;
  const std::vector<DeviceName> tasks_;
  const std::shared_ptr<StepIds> ids_;
  Random& random_;
  std::list<Ask> asks_;
};

}  // namespace coterie::detail
