// The executor's part in metrics, tracing and a task's list of waits.

#include <algorithm>
#include <unordered_map>

#include "dataflow/executor.hpp"

namespace coterie::detail {

void Executor::note(const Node& node, Instant start, Instant end, std::span<const Tensor> outputs, bool failed) {
  const std::uint32_t op = node.instruction.op;
  if (recorder_.on()) {
    std::uint64_t bytes = 0;
    for (const Tensor& output : outputs) bytes += output.size_bytes();
    recorder_.add({.start = Recorder::ticks(start),
                   .end = Recorder::ticks(end),
                   .step = node.instruction.step,
                   .id = node.strip != nullptr ? node.strip->stages().size() : 1,
                   .bytes = bytes,
                   .name = op,
                   .device = node.instruction.device,
                   .failed = failed});
  }
  if (meters_ == nullptr) return;
  meters_->ops.resize(device_set_->ops().size());
  Meters::OfOp& meter = meters_->ops[op];
  if (node.strip == nullptr) {
    ++meter.ran;
  } else {
    for (const Strip::Stage& stage : node.strip->stages()) ++meters_->ops[stage.number].ran;
  }
  meter.failed += failed ? 1 : 0;
  meter.running.add(end - start);
  meters_->waiting.add(start - node.arrived);
}

Tracing::Reply Executor::trace(const Tracing& request) {
  std::vector<std::string> names;
  for (const auto& op : device_set_->ops()) names.push_back(op->name);
  return recorder_.obey(request, names);
}

/// A node's operands come from earlier nodes, so one pass finds the tasks that each waits for in the end.
void Executor::add_to(StatusBuilder& status_builder) const {
  using Kind = Instruction::Kind;
  // What merely waits for other nodes is listed sparingly, so that it cannot crowd out the causes.
  constexpr std::size_t most_dependants = 100;
  std::size_t causes = 0;
  std::size_t dependants = 0;
  std::unordered_map<const Slot*, std::vector<DeviceName>> awaited_by;

  for (const Node* node = nodes_.front(); node != nullptr; node = nodes_.after(node)) {
    const Instruction& instruction = node->instruction;
    const bool is_cause = instruction.kind == Kind::receive || (instruction.kind == Kind::run && node->missing == 0);
    if (is_cause ? ++causes > StatusBuilder::most_waits : ++dependants > most_dependants) {
      status_builder.count_unlisted(1);
      continue;
    }
    std::vector<DeviceName> awaited;
    if (instruction.kind == Kind::receive && instruction.peer != self_)
      awaited.push_back(status_builder.task_of(instruction.peer));
    for (const Slot* operand : node->operands) {
      const auto found = awaited_by.find(operand);
      if (found != awaited_by.end()) awaited.insert(awaited.end(), found->second.begin(), found->second.end());
    }
    std::ranges::sort(awaited);
    awaited.erase(std::unique(awaited.begin(), awaited.end()), awaited.end());
    for (const Slot* output : node->outputs) awaited_by.emplace(output, awaited);

    std::string what;
    if (instruction.kind == Kind::run) {
      const bool lacks_input = std::ranges::any_of(node->operands, [](const Slot* slot) { return !slot->ready; });
      const char* const blocked = lacks_input ? ", for an input" : ", for its turn on a variable";
      what = device_set_->ops()[instruction.op]->name + (node->missing == 0 ? ", running" : blocked);
    } else if (instruction.kind == Kind::receive) {
      what = "a tensor for this task's ops";
    } else if (instruction.kind == Kind::send) {
      what = "a result for " + status_builder.task_of(instruction.peer).str();
    } else {
      what = instruction.kind == Kind::barrier ? "sync, for earlier ops" : "the step's end, for its ops";
    }
    status_builder.add_wait(instruction.kind == Kind::receive ? Wait::Kind::receive : Wait::Kind::op, std::move(what),
                            instruction.kind == Kind::send ? instruction.amount : instruction.step, node->arrived,
                            std::move(awaited));
  }
}

}  // namespace coterie::detail
