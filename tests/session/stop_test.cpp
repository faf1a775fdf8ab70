// What was accepted is delivered or named, and no rank waits without a word.

#include "session/peer_cluster.hpp"

namespace {

/// More than a ring or a socket holds.
constexpr std::size_t bulk_bytes = 12 * kib * kib;

void link_up(const PeerCluster& c) {
  c.wait(c.rendezvous(0).send(task(1), "link", number(1)));
  c.wait(c.rendezvous(1).recv(task(0), "link"));
}

co::Async<> make_call(co::Session session, std::string last) {
  if (last == "refresh") co_return co_await session.step_sequence(1).refresh();
  const co::Group all = co_await session.group("all");
  if (last == "barrier") co_await all.barrier();  // while the group's links are still being made
}

/// After `call` it holds its loop's thread, as if it were in a call of MPI's. Gives whether the others then return.
co::Async<bool> call_and_block(co::Async<> call, const std::vector<Pending<>>* others) {
  co_await std::move(call);
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!std::ranges::all_of(*others, &Pending<>::done)) {
    if (std::chrono::steady_clock::now() > deadline) co_return false;
    std::this_thread::sleep_for(1ms);
  }
  co_return true;
}

}  // namespace

TEST_CASE("stop waits for a receiver that is busy or late", "[close][channel]") {
  PeerCluster c(2, {.transport = EACH_TRANSPORT, .limits = {.peer_bytes = 16 * kib * kib}}, {1});
  link_up(c);
  const std::size_t bytes = GENERATE(1U, 2U) * bulk_bytes;
  std::optional<Freeze> busy;
  if (bytes == bulk_bytes) busy.emplace(c.loops.at(1));
  c.wait(c.rendezvous(0).send(task(1), "x", ramp(bytes)));
  Pending<> stop = c.start(c.servers[0].stop());
  c.wait(co::sleep(1700ms));
  CHECK_FALSE(stop.done());
  busy.reset();
  CHECK(c.wait(c.rendezvous(1).recv(task(0), "x")) == ramp(bytes));
  stop.get();
}

TEST_CASE("a last value is kept although it arrives with its group's view and its sender's goodbye",
          "[close][channel]") {
  PeerCluster c(2, {.transport = EACH_TRANSPORT}, {0, 1});
  const bool again = GENERATE(false, true);
  if (again) c.found();
  link_up(c);
  const auto form = [&](int rank) { return again ? c.session(rank).regroup("all") : c.session(rank).group("all"); };
  Pending<co::Group> forming = c.start(form(1));
  CHECK(c.still_waits(forming));
  {
    const Freeze busy = c.freeze(1);
    c.wait(form(0));
    c.wait(c.rendezvous(0).send(task(1), "x", number(7)));
    c.wait(c.servers[0].stop());
  }
  const co::Group all = forming.get();
  check_blames(c.error_of(all.barrier()), co::Code::unavailable, 0, "has stopped");
  CHECK(c.wait(c.rendezvous(1).recv(task(0), "x")) == number(7));
}

TEST_CASE("past stop_timeout, flush throws and stop logs what is abandoned", "[close][channel]") {
  const Log log;
  PeerCluster c(2, {.log = log.sink(), .transport = EACH_TRANSPORT, .stop_timeout = 200ms}, {1});
  link_up(c);
  c.wait(c.servers[0].flush());
  const Freeze frozen = c.freeze(1);
  c.wait(c.rendezvous(0).send(task(1), "results", ramp(bulk_bytes)));
  check_blames(c.error_of(c.servers[0].flush()), co::Code::deadline_exceeded, 1, "'results'", "stop_timeout");
  c.wait(c.servers[0].stop());
  CHECK(log.count("stop: " + task(1) + ": it has not taken") == 1);
  check_error(c.error_of(c.servers[0].flush()), co::Code::aborted);
}

TEST_CASE("flush names a task that was lost with values unreceived, and only such a one", "[close][channel]") {
  PeerCluster c(3, {}, {1});
  for (const int rank : {1, 2}) c.wait(c.rendezvous(0).send(task(rank), "x", number(1)));
  c.wait(c.rendezvous(2).recv(task(0), "x"));
  c.wait(c.servers[0].flush());
  for (const int rank : {2, 1}) {
    c.kill(rank);
    CHECK(c.wait(c.session(0).next_event()).task == task(rank));
  }
  check_blames(c.error_of(c.servers[0].flush()), co::Code::unavailable, 1, "channel 'x'");
  c.wait(c.servers[0].flush());
}

