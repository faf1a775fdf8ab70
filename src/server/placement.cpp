#include "server/placement.hpp"

#include <fmt/format.h>

namespace coterie::detail {
namespace {

const Contact& find_task(const std::vector<Contact>& tasks, const DeviceName& name, std::string_view option) {
  std::vector<DeviceName> all;
  std::vector<const Contact*> matches;
  for (const Contact& contact : tasks) {
    all.push_back(contact.task);
    if (name.task_name().matches(contact.task)) matches.push_back(&contact);
  }
  if (matches.size() == 1) return *matches.front();
  throw Error(Code::invalid_argument,
              fmt::format("{} '{}' must name one task of the cluster ({}), but names {}", option, name.str(),
                          all.empty() ? "which is empty" : list_names(all), matches.size()));
}

/// Where to listen for those who reach `other`. Which of this host's addresses they can reach shows only at a dial.
Address reachable_beside(const Address& other) {
  if (other.is_loopback()) return other;
  return {other.is_numeric() && other.host.find(':') == std::string::npos ? "0.0.0.0" : "::", other.port};
}

std::vector<Contact> tasks_to_register(const ServerOptions& options) {
  constexpr int most_tasks = 1 << 16;
  if (!options.cluster.empty()) throw Error(Code::invalid_argument, "give either cluster or meet_at, not both");
  if (options.meet_at.empty()) throw Error(Code::invalid_argument, "cluster_size needs meet_at");
  if (options.cluster_size < 1 || options.cluster_size > most_tasks) {
    throw Error(Code::invalid_argument,
                fmt::format("cluster_size must be from 1 to {}, but is {}", most_tasks, options.cluster_size));
  }
  std::vector<Contact> tasks;
  tasks.reserve(static_cast<std::size_t>(options.cluster_size));
  for (int index = 0; index < options.cluster_size; ++index) {
    tasks.push_back({DeviceName::of_task(options.task.job().value_or("worker"), index)});
  }
  const Address meeting = Address::parse(options.meet_at);
  if (meeting.port == 0 && tasks.size() > 1) throw Error(Code::invalid_argument, "meet_at needs a port above zero");
  tasks.front().address = meeting.str();
  return tasks;
}

}  // namespace

ServerPlacement::ServerPlacement(const ServerOptions& options) : listen{"127.0.0.1", 0} {
  constexpr int most_devices = 1024;
  if (options.cpu_devices < 1 || options.cpu_devices > most_devices) {
    throw Error(Code::invalid_argument,
                fmt::format("cpu_devices must be from 1 to {}, but is {}", most_devices, options.cpu_devices));
  }
  if (!options.join.empty()) {
    const Address head = Address::parse(options.join);
    if (head.port == 0) throw Error(Code::invalid_argument, "join needs a port above zero");
    if (DeviceName::of_task(options.job, 0).job() == "client")
      throw Error(Code::invalid_argument, "a worker cannot join as job 'client'");
    if (!head.is_loopback()) listen = reachable_beside({head.host, 0});
  }
  options.cluster.validate();
  const bool registers = !options.meet_at.empty() || options.cluster_size != 0;
  if (registers) tasks = tasks_to_register(options);
  for (const ClusterSpec::Task& listed : options.cluster.tasks()) tasks.push_back({listed.name(), listed.address});

  if (!tasks.empty() || options.task != DeviceName()) {
    const Contact& own = find_task(tasks, options.task, "task");
    task = own.task;
    expected_at = own.address;
    listen = Address::parse(registers ? options.meet_at : own.address);
    if (registers && own.address.empty()) listen.port = 0;
    if (registers) listen = reachable_beside(listen);
    const auto chief =
        std::ranges::find_if(tasks, [](const Contact& contact) { return contact.task.job() == "chief"; });
    leader = (chief != tasks.end() ? *chief : tasks.front()).task;
  }
  if (options.leader != DeviceName()) leader = find_task(tasks, options.leader, "leader").task;
  if (!options.listen.empty()) listen = Address::parse(options.listen);
}

}  // namespace coterie::detail
