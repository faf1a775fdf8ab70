#include <limits>
#include <random>
#include <set>

#include "rendezvous/step_set.hpp"
#include "support/channel_ops.hpp"
#include "support/cluster.hpp"

namespace {

constexpr std::size_t mib = 1U << 20U;

struct Channels : Cluster {
  explicit Channels(int workers, co::Limits limits = {})
      : Cluster(workers, {.limits = limits}, {.ops = with_channel_ops(), .cpu_devices = 2}), here(ctx.rendezvous()) {}

  /// Returns once the value has been accepted.
  void send(int from, const std::string& to, const std::string& name, const co::Tensor& tensor) const {
    wait(send_from(worker(from), to, name, tensor).ready());
  }
  co::Tensor recv(int on, const std::string& from, const std::string& name) const {
    return fetch(recv_on(worker(on), from, name));
  }
  void await_channels(const std::string& name, std::size_t count) const {
    await_stats(name, [=](const co::Stats& stats) { return stats.channels == count; });
  }
  void await_buffered(const std::string& name, std::size_t bytes) const {
    await_stats(name, [=](const co::Stats& stats) { return stats.buffered_bytes == bytes; });
  }

  co::Rendezvous here;
};

/// Small values follow large ones, which they could overtake on the wire.
co::Tensor value_number(int i) { return ramp(i % 3 == 0 ? mib : 8, i); }

}  // namespace

TEST_CASE("send and receive meet in either order, between any two devices", "[channel]") {
  const Cluster c(2, {.ops = with_channel_ops()}, {.ops = with_channel_ops(), .cpu_devices = 2});
  std::vector<co::Device> devices = c.ctx.devices();
  devices.push_back(c.ctx.local());
  int next = 0;
  for (const co::Device& from : devices) {
    for (const co::Device& to : devices) {
      INFO(from.name() << " to " << to.name());
      c.wait(send_from(from, to.name(), "x", value_number(++next)).ready());
      CHECK(c.fetch(recv_on(to, from.name(), "x")) == value_number(next));

      const co::Handle received = recv_on(to, from.name(), "x");
      c.await_stats(to.name().str(), [](const co::Stats& stats) { return stats.channels == 1; });
      send_from(from, to.name(), "x", value_number(++next));
      CHECK(c.fetch(received) == value_number(next));
    }
  }
}

TEST_CASE("a channel is first-in first-out for values and for waiters", "[channel]") {
  const Channels c(1, {.peer_bytes = GENERATE(128 * mib, 2 * mib)});
  for (int i = 0; i < 12; ++i) c.wait(c.here.send(task(0), "values", value_number(i)));
  for (int i = 0; i < 12; ++i) CHECK(c.recv(0, client_task(), "values") == value_number(i));

  std::vector<Pending<co::Tensor>> waiters;
  waiters.reserve(12);
  for (int i = 0; i < 12; ++i) waiters.push_back(c.start(c.here.recv(task(0), "waiters")));
  for (int i = 0; i < 12; ++i) c.send(0, client_task(), "waiters", value_number(i));
  for (int i = 0; i < 12; ++i) CHECK(waiters[i].get() == value_number(i));
  c.await_stats(task(0), holds_nothing);
  c.await_stats(client_task(), holds_nothing);
}

TEST_CASE("channels differ by source, destination, name and context", "[channel][context]") {
  const Channels c(1);
  const co::Context other = c.wait(co::Context::connect(c.spec));
  const std::string second = task(0) + "/cpu:1";
  c.wait(other.rendezvous().send(task(0), "a", number(1)));
  c.wait(c.here.send(second, "a", number(2)));
  c.wait(c.here.send(task(0), "b", number(3)));
  c.wait(send_from(c.ctx.device(second), task(0), "a", number(4)).ready());
  c.wait(c.here.send(task(0), "a", number(5)));
  CHECK(c.recv(0, client_task(), "a") == number(5));
  CHECK(c.recv(0, second, "a") == number(4));
  CHECK(c.recv(0, client_task(), "b") == number(3));
  CHECK(c.fetch(recv_on(c.ctx.device(second), client_task(), "a")) == number(2));
  CHECK(c.fetch(recv_on(other.device(task(0)), client_task(), "a")) == number(1));

  check_error(c.error_of(c.here.send(task(7), "a", number(1))), co::Code::not_found);
  check_error(c.error_of(c.here.recv(task(7), "a")), co::Code::not_found);
  check_error(c.error_of(c.here.send(task(0), "a", {})), co::Code::invalid_argument);
}

