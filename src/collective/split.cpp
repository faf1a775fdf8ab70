// The part of `GroupEngine` that opens and closes the groups of `Group::split`. They need no `Formation`: once the
// colours and keys have been gathered, every member works out the same ranks and the same id.

#include <algorithm>

#include <fmt/format.h>

#include "collective/group_engine.hpp"
#include "wire/peer_requests.hpp"

namespace coterie::detail {
namespace {

/// The finaliser of SplitMix64, over `hash` and one more word.
std::uint64_t mix(std::uint64_t hash, std::uint64_t word) noexcept {
  hash = (hash ^ word) + 0x9e3779b97f4a7c15U;
  hash = (hash ^ (hash >> 30U)) * 0xbf58476d1ce4e5b9U;
  hash = (hash ^ (hash >> 27U)) * 0x94d049bb133111ebU;
  return hash ^ (hash >> 31U);
}

}  // namespace

std::uint64_t GroupEngine::id_of_part(CollectiveId split, std::int64_t colour) const noexcept {
  return mix(mix(mix(id_, split.step), split.number), static_cast<std::uint64_t>(colour)) | named_group_bit;
}

std::shared_ptr<GroupShared> GroupEngine::open_part(std::uint64_t id, std::span<const std::int64_t> choices) {
  const auto colour_of = [&](std::size_t rank) { return choices[2 * rank]; };
  const std::int64_t colour = colour_of(shared_->rank);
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
  for (const std::size_t rank : ranks) {
    if (rank == shared_->rank) part->rank = static_cast<std::uint32_t>(members.size());
    members.push_back(members_[rank]);
    part->members.push_back(shared_->members[rank]);
  }
  part->close = [weak = std::weak_ptr(owner_.open_group(part, id, std::move(members)))] {
    if (const auto engine = weak.lock(); engine && !engine->shared_->ended) engine->close();
  };
  // Nobody can ask for the part by name, so it closes once users have dropped it.
  return {part.get(), [part](GroupShared* /*dropped*/) { part->strand->post_internal([part] { part->close(); }); }};
}

}  // namespace coterie::detail
