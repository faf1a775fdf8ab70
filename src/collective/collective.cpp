#include "collective/collective.hpp"

#include <algorithm>
#include <cstring>

#include "collective/agreement.hpp"
#include "collective/list_table.hpp"

namespace coterie::detail {
namespace {

using MoveKind = Plan::Move::Kind;

std::byte* element_at(const Tensor& tensor, std::size_t index) {
  return TensorAccess::buffer(tensor).data() + (index * size_of(tensor.dtype()));
}

/// Copies a tensor that lies in another process's shared memory into our own, if there is room. Only our own can be
/// sent on by reference; the other would be copied into a ring and out again.
void make_lendable(Tensor& tensor, const std::shared_ptr<Allocator>& allocator) {
  const Pages* pages = TensorAccess::buffer(tensor).pages();
  if (pages == nullptr || pages->own) return;
  try {
    Tensor copy = TensorAccess::allocate(tensor.dtype(), tensor.shape(), allocator);
    std::memcpy(element_at(copy, 0), element_at(tensor, 0), copy.size_bytes());
    tensor = std::move(copy);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

Collective::Collective(const Setting& setting)
    : setting_(setting), entries_(setting.exchange.ranks), specs_(entries_.size()), operands_(entries_.size()) {}

void Collective::reset() {
  for (Entry& entry : entries_) {
    entry.present = entry.moved = false;
    entry.tensor = {};
  }
  present_ = 0;
  next_round_ = 1;
  started_ = exchanged_ = flushed_ = joiners_ = false;
  mismatch_.reset();
  input_ = {};
  output_ = {};
  inputs_.clear();
  outputs_.clear();
  if (moves_left_ != 0) progress_.clear();
  plan_.reset();
  ready_.clear();
  next_ready_ = moves_left_ = 0;
  early_.clear();
}

void Collective::start(CollectiveSpec spec, Tensor tensor, std::vector<Tensor>&& list, bool joiners) {
  const SpecExchange& exchange = setting_.exchange;
  Entry& own = entries_[exchange.rank];
  if (traits_of(spec).lists) {
    own.tensor = std::move(tensor);
    inputs_ = std::move(list);
  } else {
    const bool travels = gives_tensor(spec, exchange.rank) && travels_with_spec(spec, exchange.ranks);
    (travels ? own.tensor : input_) = std::move(tensor);
  }
  own.spec = std::move(spec);
  own.joiners = joiners;
  own.present = started_ = true;
  ++present_;
  advance_exchange();
}

void Collective::on_piece(std::uint32_t from, Piece&& piece) {
  if (piece.outcome.failure) throw Error(piece.outcome.failure->error);
  if (!piece.has_spec) {
    if (exchanged_) return take_segment(from, piece.index, std::move(piece.outcome.tensor));
    early_.emplace_back(from, std::move(piece));
    return;
  }
  if (piece.index >= entries_.size() || piece.index == setting_.exchange.rank || entries_[piece.index].present) {
    throw Error(Code::data_loss, "it sent an entry out of turn", setting_.members[from].str());
  }
  Entry& entry = entries_[piece.index];
  entry.present = true;
  entry.joiners = piece.joiners;
  entry.spec = std::move(piece.spec);
  entry.tensor = std::move(piece.outcome.tensor);
  ++present_;
  advance_exchange();
}

void Collective::flush_exchange() {
  flushed_ = true;
  if (!exchanged_) advance_exchange();
}

void Collective::pass_on(std::uint32_t move) {
  const std::uint32_t origin = setting_.exchange.origin(move);
  Entry& entry = entries_[origin];
  if (!entry.present || std::exchange(entries_[move].moved, true)) return;
  if (origin != setting_.exchange.rank) make_lendable(entry.tensor, setting_.allocator);
  setting_.host.send(
      *this, setting_.exchange.target(move),
      {.has_spec = true, .joiners = entry.joiners, .index = origin, .spec = entry.spec, .outcome = {entry.tensor}});
}

void Collective::advance_exchange() {
  const SpecExchange& exchange = setting_.exchange;
  // Send a round only when all its entries are here, so that it takes one write.
  for (; next_round_ < exchange.ranks; next_round_ *= 2) {
    const std::uint32_t end = std::min(2 * next_round_, exchange.ranks);
    std::uint32_t move = next_round_;
    while (move < end && entries_[exchange.origin(move)].present) ++move;
    if (move < end) break;
    for (move = next_round_; move < end; ++move) pass_on(move);
  }
  for (std::uint32_t move = next_round_; flushed_ && move < exchange.ranks; ++move) pass_on(move);
  if (present_ == exchange.ranks) end_exchange();
}

void Collective::end_exchange() {
  exchanged_ = true;
  for (std::size_t rank = 0; rank < entries_.size(); ++rank) {
    specs_[rank] = &entries_[rank].spec;
    joiners_ = joiners_ || entries_[rank].joiners;
  }
  const CollectiveSpec* spec = nullptr;
  try {
    spec = &agree(specs_, setting_.members);
  } catch (const Error& error) {
    mismatch_ = error;
    return;
  }
  reduce_ = Reduce{spec->reduce};
  if (spec->kind == CollectiveSpec::Kind::barrier) return;
  if (traits_of(*spec).lists) return begin_lists();
  if (travels_with_spec(*spec, setting_.exchange.ranks)) return finish_small(*spec);
  begin_large(*spec);
}

/// The tensor for the result: `own` itself, if it has the result's shape and nothing else shares it.
Tensor Collective::output_for(const CollectiveSpec& spec, Tensor& own) const {
  const KindTraits& kind = traits_of(spec);
  const bool same_shape = !kind.deals && !kind.joins && gets_result(spec, setting_.exchange.rank);
  if (same_shape && TensorAccess::buffer(own).unique()) return own;
  return TensorAccess::allocate(spec.dtype, result_shape(spec, setting_.exchange.ranks, setting_.exchange.rank),
                                setting_.allocator);
}

void Collective::finish_small(const CollectiveSpec& spec) {
  const auto [ranks, rank] = setting_.exchange;
  const auto tensor_of = [&](std::uint32_t origin) -> Tensor& {
    Tensor& tensor = entries_[origin].tensor;
    if (tensor && tensor.dtype() == spec.dtype && tensor.shape() == spec.shape) return tensor;
    throw Error(Code::data_loss, "its tensor is not what it announced", setting_.members[origin].str());
  };
  if (spec.kind == CollectiveSpec::Kind::broadcast || ranks == 1) {
    output_ = std::move(tensor_of(static_cast<std::uint32_t>(spec.root)));
    if (ranks == 1) output_ = output_.reshaped(result_shape(spec, ranks, rank));
    return;
  }
  if (!gets_result(spec, rank)) return;
  const KindTraits& kind = traits_of(spec);
  const Share share = kind.deals ? rows_for(spec.shape, ranks, rank) : Share{0, spec.shape.elements()};
  const std::uint32_t givers = kind.from_root ? 1 : ranks;
  for (std::uint32_t i = 0; i < givers; ++i)
    operands_[i] = element_at(tensor_of(kind.from_root ? static_cast<std::uint32_t>(spec.root) : i), share.begin);
  output_ = output_for(spec, entries_[rank].tensor);
  if (share.count == 0) return;
  if (kind.reduces) return setting_.combine(reduce_, spec.dtype, operands_, element_at(output_, 0), share.count);
  for (std::uint32_t i = 0; i < givers; ++i)
    std::memcpy(element_at(output_, i * share.count), operands_[i], share.count * size_of(spec.dtype));
}

void Collective::begin_large(const CollectiveSpec& spec) {
  const bool keeps_input = spec.kind == CollectiveSpec::Kind::broadcast && gives_tensor(spec, setting_.exchange.rank);
  output_ = keeps_input ? input_ : output_for(spec, input_);
  plan_ = setting_.host.plan(spec);
  begin_plan();
}

void Collective::begin_lists() {
  const auto [ranks, rank] = setting_.exchange;
  const bool gathers = kind() == CollectiveSpec::Kind::all_gather_list;
  if (gathers) input_ = std::move(std::exchange(inputs_, {}).front());
  const auto transfer_of = [](const Tensor& tensor) {
    return Plan::Transfer{tensor ? tensor.size() : 0, segment_bytes / size_of(tensor.dtype())};
  };
  std::vector<Plan::Transfer> sent;
  std::vector<Plan::Transfer> received;
  for (std::uint32_t other = 0; other < ranks; ++other) {
    outputs_.push_back(other == rank ? input_of(rank)
                                     : allocate_listed(entries_[other].tensor, gathers ? 0 : rank, setting_.allocator));
    sent.push_back(transfer_of(input_of(other)));
    received.push_back(transfer_of(outputs_.back()));
  }
  plan_ = std::make_shared<Plan>(sent, received, rank);
  begin_plan();
}

void Collective::begin_plan() {
  const auto [ranks, rank] = setting_.exchange;
  moves_left_ = plan_->moves.size();
  progress_.resize(moves_left_);
  pieces_due_.assign(ranks, 0);
  std::uint32_t folds = 0;
  for (std::uint32_t place = 0; place < moves_left_; ++place) {
    const Plan::Move& move = plan_->moves[place];
    progress_[place].arrived = 0;
    if (move.kind == MoveKind::store) {
      ++pieces_due_[move.peer];
    } else if (move.kind == MoveKind::fold) {
      ++folds;
    } else if (move.after == Plan::none) {
      release(place);
    }
  }
  for (std::uint32_t other = 0; other < ranks; ++other) {
    if (other != rank) pieces_due_[other] += folds;
    if (pieces_due_[other] != 0) setting_.host.expect(other);
  }
  for (auto& [from, piece] : early_) take_segment(from, piece.index, std::move(piece.outcome.tensor));
  early_.clear();
}

Tensor Collective::place_for(std::uint32_t from, std::uint32_t tag, DType dtype, std::size_t length) const {
  const std::optional<std::uint32_t> place = plan_ ? plan_->find(from, tag) : std::nullopt;
  if (!place || progress_[*place].arrived != 0) return {};
  const Plan::Move& move = plan_->moves[*place];
  const Tensor& output = output_of(from);
  if (move.kind != MoveKind::store || dtype != output.dtype() || length != move.count * size_of(dtype)) return {};
  return TensorAccess::wrap(dtype, {move.count},
                            TensorAccess::buffer(output).view(move.output * size_of(dtype), length));
}

void Collective::take_segment(std::uint32_t from, std::uint32_t tag, Tensor tensor) {
  const auto refuse = [&] {
    throw Error(Code::data_loss, "it sent a piece that is not in the plan", setting_.members[from].str());
  };
  const std::optional<std::uint32_t> place = plan_ ? plan_->find(from, tag) : std::nullopt;
  if (!place) refuse();
  const Plan::Move& move = plan_->moves[*place];
  Progress& progress = progress_[*place];
  const bool folds = move.kind == MoveKind::fold;
  const std::uint32_t wanted = folds ? setting_.exchange.ranks - 1 : 1;
  progress.pieces.resize(folds ? setting_.exchange.ranks : 1);
  Tensor& slot = progress.pieces[folds ? from : 0];
  if (slot || progress.arrived == wanted || tensor.dtype() != output_of(from).dtype() || tensor.size() != move.count)
    refuse();
  slot = std::move(tensor);
  --pieces_due_[from];
  if (++progress.arrived == wanted) ready_.push_back(*place);
}

/// Starts a move whose `after` has ended. A send is cheap and lets its peer begin, so it does not queue behind folds.
void Collective::release(std::uint32_t move) {
  if (plan_->moves[move].kind == MoveKind::copy) return ready_.push_back(move);
  const Plan::Move& send = plan_->moves[move];
  const Tensor& whole = send.kind == MoveKind::send_input ? input_of(send.peer) : output_;
  const Buffer& buffer = TensorAccess::buffer(whole);
  const std::size_t width = size_of(whole.dtype());
  const std::size_t first = send.kind == MoveKind::send_input ? send.input : send.output;
  Buffer run = buffer.view(first * width, send.count * width, setting_.host.guard_send(*this, move, buffer));
  setting_.host.send(*this, send.peer,
                     {.index = send.tag, .outcome = {TensorAccess::wrap(whole.dtype(), {send.count}, std::move(run))}});
}

void Collective::on_send_ended(std::uint32_t move) { complete(move); }

void Collective::work(std::size_t budget) {
  for (std::size_t worked = 0; next_ready_ < ready_.size(); ++next_ready_) {
    if (worked >= budget) return;
    const std::uint32_t move = ready_[next_ready_];
    const Plan::Move& planned = plan_->moves[move];
    worked += planned.count * size_of(output_of(planned.peer).dtype());
    perform(move);
    complete(move);
  }
  ready_.clear();
  next_ready_ = 0;
}

void Collective::perform(std::uint32_t move) {
  const Plan::Move& planned = plan_->moves[move];
  std::vector<Tensor>& pieces = progress_[move].pieces;
  const Tensor& output = output_of(planned.peer);
  std::byte* out = element_at(output, planned.output);
  if (planned.kind == MoveKind::fold) {
    for (std::size_t rank = 0; rank < pieces.size(); ++rank) operands_[rank] = element_at(pieces[rank], 0);
    operands_[setting_.exchange.rank] = element_at(input_, planned.input);
    setting_.combine(reduce_, output.dtype(), operands_, out, planned.count);
  } else {
    const std::byte* in = planned.kind == MoveKind::copy ? element_at(input_, planned.input) : element_at(pieces[0], 0);
    if (in != out) std::memcpy(out, in, planned.count * size_of(output.dtype()));
  }
  pieces.clear();
}

void Collective::complete(std::uint32_t move) {
  --moves_left_;
  const std::vector<Plan::Move>& moves = plan_->moves;
  for (std::uint32_t next = moves[move].first_follower; next != Plan::none; next = moves[next].next_follower)
    release(next);
}

bool Collective::is_small() const noexcept {
  const CollectiveSpec& own = own_spec();
  if (!started_ || own.kind == CollectiveSpec::Kind::barrier) return true;
  return own.has_tensor && travels_with_spec(own, setting_.exchange.ranks);
}

bool Collective::needs(std::uint32_t rank) const {
  if (exchanged_) return plan_ && pieces_due_[rank] != 0;
  for (std::uint32_t origin = 0; origin < entries_.size(); ++origin) {
    if (origin != setting_.exchange.rank && !entries_[origin].present && setting_.exchange.source(origin) == rank)
      return true;
  }
  return false;
}

std::vector<std::uint32_t> Collective::missing() const {
  std::vector<std::uint32_t> ranks;
  for (std::uint32_t rank = 0; rank < entries_.size(); ++rank) {
    if (exchanged_ ? needs(rank) : !entries_[rank].present) ranks.push_back(rank);
  }
  return ranks;
}

std::size_t Collective::held_bytes() const noexcept {
  std::size_t bytes = input_.size_bytes();
  for (const Tensor& input : inputs_) bytes += input.size_bytes();
  for (const Entry& entry : entries_) bytes += entry.tensor.size_bytes();
  for (const auto& [from, piece] : early_) bytes += piece.outcome.tensor.size_bytes();
  return bytes;
}

}  // namespace coterie::detail
