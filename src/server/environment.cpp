#include "server/environment.hpp"

#include <coterie/server/server_options.hpp>

#include <utility>

#include "cluster/place.hpp"

namespace coterie {

void detail::take_place(ServerOptions& options, const Variables& variables) {
  TaskPlace place = find_place(variables);
  options.task = std::move(place.task);
  options.cluster = std::move(place.cluster);
  options.meet_at = std::move(place.meet_at);
  options.cluster_size = place.size;
  options.listen = std::move(place.listen);
  options.advertise = std::move(place.advertise);
  options.leader = std::move(place.leader);
  options.cluster_in_any_order = place.cluster_in_any_order;
  options.connect_timeout = variables.connect_timeout().value_or(options.connect_timeout);
}

ServerOptions ServerOptions::from_environment() {
  const auto variables = detail::Variables::of_process();
  ServerOptions options;
  detail::take_place(options, variables);
  options.secret = variables.secret();
  options.tls = variables.tls();
  options.insecure = variables.insecure();
  options.transport = variables.transport();
  return options;
}

}  // namespace coterie
