// What tasks say that they wait for, and that waiting in place starves nothing.

#include <coterie/client/status.hpp>

#include <algorithm>
#include <array>
#include <atomic>

#include "session/peer_cluster.hpp"
#include "support/gate.hpp"

namespace waits_test {
namespace {

using co::Wait;
using Names = std::vector<co::DeviceName>;

/// The wait of that server whose text has `part`, once there is one that waits for `awaited`.
Wait await_wait(const Cluster& cluster, std::size_t server, std::string_view part, const Names& awaited) {
  INFO("looking for the wait " << part);
  Wait found;
  eventually([&] {
    for (const Wait& wait : cluster.wait(cluster.servers.at(server).status()).waits) {
      if (wait.what.find(part) != std::string::npos && wait.awaited == awaited) found = wait;
    }
    return !found.what.empty();
  });
  return found;
}

co::Async<> bounce(co::Rendezvous rendezvous, int other, bool serves) {
  if (serves) co_await rendezvous.send(task(other), "ball", number(0));
  for (;;) {
    const co::Tensor ball = co_await rendezvous.recv(task(other), "ball");
    co_await rendezvous.send(task(other), "ball", ball);
  }
}

/// Never lets its loop run until the worker has begun.
co::Async<bool> issue_without_pause(co::Device worker, const std::atomic<bool>& begun) {
  worker.run("Begin");
  const co::Handle one = worker.put(number(1));
  for (int i = 0; i < 300; ++i) worker.run("Neg", one);
  const auto deadline = std::chrono::steady_clock::now() + (patience / 2);
  while (!begun && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  co_return begun.load();
}

/// Its loop does not run again until the root's call has ended, which needs this rank to have returned its loans.
co::Async<bool> receive_and_block(co::Group group, const std::atomic<int>& root_ended, int rounds) {
  for (int round = 1; round <= rounds; ++round) {
    co_await group.broadcast(co::Tensor());
    const auto deadline = std::chrono::steady_clock::now() + (patience / 2);
    while (root_ended < round) {
      if (std::chrono::steady_clock::now() > deadline) co_return false;
    }
  }
  co_return true;
}

co::Async<> broadcast_and_count(co::Group group, std::atomic<int>& ended, int rounds) {
  const co::Tensor tensor = ramp(260 * kib);
  for (; ended < rounds; ++ended) co_await group.broadcast(tensor);
}

co::Async<> send_wrapped(co::Rendezvous rendezvous) {
  static constexpr std::array values{7};
  std::function<void()> release = [rendezvous] { rendezvous.try_send(task(1), "x", number(8)); };
  co::Tensor wrapped = co::Tensor::wrap<int>(co::Shape(), values, std::move(release));
  co_await rendezvous.send(task(1), "x", std::move(wrapped));
}

}  // namespace

TEST_CASE("a stuck context shows who waits for whom", "[status][threads]") {
  const Gate gate;
  const Cluster cluster(2, {.transport = co::Transport::tcp}, {.ops = gate.added_to(), .threads = 2});
  cluster.fetch(cluster.worker(0).put(number(1)).to(cluster.worker(1)));
  const co::Step step = cluster.ctx.step();
  const co::Handle stuck = step.device(task(0)).run("Hold", number(1));
  Pending<co::Tensor> fetch = cluster.start(step.device(task(1)).run("Neg", stuck).fetch());
  const Pending<co::Tensor> receive = cluster.start(cluster.ctx.rendezvous().recv(task(1), "never"));
  const Pending<co::Message> mail = cluster.start(cluster.servers[1].mailbox("inbox").recv());

  const Wait running = await_wait(cluster, 0, "Hold, running", {});
  CHECK(running.kind == Wait::Kind::op);
  CHECK(running.step == step.id());
  CHECK(running.context != 0);
  CHECK(await_wait(cluster, 1, "a tensor", {task(0)}).kind == Wait::Kind::receive);
  await_wait(cluster, 1, "Neg, for an input", {task(0)});
  await_wait(cluster, 1, "a result for " + client_task(), {task(0)});
  CHECK(await_wait(cluster, 1, "mailbox 'inbox'", {}).context == 0);
  eventually([&] { return await_wait(cluster, 0, "Hold", {}).waited > running.waited + 20ms; });

  const co::TaskStatus client = cluster.wait(cluster.ctx.status());
  CHECK(client.links.size() == 2);
  REQUIRE(client.waits.size() == 1);
  CHECK(client.waits[0].what == "channel 'never'");
  CHECK(client.waits[0].awaited == Names{task(1)});

  const std::vector<co::TaskStatus> all =
      cluster.wait(co::cluster_status(cluster.spec, {.waits = true, .timeout = patience}));
  REQUIRE(all.size() == 2);
  CHECK(all[1].task == task(1));
  CHECK(all[1].stats.contexts == 1);
  CHECK(all[1].waits.size() == 4);
  REQUIRE(all[1].links.size() == 2);
  CHECK(all[1].links[1].peer == task(0));
  CHECK(all[1].links[1].transport == co::Transport::tcp);
  CHECK(cluster.wait(co::cluster_status(cluster.spec, {.timeout = patience}))[1].waits.empty());

  gate.open();
  CHECK(fetch.get() == number(-1));
  eventually([&] { return cluster.wait(cluster.servers[0].status()).waits.empty(); });
}

TEST_CASE("a long queue does not hide the wait that causes it", "[status]") {
  const Gate gate;
  const Cluster cluster(1, {}, {.ops = gate.added_to(), .threads = 2});
  co::Handle last = cluster.worker(0).run("Hold", number(1));
  for (int i = 0; i < 3000; ++i) last = cluster.worker(0).run("Neg", last);
  cluster.worker(0).run("Hold", number(2));
  co::TaskStatus status;
  eventually([&] {
    status = cluster.wait(cluster.servers[0].status());
    return std::ranges::count(status.waits, "Hold, running", &Wait::what) == 2;
  });
  CHECK(status.waits.size() < 200);
  CHECK(status.waits.size() + status.unlisted_waits == 3002);
  gate.open();
}

TEST_CASE("stuck peers name those who are missing", "[status]") {
  co::ServerOptions options;
  options.limits.channel_bytes = kib;
  PeerCluster cluster(3, options, {2});
  cluster.found();
  const auto sums = cluster.start_sum({0, 1}, 12);
  const auto refresh = cluster.start_on({0, 1}, [&](int i) { return cluster.session(i).step_sequence(1).refresh(); });
  const Pending<co::Group> forming = cluster.start(cluster.session(0).group("pair", workers({0, 2})));
  cluster.wait(cluster.rendezvous(1).send(task(0), "full", ramp(2 * kib)));
  const Pending<> send = cluster.start(cluster.rendezvous(1).send(task(0), "full", number(1)));
  const Pending<co::Tensor> receive = cluster.start(cluster.session(1).rendezvous(0).recv(task(2), "grad"));

  CHECK(await_wait(cluster, 0, "all_reduce, number 1 of group 'all'", {task(2)}).kind == Wait::Kind::collective);
  await_wait(cluster, 0, "refresh", {task(2)});
  await_wait(cluster, 1, "refresh", {task(0)});
  await_wait(cluster, 0, "forming group 'pair'", {task(2)});
  CHECK(await_wait(cluster, 1, "channel 'full'", {task(0)}).kind == Wait::Kind::send);
  CHECK(await_wait(cluster, 1, "channel 'grad'", {task(2)}).step == 0);

  const Freeze frozen = cluster.freeze(2);
  co::ClusterSpec asked;
  asked.set("worker", 2, cluster.spec.address("worker", 2));
  const co::TaskStatus silent = cluster.wait(co::cluster_status(asked, {.timeout = 50ms})).at(0);
  REQUIRE(silent.error);
  check_blames(silent.error.value_or(co::Error(co::Code::unknown, "")), co::Code::deadline_exceeded, 2, "50 ms");
}

TEST_CASE("a rally that never has to suspend still meets its deadline, and lets its server answer", "[loop][threads]") {
  PeerCluster cluster(2, {.transport = EACH_TRANSPORT}, {0, 1});
  const Pending<> returns(cluster.loops.at(1).executor(), bounce(cluster.rendezvous(1), 0, false));
  Pending<> serves(cluster.loops.at(0).executor(), co::within(200ms, bounce(cluster.rendezvous(0), 1, true)));
  for (const co::TaskStatus& status : cluster.wait(co::cluster_status(cluster.spec, {.timeout = patience})))
    CHECK_FALSE(status.error);
  check_error(serves.error(), co::Code::deadline_exceeded);
}

TEST_CASE("a rank that blocks after a collective does not hold up the others' ends of it", "[loop][threads]") {
  std::atomic<int> ended{0};
  PeerCluster cluster(2, {}, {0, 1});
  cluster.found();
  Pending<> root(cluster.loops.at(0).executor(), broadcast_and_count(cluster.groups[0], ended, 100));
  CHECK(Pending(cluster.loops.at(1).executor(), receive_and_block(cluster.groups[1], ended, 100)).get());
  root.get();
}

TEST_CASE("the release of a tensor that was sent may send", "[loop]") {
  PeerCluster cluster(2);
  cluster.found();
  cluster.wait(send_wrapped(cluster.rendezvous(0)));
  for (const int value : {7, 8}) CHECK(cluster.wait(cluster.rendezvous(1).recv(task(0), "x")) == number(value));
}

TEST_CASE("a worker starts on a full batch while its client is still issuing", "[loop][ops][threads]") {
  std::atomic<bool> begun{false};
  co::Registry ops = co::Registry::standard();
  ops.add("Begin", [&] { begun = true; });
  co::Runtime elsewhere;
  const co::Server server = elsewhere.wait(co::Server::start({.ops = ops}));
  Cluster cluster;
  cluster.spec.set("worker", 0, server.address());
  cluster.connect();
  CHECK(cluster.wait(issue_without_pause(cluster.worker(0), begun)));
  cluster.wait(cluster.ctx.sync());
}

}  // namespace waits_test
