// A server's place in its cluster: ranks, registration and step sequences.

#include <algorithm>

#include "rendezvous/step_ids.hpp"
#include "session/peer_cluster.hpp"

namespace {

constexpr co::StepId id_limit = co::StepId{1} << 57U;

struct Sequences : PeerCluster {
  using PeerCluster::PeerCluster;

  co::StepSequence steps(int index, std::uint64_t key = 7) const { return session(index).step_sequence(key); }
  /// The id that all of `indices` then have.
  co::StepId refresh(const std::vector<int>& indices) const {
    wait_on(indices, [&](int index) { return steps(index).refresh(); });
    const co::StepId id = steps(indices[0]).next();
    for (const int index : indices) CHECK(steps(index).next() == id);
    return id;
  }
};

/// Tasks that know only their rank and where task 0 listens.
struct Meeting : PeerCluster {
  explicit Meeting(int size) : PeerCluster(workers(ranks_below(size))) {}

  co::ServerOptions place(int rank) const {
    return {.task = task(rank), .meet_at = ports[0].address(), .cluster_size = static_cast<int>(names.size())};
  }
  void meet(const std::vector<int>& ranks) {
    const auto started = wait_on(ranks, [&](int rank) { return co::Server::start(place(rank)); });
    for (std::size_t i = 0; i < ranks.size(); ++i) servers[ranks[i]] = started[i];
  }
};

co::Async<co::Group> group_of_one(co::ServerOptions options, co::Server* server) {
  *server = co_await co::Server::start(std::move(options));
  co_return co_await server->session().group("all");
}

}  // namespace

TEST_CASE("a session ranks the cluster's tasks by job and index", "[collective][links]") {
  PeerCluster c({task(10), "/job:ps/replica:0/task:3", task(2)});
  c.launch({0});
  const co::Session session = c.session(0);
  CHECK(session.rank() == 2);
  CHECK(session.size() == 3);
  CHECK(session.tasks() == std::vector{c.names[1], c.names[2], c.names[0]});
  CHECK(session.tasks("worker") == workers({2, 10}));
  CHECK(session.task(1) == c.names[2]);
  CHECK(session.rank_of("/job:ps") == 0);
  CHECK(session.rank_of("/task:10/cpu:0") == 2);
  CHECK(session.cluster() == c.spec);
  check_error(error_of([&] { session.task(3); }), co::Code::out_of_range, "3");
  check_error(error_of([&] { session.task(-1); }), co::Code::out_of_range, "-1");
  check_error(error_of([&] { session.rank_of("/task:1"); }), co::Code::not_found, "/task:1");
  check_error(error_of([&] { session.rank_of("/job:worker"); }), co::Code::invalid_argument, task(2), task(10));
}

TEST_CASE("there is no silent session of one task, and empty objects say so", "[errors]") {
  Cluster c;
  check_error(error_of([&] { c.add_server().session(); }), co::Code::failed_precondition, "cluster");
  check_error(error_of([] { co::Session().rank(); }), co::Code::failed_precondition, "empty");
  check_error(error_of([] { co::StepSequence().next(); }), co::Code::failed_precondition, "empty");
  check_error(error_of([&] { c.wait(co::Group().barrier()); }), co::Code::failed_precondition, "empty");
}

TEST_CASE("a place that is not in the cluster is refused by its field", "[errors]") {
  const PeerCluster c(workers({0, 1}));
  const std::string meet_at = c.ports[0].address();
  const auto refuse = [&](const co::ServerOptions& options, const char* part) {
    check_error(c.error_of(co::Server::start(options)), co::Code::invalid_argument, part);
  };
  refuse({.cluster = c.spec}, "task");
  refuse({.cluster = c.spec, .task = task(2)}, "task:2");
  refuse({.cluster = c.spec, .task = "/job:wroker/task:0"}, "wroker");
  refuse({.cluster = c.spec, .task = task(0), .leader = "/job:chief"}, "leader");
  refuse({.cluster = c.spec, .task = task(0), .meet_at = meet_at, .cluster_size = 2}, "meet_at");
  refuse({.task = task(0), .meet_at = meet_at}, "cluster_size");
  refuse({.task = task(0), .cluster_size = 2}, "meet_at");
  refuse({.task = task(2), .meet_at = meet_at, .cluster_size = 2}, "task:2");
  refuse({.task = task(0), .meet_at = "127.0.0.1:0", .cluster_size = 2}, "meet_at");
}

