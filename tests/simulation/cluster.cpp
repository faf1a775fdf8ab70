#include "simulation/cluster.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "simulation/activities.hpp"

namespace simulation {
namespace {

using ServerPtr = std::shared_ptr<co::Server>;

co::Async<> serve(ServerPtr server, co::ServerOptions options, std::shared_ptr<std::vector<co::Tensor>> mail) {
  *server = co_await co::Server::start(std::move(options));
  for (const co::Mailbox mailbox = server->mailbox(inbox, co::MailboxCapacity{.messages = 2});;) {
    co_await co::sleep(1ms);
    const co::Result<co::Message> message = co_await co::attempt(mailbox.recv());
    if (!message && message.error().code() == co::Code::aborted) co_return;
    const co::Tensor& tensor = message->tensor;
    mail->push_back(co::Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes()));
  }
}

co::Async<> stop_server(ServerPtr server, std::function<void()> exit, std::optional<Time> grace = {}) {
  if (*server && grace) co_await server->drain(*grace);
  if (*server) co_await server->stop();
  exit();
}

co::Async<> read_stats(ServerPtr server, std::shared_ptr<co::Stats> stats) {
  while (!*server) co_await co::sleep(1ms);
  *stats = co_await server->stats();
}

}  // namespace

Cluster::Cluster(Plan drawn, Dice dice, bool trace)
    : plan(std::move(drawn)),
      world(dice.fork(), plan.fast_paths, trace),
      wires(world, dice.fork(), plan.weather),
      machines_(plan.workers + 1) {
  world.most_steps *= 1 + (plan.workers / 128);
  for (Host host = 0; host <= plan.workers; ++host) start(host);
}

Cluster::~Cluster() {
  for (Host host = 0; host <= plan.workers; ++host) crash(host);
}

co::ClusterSpec Cluster::first_spec() const {
  co::ClusterSpec spec;
  for (Host host = 1; host <= plan.tasks; ++host) spec.set("worker", static_cast<int>(host), Wires::address_of(host));
  return spec;
}

co::LogSink Cluster::log_of(Host host) {
  if (!world.tracing()) return {};
  return [this, host](co::LogLevel /*level*/, std::string_view line) {
    world.remark(fmt::format("  host {} logs: {}", host, line));
  };
}

co::ContextOptions Cluster::context_options() {
  return {.keep_alive = plan.keep_alive,
          .peer_timeout = plan.peer_timeout,
          .connect_timeout = plan.connect_timeout(),
          .allow_missing = plan.allow_missing,
          .mode = plan.mode,
          .ops = repertoire().ops,
          .secret = plan.secret,
          .compute = process(client_host)->compute(),
          .limits = plan.limits,
          .log = log_of(client_host)};
}

void Cluster::start(Host host) {
  crash(host);
  Machine& machine = machines_[host];
  machine = {world.start_process(fmt::format("host {}", host)), std::make_shared<co::Server>(),
             std::make_shared<std::vector<co::Tensor>>(), host != client_host};
  wires.plug(host, machine.process);
  if (host == client_host) return;
  co::ServerOptions options{.listen = Wires::address_of(host),
                            .ops = repertoire().ops,
                            .cpu_devices = plan.devices,
                            .secret = plan.secret,
                            .threads = 1,
                            .max_memory = plan.budgeted.test(host) ? plan.max_memory : 0,
                            .log = log_of(host)};
  options.compute = machine.process->compute();
  machine.process->spawn(serve(machine.server, std::move(options), machine.mail));
}

void Cluster::crash(Host host) {
  Machine& machine = machines_[host];
  if (!machine.process || !machine.process->alive()) return;
  machine.serving = false;
  wires.unplug(host);
  machine.process->kill();
}

void Cluster::stop(Host host, std::optional<Time> grace) {
  Machine& machine = machines_[host];
  if (!std::exchange(machine.serving, false)) return;
  const auto exit = [this, host, stopped = std::weak_ptr(machine.process)] {
    if (process(host) == stopped.lock()) crash(host);
  };
  machine.process->spawn(stop_server(machine.server, [this, exit] { world.after({}, exit); }, grace));
}

void Cluster::complete(Host host, const std::string& what, co::Async<> body, Time limit) {
  const auto ended = process(host)->spawn(std::move(body));
  if (!world.run_until([&] { return *ended; }, limit)) throw Violation(what + " did not end in time");
}

void Cluster::expect_idle(const std::function<std::size_t(Host)>& contexts, Time limit) {
  const Time deadline = world.now() + limit;
  Time pause = 1ms;
  for (Host host = 1; host <= plan.workers; ++host) {
    for (const auto stats = std::make_shared<co::Stats>(); serving(host); pause = std::min<Time>(2 * pause, 1s)) {
      complete(host, "Server::stats", read_stats(machines_[host].server, stats), 1s);
      const std::string left = leftovers(host, *stats, contexts(host));
      if (left.empty()) break;
      if (world.now() >= deadline) throw Violation(fmt::format("host {} still has{}", host, left));
      world.run_for(pause);
    }
  }
}

void Cluster::shut_down() {
  world.note("stopping every server");
  for (Host host = 1; host <= plan.workers; ++host) {
    if (!serving(host)) continue;
    complete(host, "Server::stop", stop_server(machines_[host].server, [] {}), 2500ms);
  }
  if (!world.run_until([this] { return wires.open_sockets() == 0; }, 1s)) {
    throw Violation(fmt::format("{} sockets are still open at the end", wires.open_sockets()));
  }
}

std::string Cluster::leftovers(Host host, const co::Stats& stats, std::size_t contexts) {
  std::string text;
  const auto expect = [&](std::string_view name, std::size_t count, std::size_t wanted = 0) {
    if (count != wanted) text += fmt::format(" {}={}", name, count);
  };
  expect("handles", stats.handles);
  expect("bytes", stats.bytes);
  expect("buffered_bytes", stats.buffered_bytes);
  expect("pending_ops", stats.pending_ops);
  expect("channels", stats.channels);
  expect("functions", stats.functions);
  expect("steps", stats.steps);
  std::size_t deposited = deposits[{host, co::Lifetime::server}];
  if (contexts != 0) deposited += deposits[{host, co::Lifetime::context}];
  if (stats.resources > deposited) expect("resources", stats.resources);
  if (stats.resources == 0) expect("allocated_bytes", stats.allocated_bytes);
  expect("contexts", stats.contexts, contexts);
  if (contexts == 0) expect("links", stats.links);
  return text;
}

}  // namespace simulation
