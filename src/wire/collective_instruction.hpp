#pragma once

// How one rank of a collective of `coterie::ops` is written as an instruction.

#include <span>
#include <vector>

#include "wire/messages.hpp"

namespace coterie::detail {

/// The ranks of one collective have consecutive ids. The caller sets `device`, `step` and the counts of operands.
inline Instruction collective_instruction(const CollectiveSpec& spec, Id first_id, std::uint32_t rank) {
  return {.kind = Instruction::Kind::collective,
          .attributes = 1,
          .op = static_cast<std::uint32_t>(spec.kind),
          .peer = rank,
          .id = first_id + rank,
          .amount = (std::uint64_t{static_cast<std::uint32_t>(spec.root)} << 8U) | spec.reduce};
}

inline bool is_valid_collective(const Instruction& instruction) noexcept {
  return instruction.op <= static_cast<std::uint32_t>(CollectiveSpec::Kind::all_to_all) && instruction.inputs <= 1 &&
         instruction.attributes == 1;
}

/// Without the fields that describe the tensor.
inline CollectiveSpec spec_of(const Instruction& instruction) noexcept {
  return {.kind = static_cast<CollectiveSpec::Kind>(instruction.op),
          .reduce = static_cast<std::uint8_t>(instruction.amount),
          .root = static_cast<std::int32_t>(instruction.amount >> 8U)};
}

/// The instruction's one attribute: the device of each rank.
inline Attribute places_attribute(std::span<const Place> places) {
  std::vector<std::int64_t> numbers;
  numbers.reserve(places.size());
  for (const Place place : places) numbers.push_back((std::int64_t{place.member} << 16) | place.device);
  return {"", std::move(numbers)};
}

/// Empty if the attribute is of another type.
inline std::vector<Place> read_places(const Attribute& attribute) {
  std::vector<Place> places;
  if (const auto* numbers = std::get_if<std::vector<std::int64_t>>(&attribute.value)) {
    for (const std::int64_t number : *numbers)
      places.push_back({static_cast<MemberId>(number >> 16), static_cast<std::uint16_t>(number)});
  }
  return places;
}

}  // namespace coterie::detail
