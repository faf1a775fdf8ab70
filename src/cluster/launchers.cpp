#include "cluster/launchers.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/refuse.hpp"
#include "base/text.hpp"
#include "cluster/slurm_lists.hpp"

namespace coterie::detail {
namespace {

constexpr int last_port = 65535;
constexpr const char* loopback_host = "127.0.0.1";

int port_in(const Variables& variables, const std::string& name) {
  return static_cast<int>(variables.number(name, 1, last_port));
}

std::optional<int> chosen_port(const Variables& variables) {
  if (!variables.has("COTERIE_PORT")) return {};
  return port_in(variables, "COTERIE_PORT");
}

/// Derives the first port of a job from its id. The ports lie below those that the kernel hands out, and below
/// torchrun's 29400 and 29500. Any 70 jobs in a row are at least 257 ports apart, and so are the first 8 steps of any 8
/// jobs in a row.
int port_of_job(std::uint64_t job, std::uint64_t step = 0) {
  constexpr std::uint64_t lowest = 10'000;
  constexpr std::uint64_t span = 18'149;
  return static_cast<int>(lowest + ((((job % span) * 257) + ((step % span) * 2'113)) % span));
}

Address address_at(const std::string& host, int port) {
  const bool bare_ipv6 = std::ranges::count(host, ':') > 1 && !host.starts_with('[');
  return Address::parse(bare_ipv6 ? fmt::format("[{}]:{}", host, port) : fmt::format("{}:{}", host, port));
}

/// Whether the two variables say that every rank is on this host.
bool all_ranks_local(const Variables& variables, const std::string& local_size, const std::string& size) {
  return variables.has(local_size) && variables.has(size) &&
         size_in(variables, local_size).value == size_in(variables, size).value;
}

// torchrun, and whatever else sets its variables

int master_port(const Variables& variables) {
  if (const auto chosen = chosen_port(variables)) return *chosen;
  const int port = port_in(variables, "MASTER_PORT");
  if (!variables.has("TORCHELASTIC_RUN_ID") && !variables.has("TORCHELASTIC_USE_AGENT_STORE")) return port;
  // torchrun's own store listens on MASTER_PORT. The next port is no good either: it is the one that a second torchrun
  // is usually given.
  const int other = port_of_job(port);
  return other == port ? other + 1 : other;
}

Address master_address(const Variables& variables) {
  const int port = master_port(variables);
  if (all_ranks_local(variables, "LOCAL_WORLD_SIZE", "WORLD_SIZE") && !variables.guarded()) {
    return address_at(loopback_host, port);
  }
  return variables.parse("MASTER_ADDR", [&](const std::string& host) { return address_at(host, port); });
}

ValueWithSource torchrun_size(const Variables& variables) { return size_in(variables, "WORLD_SIZE"); }

// Open MPI

ValueWithSource open_mpi_size(const Variables& variables) { return size_in(variables, "OMPI_COMM_WORLD_SIZE"); }

Address open_mpi_meeting(const Variables& variables) {
  if (!all_ranks_local(variables, "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE")) {
    if (variables.has("MASTER_ADDR")) return master_address(variables);
    refuse<Code::failed_precondition>(
        "COTERIE_MEET_AT is not set, and mpirun does not tell ranks on several hosts where rank 0 is: "
        "add -x COTERIE_MEET_AT=HOST:PORT, with rank 0's host and a free port");
  }
  if (const auto chosen = chosen_port(variables)) return address_at(loopback_host, *chosen);
  for (const char* name : {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}) {
    if (!variables.has(name)) continue;
    std::uint64_t job = 0;
    for (const char c : variables.text(name)) job = (job * 131) + static_cast<unsigned char>(c);
    return address_at(loopback_host, port_of_job(job));
  }
  refuse<Code::failed_precondition>(
      "PMIX_NAMESPACE is not set, so there is no job to choose a port by: "
      "set COTERIE_PORT");
}

// Slurm

/// The names of the Slurm variables to read. A step's variables are never mixed with those of its job, which may be
/// larger.
struct SlurmNames {
  std::string nodes, counts, size;
};

SlurmNames slurm_names(const Variables& variables) {
  if (variables.has("SLURM_STEP_NODELIST")) {
    return {"SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"};
  }
  const bool old_name = !variables.has("SLURM_JOB_NODELIST") && variables.has("SLURM_NODELIST");
  return {old_name ? "SLURM_NODELIST" : "SLURM_JOB_NODELIST", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS"};
}

ValueWithSource slurm_size(const Variables& variables) {
  const SlurmNames names = slurm_names(variables);
  if (variables.has(names.size) || !variables.has(names.counts)) return size_in(variables, names.size);
  const std::vector<int> counts = variables.parse(names.counts, expand_task_counts);
  return {std::accumulate(counts.begin(), counts.end(), 0), names.counts};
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
  // The batch script and the interactive shell have step ids from `special_steps` up, or none. They see the first
  // step's cluster.
  constexpr std::int64_t special_steps = 0xfffffff0;
  const auto id = [&](const char* name) {
    return variables.has(name) ? variables.number(name, 0, std::numeric_limits<std::int64_t>::max()) : 0;
  };
  const std::int64_t step = id("SLURM_STEP_ID");
  const std::optional<int> chosen = chosen_port(variables);
  const int first = chosen.value_or(port_of_job(id("SLURM_JOB_ID"), step < special_steps ? step : 0));
  if (first + count - 1 <= last_port) return first;
  refuse("{}: {} tasks a node do not fit into the ports from {} up",
         chosen ? "COTERIE_PORT" : slurm_names(variables).counts, count, first);
}

/// Throws if this process is task `rank` but is not on `node`, where the other tasks would look for it.
void check_slurm_node(const Variables& variables, std::int64_t rank, std::size_t node) {
  if (!variables.has("SLURM_NODEID") || !variables.has("SLURM_PROCID")) return;
  if (variables.number("SLURM_PROCID", 0, most_tasks - 1) != rank) return;
  const std::int64_t actual = variables.number("SLURM_NODEID", 0, most_tasks - 1);
  if (std::cmp_equal(actual, node)) return;
  refuse(
      "SLURM_NODEID: task {} is on node {}, but the others would look for it on node {}: "
      "set COTERIE_MEET_AT to task 0's HOST:PORT",
      rank, actual, node);
}

Address slurm_meeting(const Variables& variables) {
  check_slurm_node(variables, 0, 0);
  return address_at(slurm_hosts(variables).front(), slurm_port(variables, 1));
}

ClusterSpec slurm_cluster(const Variables& variables) {
  const SlurmNames names = slurm_names(variables);
  const std::vector<std::string> hosts = slurm_hosts(variables);
  // The node of each task is known only if Slurm distributed the tasks in blocks.
  const std::string distribution = variables.has("SLURM_DISTRIBUTION") ? variables.text("SLURM_DISTRIBUTION") : "block";
  if (hosts.size() > 1 && !distribution.starts_with("block")) return {};

  const std::vector<int> counts = variables.parse(names.counts, expand_task_counts);
  if (counts.size() != hosts.size()) {
    refuse("{} counts the tasks of {} nodes, but {} names {}", names.counts, counts.size(), names.nodes, hosts.size());
  }
  const int total = std::accumulate(counts.begin(), counts.end(), 0);
  if (total == 0) throw Error(Code::invalid_argument, names.counts + " counts no task");
  if (const ValueWithSource size = slurm_size(variables); size.value != total) {
    refuse("{} adds up to {} tasks, but {} is {}", names.counts, total, size.variable, size.value);
  }

  const int first_port = slurm_port(variables, std::ranges::max(counts));
  ClusterSpec cluster;
  int rank = 0;
  for (std::size_t node = 0; node < hosts.size(); ++node) {
    for (int local = 0; local < counts[node]; ++local, ++rank) {
      check_slurm_node(variables, rank, node);
      cluster.set("worker", rank, address_at(hosts[node], first_port + local).str());
    }
  }
  variables.parse(names.nodes, [&](const std::string& /*list*/) { cluster.validate(); });
  return cluster;
}

// A Kubernetes indexed job, which tells a pod nothing but its index

ValueWithSource kubernetes_size(const Variables& variables) {
  if (variables.has("WORLD_SIZE")) return torchrun_size(variables);
  refuse<Code::failed_precondition>(
      "COTERIE_SIZE is not set, and an indexed job gives only JOB_COMPLETION_INDEX: set it to the job's "
      "'completions'");
}

Address kubernetes_meeting(const Variables& variables) {
  if (variables.has("MASTER_ADDR")) return master_address(variables);
  refuse<Code::failed_precondition>(
      "COTERIE_MEET_AT is not set, and an indexed job gives only JOB_COMPLETION_INDEX: set it to "
      "JOB-0.SERVICE:PORT, where SERVICE is the headless service that is the pods' subdomain");
}

constexpr Launcher torchrun{"RANK", torchrun_size, master_address, nullptr};
constexpr Launcher open_mpi{"OMPI_COMM_WORLD_RANK", open_mpi_size, open_mpi_meeting, nullptr};
constexpr Launcher slurm{"SLURM_PROCID", slurm_size, slurm_meeting, slurm_cluster};
constexpr Launcher kubernetes{"JOB_COMPLETION_INDEX", kubernetes_size, kubernetes_meeting, nullptr};

}  // namespace

const Launcher* find_launcher(const Variables& variables) {
  // RANK alone is too common a word to mean torchrun.
  if (variables.has(torchrun.rank) && (variables.has("WORLD_SIZE") || variables.has("MASTER_ADDR"))) return &torchrun;
  for (const Launcher* launcher : {&open_mpi, &slurm, &kubernetes}) {
    if (variables.has(launcher->rank)) return launcher;
  }
  return nullptr;
}

ValueWithSource size_in(const Variables& variables, const std::string& name) {
  return {static_cast<int>(variables.number(name, 1, most_tasks)), name};
}

}  // namespace coterie::detail