TEST_CASE("a second process that claims a task is refused, and disturbs nobody", "[errors]") {
  Meeting c(3);
  SECTION("when tasks register") {
    c.meet(c.all());
    c.found();
    check_error(c.error_of(co::Server::start(c.place(1))), co::Code::already_exists, task(1));
    check_error(c.error_of(co::Server::start(c.place(0))), co::Code::already_exists, port_of(c.ports[0].address()));
  }
  SECTION("when they are given the cluster") {
    c.launch(c.all());
    c.found();
    co::ServerOptions twin = c.options_of(1);
    check_error(c.error_of(co::Server::start(twin)), co::Code::already_exists, port_of(c.ports[1].address()));
    twin.listen = "127.0.0.1:0";
    const co::Server elsewhere = c.wait(co::Server::start(twin));
    check_error(c.error_of(elsewhere.session().group("all")), co::Code::already_exists, task(1));
  }
  c.check_sums(c.all());
}

TEST_CASE("tasks register in any order, and all learn every address", "[registration]") {
  std::vector<int> order{0, 1, 2};
  do {
    Meeting c(3);
    std::vector<Pending<co::Server>> starts;
    for (const int rank : order) {
      if (!starts.empty()) CHECK(c.still_waits(starts.front()));
      starts.push_back(c.start(co::Server::start(c.place(rank))));
    }
    for (const int i : c.all()) c.servers[order[i]] = starts[i].get();
    for (const int rank : c.all()) {
      CHECK(c.session(rank).rank() == rank);
      CHECK(c.session(rank).size() == 3);
      for (const int other : c.all()) {
        CHECK(c.session(rank).cluster().address("worker", other) == c.servers[other].address());
      }
    }
    c.found();
    c.check_sums(c.all());
  } while (std::ranges::next_permutation(order).found);
}

TEST_CASE("a rank that never registers is named on every task", "[registration]") {
  const Meeting c(3);
  const int missing = GENERATE(0, 2);
  const auto start = [&](int rank) {
    co::ServerOptions options = c.place(rank);
    if (rank == 0 || missing == 0) options.connect_timeout = 1s;
    return co::Server::start(options);
  };
  for (Pending<co::Server>& started : c.start_on(without({2, 1, 0}, missing), start)) {
    check_error(started.error(), co::Code::unavailable, task(missing));
  }
}

TEST_CASE("a task with another cluster_size is refused, and the right one still registers", "[registration]") {
  Meeting c(2);
  Pending<co::Server> first = c.start(co::Server::start(c.place(0)));
  co::ServerOptions wrong = c.place(GENERATE(1, 2));
  wrong.cluster_size = 3;
  check_error(c.error_of(co::Server::start(wrong)), co::Code::invalid_argument, "cluster_size", "2", "3");
  c.meet({1});
  c.servers[0] = first.get();
  CHECK(c.session(0).cluster().address("worker", 1) == c.servers[1].address());
  c.found();
  c.check_sums(c.all());
}

TEST_CASE("a registration that is cancelled frees its port", "[registration][close]") {
  Meeting c(2);
  Pending<co::Server> alone = c.start(co::Server::start(c.place(0)));
  eventually([&] { return Socket::dial(c.ports[0].address()).write("?"); });
  alone.cancel();
  check_error(alone.error(), co::Code::cancelled);
  c.meet(c.all());
  c.found();
}

TEST_CASE("a task that registered can restart and rejoin, task 0 too", "[registration][regroup]") {
  Meeting c(3);
  const int restarted = GENERATE(0, 2);
  c.meet(c.all());
  c.found();
  c.kill(restarted);
  c.meet({restarted});
  for (const int rank : c.all()) {
    CHECK(c.session(restarted).cluster().address("worker", rank) == c.servers[rank].address());
  }
  c.groups = c.wait_on(c.all(), [&](int rank) { return c.session(rank).regroup("all", {.min_size = 3}); });
  for (const co::Group& group : c.groups) CHECK(group.generation() == 1);
  c.check_sums(c.all());
}

TEST_CASE("a session whose loop has ended points to Runtime", "[loop]") {
  const PeerCluster c(workers({0}));
  co::Server server;
  const co::Group group = co::sync_wait(group_of_one(c.options_of(0), &server));
  const co::Session session = server.session();
  const auto refuse = [&](auto use) {
    check_error(c.error_of(std::move(use)), co::Code::failed_precondition, "Runtime");
  };
  refuse(session.group("other"));
  refuse(session.regroup("all"));
  refuse(session.step_sequence(7).refresh());
  refuse(session.step_sequence(7).catch_up());
  refuse(session.rendezvous().send(task(0), "x", number(1)));
  refuse(session.rendezvous(5).recv(task(0), "x"));
  refuse(group.all_reduce(number(1)));
  refuse(group.barrier());
}

