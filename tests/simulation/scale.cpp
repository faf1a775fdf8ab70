// What collectives cost each rank of a large group.

#include <coterie/server/server.hpp>

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "simulation/runs.hpp"
#include "simulation/wires.hpp"

namespace simulation {
namespace {

enum class Operation : std::uint8_t { all_reduce, broadcast, all_gather, reduce_scatter, barrier };
constexpr std::array operations{Operation::all_reduce, Operation::broadcast, Operation::all_gather,
                                Operation::reduce_scatter, Operation::barrier};

class LargeGroup {
 public:
  LargeGroup(std::size_t size, std::size_t per_machine)
      : world(Dice(1), {}, false), wires(world, Dice(2), {.hosts_per_machine = per_machine}), ranks(size) {
    for (Host host = 0; host < size; ++host) {
      ranks[host].process = world.start_process(fmt::format("rank {}", host));
      wires.plug(host, ranks[host].process);
    }
    on_each([&](Host host) { return join(&ranks[host], host, size); });
  }
  LargeGroup(const LargeGroup&) = delete;
  LargeGroup& operator=(const LargeGroup&) = delete;
  ~LargeGroup() {
    for (Host host = 0; host < ranks.size(); ++host) {
      wires.unplug(host);
      ranks[host].process->kill();
    }
  }

  /// Each rank gives `count` floats.
  void run(Operation operation, std::size_t count) {
    on_each([&](Host host) { return check(ranks[host].group, operation, count); });
  }

  struct Rank {
    std::shared_ptr<Process> process;
    co::Server server;
    co::Group group;
  };

  World world;
  Wires wires;
  std::vector<Rank> ranks;

 private:
  static co::Async<> join(Rank* rank, Host host, std::size_t size) {
    co::ServerOptions options{
        .ops = co::Registry(), .task = co::DeviceName::of_task("worker", static_cast<int>(host)), .threads = 1};
    options.compute = rank->process->compute();
    options.meet_at = Wires::address_of(0);
    options.cluster_size = static_cast<int>(size);
    rank->server = co_await co::Server::start(std::move(options));
    rank->group = co_await rank->server.session().group("all");
  }

  static co::Async<> check(co::Group group, Operation operation, std::size_t count) {
    const auto size = static_cast<std::size_t>(group.size());
    const auto rank = static_cast<std::size_t>(group.rank());
    std::vector<float> data(operation == Operation::all_gather ? count * size : count, static_cast<float>(rank));
    std::span<float> result(data);
    std::size_t last = size * (size - 1) / 2;
    if (operation == Operation::barrier) co_return co_await group.barrier();
    if (operation == Operation::all_reduce) co_await group.all_reduce_into(data, data);
    if (operation == Operation::broadcast) {
      last = size / 3;
      co_await group.broadcast_in_place(data, static_cast<int>(last));
    }
    if (operation == Operation::all_gather) {
      last = size - 1;
      co_await group.all_gather_into(result.subspan(rank * count, count), data);
    }
    if (operation == Operation::reduce_scatter) {
      const co::detail::Share own = co::detail::share_of(count, size, rank);
      result = result.subspan(own.begin, own.count);
      co_await group.reduce_scatter_into(data, result);
    }
    if (!result.empty() && result.back() != static_cast<float>(last)) throw Violation("a wrong result");
  }

  template <class Body>
  void on_each(Body body) {
    std::vector<std::shared_ptr<const bool>> ends;
    ends.reserve(ranks.size());
    for (Host host = 0; host < ranks.size(); ++host) ends.push_back(ranks[host].process->spawn(body(host)));
    const auto all_ended = [&] {
      while (!ends.empty() && *ends.back()) ends.pop_back();
      return ends.empty();
    };
    if (!world.run_until(all_ended, 60s)) throw Violation("the ranks do not finish");
  }
};

}  // namespace

CollectiveCost cost_of_collectives(std::size_t ranks, std::size_t ranks_per_machine) {
  constexpr std::size_t small = 256;
  // The opening exchange adds some bytes for each rank, which a large tensor dwarfs.
  const std::size_t large = std::max(std::size_t{1} << 17U, 256 * ranks);
  LargeGroup group(ranks, ranks_per_machine);
  group.run(Operation::barrier, 0);
  group.world.run_for(5s);

  CollectiveCost cost;
  for (const Operation operation : operations) {
    std::vector<std::uint64_t> before;
    before.reserve(ranks);
    for (const LargeGroup::Rank& rank : group.ranks) before.push_back(rank.process->writes());
    group.run(operation, small);
    for (Host host = 0; host < ranks; ++host)
      cost.small_messages =
          std::max<std::size_t>(cost.small_messages, group.ranks[host].process->writes() - before[host]);
  }

  group.wires.take_traffic();
  group.run(Operation::all_reduce, large);
  std::vector<double> by_rank(ranks);
  std::vector<double> by_machine(ranks);
  for (const auto& [route, bytes] : group.wires.take_traffic()) {
    const double tensors = static_cast<double>(bytes) / static_cast<double>(large * sizeof(float));
    by_rank[route.first] += tensors;
    if (route.first / ranks_per_machine != route.second / ranks_per_machine)
      by_machine[route.first / ranks_per_machine] += tensors;
  }
  cost.sent_by_rank = std::ranges::max(by_rank);
  cost.sent_by_machine = std::ranges::max(by_machine);

  group.run(Operation::broadcast, large);
  group.run(Operation::reduce_scatter, large);
  group.run(Operation::all_gather, ranks > 256 ? small + 1 : (8 * small) + 1);
  for (Host host = 0; host < ranks; ++host) cost.links = std::max(cost.links, group.wires.open_sockets(host));
  return cost;
}

}  // namespace simulation
