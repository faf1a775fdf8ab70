#pragma once

// What one rank does in a large collective, as plain data.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "collective/layout.hpp"

namespace coterie::detail {

/// Large enough that a message's own cost is small beside it, and small enough to stay in a core's cache.
inline constexpr std::size_t segment_bytes = std::size_t{256} << 10U;

/// The most elements in one move. A socket takes a third more in writes of 1 MiB, but a route fills sooner with less.
inline std::size_t segment_of(const Topology& topology, DType dtype) noexcept {
  return (topology.direct && topology.on_sockets ? 4 : 1) * segment_bytes / size_of(dtype);
}

/// What follows the `SpecExchange` in a large collective: moves of one segment at most, so that combining overlaps
/// sending. direct_plans.cpp and routed_plans.cpp have the algorithms.
struct Plan {
  static constexpr std::uint32_t none = ~0U;

  struct Move {
    enum class Kind : std::uint8_t {
      send_input,   // to `peer`; it has ended once the link has let go of the elements
      send_output,  // the same, from the output; with no elements it is a signal
      store,        // what its one source sends, in the output
      fold,         // what its sources send, with the input in this rank's place among them, into the output
      pass,         // as `fold` or `store`, into a tensor of its own, which then goes to `peer`
      copy,         // the input to the output
    };

    Kind kind = Kind::copy;
    /// For a send or a pass: to whom, and under which tag.
    std::uint32_t peer = none;
    std::uint32_t tag = 0;
    // The offsets and the length are in elements.
    std::size_t input = 0;
    std::size_t output = 0;
    std::size_t count = 0;
    /// The move that must end first.
    std::uint32_t after = none;
    /// Whether it may begin before the members have agreed. Only a send of the input may.
    bool early = false;
    Partials partials{};
    /// For a pass: the elements that are also copied to `output`, and how many of the first are sent.
    Share kept{};
    std::size_t passed = 0;

    /// Its range of `sources`, and the list of the moves whose `after` it is.
    std::uint32_t first_source = 0;
    std::uint32_t source_count = 0;
    std::uint32_t first_follower = none;
    std::uint32_t next_follower = none;
  };

  /// One operand of a move: a piece from `rank` or, if that is this rank, the input.
  struct Source {
    std::uint32_t rank = 0;
    std::uint32_t tag = 0;
    std::uint32_t move = 0;
  };

  /// `segment` is the most elements in one move, and at least one. `in_place` says that the output is the input.
  Plan(const Layout& layout, bool in_place, std::size_t segment);

  /// What a list collective sends to one rank, or receives from it, in elements.
  struct Transfer {
    std::size_t count = 0;
    std::size_t segment = 1;
  };
  /// For a list collective, with both lists by rank. A move's offsets are within the tensor for the other rank.
  Plan(std::span<const Transfer> sent, std::span<const Transfer> received, std::uint32_t rank);

  /// Whether the two ranks of an `all_reduce` swap their tensors, which saves a hop. A send by reference ends only once
  /// the other has folded it, so a tensor that can be lent must not be reduced in place then.
  static bool swaps(const Layout& layout, std::size_t segment) noexcept;

  /// The index in `sources` that a piece is for, or `none`.
  std::uint32_t find(std::uint32_t from, std::uint32_t tag) const noexcept;
  std::span<const Source> sources_of(const Move& move) const noexcept {
    return std::span(sources).subspan(move.first_source, move.source_count);
  }

  // For the planners. `add` returns the move's index, or `none` for a move of no elements, which it leaves out.
  std::uint32_t add(Move move, std::span<const std::uint32_t> from = {}, std::uint32_t tag = 0);
  std::uint32_t add_signal(std::uint32_t to, std::uint32_t tag, std::uint32_t after);
  std::uint32_t await_signal(std::uint32_t from, std::uint32_t tag);
  std::uint32_t add_store(std::uint32_t from, std::uint32_t tag, Share run) {
    return add({.kind = Move::Kind::store, .output = run.begin, .count = run.count}, {&from, 1}, tag);
  }

  std::vector<Move> moves;
  std::vector<Source> sources;

 private:
  std::uint32_t append(Move move, std::span<const std::uint32_t> from, std::uint32_t tag);
  void index_moves(std::uint32_t rank);

  /// The indices of the `sources` that are other ranks, sorted by tag and rank.
  std::vector<std::uint32_t> by_tag_;
};

/// Cuts ranges into segments.
struct Segments {
  std::uint32_t in(std::size_t count) const noexcept {
    return static_cast<std::uint32_t>((count + length - 1) / length);
  }
  Share cut(Share range, std::uint32_t index) const noexcept {
    const std::size_t skipped = std::min(range.count, index * length);
    return {range.begin + skipped, std::min(length, range.count - skipped)};
  }

  std::size_t length = 1;
};

void plan_directly(Plan& plan, const Layout& layout, bool in_place, Segments segments);
/// Returns false, and adds nothing, for a collective that has no routed plan.
bool plan_on_routes(Plan& plan, const Layout& layout, Segments segments);

}  // namespace coterie::detail
