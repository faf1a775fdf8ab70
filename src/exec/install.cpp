// The executor's part in turning instructions, and calls of functions, into nodes.

#include <coterie/exec/executor.hpp>

#include <algorithm>

namespace coterie::detail {
namespace {

using Kind = Instruction::Kind;

[[noreturn]] void malformed(const std::string& what) {
  throw Error(Code::data_loss, "a malformed instruction: " + what);
}

/// Calls `f(instruction, operands, attributes)` for each instruction. The codec has checked that the counts add up.
template <class F>
void for_each_instruction(const Program& program, std::span<const Attribute> attributes, F f) {
  std::span<const Id> operands = program.operands;
  for (const Instruction& instruction : program.instructions) {
    const std::size_t count = std::size_t{instruction.inputs} + instruction.predecessors;
    f(instruction, operands.first(count), attributes.first(instruction.attributes));
    operands = operands.subspan(count);
    attributes = attributes.subspan(instruction.attributes);
  }
}

template <class Owner>
SharedAttributes share(std::span<const Attribute> list, const std::shared_ptr<Owner>& owner) {
  return list.empty() ? SharedAttributes{} : SharedAttributes{list, owner};
}

}  // namespace

void Executor::install(Batch batch) {
  if (closed_) return;
  ++batches_;
  for (std::shared_ptr<const Part>& part : batch.parts) {
    for (const Instruction& instruction : part->program.instructions) {
      if (instruction.kind > Kind::receive) malformed("a function holds more than ops and transfers");
      check(instruction);
    }
    const Id id = part->id;
    if (part->span > Part::longest_span || !parts_.insert(id, std::move(part))) malformed("a function's size or name");
  }

  std::shared_ptr<const std::vector<Attribute>> owner;
  std::span<const Attribute> all;
  if (!batch.program.attributes.empty()) {
    owner = std::make_shared<const std::vector<Attribute>>(std::move(batch.program.attributes));
    all = *owner;
  }
  for_each_instruction(batch.program, all, [&](const Instruction& instruction, auto operands, auto attributes) {
    if (instruction.kind == Kind::call) return call(instruction, operands);
    check(instruction);
    Node* node = add_node(instruction, share(attributes, owner));
    for (const Id id : operands) add_operand(node, table_.use(id));
    for (Id i = 0; i < count_results(instruction); ++i) table_.name(instruction.id + i, node->outputs[i]);
    activate(node);
  });
  // Before anything runs, so that an op which is the last user of its input can reuse the buffer.
  for (const Id id : batch.releases) {
    if (!table_.release(id)) parts_.take(id);
  }
}

/// The part's results get no names but its exports, so each is freed, or reused, as soon as its last user has run.
void Executor::call(const Instruction& instruction, std::span<const Id> arguments) {
  const std::shared_ptr<const Part>* found = parts_.find(instruction.amount);
  if (found == nullptr) malformed("a call of an unknown function");
  const std::shared_ptr<const Part>& part = *found;
  const auto local = [this](Id id) {
    if (id >= locals_.size() || locals_[id] == nullptr) malformed("a function uses a value that it has not made");
    return locals_[id];
  };

  locals_.resize(part->span);
  for (const Id argument : arguments) locals_.push_back(table_.use(argument));
  for_each_instruction(part->program, part->program.attributes,
                       [&](const Instruction& inner, auto operands, auto attributes) {
                         Instruction placed = inner;
                         placed.id += instruction.id;
                         if (placed.kind == Kind::run && placed.step == 0) placed.step = instruction.step;
                         Node* node = add_node(placed, share(attributes, part));
                         for (const Id id : operands) add_operand(node, HandleTable::hold(local(id)));
                         for (Id i = 0, id = inner.id; i < node->outputs.size(); ++i, ++id) {
                           if (id >= part->span || locals_[id] != nullptr) malformed("a function makes a value twice");
                           locals_[id] = HandleTable::hold(node->outputs[i]);
                         }
                         activate(node);
                       });
  for (const Id id : part->exports) table_.name(instruction.id + id, local(id));
  drop_locals();
}

void Executor::drop_locals() noexcept {
  for (Slot* slot : locals_) {
    if (slot != nullptr) table_.drop(slot);
  }
  locals_.clear();
}

void Executor::check(const Instruction& instruction) const {
  const std::size_t operands = std::size_t{instruction.inputs} + instruction.predecessors;
  bool valid = instruction.device < workplaces_.size();
  if (instruction.kind == Kind::run) {
    const auto& ops = equipment_->ops();
    valid = valid && instruction.op < ops.size() && instruction.inputs >= ops[instruction.op]->min_inputs &&
            instruction.inputs <= ops[instruction.op]->max_inputs;
  } else {
    const bool of_step = instruction.kind == Kind::drain_step || instruction.kind == Kind::end_step;
    valid = valid && operands == (instruction.kind == Kind::send ? 1 : 0) && of_step == (instruction.step != 0);
  }
  if (!valid) malformed("it names no op or device of this task, or miscounts its inputs");
}

std::size_t Executor::count_results(const Instruction& instruction) const noexcept {
  if (instruction.kind == Kind::receive) return 1;
  // An op with no output still gives a result to wait on.
  return instruction.kind == Kind::run ? std::max(equipment_->ops()[instruction.op]->outputs, 1U) : 0;
}

Node* Executor::add_node(const Instruction& instruction, SharedAttributes attributes) {
  Node* node = pool_.make();
  node->instruction = instruction;
  node->attributes = std::move(attributes);
  nodes_.push_back(node);
  ++installed_;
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
  if (!run.scope) run.scope = std::make_shared<StepScope>(step);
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
      if (instruction.amount != 0) {
        if (!turns_.insert(instruction.amount, {})) ++node->missing;
        turns_.find(instruction.amount)->push_back(node);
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
