#include "collective/collective.hpp"

#include <algorithm>

#include "collective/agreement.hpp"
#include "collective/list_table.hpp"
#include "collective/small_result.hpp"

namespace coterie::detail {

using Gives = CollectiveSpec::Gives;

void Collective::reset() {
  exchange_.reset();
  moves_.reset();
  started_ = small_ = false;
  mismatch_.reset();
}

void Collective::send_round(std::uint32_t target, std::span<const std::byte> entries, std::span<const std::byte> tail) {
  setting_.host.send(target, Round{setting_.group, id, setting_.topology.rank, target, entries, tail});
}

void Collective::send_piece(std::uint32_t target, std::uint32_t tag, Tensor tensor) {
  setting_.host.send(target, Piece{setting_.group, id, tag, {std::move(tensor)}, setting_.topology.rank, target});
}

void Collective::start(CollectiveSpec&& spec, Operands&& operands, bool joiners) {
  const Topology& topology = setting_.topology;
  PlanRun::Memory& memory = moves_.memory;
  started_ = true;
  spec_ = std::move(spec);
  if (spec_.counts != 0 || !counts_.sent.empty() || !counts_.received.empty()) counts_ = std::move(operands.counts);
  into_ = operands.into;
  in_place_ = operands.in_place;
  to_ = operands.to;
  if (operands.input) memory.input = std::move(operands.input);
  if (operands.output) memory.output = std::move(operands.output);
  if (traits_of(spec_).lists) memory.inputs = std::move(operands.list);

  const Layout own = layout();
  const bool has_tensor = spec_.gives == Gives::tensor;
  // One member's tensor is its result.
  small_ = has_tensor && own.is_small() && (into_ || topology.ranks != 1);
  std::span<const std::byte> data = operands.data;
  if (small_ && !into_) data = {memory.input.data(), memory.input.size()};
  const bool travels = small_ && gives_tensor(spec_, topology.rank);
  exchange_.start(spec_, joiners, small_ && !travels ? data.first(0) : data, travels ? &own : nullptr,
                  operands.rounds_sent);
  if (has_tensor && !small_ && is_valid(spec_, topology.ranks)) begin_large();
  if (exchange_.complete()) end_exchange();
}

void Collective::refuse_message(std::uint32_t from, std::string_view why) const {
  throw Error(Code::data_loss, std::string(why), setting_.members[from].str());
}

void Collective::on_round(std::uint32_t from, const Round& round) {
  if (exchange_.complete()) refuse_message(from, "it sent an entry out of turn");
  try {
    exchange_.on_round(round.entries);
  } catch (const Error& error) {
    refuse_message(from, error.message());
  }
  if (exchange_.complete()) end_exchange();
}

void Collective::on_piece(std::uint32_t from, Piece&& piece) {
  if (piece.outcome.failure) throw Error(piece.outcome.failure->error);
  if (!moves_.on_piece(from, piece.tag, std::move(piece.outcome.tensor)))
    refuse_message(from, "it sent a piece that is not in the plan");
}

/// Sets `spec_` to the one that describes the collective, or else `mismatch_`.
bool Collective::compare_specs() {
  const std::uint32_t ranks = setting_.topology.ranks;
  specs_.clear();
  for (std::uint32_t rank = 0; rank < ranks; ++rank) specs_.push_back(exchange_.spec_of(rank));
  try {
    spec_ = detail::agree(specs_, exchange_, setting_.members);
  } catch (const Error& error) {
    mismatch_ = error;
  }
  return !mismatch_;
}

void Collective::end_exchange() {
  const bool is_barrier = spec_.kind == CollectiveSpec::Kind::barrier;
  const bool plain = (spec_.gives == Gives::tensor || is_barrier) && spec_.counts != Counts::in_entries;
  const bool agreed = (plain && exchange_.alike() && is_valid(spec_, setting_.topology.ranks)) || compare_specs();
  if (!agreed || is_barrier) return;
  small_ = small_ || (!moves_.begun() && layout().is_small());
  small_ ? gather_small() : admit_plan();
}

void Collective::admit_plan() {
  if (traits_of(spec_).lists) {
    begin_lists();
  } else if (!moves_.begun()) {
    begin_large();
  }
  if (!traits_of(spec_).lists) allocate_output();
  moves_.admit();
  if (const std::uint32_t stray = moves_.take_early_pieces(); stray != Plan::none)
    refuse_message(stray, "it sent a piece that is not in the plan");
}

/// Makes the input the result if it has that shape and nothing else shares it.
void Collective::reuse_input(bool may_overwrite) {
  PlanRun::Memory& memory = moves_.memory;
  const KindTraits& kind = traits_of(spec_);
  if (into_ || !gets_result(spec_, setting_.topology.rank)) return;
  const bool reusable = may_overwrite && !kind.deals && !kind.joins && memory.input.unique();
  if (reusable || !writes_result(spec_, setting_.topology.rank) || setting_.topology.ranks == 1)
    memory.output = memory.input;
}

/// Only once the members agree, so that one member's wrong shape is a mismatch and not a lack of memory.
void Collective::allocate_output() {
  if (into_ || moves_.memory.output || !gets_result(spec_, setting_.topology.rank)) return;
  moves_.memory.output = Buffer(layout().result_shape().elements() * size_of(spec_.dtype), setting_.allocator);
}

void Collective::gather_small() {
  const Topology& topology = setting_.topology;
  const Layout agreed = layout();
  const std::size_t width = size_of(spec_.dtype);
  const Share own = agreed.sent_to(topology.rank);
  const bool whole = agreed.kind.deals && !topology.flat;
  const std::uint32_t first = agreed.kind.from_root ? static_cast<std::uint32_t>(spec_.root) : 0;
  const std::uint32_t givers = agreed.kind.from_root ? 1 : topology.ranks;
  term_count_ = writes_result(spec_, setting_.topology.rank) ? givers : 0;
  term_bytes_ = own.count * width;
  for (std::uint32_t i = 0; i < term_count_; ++i) {
    const std::span<const std::byte> data = exchange_.data_of(first + i);
    const std::size_t count = counts_.received.empty() ? own.count : agreed.received_from(i).count;
    if (data.size() != (whole ? agreed.total : count) * width)
      refuse_message(first + i, "its tensor is not what it announced");
    terms_[i] = data.data() + (whole ? own.begin * width : 0);
  }
  if (into_) return;
  reuse_input(true);
  allocate_output();
  write_small(moves_.memory.output.data());
}

void Collective::write_small(std::byte* out) noexcept {
  const auto bytes_of = [this](std::uint32_t i) {
    return counts_.received.empty() ? term_bytes_ : exchange_.data_of(i).size();
  };
  write_small_result(spec_, setting_.combine, {terms_.data(), term_count_}, bytes_of, out);
}

void Collective::begin_large() {
  PlanRun::Memory& memory = moves_.memory;
  const Layout own = layout();
  const bool swaps = Plan::swaps(own, segment_of(setting_.topology, spec_.dtype));
  memory.dtype = spec_.dtype;
  reuse_input(!swaps);
  moves_.begin(setting_.host.plan(own, swaps && in_place_), Reduce{spec_.reduce});
}

void Collective::begin_lists() {
  const Topology& topology = setting_.topology;
  PlanRun::Memory& memory = moves_.memory;
  const bool gathers = kind() == CollectiveSpec::Kind::all_gather_list;
  if (gathers) memory.inputs.resize(topology.ranks, Tensor(memory.inputs.front()));
  const auto transfer_of = [&](const Tensor& tensor) {
    return Plan::Transfer{tensor ? tensor.size() : 0, segment_of(topology, tensor.dtype())};
  };
  std::vector<Plan::Transfer> sent;
  std::vector<Plan::Transfer> received;
  for (std::uint32_t other = 0; other < topology.ranks; ++other) {
    memory.outputs.push_back(other == topology.rank
                                 ? memory.inputs[other]
                                 : allocate_listed(exchange_.data_of(other), gathers ? 1 : topology.ranks,
                                                   gathers ? 0 : topology.rank, setting_.allocator));
    sent.push_back(transfer_of(memory.inputs[other]));
    received.push_back(transfer_of(memory.outputs.back()));
  }
  moves_.begin(std::make_shared<Plan>(sent, received, topology.rank), Reduce::sum);
}

Tensor Collective::take_result() {
  if (into_ || mismatch_ || !moves_.memory.output) return {};
  return TensorAccess::wrap(spec_.dtype, layout().result_shape(), std::move(moves_.memory.output));
}

std::size_t Collective::result_bytes() const noexcept {
  if (mismatch_ || kind() == CollectiveSpec::Kind::barrier || !gets_result(spec_, setting_.topology.rank)) return 0;
  std::size_t bytes = 0;
  for (const Tensor& tensor : moves_.memory.outputs) bytes += tensor.size_bytes();
  if (traits_of(spec_).lists) return bytes;
  const Share last = layout().received_from(setting_.topology.ranks - 1);
  return (last.begin + last.count) * size_of(spec_.dtype);
}

bool Collective::add_dependants(std::set<std::uint32_t>& ranks) const {
  if (moves_.begun()) moves_.add_targets(ranks);
  return moves_.begun() || small_ || !started_ || kind() == CollectiveSpec::Kind::barrier;
}

std::vector<std::uint32_t> Collective::missing() const {
  std::vector<std::uint32_t> ranks;
  for (std::uint32_t rank = 0; rank < setting_.topology.ranks; ++rank) {
    if (exchange_.complete() ? moves_.needs(rank) : !exchange_.has(rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace coterie::detail
