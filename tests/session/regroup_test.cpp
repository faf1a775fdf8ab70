// Losses and regrouping, among servers in this process and with real processes.

#include <cstdio>
#include <cstdlib>
#include <ctime>

#include "session/peer_cluster.hpp"
#include "support/process.hpp"

namespace {

constexpr std::size_t child_bytes = 900 * kib;

struct Regrouping : PeerCluster {
  using PeerCluster::PeerCluster;

  std::vector<Pending<co::Group>> start_regroup(const std::vector<int>& indices, int min_size = 1) const {
    return start_on(indices, [&](int index) { return session(index).regroup("all", {.min_size = min_size}); });
  }
  void take(const std::vector<int>& indices, std::vector<Pending<co::Group>> waits) {
    for (std::size_t i = 0; i < indices.size(); ++i) groups[indices[i]] = waits[i].get();
  }
  void regroup(const std::vector<int>& indices, int min_size = 1) { take(indices, start_regroup(indices, min_size)); }

  void check_views(const std::vector<int>& callers, const std::vector<int>& members, std::uint64_t generation) const {
    for (const int index : callers) {
      CHECK(groups[index].generation() == generation);
      REQUIRE(groups[index].members() == workers(members));
      CHECK(members.at(groups[index].rank()) == index);
    }
  }
  void check_group(const std::vector<int>& members, std::uint64_t generation) const {
    check_views(members, members, generation);
    check_sums(members);
  }

  /// Runs collectives until `joiners_waiting` is as wanted, and checks that the members never differ on it.
  void await_joiners(const std::vector<int>& members, bool wanted) const {
    eventually([&] {
      wait_on(members, [&](int index) { return groups[index].barrier(); });
      const bool waiting = groups[members[0]].joiners_waiting();
      for (const int index : members) REQUIRE(groups[index].joiners_waiting() == waiting);
      return waiting == wanted;
    });
  }

