#include "cluster/launchers.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <climits>
#include <optional>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "base/refuse.hpp"
#include "base/text.hpp"
#include "cluster/slurm.hpp"
#include "cluster/slurm_lists.hpp"

namespace coterie::detail {
namespace {

int port_in(const Variables& variables, const std::string& name) {
  return static_cast<int>(variables.number(name, 1, last_port));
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

// MPICH's and Intel MPI's Hydra, and whatever else speaks PMI

ValueWithSource pmi_size(const Variables& variables) { return size_in(variables, "PMI_SIZE"); }

Address pmi_meeting(const Variables& variables) {
  if (!all_ranks_local(variables, "MPI_LOCALNRANKS", "PMI_SIZE")) {
    if (variables.has("MASTER_ADDR")) return master_address(variables);
    refuse<Code::failed_precondition>(
        "COTERIE_MEET_AT is not set, and PMI_RANK's launcher does not tell ranks on several hosts where rank 0 is: "
        "add -genv COTERIE_MEET_AT HOST:PORT, with rank 0's host and a free port");
  }
  if (const auto chosen = chosen_port(variables)) return address_at(loopback_host, *chosen);
  // Hydra names no job, but the ranks of a host all have a socket to one proxy.
  ucred proxy{};
  socklen_t length = sizeof proxy;
  const int socket = variables.has("PMI_FD") ? static_cast<int>(variables.number("PMI_FD", 0, INT_MAX)) : -1;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &proxy, &length) == 0 && proxy.pid > 0)
    return address_at(loopback_host, port_of_job(static_cast<std::uint64_t>(proxy.pid)));
  refuse<Code::failed_precondition>("PMI_FD names no socket, so there is no job to choose a port by: set COTERIE_PORT");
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
constexpr Launcher pmi{"PMI_RANK", pmi_size, pmi_meeting, nullptr};
constexpr Launcher slurm{"SLURM_PROCID", slurm_size, slurm_meeting, slurm_cluster};
constexpr Launcher kubernetes{"JOB_COMPLETION_INDEX", kubernetes_size, kubernetes_meeting, nullptr};

using Launchers = std::vector<const Launcher*>;

/// The launchers that have set their variables, in the order in which they are usually nested, from the inside.
Launchers launchers_present(const Variables& variables) {
  Launchers present{&torchrun, &open_mpi, &pmi, &slurm, &kubernetes};
  std::erase_if(present, [&](const Launcher* launcher) {
    if (!variables.has(launcher->rank)) return true;
    // RANK alone is too common a word to mean torchrun.
    if (launcher == &torchrun) return !variables.has("WORLD_SIZE") && !variables.has("MASTER_ADDR");
    // srun sets PMI's variables too, but not Hydra's own.
    return launcher == &pmi && !variables.has("MPI_LOCALRANKID") && variables.has(slurm.rank) &&
           variables.text(slurm.rank) == variables.text(pmi.rank);
  });
  return present;
}

/// Keeps the launchers whose variables were set last, on the way down to this process. The others' were inherited.
void keep_innermost(Launchers& launchers, const Variables& variables) {
  for (const Variables& ancestor : variables.ancestors()) {
    const auto is_inherited = [&](const Launcher* launcher) {
      return ancestor.has(launcher->rank) && ancestor.text(launcher->rank) == variables.text(launcher->rank);
    };
    if (std::ranges::all_of(launchers, is_inherited)) continue;
    std::erase_if(launchers, is_inherited);
    return;
  }
}

std::optional<ValueWithSource> size_if_given(const Launcher& launcher, const Variables& variables) {
  try {
    return launcher.size(variables);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

const Launcher* find_launcher(const Variables& variables) {
  Launchers launchers = launchers_present(variables);
  if (launchers.size() < 2) return launchers.empty() ? nullptr : launchers.front();
  // Also where they agree on this process's place, so that every rank chooses the same launcher's meeting place.
  keep_innermost(launchers, variables);

  // Ranks that wrongly share a place find that out when they meet, but each that takes itself for the only one runs on.
  const std::optional<ValueWithSource> size = size_if_given(*launchers.front(), variables);
  for (const Launcher* other : launchers) {
    const std::optional<ValueWithSource> other_size = size_if_given(*other, variables);
    if (!size || size->value != 1 || !other_size || other_size->value == 1 || variables.has("COTERIE_SIZE")) continue;
    refuse("{} is 1, but {} is {}, and nothing shows which launcher is the inner one: unset the outer one's {} or {}",
           size->variable, other_size->variable, other_size->value, launchers.front()->rank, other->rank);
  }
  return launchers.front();
}

bool has_launcher(const Variables& variables) { return !launchers_present(variables).empty(); }

std::optional<int> chosen_port(const Variables& variables) {
  // Kubernetes sets it to a URL for a service that is named `coterie`.
  if (!variables.has("COTERIE_PORT") || variables.text("COTERIE_PORT").find("://") != std::string::npos) return {};
  return port_in(variables, "COTERIE_PORT");
}

int port_of_job(std::uint64_t job, std::uint64_t step) {
  constexpr std::uint64_t lowest = 10'000;
  constexpr std::uint64_t span = 18'149;
  return static_cast<int>(lowest + ((((job % span) * 257) + ((step % span) * 2'113)) % span));
}

Address address_at(const std::string& host, int port) {
  const bool bare_ipv6 = std::ranges::count(host, ':') > 1 && !host.starts_with('[');
  return Address::parse(bare_ipv6 ? fmt::format("[{}]:{}", host, port) : fmt::format("{}:{}", host, port));
}

ValueWithSource size_in(const Variables& variables, const std::string& name) {
  return {static_cast<int>(variables.number(name, 1, most_tasks)), name};
}

}  // namespace coterie::detail
