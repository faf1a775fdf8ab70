// How a group is founded, and how its members' collectives match: in order, in disagreement, and from many threads.

#include <functional>

#include "session/peer_cluster.hpp"

namespace {

constexpr std::size_t small_bytes = 24;
constexpr std::size_t large_bytes = 300 * kib;

using Collective = std::function<co::Async<>(const co::Group&)>;

co::Async<> discard(co::Async<co::Tensor> result) { co_await std::move(result); }

Collective reduce_of(const co::Tensor& tensor, co::Reduce reduce = co::Reduce::sum) {
  return [=](const co::Group& group) { return discard(group.all_reduce(tensor, reduce)); };
}

Collective broadcast_of(const co::Tensor& tensor, int root) {
  return [=](const co::Group& group) { return discard(group.broadcast(tensor, root)); };
}

/// One thread's part in `rounds` steps, each with a sum and a value passed round the ring. True if all were right.
bool run_steps(co::Runtime& loop, const co::Session& session, const co::Group& all, int key, int rounds) {
  const co::StepSequence steps = session.step_sequence(key);
  const co::Group own = loop.wait(session.group("of thread " + std::to_string(key)));
  loop.wait(steps.refresh());
  const int before = (all.rank() + all.size() - 1) % all.size();
  bool right = true;
  for (int round = 0; round < rounds; ++round) {
    const std::size_t bytes = round % 4 == 0 ? 132 * kib : small_bytes;
    const int first = (1000 * key) + round;
    const co::StepId step = steps.next();
    const co::Group group = round % 3 == 0 ? own : all.in_step(step);
    co::Async<co::Tensor> sum = group.all_reduce(ramp(bytes, first + all.rank()));
    loop.wait(session.rendezvous(step).send(session.task((all.rank() + 1) % all.size()), "x", number(all.rank())));
    right = loop.wait(session.rendezvous(step).recv(session.task(before), "x")) == number(before) && right;
    right = loop.wait(std::move(sum)) == sum_of_ramps(bytes, {first, first + 1, first + 2}) && right;
    right = !all.joiners_waiting() && right;
    steps.retire(step);
  }
  return right;
}

/// Runs `body(rank, thread)` on several threads for each rank. Should one hang, the servers are stopped to end it.
template <class Body>
auto on_threads(const PeerCluster& c, int threads, Body body) {
  std::vector<std::future<decltype(body(0, 0))>> running;
  for (const int rank : c.all()) {
    for (int thread = 0; thread < threads; ++thread)
      running.push_back(std::async(std::launch::async, body, rank, thread));
  }
  const auto deadline = std::chrono::steady_clock::now() + (3 * patience);
  std::vector<decltype(body(0, 0))> results;
  for (auto& thread : running) {
    if (thread.wait_until(deadline) == std::future_status::ready) continue;
    c.wait_on(c.all(), [&](int rank) { return c.servers[rank].stop(); });
  }
  results.reserve(running.size());
  for (auto& thread : running) results.push_back(thread.get());
  return results;
}

}  // namespace

TEST_CASE("members rank by job and task, never by arrival or by the order of the list", "[collective]") {
  PeerCluster c({task(10), task(2), "/job:ps/replica:0/task:7", task(3)});
  c.launch(c.all());
  const std::vector<int> arrivals{0, 1, 2};
  const std::vector<std::vector<co::DeviceName>> lists{{task(10), task(2), "/job:ps"},
                                                       {"/task:7", "/task:10", "/task:2/cpu:0"},
                                                       {task(2), task(2), "/job:ps", task(10)}};
  const auto groups = c.wait_on(arrivals, [&](int index) { return c.session(index).group("some", lists[index]); });
  for (const int index : arrivals) {
    CHECK(groups[index].rank() == 2 - index);
    CHECK(groups[index].size() == 3);
    CHECK(groups[index].members() == std::vector{c.names[2], c.names[1], c.names[0]});
    CHECK(groups[index].name() == "some");
    CHECK(groups[index].generation() == 0);
    CHECK(c.wait(c.session(index).group("some", lists[index])).members() == groups[index].members());
  }
  for (const co::Tensor& all :
       c.wait_on(arrivals, [&](int index) { return groups[index].all_gather(number(index)); })) {
    CHECK(all == co::Tensor::of<int>({3}, {2, 1, 0}));
  }
}

