#pragma once

// What one rank does in a collective, as plain data.

#include <coterie/collective/reduce.hpp>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "collective/kinds.hpp"

namespace coterie::detail {

/// Every collective opens with this exchange, which gives each rank every rank's spec, and its tensor if that is small,
/// in ceil(log2(ranks)) rounds. A rank makes moves 1 to `ranks - 1`; a round is the moves of one bit width.
struct SpecExchange {
  std::uint32_t ranks = 1;
  std::uint32_t rank = 0;

  constexpr std::uint32_t target(std::uint32_t move) const noexcept { return (rank + std::bit_floor(move)) % ranks; }
  /// Whose entry the move passes on.
  constexpr std::uint32_t origin(std::uint32_t move) const noexcept { return back(move - std::bit_floor(move)); }
  /// Who passes this rank the entry of `origin`, which is another rank.
  constexpr std::uint32_t source(std::uint32_t origin) const noexcept {
    return back(std::bit_floor((rank + ranks - origin) % ranks));
  }
  /// Whether this rank and `other` exchange anything, in either direction.
  constexpr bool is_neighbour(std::uint32_t other) const noexcept {
    return std::has_single_bit((rank + ranks - other) % ranks) || std::has_single_bit((other + ranks - rank) % ranks);
  }

 private:
  constexpr std::uint32_t back(std::uint32_t distance) const noexcept { return (rank + ranks - distance) % ranks; }
};

/// Large enough that a message's own cost is small beside it, and small enough to stay in a core's cache.
inline constexpr std::size_t segment_bytes = std::size_t{256} << 10U;

/// Whether the `SpecExchange` carries the tensors themselves, so that no `Plan` follows it.
bool travels_with_spec(const CollectiveSpec& spec, std::uint32_t ranks) noexcept;

/// The shape of the result on `rank` or, if it gets none, of the room that its plan needs.
Shape result_shape(const CollectiveSpec& spec, std::uint32_t ranks, std::uint32_t rank);

/// The elements of a member's tensor that are dealt to `rank`.
Share rows_for(const Shape& shape, std::uint32_t ranks, std::uint32_t rank) noexcept;

/// What follows the `SpecExchange` in a large collective. Each rank owns a share of the tensor, gets that share
/// straight from every other, combines them in the order of their ranks, and hands the result straight back. So no byte
/// travels twice, the bits do not depend on sizes or timing, and halves are rounded once. Shares go in segments, so
/// that combining overlaps sending.
struct Plan {
  static constexpr std::uint32_t none = ~0U;

  struct Move {
    enum class Kind : std::uint8_t {
      send_input,   // to `peer`; it has ended once the link has let go of the elements
      send_output,  // the same, from the output
      store,        // what `peer` sends, in the output
      fold,         // what every other rank sends, and the input, into the output
      copy,         // the input to the output
    };

    Kind kind = Kind::copy;
    std::uint32_t peer = none;
    std::uint32_t tag = 0;
    // The offsets and the length are in elements.
    std::size_t input = 0;
    std::size_t output = 0;
    std::size_t count = 0;
    /// The move that must end first, and the list of those that wait for this one.
    std::uint32_t after = none;
    std::uint32_t first_follower = none;
    std::uint32_t next_follower = none;
  };

  /// `segment` is in elements, and at least one. The plan is safe in place, where output and input have one shape and
  /// the collective is `all_reduce`, `reduce` or `broadcast`.
  Plan(const CollectiveSpec& spec, std::uint32_t ranks, std::uint32_t rank, std::size_t segment);

  /// What a list collective sends to one rank, or receives from it, in elements.
  struct Transfer {
    std::size_t count = 0;
    std::size_t segment = 1;
  };
  /// For a list collective, with both lists by rank. A move's offsets are within the tensor for its `peer`.
  Plan(std::span<const Transfer> sent, std::span<const Transfer> received, std::uint32_t rank);

  /// The store or fold that a piece is for.
  std::optional<std::uint32_t> find(std::uint32_t from, std::uint32_t tag) const noexcept;

  std::vector<Move> moves;
  /// For each store and fold, its tag and peer, and its index in `moves`. Sorted.
  std::vector<std::pair<std::pair<std::uint32_t, std::uint32_t>, std::uint32_t>> receives;

 private:
  void index_moves();
};

}  // namespace coterie::detail