TEST_CASE("the leader is the configured task, else the chief, else the first", "[step_ids]") {
  const co::DeviceName actor = "/job:actor/replica:0/task:4";
  const co::DeviceName chief = "/job:chief/replica:0/task:0";
  const auto check_leader = [](Sequences&& c, int leader) {
    c.launch(c.all());
    for (const int index : c.all()) CHECK(c.session(index).leader() == c.names[leader]);
    // It is that task's id which the others catch up with.
    c.steps(leader).retire(c.refresh(c.all()));
    for (const int index : c.all()) {
      c.wait(c.steps(index).catch_up());
      CHECK(c.steps(index).next() == c.steps(leader).next());
    }
  };
  check_leader(Sequences({actor, chief, task(0)}, {.leader = "/job:worker"}), 2);
  check_leader(Sequences({actor, chief, task(0)}), 1);
  check_leader(Sequences(workers({10, 2, 3})), 1);
}

TEST_CASE("next needs a refresh, and then gives one id until that is retired", "[step_ids]") {
  const Sequences c(GENERATE(1, 2));
  check_error(error_of([&] { c.steps(0).next(); }), co::Code::failed_precondition, "refresh");
  const co::StepId id = c.refresh(c.all());
  check_error(error_of([&] { c.steps(0, 8).next(); }), co::Code::failed_precondition, "refresh");
  for (co::StepId ahead = 0; ahead < 3; ++ahead) {
    for (const int index : c.all()) {
      CHECK(c.steps(index).next() == (id + ahead) % id_limit);
      CHECK(c.steps(index).next() == (id + ahead) % id_limit);
      c.steps(index).retire((id + ahead) % id_limit);
    }
  }
}

TEST_CASE("one request draws a random id below 2^57 for each of its keys", "[step_ids]") {
  const Sequences c(2);
  std::vector<std::uint64_t> keys(200);
  std::iota(keys.begin(), keys.end(), ~std::uint64_t{0} - 100);
  c.wait_on(c.all(), [&](int index) {
    std::ranges::reverse(keys);
    return c.session(index).refresh(keys);
  });
  std::set<co::StepId> ids;
  for (const std::uint64_t key : keys) {
    ids.insert(c.steps(0, key).next());
    CHECK(c.steps(1, key).next() == c.steps(0, key).next());
    c.steps(0, key).retire(c.steps(0, key).next());
  }
  CHECK(ids.size() == keys.size());
  CHECK(*ids.rbegin() < id_limit);
  CHECK(*ids.rbegin() >= id_limit / 2);

  c.wait(c.session(1).catch_up(keys));
  for (const std::uint64_t key : keys) CHECK(c.steps(1, key).next() == c.steps(0, key).next());
  check_error(error_of([&] { c.session(0).rendezvous(id_limit); }), co::Code::invalid_argument, "2^57");
}

TEST_CASE("refresh waits for every task, in any order, and draws afresh", "[step_ids]") {
  const Sequences c(3);
  std::set<co::StepId> ids;
  std::vector<int> order{0, 1, 2};
  do {
    auto early = c.start_on({order[0], order[1]}, [&](int index) { return c.steps(index).refresh(); });
    CHECK(c.still_waits(early[0]));
    CHECK_FALSE(early[1].done());
    c.wait(c.steps(order[2]).refresh());
    for (Pending<>& refreshed : early) refreshed.get();
    CHECK(ids.insert(c.steps(0).next()).second);
    for (const int index : c.all()) CHECK(c.steps(index).next() == c.steps(0).next());
  } while (std::ranges::next_permutation(order).found);
}

TEST_CASE("refresh waits for a task that has yet to start, and not for a lost one", "[step_ids]") {
  Sequences c(workers({0, 1, 2}), {}, {2});
  const auto refresh = [&](int index) { return c.steps(index).refresh(); };
  c.launch({1});
  Pending<> before_the_leader = c.start(refresh(1));
  CHECK(c.still_waits(before_the_leader));
  c.launch({0});
  Pending<> leader = c.start(refresh(0));
  CHECK(c.still_waits(leader));
  c.launch({2});
  c.wait(refresh(2));
  before_the_leader.get();
  leader.get();
  const co::StepId first = c.steps(2).next();

  auto waiting = c.start_on({0, 1}, refresh);
  c.kill(2);
  for (Pending<>& refreshed : waiting) refreshed.get();
  CHECK(c.steps(0).next() != first);
  CHECK(c.steps(0).next() == c.steps(1).next());
  const co::StepId latest = c.refresh({1, 0});

  c.launch({2});
  c.wait(c.steps(2).catch_up());
  CHECK(c.steps(2).next() == latest);
  CHECK(c.refresh(c.all()) != latest);
}

