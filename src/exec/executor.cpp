#include <coterie/exec/executor.hpp>

#include <coterie/exec/launch.hpp>

#include <algorithm>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

using Kind = Instruction::Kind;

const FailurePtr* first_failure(const Node& node) noexcept {
  for (const Slot* operand : node.operands) {
    if (operand->outcome.failure) return &operand->outcome.failure;
  }
  return nullptr;
}

}  // namespace

Executor::Executor(MemberId self, const DeviceName& task, std::shared_ptr<const Equipment> equipment,
                   std::shared_ptr<Strand> strand, Transfers& transfers, Host& host)
    : self_(self),
      task_(task.str()),
      equipment_(std::move(equipment)),
      strand_(std::move(strand)),
      transfers_(transfers),
      host_(host) {
  for (const LocalDevice& device : equipment_->devices()) {
    auto workplace = std::make_shared<Workplace>();
    workplace->device = task.with_device("CPU", static_cast<int>(workplaces_.size())).str();
    workplace->allocator = device.allocator;
    workplace->threads = device.threads;
    workplaces_.push_back(std::move(workplace));
  }
}

void Executor::install(Batch batch) {
  if (closed_) return;
  std::span<const Id> operands = batch.operands;
  std::span<Attribute> attributes = batch.attributes;
  for (const Instruction& instruction : batch.instructions) {
    const std::size_t count = std::size_t{instruction.inputs} + instruction.predecessors;
    install(instruction, operands.first(count), attributes.first(instruction.attributes));
    operands = operands.subspan(count);
    attributes = attributes.subspan(instruction.attributes);
  }
  // Before anything runs, so that an op which is the last user of its input can reuse the buffer.
  for (const Id id : batch.releases) table_.release(id);
}

void Executor::check(const Instruction& instruction) const {
  const std::size_t operands = std::size_t{instruction.inputs} + instruction.predecessors;
  bool valid = instruction.device < workplaces_.size();
  if (instruction.kind == Kind::run) {
    const auto& ops = equipment_->ops();
    valid = valid && instruction.op < ops.size() && instruction.inputs >= ops[instruction.op]->min_inputs &&
            instruction.inputs <= ops[instruction.op]->max_inputs;
  } else {
    valid = valid && operands == (instruction.kind == Kind::send ? 1 : 0);
  }
  if (!valid)
    throw Error(Code::data_loss, "an instruction names no op or device of this task, or miscounts its inputs");
}

void Executor::install(const Instruction& instruction, std::span<const Id> operands, std::span<Attribute> attributes) {
  check(instruction);
  Node* node = nodes_.make();
  node->instruction = instruction;
  node->older = std::exchange(newest_, node);
  (node->older != nullptr ? node->older->newer : oldest_) = node;
  ++installed_;

  node->attributes.assign(std::make_move_iterator(attributes.begin()), std::make_move_iterator(attributes.end()));
  for (const Id id : operands) {
    Slot* operand = table_.use(id);
    node->operands.push_back(operand);
    if (operand->ready) continue;
    operand->waiters.push_back(node);
    ++node->missing;
  }

  switch (instruction.kind) {
    case Kind::run:
      // An op with no output still gives a result to wait on.
      for (Id i = 0; i < std::max(equipment_->ops()[instruction.op]->outputs, 1U); ++i) {
        node->outputs.push_back(table_.create(instruction.id + i));
      }
      [[fallthrough]];
    case Kind::send:
      if (node->missing == 0) make_ready(node);
      break;
    case Kind::receive:
      node->outputs.push_back(table_.create(instruction.id));
      receive(node);
      break;
    case Kind::barrier:
      if (node == oldest_) make_ready(node);
      break;
    case Kind::reset:
      reset(node);
      break;
  }
}

void Executor::make_ready(Node* node) noexcept {
  (first_ready_ != nullptr ? last_ready_->next_ready : first_ready_) = node;
  last_ready_ = node;
}

bool Executor::run() {
  constexpr Duration slice = std::chrono::microseconds(100);
  constexpr unsigned between_looks = 8;
  Instant deadline;
  for (unsigned count = 1; first_ready_ != nullptr; ++count) {
    if (count == between_looks) deadline = later(strand_->clock().now(), slice);
    if (count % between_looks == 0 && strand_->clock().now() > deadline) return true;
    step(std::exchange(first_ready_, first_ready_->next_ready));
  }
  return false;
}

void Executor::step(Node* node) {
  if (node->instruction.kind == Kind::run) return run_op(node);
  if (node->instruction.kind == Kind::send) return send(node);
  barriers_.push_back(node->instruction.id);
  finish(node, {}, nullptr);
}

void Executor::run_op(Node* node) {
  if (const FailurePtr* failure = first_failure(*node)) return finish(node, {}, *failure);
  const Op& op = *equipment_->ops()[node->instruction.op];
  const Workplace& workplace = *workplaces_[node->instruction.device];
  try {
    for (std::size_t i = 0; i < node->instruction.inputs; ++i) {
      if (inputs_.emplace_back(table_.take(*node->operands[i]))) continue;
      throw Error(Code::invalid_argument, fmt::format("input {} is the handle of an op that has no output", i));
    }
    if (op.is_small == nullptr || !op.is_small(Call(workplace, {inputs_, {}, node->attributes}), inputs_)) {
      return launch(node);
    }
    outputs_.resize(op.outputs);
    invoke(op, workplace, {inputs_, outputs_, node->attributes});
    inputs_.clear();
    finish(node, outputs_, nullptr);
  } catch (...) {
    inputs_.clear();
    fail_here(node, to_error(std::current_exception()));
  }
  outputs_.clear();
}

