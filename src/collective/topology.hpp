#pragma once

// Who talks to whom in a group. Every member works it out alike, from the sites that were agreed when the group formed.

#include <bit>
#include <cstdint>
#include <optional>
#include <vector>

#include "wire/peer_requests.hpp"

namespace coterie::detail {

/// One rank's place in a tree or a chain over all ranks.
struct Route {
  /// Nothing for the root.
  std::optional<std::uint32_t> parent{};
  std::vector<std::uint32_t> children{};
};

class Topology {
 public:
  /// In shared memory a message costs less than a hop. Up to here N - 1 messages are no more than 2 log N.
  static constexpr std::uint32_t most_flat = 6;

  Topology() = default;
  /// `sites` is by rank. Without it, each rank counts as a host of its own.
  Topology(std::uint32_t count, std::uint32_t own, std::vector<Site> all_sites = {}, bool tree_order = false);

  /// Whether this rank and `other` exchange rounds, in either direction.
  bool is_neighbour(std::uint32_t other) const noexcept {
    return flat ? other != rank
                : std::has_single_bit(distance(other, rank)) || std::has_single_bit(distance(rank, other));
  }
  /// How many ranks `to` comes after `from`, round the group.
  std::uint32_t distance(std::uint32_t from, std::uint32_t to) const noexcept {
    return to >= from ? to - from : to + ranks - from;
  }
  std::uint32_t ahead(std::uint32_t places) const noexcept { return distance(ranks - places, rank); }
  std::uint32_t behind(std::uint32_t places) const noexcept { return distance(places, rank); }

  // The rest is for a group that is not `direct`. Each route but the chain by rank enters a host once.

  /// The ranks, with those of one host next to each other.
  const std::vector<std::uint32_t>& by_host() const noexcept { return by_host_; }
  std::uint32_t position() const noexcept { return positions_[rank]; }
  /// A chain whose root is its last rank.
  Route chain(bool in_rank_order) const;
  /// From `root` onwards round `by_host`, and backwards within its host.
  Route ring(std::uint32_t root) const;
  /// A binary tree of hosts, each of which is a binary tree of ranks. It has the same links whatever the `root`.
  Route binary_tree(std::uint32_t root) const;

  std::uint32_t ranks = 1;
  std::uint32_t rank = 0;
  std::vector<Site> sites;
  /// See `ReduceOrder::tree`.
  bool tree = false;
  /// Whether all links are likely to be in shared memory.
  bool in_memory = false;
  /// Whether some are known not to be.
  bool on_sockets = false;
  /// Whether each rank sends its `SpecExchange` entry straight to every other, and not by way of log N neighbours.
  bool flat = true;
  /// Whether every large collective sends its pieces straight to the ranks that need them.
  bool direct = true;

 private:
  std::uint32_t host_at(std::uint32_t position) const noexcept;
  std::optional<std::uint32_t> above(std::uint32_t position) const noexcept;

  std::vector<std::uint32_t> by_host_;
  std::vector<std::uint32_t> positions_;  // in `by_host_`, by rank
  std::vector<std::uint32_t> host_starts_;
};

}  // namespace coterie::detail
