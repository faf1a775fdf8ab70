#include "collective/layout.hpp"

#include <algorithm>

namespace coterie::detail {
namespace {

std::size_t count_rows(const Shape& shape) noexcept {
  return shape.rank() == 0 ? 1 : static_cast<std::size_t>(*shape.begin());
}

}  // namespace

std::uint64_t Counts::digest(std::span<const std::size_t> counts) noexcept {
  std::uint64_t hash = 0;
  for (const std::size_t count : counts) hash = mix(hash, count);
  return hash | 2U;
}

Share rows_for(const Shape& shape, std::uint32_t ranks, std::uint32_t target) noexcept {
  const std::size_t rows = count_rows(shape);
  const Share share = share_of(rows, ranks, target);
  if (shape.rank() <= 1 || rows == 0) return share;
  const std::size_t width = shape.elements() / rows;
  return {share.begin * width, share.count * width};
}

Share Layout::share_for(std::uint32_t target) const noexcept {
  if (!counts.sent.empty()) return range(counts.sent, target);
  if (!counts.received.empty()) return {0, range(counts.received, topology.rank).count};
  return rows_for(spec.shape, topology.ranks, target);
}

std::size_t Layout::longest_share() const noexcept {
  std::size_t longest = sent_to(0).count;
  for (const List<std::size_t>* totals : {&counts.sent, &counts.received}) {
    for (std::uint32_t rank = 0; rank < totals->size(); ++rank) longest = std::max(longest, range(*totals, rank).count);
  }
  return longest;
}

Shape Layout::result_shape() const {
  if (!kind.deals && !kind.joins) return spec.shape;
  std::size_t rows = count_rows(spec.shape);
  if (kind.deals) rows = share_of(rows, topology.ranks, topology.rank).count;
  if (kind.joins && __builtin_mul_overflow(rows, std::size_t{topology.ranks}, &rows)) {
    rows = ~std::size_t{0};  // which a shape refuses
  }
  Shape shape{rows};
  for (std::size_t axis = 1; axis < spec.shape.rank(); ++axis) shape.push_back(spec.shape[axis]);
  return shape;
}

/// A plan costs a few microseconds more, but copies less and sends no byte that its receiver does not need.
bool Layout::is_small_for_group() const noexcept {
  constexpr std::size_t kib = 1024;
  const std::size_t bytes = (kind.deals && !topology.flat ? total : longest_share()) * size_of(spec.dtype);
  if (bytes <= always_small_bytes) return true;
  if (topology.in_memory && topology.flat) return bytes <= 8 * kib;
  // Only the root's entry has data, so its way through the rounds is a binomial tree.
  if (spec.kind == CollectiveSpec::Kind::broadcast) return bytes <= 32 * kib;
  const std::size_t gathered = bytes * (topology.ranks - 1);
  return bytes <= 32 * kib && gathered <= (bytes <= 8 * kib ? 1024 : 96) * kib;
}

}  // namespace coterie::detail
