// The part of `GroupEngine` that opens and closes the groups of `Group::split`. They need no `Formation`: once the
// colours and keys have been gathered, every member works out the same ranks and the same id.

#include <algorithm>

#include <fmt/format.h>

#include "collective/group_engine.hpp"
#include "wire/peer_requests.hpp"

namespace coterie::detail {

std::uint64_t GroupEngine::id_of_part(CollectiveId split, std::int64_t colour) const noexcept {
  return mix(mix(mix(id_, split.step), split.number), static_cast<std::uint64_t>(colour)) | named_group_bit;
}

std::shared_ptr<GroupShared> GroupEngine::open_part(std::uint64_t id, std::span<const std::int64_t> choices) {
  const auto colour_of = [&](std::size_t rank) { return choices[2 * rank]; };
  const std::int64_t colour = colour_of(own_rank());
  if (colour < 0) return nullptr;
  std::vector<std::size_t> ranks;
  for (std::size_t rank = 0; rank < members_.size(); ++rank) {
    if (colour_of(rank) == colour) ranks.push_back(rank);
  }
  std::ranges::sort(ranks, {}, [&](std::size_t rank) { return std::pair(choices[(2 * rank) + 1], rank); });

  const auto part = std::make_shared<GroupShared>();
  part->name = fmt::format("{}/{}", shared_->name, colour);
  part->generation = shared_->generation;
  part->peer_steps = shared_->peer_steps;
  std::vector<MemberId> members;
  std::vector<Site> sites;
  std::uint32_t own = 0;
  for (const std::size_t rank : ranks) {
    if (rank == own_rank()) own = static_cast<std::uint32_t>(members.size());
    members.push_back(members_[rank]);
    part->members.push_back(shared_->members[rank]);
    sites.push_back(shared_->topology.sites[rank]);
  }
  part->topology = {static_cast<std::uint32_t>(ranks.size()), own, std::move(sites), shared_->topology.tree};
  part->close = [weak = std::weak_ptr(owner_.open_group(part, id, std::move(members)))] {
    if (const auto engine = weak.lock(); engine && !engine->shared_->ended) engine->close();
  };
  // Nobody can ask for the part by name, so it closes once users have dropped it.
  return {part.get(), [part](GroupShared* /*dropped*/) { part->strand->post_internal([part] { part->close(); }); }};
}

}  // namespace coterie::detail