  /// This executable again, as task `index`: it runs `sum_for_ever`.
  Process spawn(int index, int peer_timeout = 0) const {
    return Process({"env", "PEER_CLUSTER=" + spec.str(), "PEER_TASK=" + task(index),
                    "PEER_TIMEOUT=" + std::to_string(peer_timeout),
                    "PEER_TRANSPORT=" + std::string(to_string(options.transport)),
                    "/proc/" + std::to_string(getpid()) + "/exe", "[child]", "--out", "/dev/null"});
  }
  /// One round of `sum_for_ever`, on the tasks in this process.
  void sum_with_children(const std::vector<int>& here, const std::vector<int>& members) const {
    const co::Tensor expected = sum_of_ramps(child_bytes, members);
    for (Pending<co::Tensor>& sum : start_sum(here, child_bytes)) CHECK(sum.get() == expected);
  }
};

void say(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

/// Says each generation that it is in, and each failure.
co::Async<> sum_for_ever(co::ServerOptions options) {
  const co::Server server = co_await co::Server::start(std::move(options));
  const co::Session session = server.session();
  for (co::Group all = co_await session.group("all");;) {
    say("generation " + std::to_string(all.generation()) + " of " + std::to_string(all.size()));
    for (bool going = true; going;) {
      const co::Result<co::Tensor> sum = co_await co::attempt(all.all_reduce(ramp(child_bytes, session.rank())));
      if (!sum) say(std::string(to_string(sum.error().code())) + " " + sum.error().task());
      going = sum && !all.joiners_waiting();
    }
    all = co_await session.regroup("all", {.min_size = 2});
  }
}

}  // namespace

TEST_CASE("the program of a child process", "[.][child]") {
  const auto given = [](const char* name) {
    const char* value = std::getenv(name);
    if (value == nullptr) FAIL(name << " is not set: other tests start this one");
    return std::string(value != nullptr ? value : "");
  };
  co::sync_wait(sum_for_ever({.cluster = co::ClusterSpec::parse(given("PEER_CLUSTER")),
                              .task = given("PEER_TASK"),
                              .transport = co::parse_transport(given("PEER_TRANSPORT")),
                              .peer_timeout = std::chrono::seconds(std::stoi(given("PEER_TIMEOUT")))}));
}

TEST_CASE("every survivor, neighbour or not, hears which member was lost, and then idles", "[loss]") {
  const int lost = GENERATE(0, 5);
  // Among eight, ranks that are three apart exchange nothing in a small collective.
  PeerCluster c(8, {.transport = EACH_TRANSPORT}, {lost});
  const std::size_t bytes = GENERATE(as<std::size_t>(), 12, 100 * kib);
  c.found();
  const std::vector<int> survivors = without(c.all(), lost);
  auto first = c.start_sum(survivors, bytes);
  auto second = c.start_sum(survivors, bytes);
  c.kill(lost);
  for (Pending<co::Tensor>& sum : first) check_blames(sum.error(), co::Code::unavailable, lost, "all_reduce");
  for (Pending<co::Tensor>& sum : second) check_blames(sum.error(), co::Code::unavailable, lost);
  for (const int rank : survivors) check_blames(c.error_of(c.groups[rank].barrier()), co::Code::unavailable, lost);
  c.await_nothing_held(survivors);
  eventually([] {
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(50ms);
    return std::clock() - before < CLOCKS_PER_SEC / 1000;
  });
}

TEST_CASE("a survivor hears of a loss though no other survivor calls anything", "[loss]") {
  PeerCluster c(8, {.transport = EACH_TRANSPORT}, {0});
  c.found();
  c.kill(0);
  for (const int rank : {3, 5, 1}) check_blames(c.error_of(c.groups[rank].barrier()), co::Code::unavailable, 0);
}

TEST_CASE("a loss in the middle of a transfer gives each survivor the right sum or the loss", "[loss]") {
  const co::Transport transport = EACH_TRANSPORT;
  constexpr std::size_t bytes = 2000 * kib;
  const co::Tensor expected = sum_of_ramps(bytes, {0, 1, 2, 3});
  for (const std::size_t sent : {std::size_t{1}, bytes}) {
    Regrouping c(4, {.transport = transport}, {2});
    c.found();
    auto sums = c.start_sum({0, 1, 3}, bytes);
    std::ignore = c.groups[2].all_reduce(ramp(bytes, 2));
    c.await_stats(2, [&](const co::Stats& stats) { return stats.sent_bytes >= sent; });
    c.kill(2);
    for (Pending<co::Tensor>& sum : sums) {
      const co::Result<co::Tensor> result = sum.result();
      if (result) {
        CHECK(*result == expected);
      } else {
        check_blames(result.error(), co::Code::unavailable, 2);
      }
    }
    c.regroup({0, 1, 3});
    c.check_group({0, 1, 3}, 1);
    c.await_nothing_held({0, 1, 3});
  }
}

TEST_CASE("a loss leaves alone a group that the task was not in", "[loss]") {
  PeerCluster c(3, {}, {2});
  c.found();
  const auto pair = c.wait_on({0, 1}, [&](int rank) { return c.session(rank).group("pair", workers({0, 1})); });
  Pending<co::Tensor> begun = c.start(pair[0].all_reduce(number(1)));
  c.kill(2);
  for (const int rank : {0, 1}) check_blames(c.error_of(c.groups[rank].barrier()), co::Code::unavailable, 2);
  CHECK(c.wait(pair[1].all_reduce(number(2))) == number(3));
  CHECK(begun.get() == number(3));
}

TEST_CASE("survivors regroup, down to one, whoever is lost", "[regroup]") {
  Regrouping c(5, {.transport = EACH_TRANSPORT}, {0, 3});
  c.found();
  std::vector<int> members = c.all();
  std::uint64_t generation = 0;
  for (const int lost : GENERATE(std::vector{0, 1, 2, 3}, std::vector{3, 4, 0, 2})) {
    members = without(members, lost);
    const co::Group old = c.groups[members[0]];
    c.kill(lost);
    c.regroup({members.rbegin(), members.rend()});
    c.check_group(members, ++generation);
    check_error(c.error_of(old.barrier()), co::Code::aborted, "regroup");
    CHECK(c.wait(c.session(members[0]).group("all")).generation() == generation);
  }
  c.await_nothing_held(members);
}

TEST_CASE("one member's regroup brings the others, and waits for them", "[regroup]") {
  Regrouping c(5);
  const int first = GENERATE(0, 3);
  c.found();
  const std::vector<int> others = without(c.all(), first);
  auto sums = c.start_sum(others, 12);
  auto early = c.start_regroup({first});
  for (Pending<co::Tensor>& sum : sums) check_blames(sum.error(), co::Code::unavailable, first, "regroup");
  CHECK(c.still_waits(early[0]));
  c.regroup(others);
  c.take({first}, std::move(early));
  c.check_group(c.all(), 1);
}

TEST_CASE("a task that restarts is taken in, at its old address or a new one", "[regroup]") {
  const int restarted = GENERATE(0, 2);
  Regrouping c(4, {.transport = EACH_TRANSPORT}, {restarted});
  c.found();
  const std::vector<int> survivors = without(c.all(), restarted);
  c.kill(restarted);
  if (GENERATE(false, true)) c.move(restarted);

  SECTION("by survivors that wait for it") {
    auto waiting = c.start_regroup(survivors, 4);
    CHECK(c.still_waits(waiting[0]));
    c.launch({restarted});
    c.regroup({restarted});
    c.take(survivors, std::move(waiting));
    c.check_group(c.all(), 1);
  }
  SECTION("by survivors that have gone on without it") {
    c.regroup(survivors);
    c.launch({restarted});
    // As a program does that knows nothing of its past.
    Pending<co::Group> joining = c.start(c.session(restarted).group("all"));
    c.await_joiners(survivors, true);
    c.regroup(survivors);
    c.groups[restarted] = joining.get();
    c.check_group(c.all(), 2);
    for (const co::Group& group : c.groups) CHECK_FALSE(group.joiners_waiting());
  }
  c.wait_on(c.all(), [&](int index) { return c.session(index).step_sequence(7).refresh(); });
}

TEST_CASE("a task that the members have never heard of joins", "[regroup]") {
  const int joiner = GENERATE(0, 4);
  Regrouping c(workers(ranks_below(5)), {.transport = EACH_TRANSPORT});
  const std::vector<int> founders = without(c.all(), joiner);
  c.spec.erase("worker", joiner);
  c.launch(founders);
  c.found(founders);
  c.move(joiner);
  c.launch({joiner});
  auto joining = c.start_regroup({joiner});
  c.await_joiners(founders, true);
  c.regroup(founders);
  c.take({joiner}, std::move(joining));
  c.check_group(c.all(), 1);
  CHECK(c.session(1).size() == 4);
}

TEST_CASE("joiners_waiting changes only at a collective, and at the same one everywhere", "[regroup]") {
  Regrouping c(6);
  const std::vector<int> members = ranks_below(5);
  c.take(members, c.start_on(members, [&](int index) { return c.session(index).group("all", workers(members)); }));
  auto joining = c.start_regroup({5});
  CHECK(c.still_waits(joining[0]));
  for (const int index : members) CHECK_FALSE(c.groups[index].joiners_waiting());
  c.await_joiners(members, true);

  SECTION("the joiner gives up") { joining[0].cancel(); }
  SECTION("the joiner stops") { c.kill(5); }
  CHECK_FALSE(joining[0].result());
  for (const int index : members) CHECK(c.groups[index].joiners_waiting());
  c.await_joiners(members, false);
  c.regroup(members);
  c.check_group(members, 1);
}

TEST_CASE("regroup works when a second task dies meanwhile", "[regroup]") {
  const auto [first, second] = GENERATE(std::pair(0, 1), std::pair(0, 3), std::pair(2, 0), std::pair(1, 3));
  Regrouping c(5, {}, {first, second});
  c.found();
  c.kill(first);
  // Task 4 comes last, so the regroup cannot have ended before the second death.
  const std::vector<int> early = without(without(ranks_below(4), first), second);
  auto waiting = c.start_regroup(early);
  const auto doomed = c.start_regroup(GENERATE(false, true) ? std::vector{second} : std::vector<int>());
  CHECK(c.still_waits(waiting[0]));
  c.kill(second);
  c.regroup({4});
  c.take(early, std::move(waiting));
  c.check_group({early[0], early[1], 4}, 1);
}

TEST_CASE("regroup waits for the largest min_size, and its timeout says for whom", "[regroup]") {
  Regrouping c(3);
  c.found();
  c.kill(2);
  check_error(c.error_of(c.session(0).regroup("all", {.timeout = 50ms})), co::Code::deadline_exceeded, task(1));
  auto demanding = c.start_regroup({1}, 3);
  eventually([&] {
    const co::Error error = c.error_of(c.session(0).regroup("all", {.timeout = 50ms}));
    check_error(error, co::Code::deadline_exceeded);
    return error.message().find("min_size") != std::string::npos;
  });
  c.launch({2});
  c.regroup({0, 2});
  c.take({1}, std::move(demanding));
  c.check_group(c.all(), 1);
}

TEST_CASE("a partition splits a group, unless min_size is a majority", "[regroup]") {
  Regrouping c(workers({0, 1}), {.transport = co::Transport::tcp});
  std::array<Proxy, 2> proxies{Proxy(c.ports[0].address()), Proxy(c.ports[1].address())};
  for (const int index : c.all()) c.spec.set("worker", index, proxies[index].address());
  for (const int index : c.all()) {
    co::ServerOptions own = c.options_of(index);
    own.listen = c.ports[index].address();
    own.advertise = proxies[index].address();
    c.launch(index, own);
  }
  c.found();
  for (Proxy& proxy : proxies) proxy.refuse(true);
  for (Proxy& proxy : proxies) {
    for (std::size_t i = 0; i < proxy.connections(); ++i) proxy.cut(i);
  }
  for (const int index : c.all()) check_blames(c.error_of(c.groups[index].barrier()), co::Code::unavailable, 1 - index);

  SECTION("each side goes on alone") {
    c.regroup(c.all());
    for (const int index : c.all()) c.check_group({index}, 1);
  }
  SECTION("both wait until it heals") {
    auto waiting = c.start_regroup(c.all(), 2);
    for (const Pending<co::Group>& side : waiting) CHECK(c.still_waits(side));
    for (Proxy& proxy : proxies) proxy.refuse(false);
    c.take(c.all(), std::move(waiting));
    c.check_group(c.all(), 1);
  }
}

TEST_CASE("a process that is killed is named by all, and its replacement joins", "[loss][regroup][processes]") {
  Regrouping c(workers(ranks_below(4)), {.transport = EACH_TRANSPORT});
  const int lost = GENERATE(0, 3);
  const int witness = 3 - lost;
  const std::vector<int> here{1, 2};
  const std::vector<int> survivors = without(c.all(), lost);
  Process doomed = c.spawn(lost);
  const Process other = c.spawn(witness);
  c.launch(here);
  c.found(here);
  CHECK(other.read_line() == "generation 0 of 4");
  for (int round = 0; round < 2; ++round) c.sum_with_children(here, c.all());

  doomed.kill();
  for (auto& sum : c.start_sum(here, child_bytes)) check_blames(sum.error(), co::Code::unavailable, lost);
  CHECK(other.read_line() == "unavailable " + task(lost));
  c.regroup(here);
  c.check_views(here, survivors, 1);
  CHECK(other.read_line() == "generation 1 of 3");

  if (lost == 3) c.move(lost);
  const Process replacement = c.spawn(lost);
  eventually([&] {
    c.sum_with_children(here, survivors);
    REQUIRE(c.groups[1].joiners_waiting() == c.groups[2].joiners_waiting());
    return c.groups[1].joiners_waiting();
  });
  c.regroup(here);
  c.check_views(here, c.all(), 2);
  CHECK(other.read_line() == "generation 2 of 4");
  CHECK(replacement.read_line() == "generation 2 of 4");
  c.sum_with_children(here, c.all());
}

TEST_CASE("a process that is stopped is only late, without peer_timeout", "[loss][processes]") {
  Regrouping c(workers({0, 1, 2}), {.transport = EACH_TRANSPORT});
  const Process child = c.spawn(0);
  c.launch({1, 2});
  c.found({1, 2});
  c.sum_with_children({1, 2}, c.all());
  child.freeze();
  auto sums = c.start_sum({1, 2}, child_bytes);
  c.wait(co::sleep(1.2s));  // longer than the session's slowest beat
  CHECK_FALSE(sums[0].done());
  child.signal(SIGCONT);
  for (Pending<co::Tensor>& sum : sums) CHECK(sum.get() == sum_of_ramps(child_bytes, c.all()));
}

TEST_CASE("a process that is stopped past peer_timeout is lost, and rejoins when it wakes",
          "[loss][regroup][processes]") {
  const auto [lost, transport] = GENERATE(std::pair(0, co::Transport::tcp), std::pair(2, co::Transport::automatic));
  Regrouping c(workers({0, 1, 2}), {.transport = transport, .peer_timeout = 2s});
  const std::vector<int> here = without(c.all(), lost);
  const Process child = c.spawn(lost, 2);
  c.launch(here);
  c.found(here);
  CHECK(child.read_line() == "generation 0 of 3");
  c.sum_with_children(here, c.all());

  child.freeze();
  for (auto& sum : c.start_sum(here, child_bytes)) check_blames(sum.error(), co::Code::unavailable, lost);
  c.regroup(here, 2);
  c.check_group(here, 1);

  child.signal(SIGCONT);
  CHECK(child.read_line().starts_with("unavailable"));
  c.await_joiners(here, true);
  c.regroup(here, 2);
  c.check_views(here, c.all(), 2);
  CHECK(child.read_line() == "generation 2 of 3");
  c.sum_with_children(here, c.all());
}
