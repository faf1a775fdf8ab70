// Once a wait has ended, the caller's memory is never touched. Each test frees that memory at once, so that
// AddressSanitizer sees any later use, after filling it with what would give a wrong result.

#include <optional>

#include "session/peer_cluster.hpp"

namespace {

class Memory {
 public:
  Memory(std::size_t bytes, int first) : values_(bytes / 4) { std::iota(values_.begin(), values_.end(), first); }

  std::span<int> span() { return values_; }
  void free() {
    std::ranges::fill(values_, -1);
    values_ = std::vector<int>();
  }
  bool is(const co::Tensor& tensor) const { return std::ranges::equal(values_, tensor.values<int>()); }

 private:
  std::vector<int> values_;
};

/// More than a ring or a socket holds, so that a transfer to a frozen task stops half-way.
constexpr std::size_t huge_bytes = 12 * kib * kib;

void await_bytes_in_flight(const PeerCluster& c, int index) {
  c.await_stats(index, [](const co::Stats& stats) { return stats.buffered_bytes != 0; });
}

/// The wait is in a child of the coroutine that owns the memory.
co::Async<> own_and_wait(std::function<co::Async<>(std::span<int>)> call) {
  Memory data(huge_bytes, 0);
  co_await co::within(1h, call(data.span()));
}

}  // namespace

TEST_CASE("a collective whose wait has ended goes on in a copy", "[into][lease]") {
  PeerCluster c(GENERATE(2, 3), {.transport = EACH_TRANSPORT}, {1});
  c.found();
  const std::size_t bytes = GENERATE(as<std::size_t>(), 16, 40 * kib, huge_bytes);
  const std::vector<int> others = without(c.all(), 0);
  Memory from(bytes, 0);
  Memory to(bytes, 0);
  const auto call = [&] { return c.groups[0].all_reduce_into(from.span(), to.span()); };
  std::vector<Pending<co::Tensor>> sums;
  std::optional<Freeze> frozen;

  SECTION("before the others call") {
    check_error(c.error_of(co::within(1ms, call())), co::Code::deadline_exceeded, task(1));
  }
  SECTION("without ever being awaited") { std::ignore = call(); }
  SECTION("while its own loop is frozen") {
    const Freeze own(c.runtime);
    std::ignore = call();
  }
  SECTION("while another member is frozen in the middle") {
    sums = c.start_sum(others, bytes);
    c.await_stats(1, [](const co::Stats& stats) { return stats.pending_ops == 1; });
    frozen.emplace(c.loops.at(1));
    Pending<> cancelled = c.start(call());
    std::ignore = c.still_waits(cancelled);
    cancelled.cancel();
    std::ignore = cancelled.result();  // a small one may have ended
  }
  from.free();
  to.free();
  frozen.reset();
  if (sums.empty()) sums = c.start_sum(others, bytes);
  for (Pending<co::Tensor>& sum : sums) CHECK(sum.get() == sum_of_ramps(bytes, c.all()));
  c.check_sums(c.all());
  c.await_nothing_held(c.all());
}

TEST_CASE("the end of the waiter's loop ends the lease before the memory goes", "[into][lease]") {
  PeerCluster c(2, {.transport = EACH_TRANSPORT}, {1});
  c.found();
  const auto abandon = [&](const std::function<co::Async<>(std::span<int>)>& call) {
    asio::io_context other;
    asio::co_spawn(other, own_and_wait(call), [](const std::exception_ptr&) {});
    other.poll();
    c.await_stats(0, [](const co::Stats& stats) { return stats.pending_ops == 1; });
    c.wait(co::sleep(5ms));  // the call has reached the group's loop
  };
  {
    const Freeze frozen = c.freeze(1);
    abandon([&](std::span<int> data) { return c.groups[0].all_reduce_into(data, data); });
    abandon([&](std::span<int> data) { return c.rendezvous(0).send_from(task(1), "x", data); });
  }
  CHECK(c.start_sum({1}, huge_bytes)[0].get() == sum_of_ramps(huge_bytes, c.all()));
  CHECK(c.wait(c.rendezvous(1).recv(task(0), "x")) == ramp(huge_bytes));
}

TEST_CASE("a wait may be dropped on another thread at any moment", "[into][lease][threads]") {
  PeerCluster c(3, {.transport = EACH_TRANSPORT}, {1});
  c.found();
  for (int round = 0; round < 40; ++round) {
    const std::size_t bytes = round % 4 == 0 ? 64 : 2 * kib * kib;
    const co::Tensor expected = sum_of_ramps(bytes, c.all());
    Memory data(bytes, 0);
    auto sums = c.start_sum({1, 2}, bytes);
    {
      const co::Async<> dropped = c.groups[0].all_reduce_into(data.span(), data.span());
      std::this_thread::sleep_for(round * round * 5us);
    }
    data.free();
    for (Pending<co::Tensor>& sum : sums) REQUIRE(sum.get() == expected);
  }
}

