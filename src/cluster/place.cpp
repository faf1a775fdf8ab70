#include "cluster/place.hpp"

#include <array>
#include <utility>
#include <vector>

#include "base/refuse.hpp"
#include "base/text.hpp"
#include "cluster/launchers.hpp"
#include "cluster/slurm_lists.hpp"

namespace coterie::detail {
namespace {

constexpr std::array own_variables{"COTERIE_RANK", "COTERIE_SIZE", "COTERIE_MEET_AT"};

std::vector<std::string> own_variables_set(const Variables& variables) {
  std::vector<std::string> names(own_variables.begin(), own_variables.end());
  std::erase_if(names, [&](const std::string& name) { return !variables.has(name); });
  return names;
}

/// Listens everywhere if the task's address is a host name. On the host itself that name often resolves to a loopback
/// address, where no other host would find the server.
void listen_everywhere_if_named(TaskPlace& place) {
  const Address own = Address::parse(place.cluster.address(*place.task.job(), *place.task.task()));
  if (own.is_numeric() || lower_case(own.host) == "localhost") return;
  place.listen = Address{"::", own.port}.str();
  place.advertise = own.str();
}

TaskPlace place_in_tf_config(const Variables& variables) {
  TfConfig config = variables.parse("TF_CONFIG", TfConfig::parse);
  // TensorFlow's evaluator is outside the cluster, and the first worker leads if there is no chief.
  if (config.task.address.empty()) return {.task = config.task.name(), .meet_at = "127.0.0.1:0", .size = 1};
  TaskPlace place{.task = config.task.name(), .cluster = std::move(config.cluster)};
  if (const auto workers = place.cluster.tasks("worker"); !workers.empty() && place.cluster.tasks("chief").empty())
    place.leader = workers.front().name();
  if (variables.guarded()) listen_everywhere_if_named(place);
  return place;
}

Address parse_meeting(const std::string& text) {
  Address address = Address::parse(text);
  if (address.port == 0)
    throw Error(Code::invalid_argument, quote(text) + " has port 0, where no task could find task 0");
  return address;
}

Error no_launcher(const Variables& variables) {
  if (variables.has("SLURM_JOB_ID")) {
    return {Code::failed_precondition,
            "SLURM_PROCID is not set, though this is a Slurm job: start the program with srun"};
  }
  return {Code::failed_precondition,
          "no launcher has given this process a place: none of COTERIE_RANK, TF_CONFIG, RANK with WORLD_SIZE, "
          "OMPI_COMM_WORLD_RANK, PMI_RANK, SLURM_PROCID and JOB_COMPLETION_INDEX is set. On one host, start it with "
          "'coterie launch -n N -- PROGRAM'"};
}

}  // namespace

bool has_place(const Variables& variables) {
  return variables.has("COTERIE_RANK") || variables.has("TF_CONFIG") || has_launcher(variables);
}

TaskPlace find_place(const Variables& variables) {
  const std::vector<std::string> own = own_variables_set(variables);
  if (own.size() < own_variables.size() && variables.has("TF_CONFIG")) {
    if (own.empty()) return place_in_tf_config(variables);
    refuse("{} is set beside TF_CONFIG, which gives a whole cluster: unset one of them", own.front());
  }
  if (!has_place(variables)) throw no_launcher(variables);

  const Launcher* launcher = own.size() < own_variables.size() ? find_launcher(variables) : nullptr;
  const auto is_own = [&](const char* name) { return launcher == nullptr || variables.has(name); };
  const std::string rank_variable = is_own("COTERIE_RANK") ? "COTERIE_RANK" : launcher->rank;
  const auto rank = static_cast<int>(variables.number(rank_variable, 0, most_tasks - 1));
  const ValueWithSource size = is_own("COTERIE_SIZE") ? size_in(variables, "COTERIE_SIZE") : launcher->size(variables);
  if (rank >= size.value) {
    refuse("{} is {}, but ranks count from 0, and {} gives {} of them", rank_variable, rank, size.variable, size.value);
  }

  TaskPlace place{.task = DeviceName::of_task("worker", rank)};
  if (own.empty() && launcher != nullptr && launcher->cluster != nullptr) place.cluster = launcher->cluster(variables);
  if (!place.cluster.empty()) {
    place.cluster_in_any_order = true;
    listen_everywhere_if_named(place);
    return place;
  }
  const Address meeting =
      is_own("COTERIE_MEET_AT") ? variables.parse("COTERIE_MEET_AT", parse_meeting) : launcher->meeting(variables);
  place.meet_at = meeting.str();
  place.size = size.value;
  // Kubeflow's operator gives rank 0 `localhost`, and the others that pod's name.
  const bool all_local = size.value == 1 || (variables.has("LOCAL_WORLD_SIZE") &&
                                             size_in(variables, "LOCAL_WORLD_SIZE").value == size.value);
  if (lower_case(meeting.host) == "localhost" && !is_own("COTERIE_MEET_AT") && !all_local && variables.guarded())
    place.listen = Address{"::", rank == 0 ? meeting.port : std::uint16_t{0}}.str();
  if (launcher == nullptr && variables.has("COTERIE_LISTEN") && meeting.is_loopback() && rank != 0)
    place.listen = variables.parse("COTERIE_LISTEN", Address::parse).str();
  if (variables.has("COTERIE_ADVERTISE"))
    place.advertise =
        variables.parse("COTERIE_ADVERTISE", [](const std::string& host) { return address_at(host, 0).str(); });
  return place;
}

}  // namespace coterie::detail
