#pragma once

#include <coterie/tensor/tensor.hpp>

#include <span>
#include <vector>

#include "collective/layout.hpp"

namespace coterie::detail {

/// What a member gives to a collective, beside its `CollectiveSpec`.
struct Operands {
  /// For the member's entry, in place of a small `input`: a table, a refusal's text, or the caller's few elements.
  /// Unless `kept` holds them, they are valid only until the collective has started.
  std::span<const std::byte> data{};
  Buffer kept{};
  /// A tensor's elements, or a view of the caller's if they are many.
  Buffer input{};
  /// For a list collective.
  std::vector<Tensor> list{};

  /// Whether the result goes to the caller's memory: to `to` if the collective is small, and otherwise to `output`.
  bool into = false;
  /// Whether that memory is the input's.
  bool in_place = false;
  std::byte* to = nullptr;
  Buffer output{};
  Counts counts{};
  /// Whether the `ShortPath` has sent this member's entry already.
  bool rounds_sent = false;

  void keep() {
    if (kept || data.empty()) return;
    kept = Buffer(data.size());
    std::ranges::copy(data, kept.data());
    data = {kept.data(), kept.size()};
  }
};

}  // namespace coterie::detail
