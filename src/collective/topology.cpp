#include "collective/topology.hpp"

#include <algorithm>
#include <map>
#include <numeric>

namespace coterie::detail {

Topology::Topology(std::uint32_t count, std::uint32_t own, std::vector<Site> all_sites, bool tree_order)
    : ranks(count), rank(own), sites(std::move(all_sites)), tree(tree_order) {
  // Up to here N - 1 links are no more than 4 log N.
  constexpr std::uint32_t most_direct = 16;
  flat = ranks <= 3;
  if (sites.empty() && ranks <= most_direct) return;

  std::map<std::uint64_t, std::uint32_t> numbers;
  std::vector<std::uint32_t> hosts(ranks);
  for (std::uint32_t i = 0; i < ranks; ++i) {
    const auto next = static_cast<std::uint32_t>(numbers.size());
    hosts[i] = numbers.try_emplace(sites.empty() ? i : sites[i].locality, next).first->second;
  }
  in_memory = numbers.size() == 1 && std::ranges::all_of(sites, &Site::shares_memory);
  on_sockets = !in_memory;
  flat = flat || (in_memory && ranks <= most_flat);
  direct = ranks <= most_direct && (numbers.size() == 1 || numbers.size() == ranks);
  if (direct) return;

  by_host_.resize(ranks);
  std::iota(by_host_.begin(), by_host_.end(), 0U);
  std::ranges::sort(by_host_, {}, [&](std::uint32_t member) { return std::pair(hosts[member], member); });
  positions_.resize(ranks);
  for (std::uint32_t at = 0; at < ranks; ++at) {
    positions_[by_host_[at]] = at;
    if (hosts[by_host_[at]] == host_starts_.size()) host_starts_.push_back(at);
  }
}

std::uint32_t Topology::host_at(std::uint32_t position) const noexcept {
  return static_cast<std::uint32_t>(std::ranges::upper_bound(host_starts_, position) - host_starts_.begin()) - 1;
}

Route Topology::chain(bool in_rank_order) const {
  const std::uint32_t at = in_rank_order ? rank : position();
  const auto rank_at = [&](std::uint32_t place) { return in_rank_order ? place : by_host_[place]; };
  Route route;
  if (at != 0) route.children.push_back(rank_at(at - 1));
  if (at + 1 != ranks) route.parent = rank_at(at + 1);
  return route;
}

Route Topology::ring(std::uint32_t root) const {
  const std::uint32_t at = position();
  const std::uint32_t start = positions_[root];
  const std::uint32_t first = host_starts_[host_at(start)];
  const std::uint32_t next = (at + 1) % ranks;
  const bool backwards = first <= at && at < start;
  Route route;
  if (at != start) route.parent = by_host_[backwards ? next : (at + ranks - 1) % ranks];
  if (!backwards && next != first) route.children.push_back(by_host_[next]);
  if (first < at && at <= start) route.children.push_back(by_host_[at - 1]);
  return route;
}

/// The parent's position, in the tree whose root is at position zero.
std::optional<std::uint32_t> Topology::above(std::uint32_t position) const noexcept {
  if (position == 0) return std::nullopt;
  const std::uint32_t host = host_at(position);
  const std::uint32_t first = host_starts_[host];
  return position == first ? host_starts_[(host - 1) / 2] : first + ((position - first - 1) / 2);
}

Route Topology::binary_tree(std::uint32_t root) const {
  const std::uint32_t at = position();
  std::optional<std::uint32_t> towards_root;
  if (rank != root) {
    towards_root = above(at);
    for (std::optional<std::uint32_t> step = positions_[root]; step; step = above(*step)) {
      if (above(*step) == at) towards_root = step;
    }
  }
  Route route;
  for (std::uint32_t other = 0; other < ranks; ++other) {
    if (other == towards_root) {
      route.parent = by_host_[other];
    } else if (above(other) == at || above(at) == other) {
      route.children.push_back(by_host_[other]);
    }
  }
  return route;
}

}  // namespace coterie::detail
