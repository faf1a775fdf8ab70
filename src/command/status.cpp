#include <coterie/base/runtime.hpp>
#include <coterie/client/status.hpp>

#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <string>
#include <vector>

#include "base/file.hpp"
#include "base/refuse.hpp"
#include "cluster/place.hpp"
#include "command/commands.hpp"
#include "command/status_report.hpp"
#include "command/terminal.hpp"

namespace coterie::detail {
namespace {

ClusterSpec cluster_to_ask(const StatusCommand& command, const Variables& variables) {
  if (command.cluster) return ClusterSpec::load(*command.cluster);
  // Read only the cluster from TF_CONFIG, because `status` needs no task of its own.
  if (variables.has("TF_CONFIG")) return variables.parse("TF_CONFIG", ClusterSpec::parse);
  if (!has_place(variables)) {
    refuse<Code::failed_precondition>("the environment has no cluster: give --cluster SPEC, or set TF_CONFIG");
  }
  ClusterSpec cluster = find_place(variables).cluster;
  if (!cluster.empty()) return cluster;
  refuse<Code::failed_precondition>("the launcher gives ranks, but not their addresses: give --cluster SPEC");
}

/// Raises the limit on descriptors. All tasks are dialled at once, and none must look down because descriptors ran out.
void allow_many_connections() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

/// Writes `text` to standard output. Returns false if the reader has closed the pipe.
bool show(std::string_view text) {
  const int error = write_text(STDOUT_FILENO, text);
  if (error != 0 && error != EPIPE) throw file_error("write to standard output", error);
  return error == 0;
}

/// Sleeps until `due`. Returns false at once if the reader of standard output closes the pipe meanwhile.
bool pause_until(std::chrono::steady_clock::time_point due) {
  using namespace std::chrono;
  for (auto now = steady_clock::now(); now < due; now = steady_clock::now()) {
    pollfd gone{STDOUT_FILENO, 0, 0};
    const milliseconds left = std::min<milliseconds>(ceil<milliseconds>(due - now), hours(1));
    if (poll(&gone, 1, static_cast<int>(left.count())) > 0) return false;
  }
  return true;
}

void watch(const StatusCommand& command, const ClusterSpec& cluster, const StatusOptions& options, bool redraws) {
  // Exit from the handler: there is nothing to clean up, and exiting also ends a wait for a frozen task or a stalled
  // reader.
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int /*signal*/) { _exit(0); });
  for (std::string_view gap; true; gap = "\n") {
    const auto due = later(std::chrono::steady_clock::now(), *command.watch);
    const std::vector<TaskStatus> statuses = sync_wait(cluster_status(cluster, options));
    const std::string_view opening = redraws ? "\x1b[H\x1b[J" : gap;
    const std::string round = command.json
                                  ? status_as_json(statuses, command.waits, timestamp())
                                  : std::string(opening) + timestamp() + '\n' + status_as_text(statuses, command.waits);
    if (!show(round) || !pause_until(due)) return;
  }
}

}  // namespace

int execute(const StatusCommand& command) {
  constexpr int exit_unanswered = 3;
  const Variables variables = Variables::of_process();
  const ClusterSpec cluster = cluster_to_ask(command, variables);
  StatusOptions options;
  options.waits = command.waits;
  if (command.timeout) options.timeout = *command.timeout;
  options.secret = command.credentials.read_secret();
  options.tls = command.credentials.read_tls();
  allow_many_connections();
  std::signal(SIGPIPE, SIG_IGN);

  if (command.watch) {
    const bool is_dumb = variables.has("TERM") && variables.text("TERM") == "dumb";
    watch(command, cluster, options, isatty(STDOUT_FILENO) != 0 && !is_dumb);
    return 0;
  }
  const std::vector<TaskStatus> statuses = sync_wait(cluster_status(cluster, options));
  show(command.json ? status_as_json(statuses, command.waits, timestamp()) : status_as_text(statuses, command.waits));
  return std::ranges::any_of(statuses, [](const TaskStatus& status) { return status.error.has_value(); })
             ? exit_unanswered
             : 0;
}

}  // namespace coterie::detail
