#include <coterie/client/collectives.hpp>

#include <algorithm>

#include <fmt/format.h>

#include "client/collective_call.hpp"
#include "client/placer.hpp"
#include "client/trace.hpp"
#include "wire/collective_instruction.hpp"

namespace coterie {
namespace detail {
namespace {

/// Checks all that could refuse the call, so that a wrong one issues nothing. Gives each rank's member.
std::vector<std::shared_ptr<Member>> check_ranks(const CollectiveCall& call, const Outbox::Writer& writer) {
  writer.check_open();
  std::vector<std::shared_ptr<Member>> members;
  for (const CollectiveCall::Rank& rank : call.ranks) {
    for (const Handle* handle : {&rank.input, &rank.after}) {
      if (*handle && ClientAccess::state(*handle)->trace) Trace::refuse(*ClientAccess::state(*handle)->trace);
    }
    if (rank.device->step) rank.device->step->check_open(writer);
    writer.check_room(*members.emplace_back(member_of(*rank.device, writer)));
  }
  return members;
}

void write_collective(const CollectiveCall& call, std::span<Handle> results, std::vector<std::string>& log) {
  const ContextState& context = *call.ranks[0].device->context;
  Outbox::Writer writer(*context.outbox, call.ranks[0].device->step_id());
  const std::vector<std::shared_ptr<Member>> members = check_ranks(call, writer);
  std::vector<Place> places;
  places.reserve(members.size());
  for (std::size_t rank = 0; rank < members.size(); ++rank)
    places.push_back({members[rank]->id, call.ranks[rank].device->index});
  // A task that joined after `departed` left does not know its failure, so the client sends that as an operand.
  const auto departed = std::ranges::find_if(members, [](const auto& member) { return member->failure != nullptr; });

  Placer placer(context, writer, log);
  const Id first = writer.new_ids(members.size());
  for (std::uint32_t rank = 0; rank < members.size(); ++rank) {
    const auto& [device, input, after] = call.ranks[rank];
    const std::shared_ptr<Member>& member = members[rank];
    SmallVector<Id, 3> operands;
    if (input) operands.push_back(placer.input(*ClientAccess::state(input), member, device->index));
    if (after) operands.push_back(placer.predecessor(*ClientAccess::state(after), member, device->index));
    if (departed != members.end()) operands.push_back(placer.failure(*departed, member, device->index));
    Instruction instruction = collective_instruction(call.spec, first, rank);
    instruction.device = device->index;
    instruction.step = device->step_id();
    instruction.inputs = input ? 1 : 0;
    instruction.predecessors = static_cast<std::uint16_t>(operands.size() - instruction.inputs);
    Attribute attribute = places_attribute(places);
    writer.add(member, instruction, operands, std::span(&attribute, 1));
    HandleState& result = *ClientAccess::state(results[rank]);
    result.member = member;
    result.id = instruction.id;
  }
  placer.release_temporaries();
  if (context.mode != Mode::sync) return;
  for (const std::shared_ptr<Member>& member : members) writer.hold_for(member);
}

}  // namespace

void issue_collective(const CollectiveCall& call, std::span<Handle> results) {
  ContextState& context = *call.ranks[0].device->context;
  if (Trace* trace = Trace::of(context)) return trace->collective(call, results);
  for (std::size_t rank = 0; rank < results.size(); ++rank)
    ClientAccess::state(results[rank]) = make_recycled<HandleState>(call.ranks[rank].device);
  std::vector<std::string> lines;
  write_collective(call, results, lines);
  if (!context.placement_log) return;
  for (const CollectiveCall::Rank& rank : call.ranks)
    lines.push_back(fmt::format("running {} on {}", to_string(call.spec.kind), rank.device->name.str()));
  for (const std::string& line : lines) log(context.placement_log, LogLevel::info, line);
}

}  // namespace detail

namespace ops {
namespace {

using detail::CollectiveCall;
using CollectiveKind = detail::CollectiveSpec::Kind;
using Handles = std::vector<Handle>;

[[noreturn]] void refuse_collective(CollectiveKind kind, std::string why, Code code = Code::invalid_argument) {
  throw Error(code, std::move(why), {}, std::string(to_string(kind)));
}

const detail::ContextState* context_of(const Device& device) { return detail::state_of(device)->context.get(); }

Device within_step(const Step& step, const Device& device) { return step ? step.device(device) : device; }

/// `devices`, checked and in `step`.
std::vector<Device> places_of(CollectiveKind kind, const std::vector<Device>& devices, const Step& step) {
  if (devices.empty()) refuse_collective(kind, "there are no members");
  if (devices.size() >= detail::Op::any_number) {
    refuse_collective(kind, fmt::format("there must be fewer than {} members", detail::Op::any_number));
  }
  std::vector<Device> places;
  places.reserve(devices.size());
  for (const Device& device : devices) {
    if (!device) refuse_collective(kind, fmt::format("rank {} is empty", places.size()));
    if (context_of(device) != context_of(devices[0])) {
      refuse_collective(kind, fmt::format("ranks 0 and {} belong to different contexts", places.size()));
    }
    places.push_back(within_step(step, device));
  }
  return places;
}

std::vector<Device> places_of(CollectiveKind kind, const Handles& members, const Step& step) {
  std::vector<Device> devices;
  devices.reserve(members.size());
  for (const Handle& member : members) devices.push_back(member ? member.device() : Device());
  return places_of(kind, devices, step);
}

Handles issue(const CollectiveCall& call) {
  // Each member's instruction lists all the members, and its task keeps about this much for each.
  constexpr std::size_t bytes_a_pair = 512;
  const std::size_t ranks = call.ranks.size();
  if (ranks > 1024 && ranks * ranks > call.ranks[0].device->context->limits.pending_bytes / bytes_a_pair) {
    refuse_collective(call.spec.kind, fmt::format("{} members would pass the limit pending_bytes", ranks),
                      Code::resource_exhausted);
  }
  Handles results(ranks);
  detail::issue_collective(call, results);
  return results;
}

Handles run_on(const Handles& members, CollectiveKind kind, Reduce reduce, const Step& step) {
  if (reduce > Reduce::bit_xor) refuse_collective(kind, fmt::format("{} is no Reduce", static_cast<int>(reduce)));
  CollectiveCall call{{kind, static_cast<std::uint8_t>(reduce)}, {}};
  for (const Device& place : places_of(kind, members, step)) {
    const Handle& member = members[call.ranks.size()];
    CollectiveCall::Rank& rank = call.ranks.emplace_back(CollectiveCall::Rank{detail::state_of(place)});
    (kind == CollectiveKind::barrier ? rank.after : rank.input) = member;
  }
  return issue(call);
}

}  // namespace

std::vector<Handle> all_reduce(const std::vector<Handle>& members, Reduce reduce, const Step& step) {
  return run_on(members, CollectiveKind::all_reduce, reduce, step);
}

std::vector<Handle> reduce_scatter(const std::vector<Handle>& members, Reduce reduce, const Step& step) {
  return run_on(members, CollectiveKind::reduce_scatter, reduce, step);
}

std::vector<Handle> all_gather(const std::vector<Handle>& members, const Step& step) {
  return run_on(members, CollectiveKind::all_gather, Reduce::sum, step);
}

std::vector<Handle> all_to_all(const std::vector<Handle>& members, const Step& step) {
  return run_on(members, CollectiveKind::all_to_all, Reduce::sum, step);
}

std::vector<Handle> barrier(const std::vector<Handle>& members, const Step& step) {
  constexpr CollectiveKind kind = CollectiveKind::barrier;
  constexpr std::size_t width = 32;
  if (members.size() <= width) return run_on(members, kind, Reduce::sum, step);

  // A collective costs the square of its members. So they meet in rows, the rows' first members meet, and then each
  // row meets again.
  places_of(kind, members, step);
  std::vector<Handles> rows;
  Handles firsts;
  for (std::size_t begin = 0; begin < members.size(); begin += width) {
    const auto row = std::span(members).subspan(begin, std::min(width, members.size() - begin));
    firsts.push_back(rows.emplace_back(barrier({row.begin(), row.end()}, step)).front());
  }
  firsts = barrier(firsts, step);
  Handles results;
  for (std::size_t row = 0; row < rows.size(); ++row) {
    rows[row].front() = firsts[row];
    std::ranges::move(barrier(rows[row], step), std::back_inserter(results));
  }
  return results;
}

std::vector<Handle> broadcast(const Handle& root, const std::vector<Device>& devices, const Step& step) {
  constexpr CollectiveKind kind = CollectiveKind::broadcast;
  const std::vector<Device> places = places_of(kind, devices, step);
  if (!root) refuse_collective(kind, "the root is an empty handle");
  if (context_of(root.device()) != context_of(places[0])) {
    refuse_collective(kind, "the root and the devices belong to different contexts");
  }

  // The root is rank 0. The other ranks pass shares on to each other, which the client's device must not do, so that
  // one gets a copy from the root instead.
  const Device source = within_step(step, root.device());
  const auto is_rank = [&](const Device& place) { return place != source && place.name().job() != "client"; };
  CollectiveCall call{{kind}, {{detail::state_of(source), root}}};
  for (const Device& place : places) {
    if (is_rank(place)) call.ranks.push_back({detail::state_of(place)});
  }
  const Handles by_rank = issue(call);

  Handles results;
  std::size_t next_rank = 1;
  for (const Device& place : places) {
    if (place == source || is_rank(place)) {
      results.push_back(by_rank[place == source ? 0 : next_rank++]);
    } else {
      results.push_back(issue({{kind}, {{detail::state_of(place), root.to(place), by_rank[0]}}})[0]);
    }
  }
  return results;
}

}  // namespace ops
}  // namespace coterie
