#include <coterie/server/server.hpp>

#include <coterie/server/service.hpp>

#include <atomic>

#include <fmt/format.h>

namespace coterie {
namespace {

using detail::Address;
using detail::Service;

ClusterSpec::Task find_task(const ClusterSpec& cluster, const DeviceName& name, std::string_view option) {
  std::vector<ClusterSpec::Task> matches = cluster.tasks();
  std::erase_if(matches, [&](const ClusterSpec::Task& task) { return !name.task_name().matches(task.name()); });
  if (matches.size() == 1) return matches.front();
  throw Error(Code::invalid_argument, fmt::format("{} '{}' must name one task of the cluster '{}', but names {}",
                                                  option, name.str(), cluster.str(), matches.size()));
}

/// Checks the options, and says where to listen.
Address listening_address(const ServerOptions& options) {
  constexpr int most_devices = 1024;
  if (options.cpu_devices < 1 || options.cpu_devices > most_devices) {
    throw Error(Code::invalid_argument,
                fmt::format("cpu_devices must be from 1 to {}, but is {}", most_devices, options.cpu_devices));
  }
  options.cluster.validate();
  std::string listen = "127.0.0.1:0";
  if (!options.cluster.empty() || options.task != DeviceName())
    listen = find_task(options.cluster, options.task, "task").address;
  if (options.leader != DeviceName()) find_task(options.cluster, options.leader, "leader");
  return Address::parse(options.listen.empty() ? listen : options.listen);
}

}  // namespace

struct Server::State {
  explicit State(const asio::any_io_executor& executor) : strand(std::make_shared<detail::Strand>(executor)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    strand->post([weak = service] {
      if (const auto running = weak.lock()) running->stop_unattended();
    });
  }

  static State& checked(const std::shared_ptr<State>& state) {
    if (!state) throw Error(Code::failed_precondition, "the server is empty: start one with Server::start");
    return *state;
  }

  static Async<> start(std::shared_ptr<State> state, ServerOptions options) {
    const Address wanted = listening_address(options);
    std::optional<Address> advertised;
    if (!options.advertise.empty()) advertised = Address::parse(options.advertise);
    const auto service = std::make_shared<Service>(state->strand, std::move(options));
    const Address bound = co_await Service::listen(service, wanted);
    if (advertised && advertised->port == 0) advertised->port = bound.port;
    state->address = advertised.value_or(bound).str();
    state->bound_address = bound.str();
    state->service = service;
    state->mailboxes = service->mailboxes();
  }

  static Async<Stats> stats_of(std::weak_ptr<Service> weak) {
    const auto service = weak.lock();
    co_return service ? service->stats() : Stats{};
  }

  static Async<Stats> stats(std::shared_ptr<State> state) {
    std::function<Async<Stats>()> make = [weak = checked(state).service] { return stats_of(weak); };
    if (state->stopped) co_return Stats{};
    co_return co_await state->strand->run(std::move(make));
  }

  static Async<> stop_if_running(std::weak_ptr<Service> weak) {
    if (const auto service = weak.lock()) co_await Service::stop(service);
  }

  static Async<> stop(std::shared_ptr<State> state) {
    std::function<Async<>()> make = [weak = checked(state).service] { return stop_if_running(weak); };
    if (!state->stopped) co_await state->strand->run(std::move(make));
    state->stopped = true;
  }

  const std::shared_ptr<detail::Strand> strand;
  std::weak_ptr<Service> service;  // locked only on the strand
  std::string address;
  std::string bound_address;
  std::shared_ptr<detail::Mailboxes> mailboxes;
  std::atomic<bool> stopped{false};
};

Async<Server> Server::start(ServerOptions options) {
  Server server;
  server.state_ = std::make_shared<State>(co_await asio::this_coro::executor);
  std::function<Async<>()> make = [state = server.state_, options = std::move(options)]() mutable {
    return State::start(std::move(state), std::move(options));
  };
  co_await server.state_->strand->run(std::move(make));
  co_return server;
}

std::string Server::address() const { return State::checked(state_).address; }

std::string Server::bound_address() const { return State::checked(state_).bound_address; }

Async<Stats> Server::stats() const { return State::stats(state_); }

Mailbox Server::mailbox(const std::string& name, std::optional<MailboxCapacity> capacity) const {
  return State::checked(state_).mailboxes->open(name, capacity);
}

Async<> Server::stop() const { return State::stop(state_); }

}  // namespace coterie
