#pragma once

// Which of a member's elements go to each rank, and where those from each rank belong.

#include <coterie/base/recycler.hpp>
#include <coterie/collective/reduce.hpp>

#include <cstddef>
#include <cstdint>
#include <span>

#include "collective/kinds.hpp"
#include "collective/topology.hpp"

namespace coterie::detail {

/// The counts that a caller gave, by rank, as running totals. A list is empty if the default split applies.
struct Counts {
  /// `CollectiveSpec::counts` of an `all_to_all`, whose members' lists differ. Their entries carry the lists.
  static constexpr std::uint64_t in_entries = 1;

  /// For `CollectiveSpec::counts`, where all members must give the same list.
  static std::uint64_t digest(std::span<const std::size_t> counts) noexcept;

  friend bool operator==(const Counts&, const Counts&) = default;

  List<std::size_t> sent{};
  List<std::size_t> received{};
};

/// The elements of a tensor that are dealt to `target` by default.
Share rows_for(const Shape& shape, std::uint32_t ranks, std::uint32_t target) noexcept;

/// All in elements.
struct Layout {
  Layout(const CollectiveSpec& of, const Counts& given, const Topology& in) noexcept
      : spec(of), counts(given), topology(in), kind(traits_of(of)), total(of.shape.elements()) {}

  /// The range of this member's input that is for `target`.
  Share sent_to(std::uint32_t target) const noexcept {
    return spec.counts == 0 && !kind.deals ? Share{0, total} : share_for(target);
  }
  /// The range of this member's output that depends on `source`.
  Share received_from(std::uint32_t source) const noexcept {
    if (!counts.received.empty()) [[unlikely]]
      return range(counts.received, source);
    const std::size_t count = sent_to(topology.rank).count;
    return {kind.joins ? source * count : 0, count};
  }
  /// The most elements that any member gives to one rank.
  std::size_t longest_share() const noexcept;
  /// The shape of this member's result, if it gets one and no counts were given.
  Shape result_shape() const;
  /// Whether the `SpecExchange` carries the tensors themselves, so that no `Plan` follows it.
  bool is_small() const noexcept {
    if (kind.lists || spec.counts == Counts::in_entries) return false;
    return total * size_of(spec.dtype) <= always_small_bytes || is_small_for_group();
  }

  const CollectiveSpec& spec;
  const Counts& counts;
  const Topology& topology;
  const KindTraits& kind;
  const std::size_t total;

 private:
  static constexpr std::size_t always_small_bytes = 1024;

  Share share_for(std::uint32_t target) const noexcept;
  bool is_small_for_group() const noexcept;
  static Share range(const List<std::size_t>& totals, std::uint32_t index) noexcept {
    const std::size_t begin = index == 0 ? 0 : totals[index - 1];
    return {begin, totals[index] - begin};
  }
};

/// The finaliser of SplitMix64, over `hash` and one more word.
constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t word) noexcept {
  hash = (hash ^ word) + 0x9e3779b97f4a7c15U;
  hash = (hash ^ (hash >> 30U)) * 0xbf58476d1ce4e5b9U;
  hash = (hash ^ (hash >> 27U)) * 0x94d049bb133111ebU;
  return hash ^ (hash >> 31U);
}

}  // namespace coterie::detail
