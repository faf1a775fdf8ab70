#pragma once

#include <coterie/cluster/cluster_spec.hpp>
#include <coterie/cluster/tls.hpp>
#include <coterie/cluster/transport.hpp>
#include <coterie/kernel/registry.hpp>

#include <array>
#include <chrono>
#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "report.hpp"

namespace bench {

/// How long to measure. The defaults are the method by which other systems are measured too.
struct Method {
  std::chrono::duration<double> least_batch_time{0.15};
  int batches = 7;
  /// For what can be timed only once in a process. One more comes first, to warm the page cache.
  int fresh_processes = 5;
  std::chrono::duration<double> idle_time{1};
  int soak_seconds = 60;
  /// Shortens whatever else is long, at the price of figures that mean little.
  bool brief = false;
};

/// What a workload is given. It throws if a result is wrong.
struct Bench {
  Method method;
  Report report;
  /// The paths of this program and of `coterie`.
  std::string self, coterie;
  coterie::Transport transport = coterie::Transport::automatic;
  /// What the user chose, if anything.
  std::vector<std::size_t> chosen_sizes{};
  std::vector<int> chosen_ranks{};
  /// The user's own workers, if any, and their secret.
  coterie::ClusterSpec cluster{};
  std::string secret{};
  /// The processes that a workload starts find the same in their environment.
  coterie::TlsOptions tls{};

  /// What carries the data, as `--transport` names it.
  std::string_view via() const {
    return transport == coterie::Transport::tcp && !tls.certificate.empty() ? "tls" : to_string(transport);
  }

  /// Of the tensors that a workload moves, in bytes.
  std::vector<std::size_t> sizes() const {
    if (!chosen_sizes.empty()) return chosen_sizes;
    if (method.brief) return {4, 1 << 20};
    return {4, 64 << 10, 1 << 20, 64 << 20};
  }
  std::vector<int> ranks() const { return chosen_ranks.empty() ? std::vector{2, 4} : chosen_ranks; }
};

/// Why a workload cannot run on what it was given. That is an error only if the user named it.
class Unfit : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

void op_roundtrip(Bench& bench);
void op_throughput(Bench& bench);
void tracing(Bench& bench);
void pingpong(Bench& bench);
void pingpong_rewrite(Bench& bench);
void pingpong_own_memory(Bench& bench);
void handover(Bench& bench);
void allreduce(Bench& bench);
void allreduce_own_memory(Bench& bench);
void groups(Bench& bench);
void client_allreduce(Bench& bench);
void put_fetch(Bench& bench);
void call_under_load(Bench& bench);
void kernels(Bench& bench);
void costs(Bench& bench);
void function_call(Bench& bench);
void user_op(Bench& bench);
void calls(Bench& bench);
void scaling(Bench& bench);
void context_create(Bench& bench);
void cluster_update(Bench& bench);
void failure_kill(Bench& bench);
void failure_stop(Bench& bench);
void footprint(Bench& bench);
void soak(Bench& bench);

/// The part of `costs` that is between ranks.
void team_costs(Bench& bench);

/// The transports that a workload runs over, unless the user chooses.
enum class Over { both, shared_memory, automatic, nothing };

/// What a workload can use in place of the processes that it starts.
enum class Elsewhere { nothing, cluster, launcher };

struct Workload {
  std::string_view name;
  void (*run)(Bench&);
  Over over = Over::automatic;
  Elsewhere elsewhere = Elsewhere::nothing;
  bool by_default = true;
};

inline constexpr std::array workloads{
    Workload{"op_roundtrip", op_roundtrip, Over::both, Elsewhere::cluster},
    Workload{"op_throughput", op_throughput, Over::both, Elsewhere::cluster},
    Workload{"tracing", tracing, Over::both, Elsewhere::cluster},
    Workload{"pingpong", pingpong, Over::both, Elsewhere::launcher},
    Workload{"pingpong_rewrite", pingpong_rewrite, Over::both, Elsewhere::launcher},
    Workload{"pingpong_own_memory", pingpong_own_memory, Over::both, Elsewhere::launcher},
    Workload{"handover", handover, Over::shared_memory, Elsewhere::launcher},
    Workload{"allreduce", allreduce, Over::both, Elsewhere::launcher},
    Workload{"allreduce_own_memory", allreduce_own_memory, Over::both, Elsewhere::launcher},
    Workload{"groups", groups},
    Workload{"client_allreduce", client_allreduce, Over::both, Elsewhere::cluster},
    Workload{"put_fetch", put_fetch, Over::both, Elsewhere::cluster},
    Workload{"call_under_load", call_under_load, Over::both, Elsewhere::cluster},
    Workload{"kernels", kernels, Over::nothing},
    Workload{"costs", costs, Over::both},
    Workload{"function_call", function_call, Over::both, Elsewhere::cluster},
    Workload{"user_op", user_op, Over::both, Elsewhere::cluster},
    Workload{"calls", calls, Over::both},
    Workload{"scaling", scaling},
    Workload{"context_create", context_create, Over::automatic, Elsewhere::cluster},
    Workload{"cluster_update", cluster_update, Over::automatic, Elsewhere::cluster},
    Workload{"failure_kill", failure_kill},
    Workload{"failure_stop", failure_stop},
    Workload{"footprint", footprint},
    Workload{.name = "soak", .run = soak, .by_default = false},
};

/// Runs workloads as one of the ranks that a launcher has started. Rank 0 reports.
void run_launched(Bench& bench, std::span<const Workload> chosen);

/// A part that a workload has a fresh process play, as `coterie-bench --role NAME ARGUMENT`.
struct Role {
  std::string_view name;
  void (*play)(Bench& bench, const std::string& argument);
};

void new_client(Bench& bench, const std::string& cluster);
void updating_client(Bench& bench, const std::string& cluster);
void bereft_client(Bench& bench, const std::string& signal);
void scaling_client(Bench& bench, const std::string& trial_and_count);
void team_member(Bench& bench, const std::string& drill_rank_and_cluster);

inline constexpr std::array roles{Role{"new_client", new_client}, Role{"updating_client", updating_client},
                                  Role{"bereft_client", bereft_client}, Role{"scaling_client", scaling_client},
                                  Role{"team_member", team_member}};

/// The procedures that `calls` needs.
void add_procedures(coterie::Registry& ops);

/// `coterie-bench worker`: `coterie worker` with more ops. `Empty` returns its input, `Receive` waits for the
/// client to send it "value" through the rendezvous, and `Costs` reads a `Meter`.
int worker_with_own_ops(int argc, char** argv);

}  // namespace bench