TEST_CASE("empty and scalar tensors go through a channel", "[channel][shapes]") {
  const Channels c(2);
  for (const co::Shape& shape : {co::Shape(), co::Shape{0}, co::Shape{1, 0, 2}}) {
    const co::Tensor tensor = co::Tensor::zeros(co::DType::f32, shape);
    c.send(0, task(1), "x", tensor);
    CHECK(c.recv(1, task(0), "x") == tensor);
  }
}

TEST_CASE("a send waits only while its own channel is over budget", "[flow]") {
  const Channels c(1, {.channel_bytes = mib});
  c.wait(c.here.send(task(0), "full", ramp(4 * mib)));
  CHECK_FALSE(c.here.try_send(task(0), "full", number(0)));
  Pending first = c.start(c.here.send(task(0), "full", number(1)));
  Pending second = c.start(c.here.send(task(0), "full", number(2)));

  CHECK(c.here.try_send(task(0), "free", number(3)));
  CHECK(c.recv(0, client_task(), "free") == number(3));
  CHECK_FALSE(first.done());
  CHECK(c.recv(0, client_task(), "full") == ramp(4 * mib));
  first.get();
  second.get();
  CHECK(c.recv(0, client_task(), "full") == number(1));
  CHECK(c.recv(0, client_task(), "full") == number(2));
}

TEST_CASE("past a peer's cap tensors stay with their sender, until a receive is posted", "[flow][shapes]") {
  const Channels c(1, {.peer_bytes = (2 * mib) + 1024, .peer_channels = 8});
  for (int i = 0; i < 7; ++i) c.wait(c.here.send(task(0), std::to_string(i), ramp(mib, i)));
  const co::Tensor large = ramp(64 * mib);
  c.wait(c.here.send(task(0), "large", large));
  check_error(c.error_of(c.here.send(task(0), "ninth", number(1))), co::Code::resource_exhausted, "peer_channels");
  c.await_channels(task(0), 8);
  c.await_buffered(task(0), 2 * mib);
  c.await_buffered(client_task(), 69 * mib);

  CHECK(c.recv(0, client_task(), "large") == large);
  for (int i = 6; i >= 0; --i) CHECK(c.recv(0, client_task(), std::to_string(i)) == ramp(mib, i));
  c.wait(c.here.send(task(0), "ninth", number(1)));
}

TEST_CASE("recv_any takes the senders in turn", "[flow]") {
  const Channels c(3);
  for (int from = 0; from < 3; ++from) {
    for (int i = 0; i < 4; ++i) c.send(from, client_task(), "x", number(i));
  }
  c.await_buffered(client_task(), 12 * sizeof(int));
  for (int i = 0; i < 4; ++i) {
    std::set<std::string> senders;
    for (int turn = 0; turn < 3; ++turn) {
      const co::Message message = c.wait(c.here.recv_any("x"));
      CHECK(message.tensor == number(i));
      senders.insert(message.from.task_name());
    }
    CHECK(senders == std::set{task(0), task(1), task(2)});
  }
}

TEST_CASE("a cancelled receive loses no value and disturbs no other waiter", "[cancel]") {
  const Channels c(1);
  Pending first = c.start(c.here.recv(task(0), "x"));
  Pending cancelled = c.start(c.here.recv(task(0), "x"));
  Pending last = c.start(c.here.recv_any("x"));
  check_error(c.error_of(co::within(5ms, c.here.recv(task(0), "x"))), co::Code::deadline_exceeded);
  cancelled.cancel();
  check_error(cancelled.error(), co::Code::cancelled);
  for (int i = 0; i < 3; ++i) c.send(0, client_task(), "x", number(i));
  CHECK(first.get() == number(0));
  CHECK(last.get().tensor == number(1));
  CHECK(c.wait(c.here.recv(task(0), "x")) == number(2));
  c.await_channels(client_task(), 0);
}

