// Workers that come, drain, die and go.

#include <coterie/server/local_workers.hpp>

#include "base/on_exit.hpp"
#include "calls/farm.hpp"
#include "session/peer_cluster.hpp"

namespace {

struct ProcessFarm : Farm {
  explicit ProcessFarm(int count) : processes(count, {{POOL_WORKER}, {"--threads", "1"}}) {
    spec = processes.cluster();
    connect();
  }

  co::LocalWorkers processes;
};

void check_event(const Cluster& cluster, co::Event::Kind kind, int index) {
  const co::Event event = cluster.wait(cluster.ctx.next_event());
  CHECK(event.kind == kind);
  CHECK(event.task == co::DeviceName(task(index)));
}

}  // namespace

TEST_CASE("a call that kills workers is isolated and named, and its neighbours succeed") {
  const int workers = GENERATE(3, 6);
  const ProcessFarm farm(workers);
  const co::Pool pool = farm.ctx.pool();
  std::vector<co::Async<int>> calls;
  calls.reserve(1000);
  for (int n = 0; n < 1000; ++n) calls.push_back(pool.submit(procedures::square, n));
  int right = 0;
  for (int n = 0; n < 1000; ++n) {
    if (n == 666) check_error(farm.error_of(std::move(calls[n])), co::Code::aborted, "square(666) seems to kill");
    if (n != 666 && farm.wait(std::move(calls[n])) == n * n) ++right;
  }
  CHECK(right == 999);
  CHECK(pool.stats().workers == (workers == 3 ? 1 : 2));
}

TEST_CASE("a rolling restart under load fails no call, and runs none twice") {
  ProcessFarm farm(3);
  const co::Pool pool = farm.ctx.pool({}, {.retries = 0});
  std::atomic<bool> restarted = false;
  std::future<void> load = std::async(std::launch::async, [&] {
    for (int n = 0; !restarted; ++n) {
      std::ignore = pool.submit(procedures::count_run, "runs", n % 100 == 0 ? 5000 : 0);
      if (n % 100 == 0) co::sync_wait(pool.throttle(300));
    }
  });
  const co::detail::OnExit end_load([&] { restarted = true; });
  for (const int index : {0, 1, 2}) {
    CHECK(farm.processes.stop(index) == 0);
    farm.processes.restart(index);
    for (const co::Event::Kind kind : {co::Event::draining, co::Event::lost, co::Event::replaced})
      check_event(farm, kind, index);
  }
  restarted = true;
  load.get();
  farm.wait(pool.join());
  CHECK(pool.stats().failed == 0);
  CHECK(std::cmp_equal(farm.counter("runs"), pool.stats().submitted));
}

TEST_CASE(
    "a procedure that has always been brief, and then blocks, holds up neither other calls nor the worker's end") {
  Farm farm;
  co::LocalWorkers processes(1, {{POOL_WORKER}, {"--threads", "2", "--grace", "0"}});
  farm.spec = processes.cluster();
  farm.connect();
  const co::Device worker = farm.worker(0);
  for (int round = 0; round < 20; ++round) {
    for (int i = 0; i < 20; ++i) farm.wait(worker.call(procedures::stall, false));
    farm.wait(farm.ctx.pool().map(procedures::stall, std::vector<bool>(100)));
    farm.wait(worker.call(procedures::count_run, "runs", 100));
  }
  for (int i = 0; i < 20; ++i) farm.wait(worker.call(procedures::stall, false));
  Pending<> blocked = farm.start(worker.call(procedures::stall, true));
  farm.wait(worker.call(procedures::stall, false));
  for (int i = 0; i < 100; ++i) CHECK(farm.wait(worker.call(procedures::square, i)) == i * i);
  CHECK(processes.stop(0) == 0);
  CHECK(blocked.error().code() == co::Code::unavailable);
}

