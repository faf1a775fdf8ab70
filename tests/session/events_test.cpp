// A peer session's membership events and traces, and how its groups and tensors end.

#include <set>
#include <sstream>

#include "session/peer_cluster.hpp"

TEST_CASE("peers hear of a loss, a restart and a joiner as events", "[events]") {
  PeerCluster c(3, {}, {2});
  const co::Session session = c.session(0);
  Pending<co::Event> first = c.start(session.next_event());
  c.await_stats(0, [](const co::Stats& stats) { return stats.links == 2; });
  CHECK(c.still_waits(first));

  c.kill(2);
  const co::Event lost = first.get();
  CHECK(lost.kind == co::Event::lost);
  CHECK(lost.task == task(2));
  check_blames(lost.cause.value(), co::Code::unavailable, 2);

  c.launch({2});
  c.wait(c.rendezvous(2).send(task(0), "hello", number(1)));
  const co::Event back = c.wait(session.next_event());
  CHECK(back.kind == co::Event::replaced);
  CHECK(back.task == task(2));

  c.names.emplace_back(task(3));
  c.servers.emplace_back();
  c.move(3);
  c.launch({3});
  c.wait(c.rendezvous(3).send(task(0), "hello", number(1)));
  const co::Event added = c.wait(session.next_event());
  CHECK(added.kind == co::Event::added);
  CHECK(added.task == task(3));

  check_error(c.error_of(co::within(10ms, session.next_event())), co::Code::deadline_exceeded);
  Pending<co::Event> last = c.start(session.next_event());
  c.wait(c.servers[0].stop());
  check_error(last.error(), co::Code::aborted, "stopped");
}

TEST_CASE("one peer traces the collectives and transfers of all", "[tracing]") {
  using Kind = co::Timeline::Event::Kind;
  PeerCluster c(3);
  const co::Session session = c.session(1);
  check_error(c.error_of(session.collect_trace()), co::Code::failed_precondition, "start_tracing");
  c.found();
  c.wait_on(c.all(), [&](int index) { return c.groups[index].barrier(); });
  c.wait(session.start_tracing());

  c.wait_on(c.all(), [&](int index) { return c.groups[index].all_reduce(ramp(400, index)); });
  c.wait_on(c.all(), [&](int index) { return c.groups[index].in_step(7).all_gather(number(index)); });
  c.wait(c.session(2).rendezvous(7).send(task(0), "halo", ramp(64)));
  c.wait(c.session(0).rendezvous(7).recv(task(2), "halo"));
  c.wait(session.stop_tracing());
  c.wait_on(c.all(), [&](int index) { return c.groups[index].barrier(); });

  using Row = std::tuple<Kind, std::string, std::string, std::string, std::uint64_t, co::StepId>;
  const auto rows_of = [](const co::Timeline& timeline) {
    std::multiset<Row> rows;
    for (const co::Timeline::Event& event : timeline.events) {
      CHECK(event.duration > co::Duration::zero());
      rows.emplace(event.kind, event.name, timeline.places[event.source].str(), timeline.places[event.place].str(),
                   event.bytes, event.step);
    }
    return rows;
  };
  std::multiset<Row> in_step{{Kind::transfer, "halo", task(2), task(0), 64, 7}};
  std::multiset<Row> outside;
  for (const int index : c.all()) {
    in_step.emplace(Kind::collective, "all_gather", task(index), task(index), 12, 7);
    outside.emplace(Kind::collective, "all_reduce", task(index), task(index), 400, 0);
  }
  CHECK((rows_of(c.wait(session.collect_trace(7))) == in_step));
  const co::Timeline rest = c.wait(session.collect_trace());
  CHECK((rows_of(rest) == outside));
  CHECK(rest.missing.empty());
  std::ostringstream json;
  rest.write_json(json);
  CHECK(json.str().find(R"("cat":"collective","name":"all_reduce")") != std::string::npos);

  c.kill(2);
  CHECK(c.wait(session.collect_trace()).missing == workers({2}));
}

TEST_CASE("a group that was founded just as a member gave up works after a retry, and fails without one", "[groups]") {
  PeerCluster c(workers({0, 1}));
  c.launch({0});
  Proxy proxy(c.servers[0].address());
  c.spec.set("worker", 0, proxy.address());
  c.launch({1});
  Pending<co::Group> follower = c.start(c.session(1).group("all"));
  c.await_stats(0, [](const co::Stats& stats) { return stats.links == 1; });
  c.await_stats(1, [](const co::Stats& stats) { return stats.links == 1; });
  c.wait(c.rendezvous(1).send(task(0), "behind the call", number(1)));
  c.wait(c.rendezvous(0).recv(task(1), "behind the call"));
  CHECK(c.still_waits(follower));

  proxy.set(Proxy::Pace::stalled);
  follower.cancel();
  check_error(follower.error(), co::Code::cancelled);
  Pending<> barrier = c.start(c.wait(c.session(0).group("all")).barrier());
  proxy.set(Proxy::Pace::fast);
  SECTION("a retry") {
    c.wait(c.wait(c.session(1).group("all")).barrier());
    barrier.get();
  }
  SECTION("none") { check_blames(barrier.error(), co::Code::unavailable, 1, "another part"); }
}