TEST_CASE("receives that time out as their values arrive lose none", "[cancel]") {
  const Channels c(1, {.peer_bytes = GENERATE(128 * mib, std::size_t{1})});
  for (int i = 0; i < 60; ++i) {
    send_from(c.worker(0), client_task(), "x", value_number(i));
    co::Result<co::Tensor> got;
    for (auto limit = 0us; !got; limit += 50us) {
      got = c.start(co::within(limit, c.here.recv(task(0), "x"))).result();
      REQUIRE((got || (got.error().code() == co::Code::deadline_exceeded && limit < 50ms)));
    }
    REQUIRE(*got == value_number(i));
  }
}

TEST_CASE("the first abort reaches every present and later user, on every task", "[abort][flow]") {
  Channels c(2, {.channel_bytes = mib, .peer_bytes = 2 * mib});
  c.send(0, task(1), "buffered", ramp(mib));
  c.send(0, task(1), "held", ramp(4 * mib));
  c.wait(c.here.send(task(0), "full", ramp(mib)));
  Pending send = c.start(c.here.send(task(0), "full", number(1)));
  Pending receive = c.start(c.here.recv_any("never"));
  Pending remote = c.start(recv_on(c.worker(1), task(0), "never").fetch());
  c.await_channels(task(1), 3);

  c.here.abort(co::Error(co::Code::data_loss, "first"));
  c.here.abort(co::Error(co::Code::aborted, "second"));
  c.spec.set("worker", 2, c.add_server({.ops = with_channel_ops()}).address());
  c.wait(c.ctx.update(c.spec));
  for (const co::Error& error : {send.error(), receive.error(), remote.error(), c.error_of(c.here.recv(task(0), "x")),
                                 error_of([&] { c.here.try_send(task(0), "x", number(1)); }),
                                 c.error_of(recv_on(c.worker(1), task(0), "buffered").fetch()),
                                 c.error_of(recv_on(c.worker(2), task(0), "x").fetch())}) {
    check_error(error, co::Code::data_loss, "first");
  }
  for (const std::string& name : {task(0), task(1), client_task()}) c.await_stats(name, holds_nothing);
}

TEST_CASE("a kernel's abort reaches the client and the other workers", "[abort]") {
  co::Registry ops = with_channel_ops();
  ops.add("Abort", [](co::Call& call) { call.rendezvous().abort(co::Error(co::Code::aborted, "enough")); });
  const Cluster c(2, {}, {.ops = ops});
  Pending here = c.start(c.ctx.rendezvous().recv(task(1), "never"));
  Pending there = c.start(recv_on(c.worker(1), client_task(), "never").fetch());
  c.worker(0).run("Abort");
  check_error(here.error(), co::Code::aborted, "enough");
  check_error(there.error(), co::Code::aborted, "enough");
}

TEST_CASE("a worker that stops first sends what it had accepted", "[loss][close]") {
  const Channels c(2, {.peer_bytes = 64 * mib});
  Pending any = c.start(c.here.recv_any("never"));
  c.send(0, task(1), "last", ramp(2 * mib));
  c.send(0, client_task(), "last", ramp(2 * mib));
  c.wait(c.servers[0].stop());
  CHECK(c.recv(1, task(0), "last") == ramp(2 * mib));
  CHECK(c.wait(c.here.recv(task(0), "last")) == ramp(2 * mib));
  check_error(c.error_of(recv_on(c.worker(1), task(0), "last").fetch()), co::Code::unavailable, task(0));
  check_error(c.error_of(c.here.recv(task(0), "last")), co::Code::unavailable, task(0));

  CHECK_FALSE(any.done());
  c.wait(c.servers[1].stop());
  check_error(any.error(), co::Code::unavailable);
}

