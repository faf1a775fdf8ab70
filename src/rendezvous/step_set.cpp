#include "rendezvous/step_set.hpp"

#include <algorithm>
#include <span>

namespace coterie::detail {
namespace {

constexpr std::size_t max_runs_per_block = 256;
/// A block grows by this many runs at a time, since doubling would leave up to half of its memory unused.
constexpr std::size_t block_growth = 16;

/// Whether a run that ends at `last` overlaps or adjoins a later run that starts at `next_first`.
bool reaches(StepId last, StepId next_first) noexcept { return next_first <= last || next_first - last == 1; }

/// The index of the first of `items` for which `is_before` is false.
template <class Items, class Predicate>
std::size_t partition_index(const Items& items, Predicate is_before) {
  return static_cast<std::size_t>(std::partition_point(items.begin(), items.end(), is_before) - items.begin());
}

template <class Items>
auto iterator_at(Items& items, std::size_t index) {
  return items.begin() + static_cast<std::ptrdiff_t>(index);
}

}  // namespace

bool StepSet::contains(StepId step) const noexcept {
  const auto is_before = [step](const Run& run) { return run.last < step; };
  const std::size_t block_index = partition_index(blocks_, [&](const Block& block) { return is_before(block.back()); });
  if (block_index == blocks_.size()) return false;
  const Block& block = blocks_[block_index];
  return block[partition_index(block, is_before)].first <= step;
}

void StepSet::insert(StepId first, StepId last) {
  const auto is_before = [first](const Run& run) { return !reaches(run.last, first); };
  const std::size_t block_index = partition_index(blocks_, [&](const Block& block) { return is_before(block.back()); });
  if (block_index == blocks_.size()) {
    if (!blocks_.empty()) return add_run(block_index - 1, blocks_.back().size(), {first, last});
    blocks_.emplace_back(1, Run{first, last});
    runs_ = 1;
    return;
  }
  const std::size_t run_index = partition_index(blocks_[block_index], is_before);
  Run& run = blocks_[block_index][run_index];
  if (!reaches(last, run.first)) return add_run(block_index, run_index, {first, last});
  run = {std::min(first, run.first), std::max(last, run.last)};
  absorb_following(block_index, run_index);
}

/// Inserts a run that touches no other, and splits its block in two if the block is then too long.
void StepSet::add_run(std::size_t block_index, std::size_t run_index, Run run) {
  Block& block = blocks_[block_index];
  if (block.size() == block.capacity()) block.reserve(block.size() + block_growth);
  block.insert(iterator_at(block, run_index), run);
  ++runs_;
  if (block.size() <= max_runs_per_block) return;
  const auto middle = iterator_at(block, block.size() / 2);
  Block lower(block.begin(), middle);
  blocks_.insert(iterator_at(blocks_, block_index + 1), Block(middle, block.end()));
  blocks_[block_index] = std::move(lower);
}

/// Merges into the given run all the later runs that it now reaches, in its own block and in the following ones.
void StepSet::absorb_following(std::size_t block_index, std::size_t run_index) {
  StepId last = blocks_[block_index][run_index].last;
  // Erases the runs that `last` reaches, from `from` on. Returns whether that was all the rest of `block`.
  const auto absorb = [&](Block& block, std::size_t from) {
    const std::size_t end = from + partition_index(std::span(block).subspan(from),
                                                   [&](const Run& run) { return reaches(last, run.first); });
    if (end != from) last = std::max(last, block[end - 1].last);
    runs_ -= end - from;
    block.erase(iterator_at(block, from), iterator_at(block, end));
    if (block.capacity() - block.size() > 2 * block_growth) block.shrink_to_fit();
    return block.size() == from;
  };
  if (absorb(blocks_[block_index], run_index + 1)) {
    std::size_t end = block_index + 1;
    while (end < blocks_.size() && absorb(blocks_[end], 0)) ++end;
    blocks_.erase(iterator_at(blocks_, block_index + 1), iterator_at(blocks_, end));
  }
  blocks_[block_index][run_index].last = last;
}

}  // namespace coterie::detail