void Executor::launch(Node* node) {
  auto done = [strand = strand_, weak = weak_from_this(), node](std::vector<Tensor> outputs,
                                                                std::optional<Error> error) {
    strand->post([weak, node, outputs = std::move(outputs), error = std::move(error)]() mutable {
      const auto self = weak.lock();
      if (!self || self->closed_) return;
      if (error) {
        self->fail_here(node, *error);
      } else {
        self->finish(node, outputs, nullptr);
      }
      self->host_.on_progress();
    });
  };
  start({equipment_->ops()[node->instruction.op], workplaces_[node->instruction.device], std::exchange(inputs_, {}),
         std::move(node->attributes), std::move(done)});
}

void Executor::send(Node* node) {
  const Instruction instruction = node->instruction;
  Slot& source = *node->operands[0];
  Outcome outcome{instruction.inputs != 0 ? table_.take(source) : Tensor(), source.outcome.failure};
  const bool voided = node->voided;
  finish(node, {}, nullptr);
  if (instruction.peer == self_) {
    transfers_.arrive(instruction.id, self_, std::move(outcome));
  } else if (!voided) {
    host_.send(instruction.peer, Value{.transfer = instruction.id, .outcome = std::move(outcome)});
  }
}

void Executor::receive(Node* node) {
  const auto take = [this, node](Outcome outcome) {
    from_client_ += node->instruction.amount;
    const FailurePtr& failure = outcome.failure;
    if (failure && failure->origin == 0) return fail_here(node, failure->error);
    // A failed op is reported by its own task, but a lost task cannot say what it took with it.
    if (failure && is_member_origin(failure->origin) && (failures_.empty() || failures_.back() != failure)) {
      failures_.push_back(failure);
    }
    finish(node, std::span(&outcome.tensor, 1), failure);
  };
  const Instruction& instruction = node->instruction;
  FailurePtr lost = host_.failure_of(instruction.peer);
  if (lost && !transfers_.has_arrived(instruction.id)) return take({.failure = std::move(lost)});
  transfers_.receive(instruction.id, instruction.peer, take);
}

/// The client puts a reset into both workers' streams at the same point, so the receives that it fails at one end are
/// exactly those whose sends it voids at the other.
void Executor::reset(Node* node) {
  const Instruction& instruction = node->instruction;
  for (Node* other = oldest_; other != nullptr; other = other->newer) {
    if (other->instruction.kind == Kind::send && other->instruction.peer == instruction.peer) other->voided = true;
  }
  host_.on_reset(instruction.peer, instruction.amount,
                 node->attributes.empty() ? "" : read_string(node->attributes[0]));
  finish(node, {}, nullptr);
}

void Executor::fail_here(Node* node, const Error& error) {
  const Instruction& instruction = node->instruction;
  const std::string_view op =
      instruction.kind == Kind::run ? equipment_->ops()[instruction.op]->name : std::string_view();
  const FailurePtr failure = make_failure(blame(error, task_, op), instruction.id);
  failures_.push_back(failure);
  finish(node, {}, failure);
}

void Executor::finish(Node* node, std::span<Tensor> outputs, const FailurePtr& failure) {
  for (std::size_t i = 0; i < node->outputs.size(); ++i) {
    Slot& slot = *node->outputs[i];
    table_.fill(slot, {!failure && i < outputs.size() ? std::move(outputs[i]) : Tensor(), failure});
    for (Node* waiter : slot.waiters) {
      if (--waiter->missing == 0) make_ready(waiter);
    }
    slot.waiters.clear();
  }
  const bool was_oldest = node == oldest_;
  unlink(node);
  ++ended_;
  if (was_oldest && oldest_ != nullptr && oldest_->instruction.kind == Kind::barrier) make_ready(oldest_);
}

void Executor::unlink(Node* node) noexcept {
  (node->older != nullptr ? node->older->newer : oldest_) = node->newer;
  (node->newer != nullptr ? node->newer->older : newest_) = node->older;
  for (Slot* slot : node->operands) table_.drop(slot);
  for (Slot* slot : node->outputs) table_.drop(slot);
  nodes_.destroy(node);
}

void Executor::close() noexcept {
  closed_ = true;
  for (const auto& workplace : workplaces_) workplace->stopping = true;
  first_ready_ = nullptr;
  while (oldest_ != nullptr) unlink(oldest_);
  table_.release_all();
}

void Executor::fill(Report& report) {
  // So many at a time, that the report fits a frame. Barriers follow the failures that came before them.
  constexpr std::size_t most_failures = 256;
  const auto end = failures_.begin() + static_cast<std::ptrdiff_t>(std::min(failures_.size(), most_failures));
  report.failures.assign(failures_.begin(), end);
  failures_.erase(failures_.begin(), end);
  if (failures_.empty()) report.barriers = std::exchange(barriers_, {});
  report.ended = ended_;
  report.drained = drained();
}

void Executor::add_to(Stats& stats) const {
  stats.handles += table_.handles();
  stats.bytes += table_.bytes();
  stats.pending_ops += installed_ - ended_;
}

}  // namespace coterie::detail
