#include <coterie/base/runtime.hpp>
#include <coterie/server/server.hpp>

#include "base/file.hpp"
#include "cluster/place.hpp"
#include "command/commands.hpp"
#include "command/terminal.hpp"

#include <unistd.h>

#include <span>
#include <string>
#include <utility>

#include <fmt/format.h>

namespace coterie::detail {
namespace {

Async<ClusterSpec> meet_the_others(ServerOptions options) {
  const Server server = co_await Server::start(std::move(options));
  ClusterSpec cluster = server.session().cluster();
  co_await server.stop();
  co_return cluster;
}

std::string config_of_environment(const ClusterCommand& command) {
  TaskPlace place = find_place(Variables::of_process());
  if (place.cluster.empty()) {
    ServerOptions options = ServerOptions::from_environment();
    options.ops = Registry();
    if (command.connect_timeout) options.connect_timeout = *command.connect_timeout;
    options.log = log_to_stderr(command.log_level);
    log(options.log, LogLevel::info,
        fmt::format("task {} of {} meets the others at {}", *place.task.task(), place.size, place.meet_at));
    place.cluster = sync_wait(meet_the_others(std::move(options)));
  }
  // A job's name holds no character that JSON would have to escape.
  return fmt::format(R"({{"cluster":{},"task":{{"type":"{}","index":{}}}}})", place.cluster.to_json(),
                     *place.task.job(), *place.task.task());
}

}  // namespace

void execute(const ClusterCommand& command) {
  std::string config = command.spec ? fmt::format(R"({{"cluster":{}}})", ClusterSpec::load(*command.spec).to_json())
                                    : config_of_environment(command);
  config += '\n';
  write_fully(STDOUT_FILENO, std::as_bytes(std::span(config)));
}

}  // namespace coterie::detail
