#pragma once

#include <coterie/cluster/step_id.hpp>

#include <cstddef>
#include <vector>

namespace coterie::detail {

/// A set of step ids, stored as runs of consecutive ids. A run takes about 16 bytes however long it is, so consecutive
/// ids need constant memory, and scattered ids such as hashes about 16 bytes each.
class StepSet {
 public:
  bool contains(StepId step) const noexcept;
  /// Adds the ids from `first` to `last`, both included. Requires `first <= last`.
  void insert(StepId first, StepId last);
  /// The number of runs, in constant time. Runs that overlap or adjoin are always merged.
  std::size_t runs() const noexcept { return runs_; }

 private:
  struct Run {
    StepId first;
    StepId last;
  };
  using Block = std::vector<Run>;

  void add_run(std::size_t block_index, std::size_t run_index, Run run);
  void absorb_following(std::size_t block_index, std::size_t run_index);

  /// The runs in ascending order, cut into short blocks so that an insertion moves few of them. No block is empty.
  std::vector<Block> blocks_;
  std::size_t runs_ = 0;
};

}  // namespace coterie::detail