TEST_CASE("founding waits for every member, and says who is missing", "[collective][mismatch]") {
  PeerCluster c(workers({0, 1, 2}));
  const int late = GENERATE(0, 2);
  const std::vector<int> early = without(c.all(), late);
  c.launch(early);
  const co::Error timeout = c.error_of(co::within(50ms, c.session(early[0]).group("all")));
  check_error(timeout, co::Code::deadline_exceeded, task(late));
  auto founding = c.start_on(early, [&](int index) { return c.session(index).group("all"); });
  CHECK(c.still_waits(founding[0]));
  c.launch({late});
  c.found({late});
  for (std::size_t i = 0; i < early.size(); ++i) c.groups[early[i]] = founding[i].get();
  c.check_sums(c.all());
}

TEST_CASE("founding fails on every caller if a member never starts", "[loss]") {
  PeerCluster c(workers({0, 1, 2}), {.connect_timeout = 1s});
  const int absent = GENERATE(0, 2);
  const std::vector<int> present = without(c.all(), absent);
  c.launch(present);
  for (auto& founding : c.start_on(present, [&](int index) { return c.session(index).group("all"); })) {
    check_blames(founding.error(), co::Code::unavailable, absent);
  }
}

TEST_CASE("lists of members that differ, or leave the caller out, are refused", "[collective]") {
  const PeerCluster c(3);
  check_error(c.error_of(c.session(0).group("g", workers({1, 2}))), co::Code::invalid_argument, task(0));
  check_error(c.error_of(c.session(0).group("g", workers({0, 5}))), co::Code::not_found, task(5));
  const auto differ = [&](int index) { return c.session(index).group("g", workers(ranks_below(index == 1 ? 2 : 3))); };
  for (Pending<co::Group>& founding : c.start_on(c.all(), differ)) {
    check_error(founding.error(), co::Code::invalid_argument, "members");
  }
  c.wait_on(c.all(), [&](int index) { return c.session(index).group("g"); });
  check_error(c.error_of(c.session(0).group("g", workers({0, 1}))), co::Code::invalid_argument, "members");
}

TEST_CASE("groups and steps do not mix each other's data", "[collective]") {
  PeerCluster c(3, {.transport = EACH_TRANSPORT});
  const std::size_t bytes = GENERATE(as<std::size_t>(), small_bytes, large_bytes);
  c.found();
  const auto others = c.wait_on(c.all(), [&](int rank) { return c.session(rank).group("other"); });
  // Each rank takes the five in another order.
  std::map<std::pair<int, int>, Pending<co::Tensor>> sums;
  for (const int rank : c.all()) {
    const co::Group all = c.groups[rank];
    const std::array lanes{all, others[rank], all.in_step(0), all.in_step(1), others[rank].in_step(1)};
    for (int i = 0; i < 5; ++i) {
      const int lane = (rank + (i * (rank + 1))) % 5;
      sums.emplace(std::pair(lane, rank), c.start(lanes[lane].all_reduce(ramp(bytes, (100 * lane) + rank))));
    }
  }
  for (auto& [place, sum] : sums) CHECK(sum.get() == sum_of_ramps(bytes, {300 * place.first, 1, 2}));
}

TEST_CASE("collectives match in the order of their calls, not of their waits, and overlap", "[collective]") {
  PeerCluster c(4, {.transport = EACH_TRANSPORT});
  c.found();
  const auto bytes = [](int turn) { return turn % 3 == 0 ? large_bytes : small_bytes; };
  // One rank calls all ten before the next calls any.
  std::vector<std::vector<co::Async<co::Tensor>>> calls(4);
  for (const int rank : c.all()) {
    for (int turn = 0; turn < 10; ++turn) calls[rank].push_back(c.groups[rank].all_reduce(ramp(bytes(turn), turn)));
  }
  for (const int rank : c.all()) {
    for (int i = 0; i < 10; ++i) {
      const int turn = rank % 2 == 0 ? 9 - i : i;
      CHECK(c.wait(std::move(calls[rank][turn])) == sum_of_ramps(bytes(turn), std::vector(4, turn)));
    }
  }
  c.await_nothing_held(c.all());
}

TEST_CASE("a barrier ends only once every member has called it", "[collective]") {
  const co::Transport transport = EACH_TRANSPORT;
  PeerCluster c(GENERATE(1, 2, 3, 4, 5), {.transport = transport});
  c.found();
  const int last = c.groups[0].size() / 2;
  auto early = c.start_on(without(c.all(), last), [&](int rank) { return c.groups[rank].barrier(); });
  for (const Pending<>& barrier : early) CHECK(c.still_waits(barrier));
  c.wait(c.groups[last].barrier());
  for (Pending<>& barrier : early) barrier.get();
}