TEST_CASE("catch_up copies the leader's id without advancing it", "[step_ids]") {
  const Sequences c(3);
  check_blames(c.error_of(c.steps(1).catch_up()), co::Code::failed_precondition, 0);
  const co::StepId id = c.refresh(c.all());
  c.steps(0).retire(id);
  for (int times = 0; times < 2; ++times) {
    c.wait(c.steps(1).catch_up());
    CHECK(c.steps(1).next() == (id + 1) % id_limit);
    CHECK(c.steps(0).next() == (id + 1) % id_limit);
    CHECK(c.steps(2).next() == id);
  }
}

TEST_CASE("a task that does not lead refuses to give ids", "[step_ids]") {
  Sequences c(workers({0, 1, 2}));
  c.launch({0, 1});
  c.options.leader = task(1);
  c.launch({2});
  check_blames(c.error_of(c.steps(2).refresh()), co::Code::failed_precondition, 1, "lead");
  check_blames(c.error_of(c.steps(2).catch_up()), co::Code::failed_precondition, 1, "lead");
}

TEST_CASE("a refresh that fails keeps the id and names the leader", "[step_ids]") {
  Sequences c(3, {}, GENERATE(std::set<int>(), std::set{0}));
  const co::StepId id = c.refresh(c.all());
  check_blames(c.error_of(co::within(20ms, c.steps(1).refresh())), co::Code::deadline_exceeded, 0);
  check_blames(c.error_of(co::within(20ms, c.steps(0).refresh())), co::Code::deadline_exceeded, 0, task(2));
  CHECK(c.steps(0).next() == id);

  Pending<> waiting = c.start(c.steps(2).refresh());
  c.kill(0);
  check_blames(waiting.error(), co::Code::unavailable, 0);
  check_blames(c.error_of(c.steps(1).refresh()), co::Code::unavailable, 0);
  check_blames(c.error_of(c.steps(1).catch_up()), co::Code::unavailable, 0);
  CHECK(c.steps(1).next() == id);
  CHECK(c.steps(2).next() == id);

  c.launch({0});
  CHECK(c.refresh({2, 1, 0}) != id);
}

TEST_CASE("a refresh that was given up does not count as asking", "[step_ids]") {
  const Sequences c(2);
  c.refresh(c.all());
  check_error(c.error_of(co::within(20ms, c.steps(1).refresh())), co::Code::deadline_exceeded);
  c.wait(c.steps(1).catch_up());  // so the leader has heard all that came before
  Pending<> leader = c.start(c.steps(0).refresh());
  CHECK(c.still_waits(leader));
  c.wait(c.steps(1).refresh());
  leader.get();
  CHECK(c.steps(0).next() == c.steps(1).next());
}

TEST_CASE("retiring ends the step on this task alone", "[step_ids]") {
  const Sequences c(2);
  const co::StepId id = c.refresh(c.all());
  auto receives = c.start_on(c.all(), [&](int index) { return c.session(index).rendezvous(id).recv(task(1), "x"); });
  c.await_stats(0, [](const co::Stats& stats) { return stats.channels == 1; });
  c.steps(0).retire(id);
  check_error(receives[0].error(), co::Code::aborted, std::to_string(id));
  CHECK(c.steps(1).next() == id);
  c.wait(c.session(1).rendezvous(id).send(task(1), "x", number(4)));
  CHECK(receives[1].get() == number(4));
}

TEST_CASE("retiring another id invalidates the sequence until a refresh", "[step_ids]") {
  const Sequences c(2);
  const co::StepId id = c.refresh(c.all());
  c.steps(1).retire(id + GENERATE(co::StepId{1}, id_limit));
  check_error(error_of([&] { c.steps(1).next(); }), co::Code::failed_precondition, "refresh");
  c.steps(1).retire(id);
  check_error(error_of([&] { c.steps(1).next(); }), co::Code::failed_precondition, "refresh");
  CHECK(c.steps(0).next() == id);
  CHECK(c.refresh(c.all()) != id);
}

// No program can make the leader draw the last id.
TEST_CASE("ids wrap at 2^57, and both ends name ordinary steps", "[step_ids]") {
  co::detail::StepIds ids;
  ids.set(7, id_limit - 1);
  ids.retire(7, id_limit - 1);
  CHECK(ids.get(7) == 0);

  const PeerCluster c(1);
  c.wait(c.rendezvous(0).send(task(0), "x", number(1)));
  for (const co::StepId step : {id_limit - 1, co::StepId{0}}) {
    c.wait(c.session(0).rendezvous(step).send(task(0), "x", number(2)));
    CHECK(c.wait(c.session(0).rendezvous(step).recv(task(0), "x")) == number(2));
    c.session(0).end_step(step);
  }
  CHECK(c.wait(c.rendezvous(0).recv(task(0), "x")) == number(1));
}
