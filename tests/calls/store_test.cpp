#include "calls/farm.hpp"
#include "session/peer_cluster.hpp"

TEST_CASE("peers share keys, counters and lists") {
  const PeerCluster peers(3);
  const co::Store store = peers.session(1).store();
  const co::Store other = peers.session(GENERATE(0, 2)).store();
  Pending<std::string> awaited = peers.start(other.get("job/address"));
  CHECK(peers.still_waits(awaited));
  CHECK_FALSE(peers.wait(store.try_get("job/address")));
  const std::string bytes("\xff\0b", 3);
  peers.wait(store.set("job/address", bytes));
  CHECK(awaited.get() == bytes);

  std::vector<std::int64_t> sums =
      peers.wait_on(peers.all(), [&](int rank) { return peers.session(rank).store().add("job/a/n", 2); });
  std::ranges::sort(sums);
  CHECK(sums == std::vector<std::int64_t>{2, 4, 6});
  CHECK(peers.wait(other.get("job/a/n")) == "6");

  const auto won = peers.wait_on(
      peers.all(), [&](int rank) { return peers.session(rank).store().compare_set("jobless", std::nullopt, ""); });
  CHECK(std::ranges::count(won, true) == 1);
  CHECK_FALSE(peers.wait(store.compare_set("jobless", "x", "y")));
  CHECK(peers.wait(store.compare_set("jobless", "", "y")));
  CHECK(peers.wait(other.list("job")) == std::vector<std::string>{"job/a/n", "job/address"});
  CHECK(peers.wait(other.erase("job/address")));
  CHECK_FALSE(peers.wait(other.erase("job/address")));
  CHECK(peers.wait(other.list()).size() == 2);

  peers.wait(store.set_value("v", numbers_below(500)));
  CHECK(peers.wait(other.get_value<std::vector<int>>("v")) == numbers_below(500));
}

TEST_CASE("the store is bounded, and a refused write changes nothing") {
  using enum co::Code;
  const PeerCluster peers(2, {.limits = {.store_bytes = 9000 * kib}});
  const co::Store store = peers.session(1).store();
  const std::string large(8192 * kib, 'x');
  peers.wait(store.set("large", large));
  check_error(peers.error_of(store.set("second", large)), resource_exhausted, "store_bytes");
  check_error(peers.error_of(store.set("large", large + "x")), invalid_argument, "limit");
  check_error(peers.error_of(store.set(std::string(2000, 'k'), "")), invalid_argument, "limit");
  check_error(peers.error_of(store.add("large", 1)), invalid_argument, "no counter");
  for (const std::string& value : peers.wait_on(ranks_below(8), [&](int) { return store.get("large"); }))
    CHECK((value == large));
  peers.wait(store.add("n", std::numeric_limits<std::int64_t>::max()));
  check_error(peers.error_of(store.add("n", 1)), out_of_range, "overflow");
  check_error(peers.error_of(co::within(20ms, store.get("never"))), deadline_exceeded, "'never' had not been set");
}

TEST_CASE("a key may go with its task, and all go with the holder") {
  PeerCluster peers(3);
  const co::Store store = peers.session(1).store();
  peers.wait(peers.session(2).store().set("alive/2", "", co::KeyLifetime::task));
  peers.wait(peers.session(2).store().set("kept", ""));
  peers.kill(2);
  eventually([&] { return peers.wait(store.list()) == std::vector<std::string>{"kept"}; });

  Pending<std::string> awaited = peers.start(store.get("never"));
  CHECK(peers.still_waits(awaited));
  peers.kill(0);
  check_blames(awaited.error(), co::Code::unavailable, 0, "holds the store");
}

TEST_CASE("a barrier opens for all at once, and names who is missing") {
  PeerCluster peers(3);
  const auto arrive = [&](int rank) { return peers.session(rank).store().barrier("b"); };
  for (int round = 0; round < 2; ++round) {
    auto early = peers.start_on({0, 2}, arrive);
    CHECK(peers.still_waits(early[1]));
    peers.wait(arrive(1));
    for (Pending<>& each : early) each.get();
  }
  peers.wait_on({1, 2}, [&](int rank) { return peers.session(rank).store().barrier("two", workers({1, 2})); });
  check_error(peers.error_of(peers.session(0).store().barrier("two", workers({1, 2}))), co::Code::invalid_argument,
              "leaves this task out");

  Pending<> first = peers.start(arrive(0));
  CHECK(peers.still_waits(first));
  check_error(peers.error_of(co::within(50ms, arrive(1))), co::Code::deadline_exceeded, "waiting for " + task(2));
  peers.kill(2);
  check_blames(first.error(), co::Code::unavailable, 2, "barrier 'b'");
}

TEST_CASE("a barrier that one task gives up opens for both or for neither") {
  const PeerCluster peers(2);
  for (int round = 0; round < 200; ++round) {
    const std::string name = std::to_string(round);
    Pending<> hurried = peers.start(co::within(round * 2us, peers.session(1).store().barrier(name)));
    Pending<> patient = peers.start(peers.session(0).store().barrier(name));
    if (!hurried.result()) peers.wait(peers.session(1).store().barrier(name));
    CHECK(patient.result().has_value());
  }
}

TEST_CASE("a client and its kernels share a store") {
  constexpr co::Procedure<void()> meet{"meet"};
  co::Registry ops;
  ops.add(meet, [](co::Call& call) {
    const co::Store store = call.store();
    return co::finally(store.barrier("met"), store.set("here/" + call.device(), "", co::KeyLifetime::task));
  });
  const Cluster cluster(2, {}, {.ops = ops});
  cluster.wait(co::all(cluster.worker(0).call(meet), cluster.worker(1).call(meet)));
  CHECK(cluster.wait(cluster.ctx.store().list("here")).size() == 2);
  cluster.wait(cluster.ctx.remove(task(0)));
  CHECK(cluster.wait(cluster.ctx.store().list("here")) == std::vector{"here/" + cluster.worker(1).name().str()});
}
