// The collectives that make no tensor: those on the caller's memory, and the barrier.

#include <coterie/collective/group.hpp>

#include <algorithm>

#include <fmt/format.h>

#include "base/on_exit.hpp"
#include "base/refuse.hpp"
#include "collective/agreement.hpp"
#include "collective/submit.hpp"
#include "memory/lease.hpp"

namespace coterie {
namespace detail {
namespace {

using CollectiveKind = CollectiveSpec::Kind;
using CountList = std::span<const std::size_t>;

/// Once it is destroyed, the collective no longer touches the caller's memory.
struct CallersWait {
  CallersWait(Finishing future, LeaseHolder holder) noexcept : finished(std::move(future)), lease(std::move(holder)) {}
  CallersWait(CallersWait&&) noexcept = default;
  CallersWait& operator=(CallersWait&&) = delete;
  ~CallersWait() { finished.abandon(); }

  void end() const {
    finished.abandon();
    if (lease.get()) lease.get()->end();
  }

  Finishing finished;
  LeaseHolder lease;
};

Async<> await_into(std::shared_ptr<GroupShared> shared, CallersWait wait) {
  const OnExit let_go([&] { wait.end(); });  // a parameter lasts until the `Async` is destroyed
  if (!ends_in_place(*shared, wait.finished)) {
    if (wait.lease.get()) wait.lease.end_with_loop_of(co_await asio::this_coro::executor);
    co_await suspend_for(shared, wait.finished);
  }
  take_finished(*shared, wait.finished);
}

Async<> await_refusal(Error error) {
  throw Error(error);
  co_return;
}

Async<> await_done(std::shared_ptr<GroupShared> shared) {
  shared->joiners_waiting.store(false, std::memory_order_relaxed);
  co_return;
}

struct CountLists {
  std::optional<CountList> sent{};
  std::optional<CountList> received{};
};

/// A call that has been checked.
struct Prepared {
  CollectiveSpec spec;
  Operands operands{};
  /// Null if it needs none.
  std::shared_ptr<Lease> lease{};
  /// What is used of the two ranges.
  std::size_t from_bytes = 0;
  std::size_t to_bytes = 0;
};

List<std::size_t> running_totals(CountList counts, std::uint32_t ranks) {
  if (counts.size() != ranks) refuse("there are {} counts, in a group of {}", counts.size(), ranks);
  List<std::size_t> totals;
  totals.reserve(ranks);
  for (const std::size_t count : counts) {
    const std::size_t before = totals.empty() ? 0 : totals.back();
    if (count > (std::size_t{1} << 59U) - before) refuse("a count of {} is larger than any memory", count);
    totals.push_back(before + count);
  }
  return totals;
}

/// Sets the shape and the counts. A list that the default split would give too is taken for no list.
void describe_counts(const IntoCall& call, const CountLists& lists, const Topology& topology, CollectiveSpec& spec,
                     Operands& operands) {
  Counts& counts = operands.counts;
  if (lists.sent) counts.sent = running_totals(*lists.sent, topology.ranks);
  if (lists.received) counts.received = running_totals(*lists.received, topology.ranks);
  const std::size_t sent = lists.sent ? counts.sent.back() : (*lists.received)[topology.rank];
  if (call.from.size() < sent) refuse("`from` has {} elements, and the counts ask for {}", call.from.size(), sent);

  if (lists.sent && lists.received) {
    spec.counts = Counts::in_entries;
    operands.kept = Buffer(2 * lists.sent->size_bytes());
    std::ranges::copy(std::as_bytes(*lists.received),
                      std::ranges::copy(std::as_bytes(*lists.sent), operands.kept.data()).out);
    operands.data = {operands.kept.data(), operands.kept.size()};
    return;
  }
  const CountList list = lists.sent ? *lists.sent : *lists.received;
  const std::size_t total = lists.sent ? sent : counts.received.back();
  bool even = lists.sent || total % topology.ranks == 0;
  for (std::uint32_t rank = 0; rank < topology.ranks; ++rank)
    even = even && list[rank] == share_of(total, topology.ranks, rank).count;
  spec.shape = {even ? sent : total};
  spec.counts = even ? 0 : Counts::digest(list);
  if (even) counts = {};
}

/// The two may overlap only so that this member's own elements stay where they are.
void check_overlap(const Layout& layout, std::span<const std::byte> from, std::span<const std::byte> to) {
  const auto address = [](const std::byte* byte) { return reinterpret_cast<std::uintptr_t>(byte); };
  if (from.empty() || to.empty() || address(from.data()) >= address(to.data()) + to.size() ||
      address(to.data()) >= address(from.data()) + from.size())
    return;
  const std::size_t width = size_of(layout.spec.dtype);
  const std::uint32_t rank = layout.topology.rank;
  const bool stays = address(from.data()) + (layout.sent_to(rank).begin * width) ==
                     address(to.data()) + (layout.received_from(rank).begin * width);
  if (layout.spec.kind == CollectiveKind::all_to_all && (layout.topology.ranks != 1 || !stays))
    refuse("`from` and `to` overlap");
  if (!stays) refuse("`from` and `to` overlap, and this member's own elements are not in the same place in both");
}

/// Throws `invalid_argument` for a call that is wrong whatever the others give.
void prepare(const IntoCall& call, const CountLists& lists, const Topology& topology, Prepared& prepared) {
  CollectiveSpec& spec = prepared.spec;
  Operands& operands = prepared.operands;
  const bool broadcasts = call.kind == CollectiveKind::broadcast;
  const bool gives = gives_tensor(spec, topology.rank);
  const bool gets = broadcasts ? !gives : gets_result(spec, topology.rank);
  const bool knows_shape = gives || broadcasts;
  spec.gives = knows_shape ? CollectiveSpec::Gives::tensor : CollectiveSpec::Gives::room;
  spec.dtype = gives ? call.from.dtype() : call.to.dtype();
  if (gives && gets && call.to.dtype() != spec.dtype && call.to.size() != 0)
    refuse("`from` holds {}, and `to` holds {}", to_string(spec.dtype), to_string(call.to.dtype()));
  if (lists.sent || lists.received) {
    describe_counts(call, lists, topology, spec, operands);
  } else {
    spec.shape.push_back(static_cast<std::int64_t>(gives ? call.from.size() : call.to.size()));
  }

  const Layout layout{spec, operands.counts, topology};
  const auto end_of = [](Share last) { return last.begin + last.count; };
  const std::size_t width = size_of(spec.dtype);
  std::span<const std::byte> from;
  std::span<std::byte> to;
  if (gives)
    from =
        call.from.bytes().first((spec.counts == 0 ? layout.total : end_of(layout.sent_to(topology.ranks - 1))) * width);
  if (gets) {
    const std::size_t needed = knows_shape ? end_of(layout.received_from(topology.ranks - 1)) : call.to.size();
    if (call.to.size() < needed) throw Error(Code::invalid_argument, too_short(call.to.size(), needed));
    to = call.to.bytes().first(needed * width);
  }
  check_overlap(layout, from, to);

  operands.into = true;
  operands.in_place = from.data() == to.data();
  operands.to = to.data();
  prepared.from_bytes = from.size();
  prepared.to_bytes = to.size();
  if (knows_shape && layout.is_small()) {
    operands.data = from;
    return;
  }
  prepared.lease = Lease::make();
  if (gives) operands.input = prepared.lease->view(from);
  if (gets) operands.output = prepared.lease->view(to);
}

/// A call that is invalid fails at once. It still takes its turn, so that the other members fail too.
Async<> refuse_call(const std::shared_ptr<GroupState>& state, CollectiveKind kind, const Error& error) {
  const GroupShared& shared = *state->shared;
  submit(state, {.kind = kind, .gives = CollectiveSpec::Gives::refusal},
         {.data = std::as_bytes(std::span(error.message()))});
  return await_refusal(blame(error, shared.members[shared.topology.rank].task_name().str(), to_string(kind)));
}

/// `engine` is given if the `ShortPath` should learn the call.
Async<> begin_in_full(const std::shared_ptr<GroupState>& state, const IntoCall& call, const CountLists& lists,
                      GroupEngine* engine = nullptr, bool rounds_sent = false) {
  const std::shared_ptr<GroupShared>& shared = checked_group(state).shared;
  const Topology& topology = shared->topology;
  Prepared prepared{{.kind = call.kind, .reduce = static_cast<std::uint8_t>(call.reduce), .root = call.root}};
  try {
    if (call.kind != CollectiveKind::barrier) prepare(call, lists, topology, prepared);
  } catch (const Error& error) {
    return refuse_call(state, call.kind, error);
  }
  LeaseHolder lease(std::move(prepared.lease));
  // The root of a scatter cannot know the others' specs.
  if (engine != nullptr && !lease.get() && call.kind != CollectiveKind::scatter &&
      is_valid(prepared.spec, topology.ranks))
    engine->teach_short_path(call, {prepared.spec, prepared.operands.counts, topology}, prepared.from_bytes,
                             prepared.to_bytes);
  prepared.operands.rounds_sent = rounds_sent;
  return await_into(shared, {submit(state, std::move(prepared.spec), std::move(prepared.operands)), std::move(lease)});
}

Async<> begin_into(const std::shared_ptr<GroupState>& state, const IntoCall& call) {
  const std::shared_ptr<GroupShared>& shared = checked_group(state).shared;
  const Topology& topology = shared->topology;
  std::optional<Async<>> wait;
  const auto begin_on_strand = [&] {
    const std::shared_ptr<GroupEngine> engine = shared->engine.lock();
    const ShortPath::Outcome outcome = engine ? engine->try_short_path(call) : ShortPath::Outcome::not_tried;
    wait.emplace(outcome == ShortPath::Outcome::done
                     ? await_done(shared)
                     : begin_in_full(state, call, {}, engine.get(), outcome == ShortPath::Outcome::rounds_sent));
  };
  if (topology.flat && topology.in_memory && topology.ranks != 1 && state->step == 0 && shared->posted.load() == 0)
    shared->strand->try_run_here(begin_on_strand);
  return wait ? std::move(*wait) : begin_in_full(state, call, {});
}

}  // namespace
}  // namespace detail

Async<> Group::barrier() const { return detail::begin_into(state_, {}); }

Async<> Group::all_reduce_into(ConstElements from, Elements to, Reduce reduce) const {
  return detail::begin_into(state_, {detail::CollectiveKind::all_reduce, from, to, reduce});
}

Async<> Group::broadcast_in_place(Elements data, int root) const {
  return detail::begin_into(state_,
                            {.kind = detail::CollectiveKind::broadcast, .from = data, .to = data, .root = root});
}

Async<> Group::all_gather_into(ConstElements from, Elements to) const {
  return detail::begin_into(state_, {detail::CollectiveKind::all_gather, from, to});
}

Async<> Group::all_gather_into(ConstElements from, Elements to, std::span<const std::size_t> counts) const {
  return detail::begin_in_full(state_, {detail::CollectiveKind::all_gather, from, to}, {.received = counts});
}

Async<> Group::reduce_scatter_into(ConstElements from, Elements to, Reduce reduce) const {
  return detail::begin_into(state_, {detail::CollectiveKind::reduce_scatter, from, to, reduce});
}

Async<> Group::reduce_scatter_into(ConstElements from, std::span<const std::size_t> counts, Elements to,
                                   Reduce reduce) const {
  return detail::begin_in_full(state_, {detail::CollectiveKind::reduce_scatter, from, to, reduce}, {.sent = counts});
}

Async<> Group::all_to_all_into(ConstElements from, Elements to) const {
  return detail::begin_into(state_, {detail::CollectiveKind::all_to_all, from, to});
}

Async<> Group::all_to_all_into(ConstElements from, std::span<const std::size_t> send_counts, Elements to,
                               std::span<const std::size_t> receive_counts) const {
  return detail::begin_in_full(state_, {detail::CollectiveKind::all_to_all, from, to}, {send_counts, receive_counts});
}

Async<> Group::reduce_into(ConstElements from, Elements to, int root, Reduce reduction) const {
  return detail::begin_into(state_, {detail::CollectiveKind::reduce, from, to, reduction, root});
}

Async<> Group::gather_into(ConstElements from, Elements to, int root) const {
  return detail::begin_into(state_, {.kind = detail::CollectiveKind::gather, .from = from, .to = to, .root = root});
}

Async<> Group::scatter_into(ConstElements from, Elements to, int root) const {
  return detail::begin_into(state_, {.kind = detail::CollectiveKind::scatter, .from = from, .to = to, .root = root});
}

}  // namespace coterie
