// The executor's part in metrics, tracing and a task's list of waits.

#include <algorithm>
#include <unordered_map>

#include "dataflow/executor.hpp"

namespace coterie::detail {

void Executor::record_op(const Node& node, Instant start, Instant end, std::span<const Tensor> outputs, bool failed) {
  const std::uint32_t op = node.instruction.op;
  if (recorder_.on()) {
    std::uint64_t bytes = 0;
    for (const Tensor& output : outputs) bytes += carried_bytes(output);
    recorder_.add({.start = Recorder::ticks(start),
                   .end = Recorder::ticks(end),
                   .step = node.instruction.step,
                   .id = node.fused_ops != nullptr ? node.fused_ops->stages().size() : 1,
                   .bytes = bytes,
                   .name = op,
                   .device = node.instruction.device,
                   .failed = failed});
  }
  if (meters_ == nullptr) return;
  meters_->ops.resize(device_set_->ops().size());
  Meters::OfOp& meter = meters_->ops[op];
  if (node.fused_ops == nullptr) {
    ++meter.ran;
  } else {
    for (const FusedOps::Stage& stage : node.fused_ops->stages()) ++meters_->ops[stage.number].ran;
  }
  meter.failed += failed ? 1 : 0;
  meter.running.add(end - start);
  meters_->waiting.add(start - node.arrived);
}

void Executor::record_collective(const Node& node, const Outcome& outcome) {
  const CollectiveSpec::Kind kind = spec_of(node.instruction).kind;
  if (meters_ != nullptr) meters_->collectives[to_string(kind)].add(strand_->clock().now() - node.started);
  if (!recorder_.on()) return;
  recorder_.add_collective(kind, node.instruction.device, node.instruction.step, node.started,
                           outcome.tensor.size_bytes(), outcome.failure != nullptr);
}

std::string_view Executor::name_of(const Instruction& instruction) const {
  if (instruction.kind == Instruction::Kind::collective) return to_string(spec_of(instruction).kind);
  return instruction.runs_kernel() ? device_set_->ops()[instruction.op]->name : std::string_view();
}

/// A node's operands come from earlier nodes, so one pass finds the tasks that each waits for in the end.
void Executor::add_to(StatusBuilder& status) const {
  using Kind = Instruction::Kind;
  // Few of the nodes that only wait for other nodes are listed, so that they cannot crowd out the causes.
  constexpr std::size_t most_dependants = 100;
  std::size_t causes = 0;
  std::size_t dependants = 0;
  std::unordered_map<const Slot*, std::vector<DeviceName>> awaited_by;

  for (const Node* node = nodes_.front(); node != nullptr; node = nodes_.after(node)) {
    const Instruction& instruction = node->instruction;
    const bool is_cause = instruction.kind == Kind::receive || (instruction.is_op() && node->missing == 0);
    if (is_cause ? ++causes > StatusBuilder::most_waits : ++dependants > most_dependants) {
      status.count_unlisted(1);
      continue;
    }
    std::vector<DeviceName> awaited;
    if (node->stage == Node::Stage::in_engine) awaited = host_.awaited_by_collective(instruction.id);
    if (instruction.kind == Kind::receive && instruction.peer != self_)
      awaited.push_back(status.task_of(instruction.peer));
    for (const Slot* operand : node->operands) {
      const auto found = awaited_by.find(operand);
      if (found != awaited_by.end()) awaited.insert(awaited.end(), found->second.begin(), found->second.end());
    }
    std::ranges::sort(awaited);
    awaited.erase(std::unique(awaited.begin(), awaited.end()), awaited.end());
    for (const Slot* output : node->outputs) awaited_by.emplace(output, awaited);

    std::string what;
    if (instruction.is_op()) {
      const bool lacks_input = std::ranges::any_of(node->operands, [](const Slot* slot) { return !slot->ready; });
      const char* const blocked = lacks_input ? ", for an input" : ", for its turn on a variable";
      what = std::string(name_of(instruction)) + (node->missing == 0 ? ", running" : blocked);
    } else if (instruction.kind == Kind::receive) {
      what = "a tensor for this task's ops";
    } else if (instruction.kind == Kind::send) {
      what = "a result for " + status.task_of(instruction.peer).str();
    } else {
      what = instruction.kind == Kind::barrier ? "sync, for earlier ops" : "the step's end, for its ops";
    }
    status.add_wait(instruction.kind == Kind::receive ? Wait::Kind::receive : Wait::Kind::op, std::move(what),
                    instruction.kind == Kind::send ? instruction.amount : instruction.step, node->arrived,
                    std::move(awaited));
  }
}

}  // namespace coterie::detail
