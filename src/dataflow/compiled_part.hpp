#pragma once

#include <coterie/kernel/op.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "wire/messages.hpp"

namespace coterie::detail {

/// Consecutive pure ops of a function, all of whose results feed only the last. Nobody can tell whether they run as a
/// dataflow or one after another once all their inputs exist, and the second costs a node for all instead of one each.
class FusedOps {
 public:
  struct Stage {
    std::shared_ptr<const Op> op;
    std::uint32_t number;  // of the op
    std::span<const Attribute> attributes;
    /// Registers: the strip's inputs, and then each stage's outputs in turn.
    std::vector<std::uint32_t> inputs;
  };

  FusedOps(std::size_t inputs, std::vector<Stage> stages);
  FusedOps(const FusedOps&) = delete;
  FusedOps& operator=(const FusedOps&) = delete;
  ~FusedOps() = default;

  const std::vector<Stage>& stages() const noexcept { return stages_; }
  /// The whole strip as one op, for a compute thread.
  const Op& op() const noexcept { return op_; }
  /// Runs it here, or gives up with false, and the inputs untouched, when the work turns out not to be small.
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
    /// If set, it stands in for `instruction.op`.
    std::unique_ptr<const FusedOps> fused_ops{};
  };

  /// The part's op numbers must be places in `ops`.
  CompiledPart(std::shared_ptr<const Part> source, const std::vector<std::shared_ptr<const Op>>& ops);

  std::shared_ptr<const Part> part;
  std::vector<Entry> entries;
};

}  // namespace coterie::detail
