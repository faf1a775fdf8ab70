// The rendezvous of a server's own session, and what becomes of its waits when a task is silent or stops.

#include <filesystem>

#include "session/peer_cluster.hpp"

namespace {

/// Small values follow large ones, which they could overtake on the wire.
co::Tensor nth_value(int i) { return ramp(i % 3 == 0 ? 600 * kib : 8, i); }

void await_channels(const PeerCluster& c, int index, std::size_t count) {
  c.await_stats(index, [=](const co::Stats& stats) { return stats.channels == count; });
}

/// Returns once task `to` has read the headers of all that `from` has sent it.
void pass_token(const PeerCluster& c, int from, int to) {
  c.wait(c.rendezvous(from).send(task(to), "token", number(from)));
  CHECK(c.wait(c.rendezvous(to).recv(task(from), "token")) == number(from));
}

co::Async<> send_and_stop(co::Server server, int values) {
  for (int i = 0; i < values; ++i) co_await server.session().rendezvous().send(task(1), "x", nth_value(i));
  co_await server.stop();
}

/// A whole program, which stops the moment that it has its own result.
co::Async<co::Tensor> one_collective(co::Server server, std::size_t bytes, bool broadcast) {
  const co::Group all = co_await server.session().group("all");
  const co::Tensor own = ramp(bytes, all.rank());
  co::Async<co::Tensor> collective = broadcast ? all.broadcast(own, 1) : all.all_reduce(own);
  co::Tensor result = co_await std::move(collective);
  co_await server.stop();
  co_return result;
}

std::ptrdiff_t entries_of(const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }

}  // namespace

TEST_CASE("send and receive meet in either order, between any two peers", "[channel]") {
  const PeerCluster c(3, {.transport = EACH_TRANSPORT});
  int next = 0;
  for (const int from : c.all()) {
    for (const int to : c.all()) {
      INFO(from << " to " << to);
      // The receiver has never heard of this step.
      const co::StepId step = 100 + next;
      c.wait(c.session(from).rendezvous(step).send(task(to), "x", nth_value(++next)));
      await_channels(c, to, 1);
      CHECK(c.wait(c.session(to).rendezvous(step).recv(task(from), "x")) == nth_value(next));

      Pending<co::Tensor> received = c.start(c.rendezvous(to).recv(task(from), "x"));
      await_channels(c, to, 1);
      CHECK(c.rendezvous(from).try_send(task(to), "x", nth_value(++next)));
      CHECK(received.get() == nth_value(next));
    }
  }
  c.await_nothing_held(c.all());
  for (const int index : c.all()) CHECK(c.stats(index).links == 2);
  check_error(c.error_of(c.rendezvous(0).recv(task(3), "x")), co::Code::not_found, "task:3");
}

TEST_CASE("send and receive may both come before the other peer has started", "[channel]") {
  PeerCluster c(workers({0, 1}), {.transport = EACH_TRANSPORT});
  c.launch({0});
  c.wait(c.rendezvous(0).send(task(1), "there", nth_value(0)));
  Pending<co::Tensor> back = c.start(c.rendezvous(0).recv(task(1), "back"));
  CHECK(c.still_waits(back));
  c.launch({1});
  CHECK(c.wait(c.rendezvous(1).recv(task(0), "there")) == nth_value(0));
  c.wait(c.rendezvous(1).send(task(0), "back", nth_value(1)));
  CHECK(back.get() == nth_value(1));
}

TEST_CASE("a peer's channel is first-in first-out for values and for waiters", "[channel]") {
  const co::Limits limits{.peer_bytes = GENERATE(co::Limits().peer_bytes, 1024 * kib)};
  const PeerCluster c(2, {.transport = EACH_TRANSPORT, .limits = limits});
  const std::vector<int> twelve = ranks_below(12);
  for (const int i : twelve) c.wait(c.rendezvous(0).send(task(1), "values", nth_value(i)));
  for (const int i : twelve) CHECK(c.wait(c.rendezvous(1).recv(task(0), "values")) == nth_value(i));

  auto waiters = c.start_on(twelve, [&](int) { return c.rendezvous(1).recv(task(0), "waiters"); });
  for (const int i : twelve) c.wait(c.rendezvous(0).send(task(1), "waiters", nth_value(i)));
  for (const int i : twelve) CHECK(waiters[i].get() == nth_value(i));
  c.await_nothing_held(c.all());
}

