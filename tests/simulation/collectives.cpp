// Activities on a client's collectives, and on groups inside kernels.

#include <coterie/client/collectives.hpp>

#include <cstdint>
#include <map>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/on_exit.hpp"
#include "simulation/activities.hpp"
#include "simulation/reference.hpp"
#include "simulation/workload.hpp"

namespace simulation {
namespace {

enum class Collective : std::uint8_t { all_reduce, reduce_scatter, all_gather, all_to_all, broadcast, barrier };

std::vector<co::Handle> issue_collective(Collective kind, const std::vector<co::Handle>& members,
                                         const co::Step& step) {
  if (kind == Collective::all_reduce) return co::ops::all_reduce(members, co::Reduce::sum, step);
  if (kind == Collective::reduce_scatter) return co::ops::reduce_scatter(members, co::Reduce::sum, step);
  if (kind == Collective::all_gather) return co::ops::all_gather(members, step);
  if (kind == Collective::all_to_all) return co::ops::all_to_all(members, step);
  if (kind == Collective::barrier) return co::ops::barrier(members, step);
  std::vector<co::Device> devices;
  devices.reserve(members.size());
  for (const co::Handle& member : members) devices.push_back(member.device());
  return co::ops::broadcast(members[0], devices, step);
}

/// What `rank` must get, from members of one length.
co::Tensor collective_result(Collective kind, const std::vector<Value>& members, std::size_t rank) {
  if (kind == Collective::broadcast) return members[0].expected;
  std::vector<co::Tensor> sources;
  for (const Value& member : members) {
    if (kind > Collective::reduce_scatter || sources.empty()) {
      sources.push_back(member.expected);
    } else {
      sources[0] = added(sources[0], member.expected);
    }
  }
  const bool dealt = kind == Collective::reduce_scatter || kind == Collective::all_to_all;
  const auto share = co::detail::share_of(sources[0].size(), dealt ? members.size() : 1, dealt ? rank : 0);
  std::vector<std::uint32_t> words;
  for (const co::Tensor& source : sources) {
    const auto own = source.values<std::uint32_t>().subspan(share.begin, share.count);
    words.insert(words.end(), own.begin(), own.end());
  }
  return co::Tensor::of<std::uint32_t>({words.size()}, words);
}

/// A kept value of that length, or else a fresh one.
Value member_of_length(Workload& w, std::size_t length) {
  // The client's device splits a large op by the machine's cores, which a seed cannot fix.
  const bool small = length < 10'000;
  if (Value kept = w.any_value(); small && kept.expected.size() == length) return kept;
  const co::Device device = small ? w.any_device() : w.any_worker();
  return w.put(device, pattern(length, w.dice.roll()));
}

co::Async<> run_collective(Workload& w) {
  const auto kind = static_cast<Collective>(w.dice.below(6));
  const std::size_t length = w.dice.pick_from(w.cluster.plan.lengths);
  const std::size_t size = w.dice.between(1, length < 10'000 ? 5 : 3);
  const bool mismatched = size > 1 && kind < Collective::broadcast && w.dice.one_in(8);
  const std::size_t odd = mismatched ? w.dice.below(size) : size;

  std::vector<Value> members;
  std::vector<co::Handle> handles;
  Lineage lineage;
  for (std::size_t rank = 0; rank < size; ++rank) {
    const Value& member = members.emplace_back(member_of_length(w, rank == odd ? length + 1 : length));
    handles.push_back(member.handle);
    lineage =
        lineage | (kind == Collective::broadcast && rank != 0 ? lineage_of(member.handle.device()) : member.lineage);
  }
  if (mismatched) {
    lineage = w.provoke(lineage, co::Code::invalid_argument);
    lineage.doomed = true;
  }
  const bool cancels = w.dice.one_in(8);
  if (cancels) lineage = w.provoke(lineage, co::Code::cancelled);
  const co::Step step = cancels || w.dice.one_in(6) ? w.context.step() : co::Step();

  const bool traced = w.dice.one_in(3);
  w.cluster.world.note(fmt::format("  collective {} of {}, traced {}", static_cast<int>(kind), size, traced));
  std::vector<co::Handle> results;
  if (traced) {
    const co::Function function = w.context.trace(w.fresh_name(), [&](const co::Handle& first) {
      std::vector<co::Handle> inside = handles;
      inside[0] = first;
      return issue_collective(kind, inside, {});
    });
    results = (step ? function.in(step) : function).call_all(handles[0]);
  } else {
    results = issue_collective(kind, handles, step);
  }
  if (cancels) {
    co_await co::sleep(w.short_time());
    step.cancel();
  }

  for (std::size_t rank = 0; rank < size; ++rank) {
    if (w.dice.one_in(4)) continue;
    if (mismatched || kind == Collective::barrier) {
      co_await w.judged("a collective's result", lineage, results[rank].ready());
      continue;
    }
    const Value result{results[rank], collective_result(kind, members, rank), lineage};
    if (result.expected.size() == length && w.dice.one_in(2)) w.keep(result);
    co_await w.verify(result);
  }
}

co::Async<co::Tensor> sum_in_group(co::Call& call) {
  std::vector<co::DeviceName> members;
  for (const std::int64_t host : call.attr<std::vector<std::int64_t>>("hosts"))
    members.emplace_back(task_of(static_cast<Host>(host)));
  const co::Group group = co_await call.group(call.attr<std::string>("name"), std::move(members));
  co_return co_await group.all_reduce(pattern(call.attr<std::size_t>("length"), call.attr<std::size_t>("salt")));
}

/// A kernel on each of a few workers. Groups with the same members share their name, and so their generation.
co::Async<> run_kernel_group(Workload& w) {
  if (w.cluster.plan.mode == co::Mode::sync) co_return;  // its first kernel would wait for one that is held back
  std::map<std::int64_t, co::Device> devices;
  for (std::size_t left = w.dice.between(1, 4); left > 0; --left) {
    const co::Device device = w.any_worker();
    devices.emplace(host_of(device.name()), device);
  }
  std::vector<std::int64_t> hosts;
  Lineage lineage;
  for (const auto& [host, device] : devices) {
    hosts.push_back(host);
    lineage = lineage | lineage_of(device);
  }
  const std::size_t length = w.dice.pick_from(w.cluster.plan.lengths);
  const std::string name = fmt::format("{}", fmt::join(hosts, ","));
  const co::Step step = w.context.step();
  std::vector<co::Handle> sums;
  co::Tensor expected;
  // If issuing throws part of the way, the kernels that did start would wait for the rest.
  const co::detail::OnExit cancel_rest([&] {
    if (sums.size() == devices.size()) return;
    w.provoke(lineage, co::Code::cancelled);
    step.cancel();
  });
  for (const auto& [host, device] : devices) {
    const std::size_t salt = w.dice.below(1000);
    expected = expected ? added(expected, pattern(length, salt)) : pattern(length, salt);
    sums.push_back(step.device(device).run("SumInGroup", co::attr("hosts", hosts), co::attr("name", name),
                                           co::attr("length", length), co::attr("salt", salt)));
  }
  for (const co::Handle& sum : sums) {
    const Value result{sum, expected, lineage.by_name()};
    co_await w.verify(result);
  }
}

}  // namespace

void add_collectives(Repertoire& repertoire) {
  repertoire.ops.add("SumInGroup", sum_in_group);
  repertoire.activities.push_back({"collective", 5, run_collective});
  repertoire.activities.push_back({"kernel group", 3, run_kernel_group});
}

}  // namespace simulation
