#include "collective/plan_run.hpp"

#include <cstring>

#include "memory/lease.hpp"

namespace coterie::detail {
namespace {

using MoveKind = Plan::Move::Kind;

/// The two buffers of one collective have the same lease, if they have one.
Lease* lease_of(const PlanRun::Memory& memory) noexcept {
  return Lease::of(memory.output.leased() ? memory.output : memory.input);
}

}  // namespace

void PlanRun::drop_all() noexcept {
  memory.input = {};
  memory.output = {};
  early_.clear();
  memory.inputs.clear();
  memory.outputs.clear();
  plan_.reset();
  slots_.clear();
  ready_.clear();
  next_ready_ = moves_left_ = 0;
  admitted_ = false;
}

const Buffer& PlanRun::input_for(std::uint32_t target) const {
  return memory.inputs.empty() ? memory.input : TensorAccess::buffer(memory.inputs[target]);
}

const Buffer& PlanRun::output_from(std::uint32_t source) const {
  return memory.outputs.empty() ? memory.output : TensorAccess::buffer(memory.outputs[source]);
}

DType PlanRun::dtype_from(const Plan::Source& source) const noexcept {
  if (!memory.outputs.empty()) return memory.outputs[source.rank].dtype();
  const bool partial = plan_->moves[source.move].partials.taken;
  return partial ? partial_dtype(reduce_, memory.dtype).value_or(memory.dtype) : memory.dtype;
}

void PlanRun::begin(std::shared_ptr<const Plan> plan, Reduce reduce) {
  plan_ = std::move(plan);
  reduce_ = reduce;
  moves_left_ = plan_->moves.size();
  slots_.resize(plan_->sources.size());
  pieces_due_.assign(topology_.ranks, 0);
  lacking_.clear();
  for (const Plan::Move& move : plan_->moves) lacking_.push_back(move.after != Plan::none ? 2 : 1);
  for (const Plan::Source& source : plan_->sources) {
    if (source.rank == topology_.rank) continue;
    ++lacking_[source.move];
    ++pieces_due_[source.rank];
  }
  for (std::uint32_t move = 0; move < plan_->moves.size(); ++move) {
    if (plan_->moves[move].early) supply(move);
  }
}

void PlanRun::admit() {
  admitted_ = true;
  for (std::uint32_t rank = 0; rank < topology_.ranks; ++rank) {
    if (pieces_due_[rank] != 0) sink_.expect(rank);
  }
  for (std::uint32_t move = 0; move < plan_->moves.size(); ++move) {
    if (!plan_->moves[move].early) supply(move);
  }
}

std::uint32_t PlanRun::take_early_pieces() {
  for (EarlyPiece& piece : early_) {
    if (!on_piece(piece.from, piece.tag, std::move(piece.tensor))) return piece.from;
  }
  early_.clear();
  return Plan::none;
}

Tensor PlanRun::place_for(std::uint32_t from, std::uint32_t tag, DType dtype, std::size_t length) const {
  const std::uint32_t slot = admitted_ ? plan_->find(from, tag) : Plan::none;
  if (slot == Plan::none || slots_[slot].arrived) return {};
  const Plan::Source& source = plan_->sources[slot];
  const Plan::Move& move = plan_->moves[source.move];
  if (move.kind != MoveKind::store || dtype != dtype_from(source) || length != move.count * size_of(dtype)) return {};
  return TensorAccess::wrap(dtype, {move.count}, output_from(from).view(move.output * size_of(dtype), length));
}

bool PlanRun::on_piece(std::uint32_t from, std::uint32_t tag, Tensor tensor) {
  if (!admitted_) {
    early_.push_back({from, tag, std::move(tensor)});
    return true;
  }
  const std::uint32_t slot = plan_->find(from, tag);
  if (slot == Plan::none || slots_[slot].arrived) return false;
  const Plan::Source& source = plan_->sources[slot];
  const std::size_t count = plan_->moves[source.move].count;
  if (tensor.size() != count || (count != 0 && tensor.dtype() != dtype_from(source))) return false;
  slots_[slot] = {TensorAccess::buffer(tensor), true};
  --pieces_due_[from];
  supply(source.move);
  return true;
}

/// Gives a move one thing that it lacks. A send is cheap and lets its peer begin, so it does not queue behind folds.
void PlanRun::supply(std::uint32_t move) {
  if (--lacking_[move] != 0) return;
  const Plan::Move& ready = plan_->moves[move];
  if (ready.kind == MoveKind::send_input) {
    const DType dtype = memory.inputs.empty() ? memory.dtype : memory.inputs[ready.peer].dtype();
    send(move, dtype, input_for(ready.peer), {ready.input, ready.count});
  } else if (ready.kind != MoveKind::send_output) {
    ready_.push_back(move);
  } else if (ready.count != 0) {
    send(move, memory.dtype, memory.output, {ready.output, ready.count});
  } else {
    sink_.send_piece(ready.peer, ready.tag, {});
    complete(move);
  }
}

void PlanRun::send(std::uint32_t move, DType dtype, const Buffer& whole, Share run) {
  const Plan::Move& planned = plan_->moves[move];
  Buffer part = whole.view(run.begin * size_of(dtype), run.count * size_of(dtype),
                           sink_.guard_send(move, whole.leased() ? Buffer() : whole));
  sink_.send_piece(planned.peer, planned.tag, TensorAccess::wrap(dtype, {run.count}, std::move(part)));
}

void PlanRun::work(std::size_t budget) {
  for (std::size_t worked = 0; next_ready_ < ready_.size();) {
    if (worked >= budget) return;
    const std::uint32_t move = ready_[next_ready_++];
    worked += plan_->moves[move].count * size_of(memory.dtype);
    perform(move);
  }
  ready_.clear();
  next_ready_ = 0;
}

/// The caller holds the `LeaseLock`.
void PlanRun::fold(const Plan::Move& move, std::byte* out) {
  operands_.clear();
  for (std::uint32_t slot = move.first_source; slot < move.first_source + move.source_count; ++slot) {
    const bool own = plan_->sources[slot].rank == topology_.rank;
    operands_.push_back(own ? memory.input.data() + (move.input * size_of(memory.dtype)) : slots_[slot].piece.data());
  }
  combine_(reduce_, memory.dtype, operands_, out, move.count, move.partials);
}

void PlanRun::perform(std::uint32_t move) {
  const Plan::Move& planned = plan_->moves[move];
  if (planned.kind == MoveKind::pass) return pass(move);
  if (planned.count != 0) {
    const LeaseLock lock(lease_of(memory));
    const bool stores = planned.kind == MoveKind::store;
    const Plan::Source* source = stores ? &plan_->sources[planned.first_source] : nullptr;
    const std::size_t width = size_of(stores ? dtype_from(*source) : memory.dtype);
    std::byte* out = (stores ? output_from(source->rank) : memory.output).data() + (planned.output * width);
    if (planned.kind == MoveKind::fold) {
      fold(planned, out);
    } else {
      const std::byte* in =
          stores ? slots_[planned.first_source].piece.data() : memory.input.data() + (planned.input * width);
      if (in != out) std::memcpy(out, in, planned.count * width);
    }
  }
  for (std::uint32_t i = 0; i < planned.source_count; ++i) slots_[planned.first_source + i].piece = {};
  complete(move);
}

void PlanRun::pass(std::uint32_t place) {
  const Plan::Move& move = plan_->moves[place];
  const bool folds = move.source_count > 1 || plan_->sources[move.first_source].rank == topology_.rank;
  const DType dtype = move.partials.given ? partial_dtype(reduce_, memory.dtype).value_or(memory.dtype) : memory.dtype;
  const std::size_t width = size_of(dtype);
  const Buffer result = folds ? Buffer(move.count * width, allocator_) : slots_[move.first_source].piece;
  {
    const LeaseLock lock(lease_of(memory));
    if (folds) fold(move, result.data());
    if (move.kept.count != 0) {
      std::memcpy(memory.output.data() + (move.output * width), result.data() + (move.kept.begin * width),
                  move.kept.count * width);
    }
  }
  for (std::uint32_t i = 0; i < move.source_count; ++i) slots_[move.first_source + i].piece = {};
  if (move.passed == 0) return complete(place);
  send(place, dtype, result, {0, move.passed});
}

void PlanRun::complete(std::uint32_t move) {
  --moves_left_;
  const std::vector<Plan::Move>& moves = plan_->moves;
  for (std::uint32_t next = moves[move].first_follower; next != Plan::none; next = moves[next].next_follower)
    supply(next);
}

void PlanRun::add_targets(std::set<std::uint32_t>& ranks) const {
  for (const Plan::Move& move : plan_->moves) {
    if (move.peer < topology_.ranks) ranks.insert(move.peer);
  }
}

std::size_t PlanRun::held_bytes() const noexcept {
  std::size_t bytes = memory.input.leased() ? 0 : memory.input.size();
  for (const Tensor& input : memory.inputs) bytes += input.size_bytes();
  for (const Slot& slot : slots_) bytes += slot.piece.leased() ? 0 : slot.piece.size();
  for (const EarlyPiece& piece : early_) bytes += piece.tensor.size_bytes();
  return bytes;
}

}  // namespace coterie::detail
