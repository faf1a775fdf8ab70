#include <filesystem>

#include "support/cluster.hpp"
#include "support/gate.hpp"
#include "support/sockets.hpp"

namespace {

bool has_no_context(const co::Stats& stats) { return stats == co::Stats(); }

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), std::filesystem::directory_iterator());
}

struct Leftovers {
  co::Server server;
  co::Context ctx;
  co::Handle handle;
};

co::Async<Leftovers> start_everything() {
  Leftovers left;
  left.server = co_await co::Server::start();
  left.ctx = co_await co::Context::connect(co::ClusterSpec::parse("worker=" + left.server.address()));
  left.handle = left.ctx.device(task(0)).put(ramp(1U << 20U));
  co_await left.handle.ready();
  left.ctx.device(task(0)).put(ramp(1U << 20U));
  co_return left;
}

}  // namespace

TEST_CASE("one server under two addresses is refused", "[errors]") {
  Cluster c;
  const std::string address = c.add_server().address();
  c.spec = co::ClusterSpec::parse("worker=" + address + ",localhost:" + port_of(address));
  check_error(error_of([&] { c.connect(); }), co::Code::invalid_argument, "used twice", task(0), task(1));
  c.await_stats(0, has_no_context);
}

TEST_CASE("addresses of every kind work in one cluster", "[address]") {
  Cluster c;
  c.spec.set("worker", 0, c.add_server({.listen = "127.0.0.1:0"}).address());
  const std::string named = c.add_server({.advertise = "localhost:0"}).address();
  CHECK(named.starts_with("localhost:"));
  c.spec.set("worker", 1, named);
  const co::Result<co::Server> six = c.start(co::Server::start({.listen = "[::1]:0"})).result();
  if (six) {
    CHECK(six->address().starts_with("[::1]:"));
    c.spec.set("worker", 2, six->address());
  } else {
    check_error(six.error(), co::Code::unavailable);
    WARN("this machine has no IPv6 loopback");
  }
  c.connect();
  for (const co::Device& from : c.ctx.devices()) {
    for (const co::Device& to : c.ctx.devices()) CHECK(c.fetch(from.put(matrix_m()).to(to)) == matrix_m());
  }
}

TEST_CASE("one worker serves contexts apart, under different names", "[context]") {
  Cluster c(2);
  const co::Context other = c.wait(co::Context::connect(
      co::ClusterSpec::parse("ps=7@" + c.servers[0].address() + ";chief=" + c.servers[1].address())));
  const co::Device ps = other.device("/job:ps");
  const co::Handle mine = c.worker(0).put(number(1));
  const co::Handle theirs = ps.put(number(2));
  CHECK(c.fetch(mine.to(c.worker(1))) == number(1));
  CHECK(c.fetch(theirs.to(other.device("/job:chief"))) == number(2));
  CHECK(c.error_of(ps.run("Div", theirs, number(0)).ready()).task() == "/job:ps/replica:0/task:7");
  check_error(error_of([&] { ps.run("Neg", mine); }), co::Code::invalid_argument, "another context");
  check_error(error_of([&] { mine.to(ps); }), co::Code::invalid_argument, "different contexts");

  CHECK(c.stats(0).contexts == 2);
  c.wait(other.close());
  CHECK(c.stats(0).contexts == 1);
  CHECK(c.fetch(mine) == number(1));
}

TEST_CASE("a worker may start after its client", "[connect]") {
  const Socket late = Socket::reserve();
  const Log log;
  Cluster c;
  c.spec = co::ClusterSpec::parse("worker=" + c.add_server().address() + "," + late.address());
  Pending connecting = c.start(co::Context::connect(c.spec, {.log = log.sink()}));
  log.await("waiting for " + task(1) + " at " + late.address());
  c.add_server({.listen = late.address()});
  c.ctx = connecting.get();
  CHECK(c.fetch(c.worker(0).put(number(1)).to(c.worker(1))) == number(1));
}

TEST_CASE("connect names every missing task after one timeout, and leaves nothing", "[connect]") {
  const Socket refusing = Socket::reserve();
  std::vector<Socket> silent(100);
  Cluster c;
  c.spec = co::ClusterSpec::parse("worker=" + c.add_server().address() + "," + refusing.address());
  // One timeout after another would outlast the test's patience.
  for (Socket& socket : silent) {
    socket = Socket::listen();
    c.spec.set("worker", static_cast<int>(c.spec.size()), socket.address());
  }
  check_error(error_of([&] { c.connect({.connect_timeout = 1s}); }), co::Code::unavailable,
              task(1) + " at " + refusing.address() + ": Connection refused",
              task(101) + " at " + silent.back().address());
  c.await_stats(0, has_no_context);
}

TEST_CASE("a cancelled connect leaves nothing", "[connect][cancel]") {
  const Socket refusing = Socket::reserve();
  Cluster c;
  c.spec = co::ClusterSpec::parse("worker=" + c.add_server().address() + "," + refusing.address());
  Pending connecting = c.start(co::Context::connect(c.spec));
  c.await_stats(0, [](const co::Stats& stats) { return stats.contexts == 1; });
  connecting.cancel();
  check_error(connecting.error(), co::Code::cancelled);
  c.await_stats(0, has_no_context);
}

