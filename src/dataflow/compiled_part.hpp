#pragma once

#include <coterie/kernel/op.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "wire/messages.hpp"

namespace coterie::detail {

/// Consecutive pure ops of a function, all of whose results feed only the last. Running them in sequence once all their
/// inputs exist gives the same result as the dataflow, and takes one `Node` instead of one for each.
class FusedOps {
 public:
  struct Stage {
    std::shared_ptr<const Op> op;
    std::uint32_t number;  // of the op
    std::span<const Attribute> attributes;
    /// The stage's inputs, as registers. The fused ops' inputs are numbered first, and then each stage's outputs.
    std::vector<std::uint32_t> inputs;
    std::uint32_t site = 0;
  };

  FusedOps(std::size_t inputs, std::vector<Stage> stages);
  FusedOps(const FusedOps&) = delete;
  FusedOps& operator=(const FusedOps&) = delete;
  ~FusedOps() = default;

  const std::vector<Stage>& stages() const noexcept { return stages_; }
  /// All the stages as one op, for a compute thread.
  const Op& op() const noexcept { return op_; }
  /// Runs the stages on this thread. Returns false, with the inputs untouched, if the work turns out not to be small.
  /// `scratch` saves an allocation, and is left empty.
  bool run_if_small(const DeviceContext& device_context, const Invocation& invocation,
                    std::vector<Tensor>& scratch) const {
    return run(device_context, invocation, scratch, true);
  }

 private:
  bool run(const DeviceContext& device_context, const Invocation& invocation, std::vector<Tensor>& scratch,
           bool only_small) const;

  std::vector<Stage> stages_;
  std::vector<std::uint32_t> uses_left_;  // for each input of each stage in turn, the later uses of its register
  std::size_t registers_ = 0;
  std::size_t widest_ = 0;
  Op op_;
};

/// A function's part, checked and made ready for its calls.
struct CompiledPart {
  struct Entry {
    Instruction instruction;
    std::vector<Id> operands{};
    std::span<const Attribute> attributes{};
    /// If set, these run in place of `instruction.op`.
    std::unique_ptr<const FusedOps> fused_ops{};
  };

  /// The part's op numbers must be indices in `ops`.
  CompiledPart(std::shared_ptr<const Part> source, const std::vector<std::shared_ptr<const Op>>& ops);

  std::shared_ptr<const Part> part;
  std::vector<Entry> entries;
};

}  // namespace coterie::detail