TEST_CASE("ending a step fails its collectives on every member, and no others", "[step_ids][collective][step]") {
  PeerCluster c(5, {.transport = EACH_TRANSPORT});
  const std::size_t bytes = GENERATE(as<std::size_t>(), small_bytes, large_bytes);
  c.found();
  const auto sum = [&](int rank) { return c.groups[rank].in_step(9).all_reduce(ramp(bytes, rank)); };
  for (const co::Tensor& result : c.wait_on(c.all(), sum)) CHECK(result == sum_of_ramps(bytes, c.all()));
  // Rank 4 ends the step before the others call, or after.
  const bool before = GENERATE(false, true);
  if (before) c.session(4).end_step(9);
  auto sums = c.start_on({0, 1, 2, 3}, sum);
  if (!before) {
    c.await_stats(4, [](const co::Stats& stats) { return stats.pending_ops == 1; });
    c.session(4).end_step(9);
  }
  for (Pending<co::Tensor>& failed : sums) check_blames(failed.error(), co::Code::aborted, 4, "step 9");
  check_error(c.error_of(sum(4)), co::Code::aborted, "step 9");
  c.check_sums(c.all());
  for (const int rank : c.all()) c.session(rank).end_step(9);
  c.await_nothing_held(c.all());
  for (const int rank : c.all()) c.await_stats(rank, [](const co::Stats& stats) { return stats.steps == 0; });
}

TEST_CASE("a member that differs is named on every member, with the field", "[mismatch]") {
  const co::Transport transport = EACH_TRANSPORT;
  PeerCluster c(GENERATE(3, 5), {.transport = transport});
  c.found();
  int odd = 0;
  const auto differ = [&](const char* field, const Collective& usual, const Collective& unusual) {
    odd = (odd + 1) % c.groups[0].size();
    const auto call = [&](int rank) { return (rank == odd ? unusual : usual)(c.groups[rank]); };
    auto refused = c.start_on(c.all(), call);
    auto next = c.start_sum(c.all(), small_bytes);
    for (Pending<>& wrong : refused) check_blames(wrong.error(), co::Code::invalid_argument, odd, field);
    for (Pending<co::Tensor>& sum : next) CHECK(sum.get() == sum_of_ramps(small_bytes, c.all()));
  };
  for (const std::size_t bytes : {small_bytes, large_bytes}) {
    const co::Tensor x = ramp(bytes);
    const co::Tensor across_the_switch = ramp(small_bytes + large_bytes - bytes);
    differ("shape", reduce_of(x), reduce_of(x.reshaped({2, bytes / 8})));
    differ("shape", reduce_of(x), reduce_of(across_the_switch));
    differ("dtype", reduce_of(x), reduce_of(co::Tensor::zeros(co::DType::f32, x.shape())));
    differ("reduction", reduce_of(x), reduce_of(x, co::Reduce::max));
    differ("root", broadcast_of(x, 0), broadcast_of(x, 1));
    differ("shape", broadcast_of(x, 0), broadcast_of(across_the_switch, 0));
    differ("kind", reduce_of(x), broadcast_of(x, 0));
    differ("kind", reduce_of(x), [](const co::Group& group) { return group.barrier(); });
    differ("kind", reduce_of(x), [&](const co::Group& group) { return discard(group.reduce_scatter(x)); });
    differ("tensor", reduce_of(x), reduce_of({}));
  }
  c.check_sums(c.all());
  c.await_nothing_held(c.all());
}

TEST_CASE("a collective that is wrong on every member is refused, and uses up its turn", "[mismatch]") {
  PeerCluster c(GENERATE(1, 3));
  c.found();
  const auto refuse = [&](const char* part, const Collective& wrong) {
    for (Pending<>& call : c.start_on(c.all(), [&](int rank) { return wrong(c.groups[rank]); })) {
      check_error(call.error(), co::Code::invalid_argument, part);
    }
  };
  refuse("root", broadcast_of(number(1), 3));
  refuse("root", broadcast_of(number(1), -1));
  refuse("tensor", broadcast_of({}, 0));
  refuse("tensor", reduce_of({}));
  refuse("boolean", reduce_of(co::Tensor::scalar(true)));
  c.check_sums(c.all());
}

