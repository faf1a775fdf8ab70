#include <map>
#include <set>
#include <string>
#include <vector>

#include "cluster/address.hpp"
#include "cluster/place.hpp"
#include "cluster/slurm_lists.hpp"
#include "support/catch.hpp"
#include "support/scratch.hpp"

namespace {

using co::Code;
using co::detail::expand_host_list;
using co::detail::expand_task_counts;
using co::detail::TaskPlace;
using co::detail::Variables;
using Environment = std::map<std::string, std::string>;

/// Both, of which the second wins.
Environment operator+(Environment base, Environment changes) {
  changes.merge(base);
  return changes;
}

Variables variables_of(const Environment& environment) {
  return Variables([environment](const std::string& name) -> std::optional<std::string> {
    if (!environment.contains(name)) return {};
    return environment.at(name);
  });
}

TaskPlace place_of(const Environment& environment) { return co::detail::find_place(variables_of(environment)); }

/// `RANK of SIZE at ADDRESS`, or `RANK of CLUSTER`.
std::string summary(const Environment& environment) {
  const TaskPlace place = place_of(environment);
  const std::string rank = std::to_string(*place.task.task()) + " of ";
  CHECK(place.cluster.empty() != place.meet_at.empty());
  return rank + (place.cluster.empty() ? std::to_string(place.size) + " at " + place.meet_at : place.cluster.str());
}

int port_of(const std::string& address) { return co::detail::Address::parse(address).port; }

template <class... Parts>
void check_no_place(const Environment& environment, Code code, const Parts&... parts) {
  check_error(error_of([&] { place_of(environment); }), code, parts...);
}

const Environment own_env{{"COTERIE_RANK", "1"}, {"COTERIE_SIZE", "2"}, {"COTERIE_MEET_AT", "own:1"}};
const Environment tf_env{
    {"TF_CONFIG", R"({"cluster":{"chief":["c:1"],"ps":["10.0.0.2:2"]},"task":{"type":"chief","index":0}})"}};
const Environment torch_env{{"RANK", "2"}, {"WORLD_SIZE", "3"}, {"MASTER_ADDR", "master"}, {"MASTER_PORT", "29500"}};
const Environment mpi_env{{"OMPI_COMM_WORLD_RANK", "3"},
                          {"OMPI_COMM_WORLD_SIZE", "4"},
                          {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"},
                          {"PMIX_NAMESPACE", "prterun-host-100@1"}};
const Environment job_env{{"SLURM_JOB_ID", "41"},
                          {"SLURM_PROCID", "4"},
                          {"SLURM_NTASKS", "5"},
                          {"SLURM_JOB_NODELIST", "n[09-11]"},
                          {"SLURM_TASKS_PER_NODE", "2(x2),1"}};
const Environment pod_env{{"JOB_COMPLETION_INDEX", "5"}};
const Environment port_env{{"COTERIE_PORT", "7070"}};

}  // namespace

TEST_CASE("a Slurm host list keeps its order and its padding", "[place][slurm]") {
  const std::vector<std::pair<std::string, std::vector<std::string>>> cases{
      {"n[009-011]", {"n009", "n010", "n011"}},
      {"a[1,2]", {"a1", "a2"}},
      {"alpha,beta", {"alpha", "beta"}},
      {"gpu-big-[1-4]", {"gpu-big-1", "gpu-big-2", "gpu-big-3", "gpu-big-4"}},
      {"n1g[0010,0011],n2g0005", {"n1g0010", "n1g0011", "n2g0005"}},
      {"h[001,003-004]", {"h001", "h003", "h004"}},
      {"r[1-2]n[1-2]", {"r1n1", "r1n2", "r2n1", "r2n2"}},
      {"z[9-10,2].ib,a", {"z9.ib", "z10.ib", "z2.ib", "a"}},
      {"n[9223372036854775807]", {"n9223372036854775807"}}};
  for (const auto& [list, hosts] : cases) CHECK(expand_host_list(list) == hosts);
  CHECK(expand_host_list("r[1-256]n[1-256]").size() == 65536);
}

TEST_CASE("a reversed, unclosed or enormous host list is refused", "[place][slurm]") {
  const std::vector<std::pair<std::string, std::string>> cases{{"n[3-1]", "reversed"},
                                                               {"n[1-3", "no closing"},
                                                               {"n1]", "stray ']' at position 2"},
                                                               {"n[1[2]]", "stray '['"},
                                                               {"n[]", "empty"},
                                                               {"a,,b", "empty"},
                                                               {"", "empty"},
                                                               {"n[1-]", "no number"},
                                                               {"n[a-c]", "no number"},
                                                               {"n[1-99999999999999999999]", "no number"},
                                                               {"n[0-9223372036854775807]", "limit"},
                                                               {"r[1-300]n[1-300]", "limit"},
                                                               {"a[1-40000],b[1-40000]", "limit"},
                                                               {std::string(253, 'n') + "[1-2]", "too long"}};
  for (const auto& each : cases) {
    CAPTURE(each.first);
    check_error(error_of([&] { expand_host_list(each.first); }), Code::invalid_argument, each.second);
  }
}

TEST_CASE("Slurm's counts of tasks are expanded", "[place][slurm]") {
  CHECK(expand_task_counts("3(x2),1") == std::vector{3, 3, 1});
  CHECK(expand_task_counts("12") == std::vector{12});
  for (const char* bad : {"", "3(x0)", "3(x)", "3(2)", "3(x2", "(x2)", "-1", "1,", "300(x300)", "0(x2000000000)"}) {
    CAPTURE(bad);
    check_error(error_of([&] { expand_task_counts(bad); }), Code::invalid_argument);
  }
}

TEST_CASE("Slurm gives the whole cluster, that of the step before that of the job", "[place][slurm]") {
  const Environment job = job_env + port_env;
  CHECK(summary(job) == "4 of worker=n09:7070,n09:7071,n10:7070,n10:7071,n11:7070");
  CHECK(place_of(job).listen == "[::]:7070");
  CHECK(place_of(job).advertise == "n11:7070");

  const Environment step =
      job +
      Environment{{"SLURM_PROCID", "1"}, {"SLURM_STEP_NODELIST", "n[10-11]"}, {"SLURM_STEP_TASKS_PER_NODE", "1(x2)"}};
  CHECK(summary(step) == "1 of worker=n10:7070,n11:7070");

  const Environment one_node = step + Environment{{"SLURM_STEP_NODELIST", "n10"}, {"SLURM_STEP_TASKS_PER_NODE", "2"}};
  CHECK(summary(one_node) == "1 of worker=127.0.0.1:7070,127.0.0.1:7071");
  CHECK(place_of(one_node).listen.empty());
  CHECK(summary(one_node + Environment{{"COTERIE_SECRET", "x"}}) == "1 of worker=n10:7070,n10:7071");
}

TEST_CASE("Slurm's tasks register unless they were dealt in blocks, in turns, or one to a node", "[place][slurm]") {
  const Environment job = job_env + port_env + Environment{{"SLURM_NODEID", "1"}};
  CHECK(summary(job + Environment{{"SLURM_DISTRIBUTION", "cyclic:block"}}) ==
        "4 of worker=n09:7070,n10:7070,n11:7070,n09:7071,n10:7071");
  CHECK(summary(job + Environment{{"SLURM_DISTRIBUTION", "plane=2"}}) == "4 of 5 at n09:7070");
  CHECK(summary(job + Environment{{"COTERIE_MEET_AT", "n09-ib:1"}}) == "4 of 5 at n09-ib:1");
  check_no_place(job + Environment{{"SLURM_DISTRIBUTION", "arbitrary"}, {"SLURM_PROCID", "0"}}, Code::invalid_argument,
                 "SLURM_NODEID");
}

TEST_CASE("a Slurm task takes the address of the node that it is on", "[place][slurm]") {
  const Environment step = job_env + port_env +
                           Environment{{"SLURM_STEP_NODELIST", "n[1-2]"},
                                       {"SLURM_STEP_TASKS_PER_NODE", "2(x2)"},
                                       {"SLURM_PROCID", "1"},
                                       {"SLURM_NODEID", "1"},
                                       {"SLURM_LOCALID", "1"}};
  CHECK(summary(step) == "1 of worker=n1:7070,n2:7071,n2:7070,n1:7071");
  CHECK(place_of(step).cluster_in_any_order);
  check_no_place(step + Environment{{"SLURM_LOCALID", "2"}}, Code::invalid_argument, "SLURM_NODEID", "COTERIE_MEET_AT");
}

TEST_CASE("a batch script sees the cluster that srun would start", "[place][slurm]") {
  const Environment batch =
      job_env + port_env + Environment{{"SLURM_PROCID", "0"}, {"SLURM_JOB_CPUS_PER_NODE", "2(x2),1"}};
  CHECK(summary(batch + Environment{{"SLURM_NTASKS", ""}}) == "0 of worker=n09:7070,n10:7070,n11:7070");
  check_no_place(batch + Environment{{"SLURM_DISTRIBUTION", "plane=2"}}, Code::failed_precondition,
                 "SLURM_DISTRIBUTION", "block");
}

TEST_CASE("Slurm's jobs and steps that share a node get different ports", "[place][slurm]") {
  const auto all_distinct = [](int jobs, int steps, int tasks) {
    std::set<int> ports;
    for (int i = 0; i < jobs * steps; ++i) {
      const TaskPlace place = place_of({{"SLURM_JOB_ID", std::to_string(67'000'000 + (i / steps))},
                                        {"SLURM_STEP_ID", std::to_string(i % steps)},
                                        {"SLURM_PROCID", "0"},
                                        {"SLURM_STEP_NODELIST", "n"},
                                        {"SLURM_STEP_TASKS_PER_NODE", std::to_string(tasks)}});
      for (const auto& task : place.cluster.tasks()) ports.insert(port_of(task.address));
    }
    return std::ssize(ports) == jobs * steps * tasks && *ports.begin() >= 10'000 && *ports.rbegin() < 29'400;
  };
  CHECK(all_distinct(70, 1, 256));
  CHECK(all_distinct(8, 8, 256));
  CHECK(summary(job_env) == summary(job_env + Environment{{"SLURM_STEP_ID", "0"}}));
  CHECK(summary(job_env) == summary(job_env + Environment{{"SLURM_STEP_ID", "4294967290"}}));
  CHECK(summary(job_env) == summary(job_env + Environment{{"SLURM_STEP_ID", "-5"}}));
}

TEST_CASE("torchrun's variables give a meeting address that its store does not hold", "[place]") {
  CHECK(summary(torch_env) == "2 of 3 at master:29500");
  CHECK(summary(torch_env + Environment{{"MASTER_ADDR", "fd00::1"}}) == "2 of 3 at [fd00::1]:29500");
  CHECK(summary(torch_env + Environment{{"LOCAL_WORLD_SIZE", "3"}}) == "2 of 3 at 127.0.0.1:29500");
  CHECK(summary(torch_env + Environment{{"LOCAL_WORLD_SIZE", "3"}, {"COTERIE_INSECURE", "1"}}) ==
        "2 of 3 at master:29500");

  const Environment real = torch_env + Environment{{"TORCHELASTIC_RUN_ID", "none"}};
  std::set<int> ports{29'400, 29'500, 29'501};
  CHECK(ports.insert(port_of(place_of(real).meet_at)).second);
  CHECK(ports.insert(port_of(place_of(real + Environment{{"MASTER_PORT", "29501"}}).meet_at)).second);
  CHECK(summary(real + port_env) == "2 of 3 at master:7070");
}

TEST_CASE("mpirun's ranks meet on loopback if they share a host, and otherwise must be told where", "[place]") {
  CHECK(summary(mpi_env).starts_with("3 of 4 at 127.0.0.1:"));
  CHECK(place_of(mpi_env).meet_at == place_of(mpi_env + Environment{{"OMPI_COMM_WORLD_RANK", "0"}}).meet_at);
  CHECK(summary(mpi_env) != summary(mpi_env + Environment{{"PMIX_NAMESPACE", "prterun-host-101@1"}}));

  const Environment spread = mpi_env + Environment{{"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}};
  check_no_place(spread, Code::failed_precondition, "COTERIE_MEET_AT", "-x");
  CHECK(summary(spread + Environment{{"COTERIE_MEET_AT", "h:1"}}) == "3 of 4 at h:1");
  CHECK(summary(spread + Environment{{"MASTER_ADDR", "h"}, {"MASTER_PORT", "2"}}) == "3 of 4 at h:2");
}

TEST_CASE("an indexed job must be given its size and its meeting address", "[place]") {
  check_no_place(pod_env, Code::failed_precondition, "COTERIE_SIZE", "completions");
  const Environment sized = pod_env + Environment{{"COTERIE_SIZE", "6"}};
  check_no_place(sized, Code::failed_precondition, "COTERIE_MEET_AT", "headless");
  CHECK(summary(sized + Environment{{"COTERIE_MEET_AT", "j-0.s:1"}}) == "5 of 6 at j-0.s:1");
  CHECK(summary(pod_env + Environment{{"WORLD_SIZE", "7"}, {"MASTER_ADDR", "j-0.s"}, {"MASTER_PORT", "2"}}) ==
        "5 of 7 at j-0.s:2");
}

TEST_CASE("TF_CONFIG gives any job's task, which listens everywhere only if it is guarded", "[place][spec][auth]") {
  CHECK(place_of(tf_env).task == co::DeviceName::of_task("chief", 0));
  CHECK(place_of(tf_env).listen.empty());
  CHECK(place_of(tf_env + Environment{{"COTERIE_SECRET_FILE", "key"}}).listen == "[::]:1");
}

TEST_CASE("the innermost launcher counts, and Coterie's own variables come first", "[place]") {
  Environment nested = pod_env + port_env + job_env;
  CHECK(summary(nested).starts_with("4 of worker="));
  CHECK(summary(nested + Environment{{"RANK", "first"}}).starts_with("4 of worker="));
  CHECK(summary(nested + Environment{{"WORLD_SIZE", "9"}, {"MASTER_ADDR", "m"}}).starts_with("4 of worker="));
  CHECK(summary(nested + Environment{{"COTERIE_RANK", "0"}}) == "0 of 5 at n09:7070");
  CHECK(summary(nested + Environment{{"COTERIE_SIZE", "8"}}) == "4 of 8 at n09:7070");
  CHECK(summary(nested = nested + mpi_env) == "3 of 4 at 127.0.0.1:7070");
  CHECK(summary(nested = nested + torch_env) == "2 of 3 at master:7070");
  CHECK(summary(nested = nested + tf_env) == "0 of chief=c:1;ps=10.0.0.2:2");
  CHECK(summary(nested + own_env) == "1 of 2 at own:1");
  CHECK(summary(own_env + Environment{{"TF_CONFIG", "junk"}, {"SLURM_PROCID", "junk"}}) == "1 of 2 at own:1");
}

TEST_CASE("PMI's rank counts, unless srun has set it", "[place]") {
  const Environment pmi{{"PMI_RANK", "4"}, {"PMI_SIZE", "5"}};
  CHECK(summary(job_env + pmi).starts_with("4 of worker="));
  const Environment hydra = pmi + Environment{{"MPI_LOCALRANKID", "4"}, {"MPI_LOCALNRANKS", "5"}};
  CHECK(summary(job_env + hydra + port_env) == "4 of 5 at 127.0.0.1:7070");
  check_no_place(hydra, Code::failed_precondition, "PMI_FD", "COTERIE_PORT");
  check_no_place(job_env + pmi + Environment{{"PMI_RANK", "1"}}, Code::failed_precondition, "PMI_RANK",
                 "COTERIE_MEET_AT");
}

TEST_CASE("of launchers that disagree, the one whose variables were inherited is the outer", "[place]") {
  const Environment pod = torch_env + port_env + Environment{{"RANK", "0"}, {"WORLD_SIZE", "1"}};
  const Environment inner = pod + mpi_env;
  const auto lookup = [&](const std::string& name) {
    return inner.contains(name) ? std::optional(inner.at(name)) : std::nullopt;
  };
  const Variables under_mpirun(lookup,
                               [&] { return std::vector{variables_of(inner), variables_of(pod), variables_of({})}; });
  CHECK(co::detail::find_place(under_mpirun).size == 4);
  check_no_place(inner, Code::invalid_argument, "WORLD_SIZE is 1", "OMPI_COMM_WORLD_SIZE is 4");
}

TEST_CASE("TensorFlow's evaluator stands alone, and never leads", "[place]") {
  const auto config = [](const std::string& jobs, const std::string& type) {
    return Environment{
        {"TF_CONFIG", R"({"cluster":{"worker":["h:1"])" + jobs + R"(},"task":{"index":0,"type":")" + type + "\"}}"}};
  };
  const TaskPlace alone = place_of(config("", "evaluator"));
  CHECK((alone.task == co::DeviceName::of_task("evaluator", 0) && alone.size == 1));
  CHECK(place_of(config(R"(,"evaluator":["h:2"],"ps":["h:3"])", "ps")).leader == co::DeviceName::of_task("worker", 0));
}

TEST_CASE("a missing or malformed variable is named", "[place][errors]") {
  check_no_place({}, Code::failed_precondition, "no launcher", "coterie launch");
  check_no_place({{"SLURM_JOB_ID", "1"}}, Code::failed_precondition, "srun");
  CHECK_FALSE(co::detail::has_place(variables_of({{"RANK", "0"}, {"TF_CONFIG", " "}, {"COTERIE_SECRET", "x"}})));

  for (const Environment& whole : {own_env, torch_env}) {
    for (const auto& [name, value] : whole) {
      CAPTURE(name);
      check_no_place(whole + Environment{{name, ""}}, Code::failed_precondition, name);
      check_no_place(whole + Environment{{name, "-1/2"}}, Code::invalid_argument, name, "-1/2");
    }
  }
  for (const auto& [name, value] : job_env)
    check_no_place(job_env + Environment{{name, "?"}}, Code::invalid_argument, name);

  const auto check_invalid = [](const Environment& base, const char* name, const char* value, const char* why) {
    check_no_place(base + Environment{{name, value}}, Code::invalid_argument, name, why);
  };
  check_invalid(own_env, "COTERIE_RANK", "2", "COTERIE_SIZE");
  check_invalid(own_env, "COTERIE_SIZE", "0", "from 1");
  check_invalid(own_env, "COTERIE_MEET_AT", "host", "no port");
  check_invalid(own_env, "COTERIE_MEET_AT", "host:0", "port 0");
  check_invalid(torch_env, "MASTER_PORT", "65536", "65535");
  check_invalid(job_env, "SLURM_TASKS_PER_NODE", "3,2", "SLURM_JOB_NODELIST names 3");
  check_invalid(job_env, "SLURM_NTASKS", "6", "adds up to 5");
  check_invalid(job_env, "SLURM_JOB_NODELIST", "a,b,a", "twice");
  check_invalid(job_env, "COTERIE_PORT", "65535", "do not fit");
  check_invalid(tf_env, "COTERIE_RANK", "0", "TF_CONFIG");
  check_invalid({}, "TF_CONFIG", "{", "JSON");
  check_invalid({}, "TF_CONFIG", R"({"cluster":{"a":["h:1"]},"task":{"type":"a","index":1}})", "task.index");
}

TEST_CASE("the secret, insecure and the transport come from variables", "[place][auth]") {
  const Scratch scratch;
  const Environment both{{"COTERIE_SECRET", "spoken\n"}, {"COTERIE_SECRET_FILE", scratch.write("key", "written\r\n")}};
  CHECK(variables_of({}).secret().empty());
  CHECK(variables_of({{"COTERIE_SECRET", "spoken\n"}}).secret() == "spoken");
  CHECK(variables_of(both).secret() == "written");
  CHECK(variables_of(both).secret(scratch.write("flag", "given")) == "given");
  for (const char* name : {"COTERIE_SECRET", "COTERIE_SECRET_FILE"}) {
    check_error(error_of([&] { variables_of({{name, ""}}).secret(); }), Code::invalid_argument, name, "empty");
  }
  check_error(error_of([&] { variables_of({{"COTERIE_SECRET_FILE", scratch.path("none")}}).secret(); }),
              Code::not_found, "COTERIE_SECRET_FILE", "none");

  CHECK(variables_of({{"COTERIE_INSECURE", "True"}}).insecure());
  CHECK_FALSE(variables_of({{"COTERIE_INSECURE", "0"}}).guarded());
  check_error(error_of([] { variables_of({{"COTERIE_INSECURE", "no"}}).insecure(); }), Code::invalid_argument,
              "COTERIE_INSECURE");
  CHECK(variables_of({{"COTERIE_TRANSPORT", "shm"}}).transport() == co::Transport::shared_memory);
}