TEST_CASE("with allow_missing, a missing task counts as lost until it comes", "[connect][update]") {
  const Socket late = Socket::reserve();
  Cluster c;
  c.spec = co::ClusterSpec::parse("worker=" + c.add_server().address() + "," + late.address());
  c.connect({.connect_timeout = 2s, .allow_missing = true});
  const co::Event event = c.wait(c.ctx.next_event());
  CHECK(event.kind == co::Event::lost);
  CHECK(event.task.str() == task(1));
  const co::Device missing = c.worker(1);
  CHECK_FALSE(missing.alive());
  check_error(c.error_of(missing.run("Neg", number(1)).to(c.worker(0)).fetch()), co::Code::unavailable, task(1));

  c.add_server({.listen = late.address()});
  c.wait(c.ctx.update(c.ctx.cluster()));
  CHECK(c.fetch(missing.run("Neg", number(1)).to(c.worker(0))) == number(-1));
}

TEST_CASE("a lease is renewed while its client idles, and expires when that is cut off", "[lease]") {
  Cluster c;
  Proxy proxy(c.add_server().address());
  const co::ClusterSpec direct = co::ClusterSpec::parse("worker=" + c.servers[0].address());
  c.spec.set("worker", 0, proxy.address());
  // The long lease comes first, so that the short ones are not found by looking at the oldest.
  const co::Context endless = c.wait(co::Context::connect(c.spec, {.keep_alive = 0s, .peer_timeout = 0s}));
  const co::Context idle = c.wait(co::Context::connect(direct, {.keep_alive = 0.5s, .peer_timeout = 0s}));
  c.connect({.keep_alive = 0.9s, .peer_timeout = 0s});
  const std::array handles{endless.device(task(0)).put(number(1)), idle.device(task(0)).put(number(2)),
                           c.worker(0).put(number(3))};
  for (const co::Handle& handle : handles) c.wait(handle.ready());

  proxy.set(Proxy::Pace::stalled);
  c.await_stats(0, [](const co::Stats& stats) { return stats.contexts < 3; });
  CHECK(c.stats(0).handles == 2);
  Pending late = c.start(handles[2].fetch());
  proxy.set(Proxy::Pace::fast);
  CHECK(c.fetch(handles[0]) == number(1));
  CHECK(c.fetch(handles[1]) == number(2));
  check_error(late.error(), co::Code::aborted, task(0), "lease expired", "900 ms");
  check_error(c.error_of(handles[2].fetch()), co::Code::aborted, "lease expired");
  check_error(c.error_of(c.ctx.sync()), co::Code::aborted, "lease expired");
}

TEST_CASE("a closed context says so", "[lease][close]") {
  const Gate gate;
  const Cluster c(1, {}, {.ops = gate.added_to()});
  const co::Device w = c.worker(0);
  const co::Handle held = w.run("Hold", number(1));
  Pending fetch = c.start(held.fetch());
  Pending sync = c.start(c.ctx.sync());
  Pending event = c.start(c.ctx.next_event());
  Pending receive = c.start(c.ctx.rendezvous().recv(task(0), "never"));
  eventually([&] { return gate.entered() == 1; });

  c.wait(co::all(c.ctx.close(), c.ctx.close()));
  c.wait(c.ctx.close());
  for (const co::Error& error :
       {fetch.error(), sync.error(), event.error(), receive.error(), c.error_of(held.fetch()),
        c.error_of(c.ctx.stats(task(0))), c.error_of(c.ctx.update(c.spec)), c.error_of(c.ctx.throttle()),
        error_of([&] { w.put(number(1)); }), error_of([&] { c.ctx.local(); })}) {
    check_error(error, co::Code::aborted, "closed");
  }
  CHECK_FALSE(w.alive());
  eventually([&] { return gate.left() == 1; });
  c.await_stats(0, has_no_context);
}

TEST_CASE("a context lasts as long as any of its handles", "[close]") {
  Cluster c(1);
  co::Handle handle = c.worker(0).put(number(1));
  c.ctx = {};
  CHECK(c.fetch(handle) == number(1));
  handle = {};
  c.await_stats(0, has_no_context);
}

TEST_CASE("a stopped worker fails what waits on it, and nothing else", "[loss][close]") {
  const Gate gate;
  const Cluster c(2, {}, {.ops = gate.added_to()});
  const co::Handle kept = c.worker(0).put(number(1));
  Pending fetch = c.start(c.worker(0).run("Neg", c.worker(1).run("Hold", kept)).fetch());
  eventually([&] { return gate.entered() == 1; });
  c.wait(co::all(c.servers[1].stop(), c.servers[1].stop()));
  c.wait(c.servers[1].stop());
  check_error(fetch.error(), co::Code::unavailable, task(1));
  CHECK(c.fetch(kept) == number(1));
}

