#include "command/wait_graph.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

namespace coterie::detail {
namespace {

/// A task in one session. Each edge has the longest of the waits that it stands for.
struct Vertex {
  std::map<DeviceName, Duration> awaits;
  std::map<DeviceName, Duration> awaited_by;
  const Wait* own_op = nullptr;
};
using WaitGraph = std::map<DeviceName, Vertex>;

std::map<std::uint64_t, WaitGraph> graphs_by_context(std::span<const TaskStatus> statuses) {
  std::map<std::uint64_t, WaitGraph> graphs;
  for (const TaskStatus& status : statuses) {
    for (const Wait& wait : status.waits) {
      WaitGraph& graph = graphs[wait.context];
      Vertex& waiter = graph[status.task];
      const bool is_own_op = wait.awaited.empty() && wait.kind == Wait::Kind::op;
      if (is_own_op && (waiter.own_op == nullptr || wait.waited > waiter.own_op->waited)) waiter.own_op = &wait;
      for (const DeviceName& awaited : wait.awaited) {
        Duration& longest = waiter.awaits[awaited];
        graph[awaited].awaited_by[status.task] = longest = std::max(longest, wait.waited);
      }
    }
  }
  return graphs;
}

/// Depth-first search: returns the tasks that are reachable from `start` and not yet `seen`, in post-order. A chain may
/// be as long as the cluster, so the search does not recurse.
std::vector<DeviceName> explore(const WaitGraph& graph, const DeviceName& start,
                                std::map<DeviceName, Duration> Vertex::* edges, std::set<DeviceName>& seen) {
  std::vector<DeviceName> finished;
  std::vector<std::pair<const DeviceName*, bool>> stack{{&start, false}};
  while (!stack.empty()) {
    const auto [task, is_finished] = stack.back();
    stack.pop_back();
    if (is_finished) {
      finished.push_back(*task);
    } else if (seen.insert(*task).second) {
      stack.emplace_back(task, true);
      for (const auto& [next, waited] : graph.at(*task).*edges) stack.emplace_back(&next, false);
    }
  }
  return finished;
}

/// The strongly connected components, by Kosaraju's algorithm. Each is sorted.
std::vector<std::vector<DeviceName>> components_of(const WaitGraph& graph) {
  std::set<DeviceName> seen;
  std::vector<DeviceName> order;
  for (const auto& [task, vertex] : graph) {
    for (DeviceName& finished : explore(graph, task, &Vertex::awaits, seen)) order.push_back(std::move(finished));
  }
  seen.clear();
  std::vector<std::vector<DeviceName>> components;
  for (; !order.empty(); order.pop_back()) {
    std::vector<DeviceName> component = explore(graph, order.back(), &Vertex::awaited_by, seen);
    std::ranges::sort(component);
    if (!component.empty()) components.push_back(std::move(component));
  }
  return components;
}

Holdup cycle_of(const WaitGraph& graph, std::vector<DeviceName> tasks) {
  const auto inside = [&](const DeviceName& task) { return std::ranges::binary_search(tasks, task); };
  std::set<DeviceName> outside;
  Duration shortest = Duration::max();
  for (const DeviceName& task : tasks) {
    Duration longest{};
    for (const auto& [other, waited] : graph.at(task).awaits) {
      if (inside(other)) longest = std::max(longest, waited);
    }
    shortest = std::min(shortest, longest);
    for (const auto& [other, waited] : graph.at(task).awaited_by) {
      if (!inside(other)) outside.insert(other);
    }
  }
  return {.kind = Holdup::Kind::cycle,
          .tasks = std::move(tasks),
          .awaited_by = {outside.begin(), outside.end()},
          .waited = shortest};
}

Holdup end_of_chain(const DeviceName& task, const Vertex& vertex, const TaskStatus* status) {
  Holdup holdup{.tasks = {task}};
  for (const auto& [other, waited] : vertex.awaited_by) {
    holdup.awaited_by.push_back(other);
    holdup.waited = std::max(holdup.waited, waited);
  }
  if (status == nullptr) {
    holdup.kind = Holdup::Kind::not_asked;
  } else if (status->error) {
    holdup.kind = Holdup::Kind::no_answer;
  } else if (vertex.own_op != nullptr) {
    holdup.kind = Holdup::Kind::busy;
    holdup.what = vertex.own_op->what;
  }
  return holdup;
}

}  // namespace

std::vector<Holdup> find_holdups(std::span<const TaskStatus> statuses) {
  std::map<DeviceName, const TaskStatus*> asked;
  for (const TaskStatus& status : statuses) asked[status.task] = &status;

  std::vector<Holdup> holdups;
  for (const auto& [context, graph] : graphs_by_context(statuses)) {
    for (const std::vector<DeviceName>& component : components_of(graph)) {
      const DeviceName& task = component.front();
      const Vertex& vertex = graph.at(task);
      if (component.size() > 1 || vertex.awaits.contains(task)) {
        holdups.emplace_back(cycle_of(graph, component)).context = context;
      } else if (vertex.awaits.empty() && !vertex.awaited_by.empty()) {
        holdups.emplace_back(end_of_chain(task, vertex, asked[task])).context = context;
      }
    }
  }
  std::ranges::sort(holdups, [](const Holdup& a, const Holdup& b) {
    return std::tie(a.kind, b.waited, a.context, a.tasks) < std::tie(b.kind, a.waited, b.context, b.tasks);
  });
  return holdups;
}

}  // namespace coterie::detail
