#pragma once

#include <coterie/tensor/elements.hpp>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "collective/layout.hpp"
#include "link/round_frame.hpp"
#include "membership/link_table.hpp"

namespace coterie::detail {

/// The arguments of a collective on the caller's memory, but for its counts.
struct IntoCall {
  CollectiveSpec::Kind kind = CollectiveSpec::Kind::barrier;
  ConstElements from{};
  Elements to{};
  Reduce reduce = Reduce::sum;
  int root = 0;
};

/// Does a small collective that it has seen before within the call, in a flat group in shared memory. It sends the
/// usual rounds from frames that it has kept, watches the rings for a few microseconds for the very frames that it
/// expects, and takes the result straight from there. If anything else happens, it has consumed nothing, and a
/// `Collective` takes over before the call returns. So nothing else needs to know of it, on any member.
class ShortPath {
 public:
  enum class Outcome : std::uint8_t { not_tried, rounds_sent, done };

  /// `members` is by rank.
  ShortPath(std::uint64_t group, const Topology& topology, std::span<const MemberId> members, LinkTable& links,
            Combine combine)
      : group_(group), topology_(topology), members_(members), links_(links), combine_(combine) {}

  /// Remembers a valid call, which reads `from` and writes `to`, unless it knows it already.
  void learn(const IntoCall& call, const Layout& layout, std::size_t from_bytes, std::size_t to_bytes,
             std::uint64_t number);
  /// The caller runs the links' loop, and no collective of the group is running or has been heard of.
  Outcome attempt(const IntoCall& call, std::uint64_t number);

 private:
  struct Signature {
    explicit Signature(const IntoCall& call) noexcept;
    friend bool operator==(const Signature&, const Signature&) = default;

    std::uint64_t arguments;
    std::size_t from_bytes;
    std::size_t to_bytes;
  };

  /// What passes between this rank and one other. The ranges are in bytes.
  struct Exchange {
    RoundFrame sent_frame;
    RoundFrame expected_frame;
    Share sent{};
    std::size_t expected_bytes = 0;
  };

  struct Known {
    Signature signature;
    CollectiveSpec spec;
    /// The frames serve the numbers below this.
    std::uint64_t valid_below = 0;
    std::size_t from_bytes = 0;
    std::size_t to_bytes = 0;
    /// Whether `from` may be `to`.
    bool in_place = false;
    /// The ranks whose elements make this rank's result.
    Share givers{};
    /// By rank.
    std::array<Exchange, Topology::most_flat> exchanges{};
  };

  Known* find(const Signature& signature) noexcept;

  const std::uint64_t group_;
  const Topology& topology_;
  const std::span<const MemberId> members_;
  LinkTable& links_;
  const Combine combine_;

  std::vector<Known> known_;
  std::size_t oldest_ = 0;
  /// Aligned copies of the others' terms.
  std::vector<std::max_align_t> terms_;
  /// Where the others come late, or the caller has work to overlap, watching only wastes time. So after each attempt
  /// that runs out of time, twice as many calls make none.
  unsigned calls_to_skip_ = 0;
  unsigned next_pause_ = 0;
};

}  // namespace coterie::detail