TEST_CASE("two tasks that stop with values for each other do not wait for each other", "[close][channel]") {
  const Log log;
  PeerCluster c(2, {.log = log.sink(), .limits = {.peer_bytes = kib}, .stop_timeout = 1h});
  for (const int rank : c.all()) c.wait(c.rendezvous(rank).send(task(1 - rank), "unwanted", ramp(8 * kib)));
  c.wait_on(c.all(), [&](int rank) { return c.servers[rank].stop(); });
  CHECK(log.count("values on channel 'unwanted' were never received") == 2);
}

TEST_CASE("a task that is stopping names the values that it drops meanwhile", "[close][channel]") {
  const Log log;
  PeerCluster c(2, {.log = log.sink(), .limits = {.peer_bytes = kib}, .stop_timeout = 1h});
  c.wait(c.rendezvous(0).send(task(1), "awaited", ramp(8 * kib)));
  Pending<co::Tensor> never = c.start(c.rendezvous(0).recv(task(1), "never"));
  CHECK(c.still_waits(never));
  Pending<> stop = c.start(c.servers[0].stop());
  check_error(never.error(), co::Code::aborted);
  c.wait(c.rendezvous(1).send(task(0), "late", number(1)));
  c.wait(c.rendezvous(1).recv(task(0), "awaited"));
  stop.get();
  CHECK(log.count("values on channel 'late' were never received") == 1);
}

TEST_CASE("a task learns the peer_timeout of one whose message overtakes its greeting", "[loss]") {
  PeerCluster c(workers({0, 1}));
  c.launch({0});
  co::ServerOptions strict = c.options_of(1);
  strict.peer_timeout = 100ms;
  c.launch(1, strict);
  // Both dial, and task 0's connection wins. Task 1 writes the value that was waiting, and then its answer.
  auto sends =
      c.start_on(c.all(), [&](int rank) { return c.rendezvous(rank).send(task(1 - rank), "x", number(rank)); });
  for (const int rank : c.all()) CHECK(c.wait(c.rendezvous(1 - rank).recv(task(rank), "x")) == number(rank));
  c.wait(co::sleep(400ms));
  link_up(c);
}

TEST_CASE("tasks need not have the same peer_timeout", "[loss]") {
  PeerCluster c(workers({0, 1}));
  const int strict = GENERATE(0, 1);
  const co::Duration other = GENERATE(co::Duration(0), co::Duration(3600));
  for (const int rank : c.all()) {
    co::ServerOptions options = c.options_of(rank);
    options.peer_timeout = rank == strict ? co::Duration(0.1) : other;
    c.launch(rank, options);
  }
  c.found();
  c.wait(co::sleep(400ms));
  c.check_sums(c.all());
}

TEST_CASE("a long wait is logged, with whom it waits for", "[waits]") {
  const Log log;
  PeerCluster c(3, {.log = log.sink(), .long_wait = 50ms});
  c.found();
  auto sums = c.start_sum({0, 1}, 4);
  log.await("waiting for " + task(2));
  log.await("all_reduce, number 1 of group 'all'");
}

TEST_CASE("a receive can end when its group breaks", "[loss][channel]") {
  PeerCluster c(3, {}, {2});
  c.found();
  c.wait(c.rendezvous(1).send(task(0), "x", number(1)));
  CHECK(c.wait(c.groups[0].unless_broken(c.rendezvous(0).recv(task(1), "x"))) == number(1));
  Pending<co::Tensor> waiting = c.start(c.groups[0].unless_broken(c.rendezvous(0).recv(task(1), "x")));
  CHECK(c.still_waits(waiting));
  c.kill(2);
  check_blames(waiting.error(), co::Code::unavailable, 2);
  check_blames(c.error_of(c.groups[0].unless_broken(co::sleep(1h))), co::Code::unavailable, 2);
}