TEST_CASE("200 starts and stops with calls in flight leave no thread or descriptor", "[close]") {
  const Gate gate;
  const co::Registry ops = gate.added_to();
  const Socket port = Socket::reserve();
  Cluster c;
  const auto threads = entries_in("/proc/self/task");
  const auto descriptors = [] { return entries_in("/proc/self/fd"); };
  std::ptrdiff_t after_first = 0;  // the loop opens its own on first use
  for (int round = 0; round < 200; ++round) {
    const co::Server server = c.add_server({.listen = port.address(), .ops = ops});
    c.spec.set("worker", 0, server.address());
    c.connect();
    Pending fetch = c.start(c.worker(0).run("Hold", ramp(64U << 10U)).fetch());
    if (round % 4 < 2) eventually([&] { return gate.entered() > gate.left(); });
    c.wait(round % 2 == 0 ? server.stop() : c.ctx.close());
    c.wait(co::all(server.stop(), c.ctx.close()));
    CHECK_FALSE(fetch.result());
    if (round == 0) after_first = descriptors();
  }
  eventually([&] { return entries_in("/proc/self/task") <= threads && descriptors() <= after_first; });
}

TEST_CASE("workers share one link, made on first use and dropped with the peer", "[links]") {
  Cluster c;
  Proxy proxy(c.add_server().address());
  c.spec = co::ClusterSpec::parse("worker=" + proxy.address() + "," + c.add_server().address());
  c.connect();
  const co::Handle x = c.worker(1).put(number(1));
  c.wait(x.ready());
  CHECK(c.stats(1).links == 1);

  proxy.refuse(true);
  check_error(c.error_of(c.worker(0).run("Neg", x).fetch()), co::Code::unavailable, proxy.address());
  proxy.refuse(false);
  for (int i = 0; i < 10; ++i) CHECK(c.fetch(c.worker(0).run("Neg", x).to(c.worker(1))) == number(-1));
  CHECK(proxy.connections() == 2);
  CHECK(c.stats(1).links == 2);

  c.spec.erase("worker", 0);
  c.wait(c.ctx.update(c.spec));
  c.await_stats(1, [](const co::Stats& stats) { return stats.links == 1; });
}

TEST_CASE("workers that dial each other at once keep one link", "[links]") {
  const Cluster c(4);
  std::vector<co::Handle> copies;
  for (int from = 0; from < 4; ++from) {
    for (int to = 0; to < 4; ++to) copies.push_back(c.worker(from).put(number(from)).to(c.worker(to)));
  }
  for (int i = 0; i < 16; ++i) CHECK(c.fetch(copies[i]) == number(i / 4));
  for (std::size_t i = 0; i < 4; ++i) c.await_stats(i, [](const co::Stats& stats) { return stats.links == 4; });
}

TEST_CASE("a context lists its tasks and devices", "[links]") {
  Cluster c;
  c.spec.set("worker", 10, c.add_server({.cpu_devices = 2}).address());
  c.spec.set("worker", 2, c.add_server().address());
  c.spec.set("ps", 0, c.add_server().address());
  c.connect();
  CHECK(c.ctx.cluster() == c.spec);
  CHECK(c.ctx.tasks().size() == 3);
  CHECK(c.ctx.tasks("worker") == std::vector<co::DeviceName>{task(2), task(10)});
  CHECK(c.ctx.devices().size() == 4);
  CHECK(c.ctx.devices("/job:client") == std::vector{c.ctx.local()});
  CHECK(c.ctx.devices("/job:worker") == std::vector{c.worker(2), c.worker(10), c.ctx.device("/task:10/cpu:1")});
  CHECK(c.worker(2).locality().same_host);
  CHECK(c.worker(2).locality().host == c.ctx.local().locality().host);
}

TEST_CASE("what outlives its loop points to Runtime", "[loop][close]") {
  const Leftovers left = co::sync_wait(start_everything());
  const Cluster c;
  for (const co::Error& error :
       {error_of([&] { left.ctx.device(task(0)); }), error_of([&] { left.handle.device().put(number(1)); }),
        error_of([&] { co::sync_wait(left.handle.fetch()); }), c.error_of(left.ctx.sync()),
        c.error_of(left.ctx.stats(task(0))), c.error_of(left.ctx.rendezvous().recv_any("x")),
        c.error_of(left.server.stats())}) {
    check_error(error, co::Code::failed_precondition, "Runtime");
  }
}

TEST_CASE("a wait on another loop ends with the context's loop", "[loop]") {
  const Gate gate;
  const Cluster other;
  auto c = std::make_unique<Cluster>(1, co::ContextOptions(), co::ServerOptions{.ops = gate.added_to()});
  Pending fetch = other.start(c->worker(0).run("Hold", number(1)).fetch());
  eventually([&] { return gate.entered() == 1; });
  c.reset();
  check_error(fetch.error(), co::Code::failed_precondition, "Runtime");
}
