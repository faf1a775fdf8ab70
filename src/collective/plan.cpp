#include "collective/plan.hpp"

#include <algorithm>

namespace coterie::detail {

Plan::Plan(const Layout& layout, bool in_place, std::size_t segment) {
  if (layout.topology.direct || !plan_on_routes(*this, layout, {segment}))
    plan_directly(*this, layout, in_place, {segment});
  index_moves(layout.topology.rank);
}

Plan::Plan(std::span<const Transfer> sent, std::span<const Transfer> received, std::uint32_t rank) {
  for (std::size_t places = 1; places < sent.size(); ++places) {
    const auto peer = static_cast<std::uint32_t>((rank + places) % sent.size());
    const Segments out{sent[peer].segment};
    for (std::uint32_t s = 0; s < out.in(sent[peer].count); ++s) {
      const Share run = out.cut({0, sent[peer].count}, s);
      add({Move::Kind::send_input, peer, s, run.begin, 0, run.count});
    }
    const Segments in{received[peer].segment};
    for (std::uint32_t s = 0; s < in.in(received[peer].count); ++s)
      add_store(peer, s, in.cut({0, received[peer].count}, s));
  }
  index_moves(rank);
}

bool Plan::swaps(const Layout& layout, std::size_t segment) noexcept {
  return layout.topology.ranks == 2 && layout.spec.kind == CollectiveSpec::Kind::all_reduce &&
         layout.spec.shape.elements() <= segment / 4;
}

std::uint32_t Plan::add(Move move, std::span<const std::uint32_t> from, std::uint32_t tag) {
  return move.count == 0 ? none : append(move, from, tag);
}

std::uint32_t Plan::add_signal(std::uint32_t to, std::uint32_t tag, std::uint32_t after) {
  return append({.kind = Move::Kind::send_output, .peer = to, .tag = tag, .after = after}, {}, 0);
}

std::uint32_t Plan::await_signal(std::uint32_t from, std::uint32_t tag) {
  return append({.kind = Move::Kind::store}, {&from, 1}, tag);
}

std::uint32_t Plan::append(Move move, std::span<const std::uint32_t> from, std::uint32_t tag) {
  const auto place = static_cast<std::uint32_t>(moves.size());
  move.first_source = static_cast<std::uint32_t>(sources.size());
  move.source_count = static_cast<std::uint32_t>(from.size());
  for (const std::uint32_t rank : from) sources.push_back({rank, tag, place});
  moves.push_back(move);
  return place;
}

void Plan::index_moves(std::uint32_t rank) {
  for (auto place = static_cast<std::uint32_t>(moves.size()); place-- != 0;) {
    Move& move = moves[place];
    if (move.after != none) move.next_follower = std::exchange(moves[move.after].first_follower, place);
  }
  for (std::uint32_t source = 0; source < sources.size(); ++source) {
    if (sources[source].rank != rank) by_tag_.push_back(source);
  }
  std::ranges::sort(by_tag_, {}, [this](std::uint32_t at) { return std::pair(sources[at].tag, sources[at].rank); });
}

std::uint32_t Plan::find(std::uint32_t from, std::uint32_t tag) const noexcept {
  const auto key = [this](std::uint32_t at) { return std::pair(sources[at].tag, sources[at].rank); };
  const auto found = std::ranges::lower_bound(by_tag_, std::pair(tag, from), {}, key);
  return found != by_tag_.end() && key(*found) == std::pair(tag, from) ? *found : none;
}

}  // namespace coterie::detail