TEST_CASE("a receive from a task that is replaced fails, and its successor starts afresh", "[loss][update]") {
  Channels c(2);
  Pending here = c.start(c.here.recv(task(1), "x"));
  Pending there = c.start(recv_on(c.worker(0), task(1), "x").fetch());
  Pending undisturbed = c.start(recv_on(c.worker(0), client_task(), "x").fetch());
  c.send(1, task(0), "stale", number(1));
  c.await_channels(task(0), 3);
  c.spec.set("worker", 1, c.add_server({.ops = with_channel_ops()}).address());
  c.wait(c.ctx.update(c.spec));
  check_error(here.error(), co::Code::aborted, task(1));
  check_error(there.error(), co::Code::aborted, task(1));

  c.send(1, task(0), "stale", number(2));
  CHECK(c.recv(0, task(1), "stale") == number(2));
  c.wait(c.here.send(task(0), "x", number(3)));
  CHECK(undisturbed.get() == number(3));
  c.await_stats(task(0), holds_nothing);
}

TEST_CASE("received tensors stay as they are, however many are kept", "[channel]") {
  std::vector<co::Tensor> kept;
  {
    const Channels c(1);
    co::Tensor mine = ramp(256U << 10U);
    for (int i = 0; i < 50; ++i) {
      c.send(0, client_task(), "x", ramp(256U << 10U, i));
      kept.push_back(c.wait(c.here.recv(task(0), "x")));
    }
    c.wait(c.here.send(client_task(), "x", mine));
    mine.mutable_values<int>()[0] = -1;
    CHECK(c.wait(c.here.recv(client_task(), "x")) == kept[0]);
  }
  for (int i = 0; i < 50; ++i) CHECK(kept[i] == ramp(256U << 10U, i));
}

TEST_CASE("a send that times out has sent nothing", "[channel][cancel]") {
  const Channels c(1, {.channel_bytes = mib});
  c.wait(c.here.send(task(0), "x", ramp(mib, 1)));
  check_error(c.error_of(co::within(5ms, c.here.send(task(0), "x", ramp(mib, 2)))), co::Code::deadline_exceeded);
  CHECK(c.recv(0, client_task(), "x") == ramp(mib, 1));
  c.wait(c.here.send(task(0), "x", number(3)));
  CHECK(c.recv(0, client_task(), "x") == number(3));
}

TEST_CASE("with one compute thread, 1,000 kernels that all wait in recv complete", "[kernel]") {
  const Cluster c(1, {}, {.ops = with_channel_ops(), .threads = 1});
  std::vector<co::Handle> waiting;
  waiting.reserve(1000);
  for (int i = 0; i < 1000; ++i) waiting.push_back(recv_on(c.worker(0), client_task(), std::to_string(i)));
  c.await_stats(0, [](const co::Stats& stats) { return stats.channels == 1000; });
  for (int i = 999; i >= 0; --i) REQUIRE(c.ctx.rendezvous().try_send(task(0), std::to_string(i), ramp(4, i)));
  CHECK(c.fetch(c.worker(0).run("Concat", waiting, co::attr("axis", 0))) == ramp(4000));
}

TEST_CASE("a set of steps keeps the fewest ranges", "[step_set]") {
  std::mt19937 random(GENERATE(1U, 2U, 3U));
  const std::uint64_t base = GENERATE(std::uint64_t{0}, std::numeric_limits<std::uint64_t>::max() - 99);
  co::detail::StepSet steps;
  std::array<bool, 100> model{};
  for (int round = 0; round < 80; ++round) {
    const std::size_t first = random() % model.size();
    const std::size_t last = std::min(first + (random() % 4), model.size() - 1);
    steps.insert(base + first, base + last);
    for (std::size_t i = first; i <= last; ++i) model[i] = true;
    std::size_t runs = 0;
    for (std::size_t i = 0; i < model.size(); ++i) {
      REQUIRE(steps.contains(base + i) == model[i]);
      if (model[i] && (i == 0 || !model[i - 1])) ++runs;
    }
    REQUIRE(steps.runs() == runs);
  }
}