TEST_CASE("a loss, or a stop, ends the use of the caller's memory on every link", "[into][lease][loss]") {
  PeerCluster c(3, {.transport = EACH_TRANSPORT, .stop_timeout = 200ms}, {1, 2});
  c.found();
  Memory data(huge_bytes, 0);
  auto sums = c.start_sum({1, 2}, huge_bytes);
  for (const int rank : {1, 2}) c.await_stats(rank, [](const co::Stats& stats) { return stats.pending_ops == 1; });
  {
    // Pieces for task 1 are still queued when the wait fails.
    const Freeze frozen = c.freeze(1);
    Pending<> waiting = c.start(c.groups[0].all_reduce_into(data.span(), data.span()));
    await_bytes_in_flight(c, 0);
    SECTION("a loss") {
      c.kill(2);
      check_blames(waiting.error(), co::Code::unavailable, 2);
    }
    SECTION("a stop") {
      c.kill(0);
      check_error(waiting.error(), co::Code::aborted);
    }
    data.free();
  }
  check_error(sums[0].error(), co::Code::unavailable);
}

TEST_CASE("send_from and recv_into pair with each other, and with send and recv", "[into][channel]") {
  const PeerCluster c(2, {.transport = EACH_TRANSPORT});
  const int receiver = GENERATE(0, 1);
  const co::Rendezvous out = c.rendezvous(0);
  const co::Rendezvous in = c.rendezvous(receiver);
  for (const std::size_t bytes : {std::size_t{0}, std::size_t{4}, 4 * kib, 5 * kib, 3 * kib * kib}) {
    INFO(bytes << " bytes");
    Memory from(bytes, 5);
    Memory early(bytes, 0);
    Memory second(bytes, 0);
    Memory late(bytes + 4, 0);
    std::array posted{c.start(in.recv_into(task(0), "x", early.span())),
                      c.start(in.recv_into(task(0), "x", second.span()))};
    c.wait(out.send_from(task(receiver), "x", from.span()));
    c.wait(out.send(task(receiver), "x", ramp(bytes, 6).reshaped({1, bytes / 4})));
    for (int i = 0; i < 2; ++i) c.wait(out.send_from(task(receiver), "x", from.span()));
    from.free();
    for (Pending<std::size_t>& count : posted) CHECK(count.get() == bytes / 4);
    CHECK(early.is(ramp(bytes, 5)));
    CHECK(second.is(ramp(bytes, 6)));
    CHECK(c.wait(in.recv_into(task(0), "x", late.span())) == bytes / 4);
    CHECK(late.span().back() == static_cast<int>(bytes / 4));
    CHECK(c.wait(in.recv(task(0), "x")) == ramp(bytes, 5));
  }
  c.await_nothing_held(c.all());
}

TEST_CASE("a value that does not fit stays for the next receive", "[into][channel]") {
  const PeerCluster c(2);
  const std::size_t bytes = GENERATE(as<std::size_t>(), 8, 300 * kib);
  Memory too_short(bytes - 4, 0);
  std::vector<float> floats(bytes);
  Pending<std::size_t> waiting = c.start(c.rendezvous(1).recv_into(task(0), "x", too_short.span()));
  c.wait(c.rendezvous(0).send(task(1), "x", ramp(bytes, 1)));
  check_error(waiting.error(), co::Code::out_of_range, std::to_string(bytes / 4));
  check_error(c.error_of(c.rendezvous(1).recv_into(task(0), "x", floats)), co::Code::invalid_argument, "i32", "f32");
  CHECK(too_short.is(ramp(bytes - 4)));
  CHECK(c.wait(c.rendezvous(1).recv(task(0), "x")) == ramp(bytes, 1));
}

TEST_CASE("a transfer that is cancelled half-way loses nothing", "[into][lease][channel]") {
  const PeerCluster c(2, {.transport = EACH_TRANSPORT}, {0, 1});
  c.wait(c.rendezvous(0).send(task(1), "link", number(1)));
  c.wait(c.rendezvous(1).recv(task(0), "link"));
  Memory from(huge_bytes, 3);
  Memory to(huge_bytes, 0);
  Memory next(huge_bytes, 0);
  Pending<std::size_t> receive = c.start(c.rendezvous(1).recv_into(task(0), "x", to.span()));
  Pending<std::size_t> behind = c.start(c.rendezvous(1).recv_into(task(0), "x", next.span()));
  c.await_stats(1, [](const co::Stats& stats) { return stats.channels == 1; });

  std::optional<Freeze> receiver(std::in_place, c.loops.at(1));
  Pending<> send = c.start(c.rendezvous(0).send_from(task(1), "x", from.span()));
  await_bytes_in_flight(c, 0);
  CHECK(c.still_waits(send));
  send.cancel();
  send.get();
  from.free();
  {
    const Freeze sender = c.freeze(0);
    receiver.reset();
    await_bytes_in_flight(c, 1);
    receive.cancel();
    check_error(receive.error(), co::Code::cancelled);
    to.free();
  }
  CHECK(behind.get() == huge_bytes / 4);
  CHECK(next.is(ramp(huge_bytes, 3)));
}
