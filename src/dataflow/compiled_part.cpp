#include "dataflow/compiled_part.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>

namespace coterie::detail {
namespace {

using Entry = CompiledPart::Entry;
using Ops = std::vector<std::shared_ptr<const Op>>;

constexpr std::size_t most_fused_ops = 64;
/// The input bytes that a `FusedOps` may process on the strand: about 100 µs of work.
constexpr std::size_t most_small_bytes = 256U << 10U;

/// Finds the runs of a part's entries that can become one `FusedOps`.
class Fuser {
 public:
  Fuser(std::vector<Entry>& entries, const Part& part, const Ops& ops) : entries_(entries), ops_(ops) {
    for (std::size_t i = 0; i < entries.size(); ++i) {
      for (const Id id : entries[i].operands) last_use_[id] = i;
    }
    for (const Id id : part.exports) last_use_[id] = entries.size();
  }

  /// The last entry of the longest run from `first` that can be fused.
  std::size_t end_of(std::size_t first) const {
    std::size_t best = first;
    std::size_t reach = first;
    for (std::size_t i = first; i < std::min(entries_.size(), first + most_fused_ops) && may_join(i, first); ++i) {
      if (reach <= i) best = i;
      const Instruction& instruction = entries_[i].instruction;
      std::size_t used_until = 0;
      for (Id output = 0; output < ops_[instruction.op]->outputs; ++output) {
        const auto use = last_use_.find(instruction.id + output);
        if (use != last_use_.end()) used_until = std::max(used_until, use->second);
      }
      if (used_until <= i) break;  // its failure would reach results that do not depend on it
      reach = std::max(reach, used_until);
    }
    return best;
  }

  Entry fuse(std::size_t first, std::size_t last) const {
    Entry fused{entries_[last].instruction};
    const auto members = std::span(entries_).subspan(first, last + 1 - first);
    std::map<Id, std::uint32_t> made;
    std::uint32_t results = 0;
    for (const Entry& entry : members) {
      for (const Id id : entry.operands) {
        if (!made.contains(id) && std::ranges::find(fused.operands, id) == fused.operands.end())
          fused.operands.push_back(id);
      }
      for (Id output = 0; output < ops_[entry.instruction.op]->outputs; ++output)
        made.emplace(entry.instruction.id + output, results++);
    }
    const auto inputs = static_cast<std::uint32_t>(fused.operands.size());
    std::vector<FusedOps::Stage> stages;
    for (const Entry& entry : members) {
      FusedOps::Stage& stage = stages.emplace_back(FusedOps::Stage{
          ops_[entry.instruction.op], entry.instruction.op, entry.attributes, {}, entry.instruction.site()});
      for (const Id id : entry.operands) {
        const auto outer = static_cast<std::uint32_t>(std::ranges::find(fused.operands, id) - fused.operands.begin());
        stage.inputs.push_back(outer < inputs ? outer : inputs + made.at(id));
      }
    }
    fused.instruction.inputs = static_cast<std::uint16_t>(inputs);
    fused.instruction.peer = 0;  // each stage has a site of its own
    fused.fused_ops = std::make_unique<const FusedOps>(inputs, std::move(stages));
    return fused;
  }

 private:
  bool may_join(std::size_t index, std::size_t first) const {
    constexpr std::size_t most_inputs = 8;
    const Instruction& one = entries_[index].instruction;
    const Instruction& leader = entries_[first].instruction;
    return one.kind == Instruction::Kind::run && ops_[one.op]->pure && one.amount == 0 && one.predecessors == 0 &&
           one.inputs <= most_inputs && one.device == leader.device && one.step == leader.step;
  }

  std::vector<Entry>& entries_;
  const Ops& ops_;
  std::unordered_map<Id, std::size_t> last_use_;
};

}  // namespace

FusedOps::FusedOps(std::size_t inputs, std::vector<Stage> stages) : stages_(std::move(stages)), registers_(inputs) {
  for (const Stage& stage : stages_) {
    registers_ += stage.op->outputs;
    widest_ = std::max(widest_, stage.inputs.size());
  }
  std::vector<std::uint32_t> uses(registers_);
  for (const Stage& stage : stages_) {
    for (const std::uint32_t input : stage.inputs) ++uses[input];
  }
  for (const Stage& stage : stages_) {
    for (const std::uint32_t input : stage.inputs) uses_left_.push_back(--uses[input]);
  }
  op_.name = stages_.back().op->name;
  op_.outputs = stages_.back().op->outputs;
  op_.kernel = [this](Call& call, std::span<Tensor> /*inputs*/, std::span<Tensor> /*outputs*/) {
    std::vector<Tensor> scratch;
    run(CallAccess::device_context(call), CallAccess::invocation(call), scratch, false);
  };
}

bool FusedOps::run(const DeviceContext& device_context, const Invocation& invocation, std::vector<Tensor>& scratch,
                   bool only_small) const {
  const std::unique_ptr<std::vector<Tensor>, void (*)(std::vector<Tensor>*)> emptied(&scratch,
                                                                                     [](auto* used) { used->clear(); });
  scratch.resize(registers_ + widest_);
  const std::span<Tensor> registers(scratch);
  for (std::size_t i = 0; i < invocation.inputs.size(); ++i) {
    registers[i] = only_small ? invocation.inputs[i] : std::move(invocation.inputs[i]);
  }

  auto uses_left = uses_left_.begin();
  std::size_t next = invocation.inputs.size();
  std::size_t bytes = 0;
  for (const Stage& stage : stages_) {
    const Invocation one{registers.subspan(registers_, stage.inputs.size()), registers.subspan(next, stage.op->outputs),
                         stage.attributes, invocation.step};
    for (std::size_t i = 0; i < one.inputs.size(); ++i) {
      Tensor& source = registers[stage.inputs[i]];
      one.inputs[i] = *uses_left++ == 0 ? std::move(source) : source;
      bytes += one.inputs[i].size_bytes();
    }
    try {
      const Call call(device_context, one);
      if (only_small && (bytes > most_small_bytes || !stage.op->is_small(call, one.inputs))) return false;
      if (!only_small && call.stop_requested()) throw Error(Code::cancelled, "the op was cancelled");
      invoke(*stage.op, device_context, one);
    } catch (...) {
      throw ErrorAccess::with_site(blame(to_error(std::current_exception()), {}, stage.op->name), stage.site);
    }
    for (Tensor& spent : one.inputs) spent = {};
    next += one.outputs.size();
  }
  std::ranges::move(registers.subspan(next - op_.outputs, op_.outputs), invocation.outputs.begin());
  return true;
}

CompiledPart::CompiledPart(std::shared_ptr<const Part> source, const Ops& ops) : part(std::move(source)) {
  std::vector<Entry> plain;
  std::span<const Id> operands = part->program.operands;
  std::span<const Attribute> attributes = part->program.attributes;
  for (const Instruction& instruction : part->program.instructions) {
    const auto own = operands.first(std::size_t{instruction.inputs} + instruction.predecessors);
    plain.push_back({instruction, {own.begin(), own.end()}, attributes.first(instruction.attributes)});
    operands = operands.subspan(own.size());
    attributes = attributes.subspan(instruction.attributes);
  }

  const Fuser fuser(plain, *part, ops);
  for (std::size_t first = 0, last = 0; first < plain.size(); first = last + 1) {
    last = fuser.end_of(first);
    entries.push_back(last == first ? std::move(plain[first]) : fuser.fuse(first, last));
  }
}

}  // namespace coterie::detail
