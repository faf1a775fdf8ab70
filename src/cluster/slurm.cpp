#include "cluster/slurm.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "base/refuse.hpp"
#include "cluster/slurm_lists.hpp"

namespace coterie::detail {
namespace {

/// The names of the Slurm variables to read. A step's variables are never mixed with those of its job, which may be
/// larger.
struct SlurmNames {
  std::string nodes, counts, size;
};

bool is_in_step(const Variables& variables) { return variables.has("SLURM_STEP_NODELIST"); }

SlurmNames slurm_names(const Variables& variables) {
  if (is_in_step(variables)) return {"SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"};
  const bool old_name = !variables.has("SLURM_JOB_NODELIST") && variables.has("SLURM_NODELIST");
  return {old_name ? "SLURM_NODELIST" : "SLURM_JOB_NODELIST", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS"};
}

std::vector<int> tasks_on_each_node(const Variables& variables) {
  const SlurmNames names = slurm_names(variables);
  std::vector<int> counts = variables.parse(names.counts, expand_task_counts);
  // A job that asked for no number of tasks has counts for all its processors, but srun starts one task a node.
  const bool in_batch_script = !is_in_step(variables) && variables.has("SLURM_JOB_CPUS_PER_NODE");
  if (in_batch_script && !variables.has(names.size) && !variables.has("SLURM_NTASKS_PER_NODE"))
    std::ranges::fill(counts, 1);
  return counts;
}

std::vector<std::string> slurm_hosts(const Variables& variables) {
  std::vector<std::string> hosts = variables.parse(slurm_names(variables).nodes, [](const std::string& list) {
    std::vector<std::string> names = expand_host_list(list);
    for (const std::string& name : names) address_at(name, 1);
    return names;
  });
  if (hosts.size() == 1 && !variables.guarded()) hosts.front() = loopback_host;
  return hosts;
}

/// The first of `count` ports in a row, one for each of a node's tasks.
int slurm_port(const Variables& variables, int count) {
  // The batch script and the interactive shell have step ids from `special_steps` up, which newer versions print
  // as negative numbers, or none. They see the first step's cluster.
  constexpr std::int64_t special_steps = 0xfffffff0;
  const auto id = [&](const char* name) {
    return variables.has(name) ? variables.number(name, 0, std::numeric_limits<std::int64_t>::max()) : 0;
  };
  const bool negative = variables.has("SLURM_STEP_ID") && variables.text("SLURM_STEP_ID").starts_with('-');
  const std::int64_t step = negative ? 0 : id("SLURM_STEP_ID");
  const std::optional<int> chosen = chosen_port(variables);
  const int first = chosen.value_or(port_of_job(id("SLURM_JOB_ID"), step < special_steps ? step : 0));
  if (first + count - 1 <= last_port) return first;
  refuse("{}: {} tasks a node do not fit into the ports from {} up",
         chosen ? "COTERIE_PORT" : slurm_names(variables).counts, count, first);
}

/// A task's node, and its place among the tasks there.
using Slot = std::pair<std::int64_t, std::int64_t>;

/// By rank, if the nodes rank in the order of their list. Empty for a distribution that cannot be worked out.
std::vector<Slot> deal_tasks(const std::vector<int>& counts, const std::string& distribution) {
  std::vector<Slot> slots;
  for (std::size_t node = 0; node < counts.size(); ++node) {
    for (int local = 0; local < counts[node]; ++local) slots.emplace_back(node, local);
  }
  if (counts.size() == 1 || distribution.starts_with("block") || distribution.starts_with('*')) return slots;
  if (std::ranges::max(counts) > 1 && !distribution.starts_with("cyclic")) return {};
  std::ranges::sort(slots, {}, [](const Slot& slot) { return std::pair(slot.second, slot.first); });
  return slots;
}

/// Swaps two ranks' slots, so that this task has the one that Slurm has really given it.
void take_own_slot(const Variables& variables, std::vector<Slot>& slots) {
  if (!is_in_step(variables) || !variables.has("SLURM_NODEID")) return;
  Slot& dealt = slots.at(static_cast<std::size_t>(variables.number("SLURM_PROCID", 0, std::ssize(slots) - 1)));
  const Slot real{variables.number("SLURM_NODEID", 0, most_tasks - 1),
                  variables.has("SLURM_LOCALID") ? variables.number("SLURM_LOCALID", 0, most_tasks - 1) : dealt.second};
  const auto found = std::ranges::find(slots, real);
  if (found == slots.end()) {
    refuse(
        "SLURM_NODEID: this is task {} of node {}, for which {} has no room: set COTERIE_MEET_AT to task 0's HOST:PORT",
        real.second, real.first, slurm_names(variables).counts);
  }
  std::swap(dealt, *found);
}

}  // namespace

ValueWithSource slurm_size(const Variables& variables) {
  const SlurmNames names = slurm_names(variables);
  if (variables.has(names.size) || !variables.has(names.counts)) return size_in(variables, names.size);
  const std::vector<int> counts = tasks_on_each_node(variables);
  return {std::accumulate(counts.begin(), counts.end(), 0), names.counts};
}

Address slurm_meeting(const Variables& variables) {
  if (variables.has("SLURM_NODEID") && variables.number("SLURM_PROCID", 0, most_tasks - 1) == 0) {
    if (const std::int64_t node = variables.number("SLURM_NODEID", 0, most_tasks - 1); node != 0) {
      refuse(
          "SLURM_NODEID: task 0 is on node {}, but the others would look for it on node 0: "
          "set COTERIE_MEET_AT to task 0's HOST:PORT",
          node);
    }
  }
  return address_at(slurm_hosts(variables).front(), slurm_port(variables, 1));
}

ClusterSpec slurm_cluster(const Variables& variables) {
  const SlurmNames names = slurm_names(variables);
  const std::vector<std::string> hosts = slurm_hosts(variables);
  const std::vector<int> counts = tasks_on_each_node(variables);
  if (counts.size() != hosts.size()) {
    refuse("{} counts the tasks of {} nodes, but {} names {}", names.counts, counts.size(), names.nodes, hosts.size());
  }
  const int total = std::accumulate(counts.begin(), counts.end(), 0);
  if (total == 0) throw Error(Code::invalid_argument, names.counts + " counts no task");
  if (const ValueWithSource size = slurm_size(variables); size.value != total) {
    refuse("{} adds up to {} tasks, but {} is {}", names.counts, total, size.variable, size.value);
  }

  const std::string distribution = variables.has("SLURM_DISTRIBUTION") ? variables.text("SLURM_DISTRIBUTION") : "block";
  std::vector<Slot> slots = deal_tasks(counts, distribution);
  if (slots.empty() && !is_in_step(variables) && variables.has("SLURM_JOB_CPUS_PER_NODE")) {
    refuse<Code::failed_precondition>(
        "SLURM_DISTRIBUTION is {}, whose tasks take free ports that a batch script cannot know: use block or cyclic, "
        "or "
        "read the cluster from a worker's output",
        distribution);
  }
  if (slots.empty()) return {};
  take_own_slot(variables, slots);

  const int first_port = slurm_port(variables, std::ranges::max(counts));
  ClusterSpec cluster;
  for (int rank = 0; const auto& [node, local] : slots)
    cluster.set("worker", rank++,
                address_at(hosts[static_cast<std::size_t>(node)], first_port + static_cast<int>(local)).str());
  variables.parse(names.nodes, [&](const std::string& /*list*/) { cluster.validate(); });
  return cluster;
}

}  // namespace coterie::detail