TEST_CASE("step, source and name each make another channel", "[channel]") {
  const PeerCluster c(3, {.transport = EACH_TRANSPORT});
  const auto in = [&](int index, int i) {
    return i % 3 == 0 ? c.rendezvous(index) : c.session(index).rendezvous(i % 3);
  };
  const auto name = [](int i) { return i < 6 ? "a" : "b"; };
  for (int i = 0; i < 12; ++i) c.wait(in(i % 2, i).send(task(2), name(i), number(i)));
  for (int i = 11; i > 0; --i) CHECK(c.wait(in(2, i).recv(task(i % 2), name(i))) == number(i));
  const co::Message last = c.wait(in(2, 0).recv_any("a"));
  CHECK(last.from == c.session(2).task(0));
  CHECK(last.tensor == number(0));
  c.await_nothing_held(c.all());
}

TEST_CASE("a peer's receive that is given up loses no value and disturbs no other", "[cancel]") {
  const PeerCluster c(2, {.transport = EACH_TRANSPORT});
  const auto receive = [&](int) { return c.rendezvous(1).recv(task(0), "x"); };
  check_error(c.error_of(co::within(10ms, receive(0))), co::Code::deadline_exceeded);
  auto waiters = c.start_on({0, 1, 2}, receive);
  await_channels(c, 1, 1);
  waiters[1].cancel();
  check_error(waiters[1].error(), co::Code::cancelled);
  for (int i = 0; i < 2; ++i) c.wait(c.rendezvous(0).send(task(1), "x", nth_value(i)));
  CHECK(waiters[0].get() == nth_value(0));
  CHECK(waiters[2].get() == nth_value(1));

  // Deadlines that race with the values.
  for (int i = 0; i < 30; ++i) {
    Pending<co::Tensor> hasty = c.start(co::within(i * 30us, receive(0)));
    c.wait(c.rendezvous(0).send(task(1), "x", nth_value(i)));
    const co::Result<co::Tensor> first_try = hasty.result();
    CHECK((first_try ? *first_try : c.wait(receive(0))) == nth_value(i));
  }
  c.await_nothing_held(c.all());
}

TEST_CASE("an abort reaches every peer's present and later users, and the first wins", "[abort]") {
  PeerCluster c(workers({0, 1, 2, 3}), {.transport = EACH_TRANSPORT, .limits = {.channel_bytes = kib}});
  c.launch({0, 1, 2});
  const bool of_a_step = GENERATE(true, false);
  const auto doomed = [&](int index) { return of_a_step ? c.session(index).rendezvous(5) : c.rendezvous(index); };
  const auto check_aborted = [](const co::Error& error) { check_error(error, co::Code::data_loss, "first"); };
  c.wait(doomed(1).send(task(2), "full", ramp(2 * kib)));
  Pending<> blocked = c.start(doomed(1).send(task(2), "full", ramp(2 * kib)));
  c.wait(c.session(1).rendezvous(6).send(task(2), "full", number(6)));
  auto waiters = c.start_on({0, 1, 2}, [&](int index) { return doomed(index).recv(task(1), "never"); });
  await_channels(c, 2, 3);

  doomed(0).abort(co::Error(co::Code::data_loss, "first"));
  for (Pending<co::Tensor>& waiter : waiters) check_aborted(waiter.error());
  check_aborted(blocked.error());
  doomed(2).abort(co::Error(co::Code::internal, "second"));
  c.launch({3});
  check_aborted(c.error_of(doomed(3).recv(task(1), "never")));
  for (const int index : c.all()) {
    check_aborted(c.error_of(doomed(index).recv(task(1), "full")));
    check_aborted(c.error_of(doomed(index).send(task(0), "x", number(1))));
  }
  CHECK(c.wait(c.session(2).rendezvous(6).recv(task(1), "full")) == number(6));
  c.await_nothing_held(c.all());
}

TEST_CASE("a step that has ended on a peer stays ended, and its accepted sends still arrive", "[step]") {
  const co::Limits limits{.peer_bytes = GENERATE(co::Limits().peer_bytes, 100 * kib)};
  const PeerCluster c(2, {.transport = EACH_TRANSPORT, .limits = limits});
  const co::Rendezvous ended = c.session(0).rendezvous(5);
  const co::Rendezvous running = c.session(1).rendezvous(5);
  c.wait(running.send(task(0), "unread", nth_value(0)));
  Pending<co::Tensor> waiter = c.start(ended.recv(task(1), "never"));
  await_channels(c, 0, 2);
  for (int i = 0; i < 4; ++i) c.wait(ended.send(task(1), "parting", nth_value(i)));

  c.session(0).end_step(5);
  check_error(waiter.error(), co::Code::aborted, "step 5");
  for (int i = 0; i < 4; ++i) CHECK(c.wait(running.recv(task(0), "parting")) == nth_value(i));
  for (int i = 0; i < 4; ++i) c.wait(running.send(task(0), "late", nth_value(i)));
  pass_token(c, 1, 0);
  check_error(c.error_of(c.session(0).rendezvous(5).recv(task(1), "late")), co::Code::aborted, "step 5");
  check_error(c.error_of(ended.send(task(1), "x", number(1))), co::Code::aborted, "step 5");
  c.await_nothing_held(c.all());
}

