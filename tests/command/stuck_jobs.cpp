// Jobs that never end, for `coterie status` to look at.

#include "stuck_jobs.hpp"

#include <coterie/base/async.hpp>
#include <coterie/base/runtime.hpp>
#include <coterie/client/context.hpp>
#include <coterie/server/server.hpp>

#include <unistd.h>

#include <chrono>
#include <iostream>
#include <utility>

namespace co = coterie;

namespace {

/// Longer than any test, and short enough that a stray process goes by itself.
constexpr std::chrono::minutes stuck_for{10};

co::Async<co::Tensor> receive_from_task_1(co::Call& call) {
  co_return co_await call.rendezvous().recv("/job:worker/task:1", odd_name);
}

co::Async<> stuck_client(std::string cluster, co::ContextOptions options) {
  const co::Context context = co_await co::Context::connect(co::ClusterSpec::parse(cluster), std::move(options));
  const co::Device first = context.device("/job:worker/task:0");
  const co::Handle held = first.put(co::Tensor::zeros(co::DType::f32, {1024}));
  const co::Handle copy = held.to(context.device("/job:worker/task:1"));
  co_await copy.ready();
  const co::Handle result = first.run("Twice", first.run("Recv"));
  std::cout << "stuck\n" << std::flush;
  co_await co::sleep(stuck_for);
}

co::Async<> stuck_peer(std::string scene) {
  co::ServerOptions options = co::ServerOptions::from_environment();
  options.connect_timeout = stuck_for;
  const co::Server server = co_await co::Server::start(std::move(options));
  const co::Session session = server.session();
  const co::Group all = co_await session.group("all");
  co_await all.barrier();
  std::cout << session.rank() << ' ' << getpid() << ' ' << session.cluster().str() << '\n' << std::flush;
  if (scene == "ring") {
    const co::DeviceName next = session.task((session.rank() + 1) % session.size());
    co_await co::within(stuck_for, session.rendezvous().recv(next, "grad"));
  } else if (session.rank() + 1 < session.size()) {
    co_await co::within(stuck_for, all.all_reduce(co::Tensor::scalar(1)));
  }
  co_await co::sleep(stuck_for);
}

}  // namespace

void add_stuck_ops(co::Registry& ops) { ops.add("Recv", receive_from_task_1); }

void run_stuck_client(const std::string& cluster, double keep_alive) {
  co::ContextOptions options;
  options.keep_alive = co::Duration(keep_alive);
  options.peer_timeout = co::Duration::zero();
  co::sync_wait(stuck_client(cluster, std::move(options)));
}

void run_stuck_peer(const std::string& scene) { co::sync_wait(stuck_peer(scene)); }