TEST_CASE("closing a group fails only what has yet to end, and frees its name", "[groups]") {
  PeerCluster c(3);
  c.found();
  const std::vector<co::Group> first = c.groups;
  std::vector<Pending<co::Tensor>> sums = c.start_sum(c.all(), 600 * kib);
  sums[1].get();
  Pending<> unfinished = c.start(first[1].barrier());
  c.wait(first[1].close());
  for (const int index : {0, 2}) CHECK(sums[index].get() == sum_of_ramps(600 * kib, c.all()));
  check_error(unfinished.error(), co::Code::aborted, "closed group 'all'");
  check_error(c.error_of(first[1].barrier()), co::Code::aborted, "closed group 'all'");
  for (const int index : {0, 2}) {
    c.start(first[index].barrier()).result();  // it may match the barrier that task 1 had begun
    check_blames(c.error_of(first[index].barrier()), co::Code::unavailable, 1, "closed group 'all'");
  }

  // Task 1 asks the others while they still have the old group.
  Pending<co::Group> early = c.start(c.session(1).group("all"));
  CHECK(c.still_waits(early));
  for (const int index : {0, 2}) c.wait(first[index].close());
  c.found({0, 2});
  c.groups[1] = early.get();
  for (const co::Group& old : first) c.wait(old.close());
  c.check_sums(c.all());
}

TEST_CASE("a tensor's release callback may start a collective on a group that is failing", "[groups]") {
  PeerCluster c(2);
  c.found();
  const std::vector<float> values(1U << 18U);
  std::atomic<int> released = 0;
  const auto start_barrier = [&released, group = c.groups[0]] {
    const co::Async<> unawaited = group.barrier();
    ++released;
  };
  Pending<co::Tensor> sum = c.start(c.groups[0].all_reduce(co::Tensor::wrap<float>({1 << 18}, values, start_barrier)));
  CHECK(c.still_waits(sum));
  c.wait(c.servers[1].stop());
  check_error(sum.error(), co::Code::unavailable, task(1));
  eventually([&] { return released == 1; });
}

TEST_CASE("a closed group's name can go to other members", "[groups]") {
  PeerCluster c(3);
  const auto pair = c.wait_on({0, 1}, [&](int index) { return c.session(index).group("all", workers({0, 1})); });
  Pending<co::Group> newcomer = c.start(c.session(2).group("all"));
  CHECK(c.still_waits(newcomer));
  for (const co::Group& group : pair) c.wait(group.close());
  c.found({0, 1});
  c.groups[2] = newcomer.get();
  c.check_sums(c.all());
}

TEST_CASE("more groups than a session has room for can be made, if they are closed", "[groups]") {
  const PeerCluster c(1);
  const auto make_and_close = [](co::Session session, int first) -> co::Async<> {
    for (int number = first; number < first + 1000; ++number) {
      const co::Group group = co_await session.group(std::to_string(number));
      co_await group.close();
    }
  };
  for (int first = 0; first < 66'000; first += 1000) c.wait(make_and_close(c.session(0), first));
  CHECK(holds_nothing(c.stats(0)));
}

TEST_CASE("ranks that drive their loops still make progress while they compute", "[drive][threads]") {
  PeerCluster c(2, {.transport = EACH_TRANSPORT}, {0, 1});
  c.found();
  const auto run_rank = [&](int rank) {
    co::Runtime& runtime = c.loops.at(rank);
    int wrong = 0;
    for (int round = 0; round < 200; ++round) {
      const std::size_t bytes = round % 20 == 0 ? 600 * kib : 12;
      if (runtime.drive(c.groups[rank].all_reduce(ramp(bytes, rank))) != sum_of_ramps(bytes, c.all())) ++wrong;
    }
    return wrong;
  };
  std::future<int> other = std::async(std::launch::async, run_rank, 1);
  CHECK(run_rank(0) == 0);
  CHECK(other.get() == 0);

  // Rank 0 starts a collective right after a drive, and then makes no call until rank 1 has the result.
  co::Async<co::Tensor> under_way = c.groups[0].all_reduce(ramp(900 * kib, 0));
  CHECK(c.loops.at(1).drive(c.groups[1].all_reduce(ramp(900 * kib, 1))) == sum_of_ramps(900 * kib, c.all()));
  const co::Tensor late = c.loops.at(0).drive(std::move(under_way));
  CHECK(late == sum_of_ramps(900 * kib, c.all()));
}

TEST_CASE("a server refuses limits with which no send could end", "[limits]") {
  const Cluster c;
  for (const co::Limits& limits : {co::Limits{.channel_bytes = 0}, co::Limits{.peer_channels = 0}})
    check_error(c.error_of(co::Server::start({.limits = limits})), co::Code::invalid_argument, "must be positive");
  CHECK(c.wait(co::Server::start({.limits = {.throttle_ops = 0, .peer_bytes = 0}})));
}

TEST_CASE("a release callback may use the channels that drop its tensor", "[channels]") {
  const PeerCluster c(1, {.limits = {.channel_bytes = 1, .peer_bytes = GENERATE(std::size_t{0}, std::size_t{4096})}});
  const co::Session session = c.session(0);
  const std::array<int, 2> values{1, 2};
  const auto wrapped = [&] {
    return co::Tensor::wrap({2}, std::span<const int>(values),
                            [session] { session.rendezvous().try_send(task(0), "released", number(1)); });
  };
  const co::Rendezvous step = session.rendezvous(5);
  const bool waits_for_room = GENERATE(false, true);
  c.wait(step.send(task(0), "x", waits_for_room ? number(0) : wrapped()));
  std::optional<Pending<>> waiting;
  if (waits_for_room) CHECK(c.still_waits(waiting.emplace(c.start(step.send(task(0), "x", wrapped())))));

  SECTION("the step ends") { session.end_step(5); }
  SECTION("it is aborted") { step.abort(co::Error(co::Code::aborted, "enough")); }
  CHECK(c.wait(session.rendezvous().recv(task(0), "released")) == number(1));
}