TEST_CASE("a receive from a lost peer fails, after the values that had arrived", "[loss]") {
  PeerCluster c(3, {.transport = EACH_TRANSPORT}, GENERATE(std::set<int>(), std::set{1}));
  for (int i = 1; i < 3; ++i) c.wait(c.rendezvous(1).send(task(0), "x", nth_value(i)));
  pass_token(c, 1, 0);
  // Task 2 has had nothing from it.
  auto waiters = c.start_on({0, 2}, [&](int index) { return c.rendezvous(index).recv(task(1), "never"); });
  Pending<co::Message> from_anyone = c.start(c.rendezvous(0).recv_any("any"));
  c.await_stats(2, [](const co::Stats& stats) { return stats.links == 2; });

  c.kill(1);
  for (Pending<co::Tensor>& waiter : waiters) check_blames(waiter.error(), co::Code::unavailable, 1);
  for (int i = 1; i < 3; ++i) CHECK(c.wait(c.rendezvous(0).recv(task(1), "x")) == nth_value(i));
  check_blames(c.error_of(c.rendezvous(0).recv(task(1), "x")), co::Code::unavailable, 1);
  check_blames(c.error_of(c.rendezvous(0).send(task(1), "x", number(1))), co::Code::unavailable, 1);
  pass_token(c, 2, 0);
  CHECK_FALSE(from_anyone.done());
  c.kill(2);
  check_error(from_anyone.error(), co::Code::unavailable);
  c.await_nothing_held({0});
}

TEST_CASE("a peer that restarts has new channels", "[channel][loss]") {
  PeerCluster c(2, {.transport = EACH_TRANSPORT}, {1});
  c.wait(c.rendezvous(0).send(task(1), "down", number(1)));
  pass_token(c, 0, 1);
  c.wait(c.rendezvous(1).send(task(0), "unread", number(1)));
  Pending<co::Tensor> waiter = c.start(c.rendezvous(0).recv(task(1), "up"));
  await_channels(c, 0, 2);
  c.kill(1);
  if (GENERATE(false, true)) c.move(1);
  c.launch({1});
  c.wait(c.rendezvous(1).send(task(0), "up", ramp(8)));
  check_blames(waiter.error(), co::Code::unavailable, 1);

  c.await_stats(0, [](const co::Stats& stats) { return stats.buffered_bytes == 8; });
  CHECK(c.wait(c.rendezvous(0).recv(task(1), "up")) == ramp(8));
  c.wait(c.rendezvous(0).send(task(1), "down", number(3)));
  CHECK(c.wait(c.rendezvous(1).recv(task(0), "down")) == number(3));
  c.await_nothing_held(c.all());
}

TEST_CASE("a receive from a peer that never starts ends at connect_timeout", "[loss]") {
  PeerCluster c(workers({0, 1}), {.connect_timeout = 50ms});
  c.launch({0});
  check_blames(c.error_of(c.rendezvous(0).recv(task(1), "x")), co::Code::unavailable, 1, c.ports[1].address());
}

TEST_CASE("a frozen peer is lost only where peer_timeout is set", "[loss]") {
  const co::Transport transport = EACH_TRANSPORT;
  PeerCluster patient(3, {.transport = transport}, {1});
  PeerCluster strict(3, {.transport = transport, .peer_timeout = 2s}, {1});
  patient.found();
  strict.found();
  auto unharmed = patient.start_sum({0, 2}, 12);
  {
    const Freeze harmless = patient.freeze(1);
    const Freeze fatal = strict.freeze(1);
    Pending<co::Tensor> receive = strict.start(strict.rendezvous(0).recv(task(1), "x"));
    for (Pending<co::Tensor>& sum : strict.start_sum({0, 2}, 12)) {
      check_blames(sum.error(), co::Code::unavailable, 1, "peer_timeout");
    }
    check_blames(receive.error(), co::Code::unavailable, 1, "peer_timeout");
    CHECK(strict.rendezvous(1).try_send(task(0), "x", number(1)));
  }
  unharmed.push_back(std::move(patient.start_sum({1}, 12)[0]));
  for (Pending<co::Tensor>& sum : unharmed) CHECK(sum.get() == sum_of_ramps(12, patient.all()));

  // What the lost peer sent once it woke has changed nothing.
  check_error(strict.error_of(strict.rendezvous(1).recv(task(0), "x")), co::Code::unavailable);
  check_blames(strict.error_of(strict.rendezvous(0).recv(task(1), "x")), co::Code::unavailable, 1);
  pass_token(strict, 0, 2);
}

