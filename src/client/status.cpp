#include <coterie/client/status.hpp>

#include "client/join.hpp"

namespace coterie {
namespace detail {
namespace {

Async<TaskStatus> status_of_task(ClusterSpec::Task task, LinkOptions links, GetStatus request, Duration timeout) {
  Result<TaskStatus> answer =
      co_await attempt(within(timeout, call_once<TaskStatus>(task.address, std::move(links), request)));
  TaskStatus status;
  if (answer) {
    status = std::move(*answer);
  } else {
    const Code code = answer.error().code();
    std::string why = answer.error().message();
    if (code == Code::deadline_exceeded) why = "it did not answer within " + describe(timeout);
    if (code == Code::unimplemented) why = "it is alive, but its release of Coterie gives no status";
    status.error = Error(code, std::move(why), task.name().str());
  }
  status.task = task.name();
  status.address = task.address;
  co_return status;
}

}  // namespace
}  // namespace detail

Async<std::vector<TaskStatus>> cluster_status(ClusterSpec cluster, StatusOptions options) {
  if (!(options.timeout > Duration::zero())) throw Error(Code::invalid_argument, "the timeout must be positive");
  const detail::LinkOptions links = detail::link_options(std::move(options.secret), Transport::automatic, options.tls);
  std::vector<Async<TaskStatus>> requests;
  for (const ClusterSpec::Task& task : cluster.tasks())
    requests.push_back(detail::status_of_task(task, links, {options.waits}, options.timeout));
  co_return co_await all(std::move(requests));
}

}  // namespace coterie