TEST_CASE("a rank that runs ahead sends only so much to one that is late", "[limits]") {
  PeerCluster c(2, {.transport = EACH_TRANSPORT});
  c.found();
  const std::size_t bytes = GENERATE(as<std::size_t>(), 16, 48 * kib);
  std::vector<Pending<co::Tensor>> ahead;
  ahead.reserve(300);
  for (int call = 0; call < 300; ++call) ahead.push_back(c.start(c.groups[0].all_reduce(ramp(bytes, call))));
  c.await_stats(1, [](const co::Stats& stats) { return stats.pending_ops == 64; });
  CHECK(c.still_waits(ahead[0]));
  CHECK(c.stats(0).pending_ops == 300);
  CHECK(c.stats(1).pending_ops == 64);
  CHECK(c.stats(1).buffered_bytes <= 64 * (bytes + kib));
  ahead[200].cancel();
  check_blames(ahead[200].error(), co::Code::cancelled, 1);

  SECTION("and the calls keep their order") {
    for (int call = 0; call < 300; ++call) {
      REQUIRE(c.wait(c.groups[1].all_reduce(ramp(bytes))) == sum_of_ramps(bytes, {call, 0}));
      if (call != 200) REQUIRE(ahead[call].get() == sum_of_ramps(bytes, {call, 0}));
    }
  }
  SECTION("and a loss fails them all") {
    c.kill(1);
    for (const int call : {0, 64, 299}) check_blames(ahead[call].error(), co::Code::unavailable, 1);
  }
  SECTION("and so does a close") {
    c.wait(c.groups[0].close());
    for (const int call : {0, 64, 299}) check_error(ahead[call].error(), co::Code::aborted);
  }
  c.await_nothing_held({0});
}

TEST_CASE("after one rank has run out of memory, the others and later calls are told to regroup", "[limits]") {
  PeerCluster c(workers({0, 1}));
  c.launch({0});
  co::ServerOptions small = c.options_of(1);
  small.max_memory = 1024 * kib;
  c.launch(1, small);
  c.found();
  auto gathers = c.start_on(c.all(), [&](int rank) { return c.groups[rank].all_gather(ramp(800 * kib)); });
  check_blames(gathers[1].error(), co::Code::resource_exhausted, 1);
  std::ignore = gathers[0].result();
  for (Pending<co::Tensor>& sum : c.start_sum(c.all(), 4))
    check_blames(sum.error(), co::Code::unavailable, 1, "max_memory");
  c.groups = c.wait_on(c.all(), [&](int rank) { return c.session(rank).regroup("all"); });
  c.check_sums(c.all());
}

TEST_CASE("tasks find each other although the cluster has their addresses in the wrong order", "[connect]") {
  constexpr int size = 7;
  const int shift = GENERATE(1, 3);
  PeerCluster c(workers(ranks_below(size)), {.cluster_in_any_order = true});
  for (const int rank : c.all()) {
    co::ServerOptions options = c.options_of(rank);
    const int real = (rank + shift) % size;
    options.cluster.set("worker", rank, c.spec.address("worker", real));
    options.cluster.set("worker", real, c.spec.address("worker", rank));
    c.launch(rank, options);
  }
  for (const int rank : c.all()) c.wait(c.rendezvous(rank).send(task((rank + 2) % size), "x", number(rank)));
  for (const int rank : c.all()) CHECK(c.wait(c.rendezvous((rank + 2) % size).recv(task(rank), "x")) == number(rank));
  c.found();
  c.check_sums(c.all());
}

TEST_CASE("a task is found although the one that has its supposed address is gone", "[connect]") {
  PeerCluster c(workers(ranks_below(4)), {.cluster_in_any_order = true});
  const co::ClusterSpec real = c.spec;
  c.launch({1, 3});
  for (const int rank : {1, 2, 3}) c.spec.set("worker", (rank % 3) + 1, real.address("worker", rank));
  c.launch({0});
  c.wait(c.rendezvous(0).send(task(3), "x", number(1)));
  CHECK(c.wait(c.rendezvous(3).recv(task(0), "x")) == number(1));
}

TEST_CASE("a call that has returned needs its rank's loop no more", "[groups][threads]") {
  constexpr int ranks = 5;
  PeerCluster c(ranks, {.transport = co::Transport::tcp}, {0, 1, 2, 3, 4});
  const std::string last = GENERATE("refresh", "group", "barrier");
  const int busy = GENERATE(0, 1, 2, 3, 4);
  auto others = c.start_on(without(c.all(), busy), [&](int rank) { return make_call(c.session(rank), last); });
  CHECK(c.loops.at(busy).wait(call_and_block(make_call(c.session(busy), last), &others)));
}