TEST_CASE("a pause shorter than peer_timeout is harmless", "[loss]") {
  PeerCluster c(2, {.transport = EACH_TRANSPORT, .peer_timeout = 20s}, {1});
  c.found();
  {
    const Freeze frozen = c.freeze(1);
    check_blames(c.error_of(co::within(600ms, c.groups[0].barrier())), co::Code::deadline_exceeded, 1);
  }
  c.wait(c.groups[1].barrier());
  c.check_sums(c.all());
}

TEST_CASE("a rank that finishes early fails only the receives that can no longer be met", "[close]") {
  // Both share a loop, so that the bound on the flush is not spent waiting for the receiver's thread.
  const PeerCluster c(3, {.transport = EACH_TRANSPORT});
  if (GENERATE(false, true)) pass_token(c, 0, 1);
  Pending<co::Tensor> from_another = c.start(c.rendezvous(1).recv(task(2), "x"));
  c.wait(send_and_stop(c.servers[0], 4));
  for (int i = 0; i < 4; ++i) CHECK(c.wait(c.rendezvous(1).recv(task(0), "x")) == nth_value(i));
  check_blames(c.error_of(c.rendezvous(1).recv(task(0), "x")), co::Code::unavailable, 0);
  c.wait(c.rendezvous(2).send(task(1), "x", number(2)));
  CHECK(from_another.get() == number(2));
}

TEST_CASE("ranks that stop as soon as they have their result fail nobody's", "[close]") {
  const co::Transport transport = EACH_TRANSPORT;
  const bool broadcast = GENERATE(false, true);
  for (const int size : {2, 3, 5, 8}) {
    for (const std::size_t bytes : {std::size_t{12}, 600 * kib}) {
      INFO(size << " ranks, " << bytes << " bytes, broadcast: " << broadcast);
      const PeerCluster c(size, {.transport = transport}, {size - 1});
      const co::Tensor expected = broadcast ? ramp(bytes, 1) : sum_of_ramps(bytes, c.all());
      const auto program = [&](int index) { return one_collective(c.servers[index], bytes, broadcast); };
      for (const co::Tensor& result : c.wait_on(c.all(), program)) CHECK(result == expected);
    }
  }
}

TEST_CASE("stop ends every wait, beside a frozen peer, and frees the port", "[close]") {
  PeerCluster c(2, {.transport = EACH_TRANSPORT, .stop_timeout = 200ms}, {1});
  c.found();
  const Freeze frozen = c.freeze(1);
  const co::Session session = c.session(0);
  const co::Tensor huge = co::Tensor::zeros(co::DType::u8, {co::Limits().channel_bytes + 1});
  c.wait(session.rendezvous().send(task(1), "x", huge));
  Pending<> send = c.start(session.rendezvous().send(task(1), "x", huge));
  Pending<co::Tensor> receive = c.start(session.rendezvous().recv(task(1), "x"));
  Pending<co::Tensor> sum = c.start(c.groups[0].all_reduce(huge));
  Pending<> refresh = c.start(session.step_sequence(7).refresh());
  Pending<co::Group> founding = c.start(session.group("other"));
  CHECK(c.still_waits(send));

  c.wait(c.servers[0].stop());
  c.wait(c.servers[0].stop());
  for (const co::Error& error : {send.error(), receive.error(), sum.error(), refresh.error(), founding.error(),
                                 c.error_of(c.groups[0].barrier()), c.error_of(session.regroup("all")),
                                 c.error_of(session.rendezvous().recv(task(1), "x"))}) {
    check_error(error, co::Code::aborted, "stopped");
  }
  c.launch({0});
}

TEST_CASE("peers that stop with collectives in flight leave no thread or descriptor", "[close]") {
  const co::Transport transport = EACH_TRANSPORT;
  const auto run_once = [&] {
    PeerCluster c(3, {.transport = transport});
    c.found();
    auto sums = c.start_sum({0, 1}, 200 * kib);
    c.wait_on(c.all(), [&](int index) { return c.servers[index].stop(); });
    for (Pending<co::Tensor>& sum : sums) CHECK_FALSE(sum.result());
  };
  run_once();
  const std::ptrdiff_t descriptors = entries_of("/proc/self/fd");
  const std::ptrdiff_t threads = entries_of("/proc/self/task");
  for (int round = 0; round < 5; ++round) run_once();
  eventually([&] { return entries_of("/proc/self/fd") <= descriptors && entries_of("/proc/self/task") <= threads; });
}