TEST_CASE("a draining worker finishes what runs, and takes nothing new") {
  const Farm farm(2);
  const co::Pool pool = farm.ctx.pool();
  Pending<procedures::Ran> running = farm.start(farm.worker(0).call(procedures::hold, "a"));
  farm.await_begun("a");
  Pending<> drained = farm.start(farm.servers[0].drain());
  check_event(farm, co::Event::draining, 0);
  CHECK(farm.wait(pool.submit(procedures::where, farm.worker(0).put(number(1)))).device.starts_with(task(1)));
  check_error(farm.error_of(co::Context::connect(farm.spec, {.connect_timeout = 500ms})), co::Code::unavailable,
              "draining");
  CHECK_FALSE(drained.done());
  farm.release("a");
  CHECK(running.get().attempt == 1);
  drained.get();

  running = farm.start(farm.worker(1).call(procedures::hold, "b"));
  farm.await_begun("b");
  farm.wait(farm.servers[1].drain(20ms));
  CHECK(running.error().code() == co::Code::unavailable);
}

TEST_CASE("peers hear of a drain") {
  PeerCluster peers(2);
  peers.found();
  Pending<co::Event> event = peers.start(peers.session(0).next_event());
  peers.wait(peers.servers[1].drain());
  CHECK(event.get().kind == co::Event::draining);
}

TEST_CASE("add and remove change one task each, even at the same time") {
  Farm farm(1);
  std::vector<Pending<co::DeviceName>> adds;
  adds.reserve(4);
  for (int i = 0; i < 4; ++i) adds.push_back(farm.start(farm.ctx.add("worker", farm.add_server().address())));
  farm.wait(farm.ctx.remove(task(0)));
  for (Pending<co::DeviceName>& add : adds) CHECK(farm.ctx.device(add.get()).alive());
  CHECK(farm.ctx.tasks("worker") == workers({1, 2, 3, 4}));

  const std::uint64_t view = farm.ctx.view_id();
  farm.wait(farm.ctx.add("worker", 1, farm.ctx.cluster().address("worker", 1)));
  check_error(farm.error_of(farm.ctx.add("worker", 1, farm.servers[0].address())), co::Code::already_exists, task(1));
  CHECK(farm.error_of(farm.ctx.remove(task(0))).code() == co::Code::not_found);
  CHECK(farm.error_of(farm.ctx.remove("/job:worker")).code() == co::Code::invalid_argument);
  CHECK(farm.ctx.view_id() == view);
}

TEST_CASE("a client follows the workers of a head, which may restart") {
  Farm farm;
  const Socket port = Socket::reserve();
  co::Server head = farm.add_server({.listen = port.address()});
  co::LocalWorkers processes(1, {{POOL_WORKER}, {"--join", head.address()}});
  farm.ctx = farm.wait(co::Context::follow(head.address()));
  CHECK(farm.ctx.tasks("worker") == workers({0}));
  const co::Pool pool = farm.ctx.pool();

  processes.add();
  check_event(farm, co::Event::added, 1);
  processes.kill(0);
  check_event(farm, co::Event::lost, 0);
  check_event(farm, co::Event::removed, 0);

  farm.wait(head.stop());
  CHECK(farm.wait(pool.submit(procedures::square, 4)) == 16);
  head = farm.add_server({.listen = port.address()});
  processes.add();
  check_event(farm, co::Event::added, 2);
  CHECK(farm.ctx.tasks("worker") == workers({1, 2}));

  farm.wait(farm.ctx.remove(task(1)));
  check_event(farm, co::Event::removed, 1);
  const std::string address = processes.add().address;
  check_event(farm, co::Event::added, 3);
  CHECK(farm.ctx.cluster().address("worker", 3) == address);
}

TEST_CASE("a head that is not there is named") {
  const Cluster loop;
  const Socket port = Socket::reserve();
  check_error(loop.error_of(co::Context::follow(port.address(), {.connect_timeout = 50ms})), co::Code::unavailable,
              "head at " + port.address());
  co::ServerOptions options;
  options.join = port.address();
  options.connect_timeout = 50ms;
  check_error(loop.error_of(co::Server::start(options)), co::Code::unavailable, "head at " + port.address());
}

TEST_CASE("local workers that cannot start say why") {
  using enum co::Code;
  check_error(error_of([] { co::LocalWorkers(1, {{"/absent"}}); }), not_found, "/absent");
  check_error(error_of([] { co::LocalWorkers(2, {{"false"}}); }), unavailable, "ended with code 1");
  check_error(error_of([] { co::LocalWorkers(1, {.program = {"sh", "-c", "exec sleep 60"}, .timeout = 50ms}); }),
              unavailable, "50 ms");
  check_error(error_of([] { co::LocalWorkers(0).kill(0); }), not_found, "no worker 0");
}
