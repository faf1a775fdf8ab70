// The executor's part in turning instructions, and calls of functions, into nodes.

#include <algorithm>

#include <fmt/format.h>

#include "dataflow/executor.hpp"

namespace coterie::detail {
namespace {

using Kind = Instruction::Kind;

[[noreturn]] void malformed(const std::string& what) {
  throw Error(Code::data_loss, "a malformed instruction: " + what);
}

void check_quota(std::size_t count, std::string_view what, std::string_view name, std::size_t quota) {
  if (count <= quota) return;
  throw Error(Code::resource_exhausted,
              fmt::format("{} {} are more than the quota {} of {}", count, what, name, quota));
}

template <class T>
std::span<T> take_front(std::span<T>& list, std::size_t count) {
  return std::exchange(list, list.subspan(count)).first(count);
}

template <class Owner>
SharedAttributes share(std::span<const Attribute> list, const std::shared_ptr<Owner>& owner) {
  return list.empty() ? SharedAttributes{} : SharedAttributes{list, owner};
}

}  // namespace

void Executor::install(Batch batch) {
  if (closed_) return;
  ++batches_;
  arrival_ = meters_ != nullptr ? strand_->clock().now() : coarse_now();
  const Quotas& quotas = device_set_->quotas();
  refusing_ = false;
  releasing_ = batch.releases.size();
  check_quota(batch.program.instructions.size(), "instructions in a batch", "batch_ops", quotas.batch_ops);
  for (std::shared_ptr<const Part>& part : batch.parts) {
    check_quota(part->program.instructions.size(), "instructions in a function", "function_ops", quotas.function_ops);
    check_quota(parts_.size() + 1, "functions", "handles", quotas.handles);
    for (const Instruction& instruction : part->program.instructions) {
      if (instruction.kind > Kind::receive) malformed("a function holds more than ops and transfers");
      check(instruction);
    }
    const Id id = part->id;
    if (part->span > Part::longest_span ||
        !parts_.insert(id, std::make_shared<const CompiledPart>(std::move(part), device_set_->ops())))
      malformed("a function's size or name");
  }

  std::shared_ptr<const std::vector<Attribute>> owner;
  std::span<const Attribute> attributes;
  if (!batch.program.attributes.empty()) {
    owner = std::make_shared<const std::vector<Attribute>>(std::move(batch.program.attributes));
    attributes = *owner;
  }
  // The codec has checked that the counts add up.
  std::span<const Id> operands = batch.program.operands;
  std::span<const CallDetails> calls = batch.calls;
  for (const Instruction& instruction : batch.program.instructions) {
    const auto own_operands = take_front(operands, std::size_t{instruction.inputs} + instruction.predecessors);
    const auto own_attributes = take_front(attributes, instruction.attributes);
    if (instruction.kind == Kind::call) {
      call(instruction, own_operands);
      continue;
    }
    check(instruction);
    if (instruction.kind == Kind::invoke && calls.empty()) malformed("a call has no details");
    Node* node = add_node(instruction, share(own_attributes, owner));
    if (instruction.kind == Kind::invoke) open_call(node, take_front(calls, 1).front());
    for (const Id id : own_operands) add_operand(node, table_.use(id));
    if (const FailurePtr refusal = handle_quota_failure(instruction.id, node->outputs.size())) {
      add_operand(node, table_.failed(refusal));
    } else {
      for (Id i = 0; i < node->outputs.size(); ++i) table_.name(instruction.id + i, node->outputs[i]);
    }
    activate(node);
  }
  // Release before anything runs, so that an op which is the last user of its input can reuse the buffer.
  for (const Id id : batch.releases) {
    if (!table_.release(id)) parts_.take(id);
  }
}

/// Adds the nodes of one call. Only exports get names, so any other result is freed or reused after its last user.
void Executor::call(const Instruction& instruction, std::span<const Id> arguments) {
  const std::shared_ptr<const CompiledPart>* found = parts_.find(instruction.amount);
  if (found == nullptr) malformed("a call of an unknown function");
  const std::shared_ptr<const CompiledPart>& compiled = *found;
  const Part* part = compiled->part.get();
  const auto local = [this](Id id) {
    if (id >= locals_.size() || locals_[id] == nullptr) malformed("a function uses a value that it has not made");
    return locals_[id];
  };

  const FailurePtr refusal = handle_quota_failure(instruction.id, part->exports.size());
  locals_.resize(part->span);
  for (const Id argument : arguments) locals_.push_back(table_.use(argument));
  for (const CompiledPart::Entry& entry : compiled->entries) {
    Instruction placed = entry.instruction;
    placed.id += instruction.id;
    if (placed.is_op() && placed.step == 0) placed.step = instruction.step;
    if (placed.kind == Kind::send) placed.amount = instruction.step;
    Node* node = add_node(placed, entry.fused_ops ? SharedAttributes{{}, compiled} : share(entry.attributes, compiled));
    node->fused_ops = entry.fused_ops.get();
    for (const Id id : entry.operands) add_operand(node, HandleTable::hold(local(id)));
    if (refusal && placed.is_op()) add_operand(node, table_.failed(refusal));
    for (Id i = 0, id = entry.instruction.id; i < node->outputs.size(); ++i, ++id) {
      if (id >= part->span || locals_[id] != nullptr) malformed("a function makes a value twice");
      locals_[id] = HandleTable::hold(node->outputs[i]);
    }
    activate(node);
  }
  // The client counts the part's instructions, however few nodes they became.
  ended_ += part->program.instructions.size() - compiled->entries.size();
  if (!refusal) {
    for (const Id id : part->exports) table_.name(instruction.id + id, local(id));
  }
  drop_locals();
}

/// Null if `count` more handles fit the quota. Otherwise the results get no names, so that nothing is kept of them, and
/// a use of any unknown name gives the returned failure.
FailurePtr Executor::handle_quota_failure(Id first, std::size_t count) {
  const std::size_t quota = device_set_->quotas().handles;
  if (count == 0) return nullptr;
  if (std::max(table_.handles() + count, releasing_) - releasing_ <= quota) {
    refusing_ = false;
    return nullptr;
  }
  if (!std::exchange(refusing_, true)) {
    const std::string why = fmt::format("the context has too many handles here: the quota handles is {}", quota);
    table_.refusal = failures_.emplace_back(make_failure(Error(Code::resource_exhausted, why, task_), first));
  }
  return table_.refusal;
}

void Executor::drop_locals() noexcept {
  for (Slot* slot : locals_) {
    if (slot != nullptr) table_.drop(slot);
  }
  locals_.clear();
}

void Executor::check(const Instruction& instruction) const {
  const std::size_t operands = std::size_t{instruction.inputs} + instruction.predecessors;
  bool valid = instruction.device < device_contexts_.size();
  if (instruction.runs_kernel()) {
    const auto& ops = device_set_->ops();
    valid = valid && instruction.op < ops.size() && instruction.inputs >= ops[instruction.op]->min_inputs &&
            instruction.inputs <= ops[instruction.op]->max_inputs &&
            ops[instruction.op]->signature.has_value() == (instruction.kind == Kind::invoke) &&
            ops[instruction.op]->device == (instruction.device < device_set_->cpu_devices() ? 0 : instruction.device);
  } else if (instruction.kind == Kind::collective) {
    valid = valid && is_valid_collective(instruction);
  } else {
    const bool of_step = instruction.kind == Kind::drain_step || instruction.kind == Kind::end_step;
    valid = valid && operands == (instruction.kind == Kind::send ? 1 : 0) && of_step == (instruction.step != 0);
  }
  if (!valid) malformed("it names no op or device of this task, or miscounts its inputs");
}

std::size_t Executor::count_results(const Instruction& instruction) const noexcept {
  if (instruction.kind == Kind::receive || instruction.kind == Kind::collective) return 1;
  // An op with no output still gives a result to wait on.
  return instruction.kind == Kind::run ? std::max(device_set_->ops()[instruction.op]->outputs, 1U) : 0;
}

Node* Executor::add_node(const Instruction& instruction, SharedAttributes attributes) {
  Node* node = pool_.make();
  node->instruction = instruction;
  node->attributes = std::move(attributes);
  node->arrived = arrival_;
  node->updates = updates_;
  nodes_.push_back(node);
  ++pending_;
  for (std::size_t left = count_results(instruction); left > 0; --left) node->outputs.push_back(table_.create());
  return node;
}

void Executor::add_operand(Node* node, Slot* operand) {
  node->operands.push_back(operand);
  if (operand->ready) return;
  operand->waiters.push_back(node);
  ++node->missing;
}

StepRun& Executor::step_run(StepId step) {
  StepRun& run = steps_[step];
  if (!run.scope) run.scope = step_table_.open(step);
  return run;
}

void Executor::activate(Node* node) {
  const Instruction& instruction = node->instruction;
  if (instruction.step != 0) {
    node->step = &step_run(instruction.step);
    node->step->nodes.push_back(node);
  }
  switch (instruction.kind) {
    case Kind::run:
    case Kind::invoke:
    case Kind::collective:
      if (instruction.kind == Kind::collective) {
        open_collective(node);
      } else if (instruction.amount != 0) {
        if (!turn_queues_.insert(instruction.turn(), {})) ++node->missing;
        turn_queues_.find(instruction.turn())->push_back(node);
      }
      if (node->step != nullptr && node->step->cancellation) return abandon({&node, 1});
      [[fallthrough]];
    case Kind::send:
      if (node->missing == 0) make_ready(node);
      return;
    case Kind::receive:
      return receive(node);
    case Kind::barrier:
      if (node == nodes_.front()) make_ready(node);
      return;
    case Kind::drain_step:
    case Kind::end_step:
      if (node == node->step->nodes.front()) make_ready(node);
      return;
    case Kind::reset:
      return reset(node);
    case Kind::call:
      return;
  }
}

}  // namespace coterie::detail