TEST_CASE("a timeout says who is missing, on every member", "[mismatch]") {
  PeerCluster c(GENERATE(2, 7));
  c.found();
  const std::vector<int> present = without(c.all(), 1);
  int turns = 0;
  // Until the news has gone round, a member may miss others too.
  eventually([&] {
    ++turns;
    bool only = true;
    for (Pending<>& barrier :
         c.start_on(present, [&](int rank) { return co::within(200ms, c.groups[rank].barrier()); })) {
      const co::Error error = barrier.error();
      check_error(error, co::Code::deadline_exceeded, "barrier");
      const std::string_view text = error.what();
      only = only && text.find(task(1)) != std::string::npos;
      for (const int other : present) only = only && text.find(task(other)) == std::string::npos;
    }
    return only;
  });
  while (turns-- > 0) c.wait(c.groups[1].barrier());
  c.check_sums(c.all());
}

TEST_CASE("a call that is cancelled or dropped uses up its turn", "[mismatch]") {
  PeerCluster c(3, {.transport = EACH_TRANSPORT});
  const std::size_t bytes = GENERATE(as<std::size_t>(), small_bytes, large_bytes);
  c.found();
  const auto old_sum = [&](int rank) { return c.groups[rank].all_reduce(ramp(bytes, 1000 + rank)); };
  Pending<co::Tensor> cancelled = c.start(old_sum(0));
  c.await_stats(0, [](const co::Stats& stats) { return stats.pending_ops == 1; });
  cancelled.cancel();
  check_error(cancelled.error(), co::Code::cancelled);
  std::ignore = old_sum(1);

  // These are of the same shape, and would fit the turn that rank 2 has yet to take.
  auto next = c.start_sum({0, 1}, bytes);
  CHECK(c.wait(old_sum(2)) == sum_of_ramps(bytes, {1000, 1001, 1002}));
  next.push_back(std::move(c.start_sum({2}, bytes)[0]));
  for (Pending<co::Tensor>& sum : next) CHECK(sum.get() == sum_of_ramps(bytes, c.all()));
  c.await_nothing_held(c.all());
}

TEST_CASE("threads run steps and groups of their own on one session", "[threads]") {
  PeerCluster c(3, {.transport = EACH_TRANSPORT}, {1, 2});
  c.found();
  const auto body = [&](int rank, int thread) {
    return run_steps(c.runtime, c.session(rank), c.groups[rank], thread, 12);
  };
  for (const bool right : on_threads(c, 3, body)) CHECK(right);
  c.await_nothing_held(c.all());
}

TEST_CASE("threads that share a group each take a turn of their own", "[threads]") {
  PeerCluster c(2, {.transport = EACH_TRANSPORT}, {0, 1});
  c.found();
  // Whichever calls meet, every value is gathered once, beside the same value on both ranks.
  const auto gather = [&](int rank, int thread) {
    std::vector<std::pair<int, int>> met;
    for (int i = 0; i < 25; ++i) {
      const co::Tensor both = co::sync_wait(c.groups[rank].all_gather(number((25 * thread) + i)));
      met.emplace_back(both.values<int>()[0], both.values<int>()[1]);
    }
    return met;
  };
  const auto results = on_threads(c, 4, gather);
  std::array<std::map<int, int>, 2> pairs;
  for (int i = 0; i < 8; ++i) pairs[i / 4].insert(results[i].begin(), results[i].end());
  CHECK(pairs[0].size() == 100);
  CHECK(pairs[0] == pairs[1]);
}

TEST_CASE("a stop from one thread ends the collectives of the others", "[threads][close]") {
  PeerCluster c(3, {.transport = EACH_TRANSPORT}, {0, 1, 2});
  c.found();
  const auto until_it_fails = [&](int rank, int thread) {
    const std::size_t bytes = thread == 0 ? small_bytes : large_bytes;
    const co::Tensor expected = sum_of_ramps(bytes, c.all());
    for (int round = 0;; ++round) {
      if (rank == 1 && thread == 1 && round == 3) co::sync_wait(c.servers[1].stop());
      const auto sum = co::sync_wait(co::attempt(c.groups[rank].in_step(thread).all_reduce(ramp(bytes, rank))));
      if (!sum) return sum.error();
      if (*sum != expected) return co::Error(co::Code::data_loss, "a wrong sum");
    }
  };
  const std::vector<co::Error> errors = on_threads(c, 2, until_it_fails);
  for (const int i : {0, 1, 4, 5}) check_blames(errors[i], co::Code::unavailable, 1);
  for (const int i : {2, 3}) check_error(errors[i], co::Code::aborted, "stopped");
}
