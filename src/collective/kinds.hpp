#pragma once

// What each kind of collective does with its members' tensors.

#include <array>
#include <cstdint>
#include <utility>

#include "wire/collective_messages.hpp"

namespace coterie::detail {

struct KindTraits {
  /// The tensors are combined element by element.
  bool reduces = false;
  /// Each rank gets only its share of the rows.
  bool deals = false;
  /// What a rank gets from the members is joined along the first axis.
  bool joins = false;
  /// Only the root gives a tensor.
  bool from_root = false;
  /// Only the root gets a result.
  bool to_root = false;
  /// Each rank gets a list, with a tensor of any dtype and shape from each member.
  bool lists = false;
};

inline constexpr auto kind_traits = std::to_array<KindTraits>({
    {},                                  // barrier
    {.reduces = true},                   // all_reduce
    {.from_root = true},                 // broadcast
    {.joins = true},                     // all_gather
    {.reduces = true, .deals = true},    // reduce_scatter
    {.deals = true, .joins = true},      // all_to_all
    {.reduces = true, .to_root = true},  // reduce
    {.joins = true, .to_root = true},    // gather
    {.deals = true, .from_root = true},  // scatter
    {.lists = true},                     // all_gather_list
    {.lists = true},                     // all_to_all_list
    {.joins = true},                     // split, which gathers the colours and keys
});
static_assert(kind_traits.size() == collective_names.size());

constexpr const KindTraits& traits_of(const CollectiveSpec& spec) noexcept {
  return kind_traits[static_cast<std::size_t>(spec.kind)];
}

constexpr bool gives_tensor(const CollectiveSpec& spec, std::uint32_t rank) noexcept {
  return !traits_of(spec).from_root || std::cmp_equal(spec.root, rank);
}

constexpr bool gets_result(const CollectiveSpec& spec, std::uint32_t rank) noexcept {
  return !traits_of(spec).to_root || std::cmp_equal(spec.root, rank);
}

/// Whether the rank has elements to write: the root of a broadcast has them already.
constexpr bool writes_result(const CollectiveSpec& spec, std::uint32_t rank) noexcept {
  return spec.kind == CollectiveSpec::Kind::broadcast ? !gives_tensor(spec, rank) : gets_result(spec, rank);
}

}  // namespace coterie::detail
