// What every transport must do, on both kinds of loop.

#include "authority.hpp"
#include "net/pair.hpp"

namespace {

struct Path {
  co::ServerOptions options{};
  bool own_loops = true;
  std::shared_ptr<bench::Authority> authority{};
};

/// The rest of the test runs once for each.
Path each_path() {
  Path path;
  path.options.transport = GENERATE(co::Transport::tcp, co::Transport::shared_memory);
  path.own_loops = GENERATE(true, false);
  const bool tls = GENERATE(false, true);
  if (tls) {
    path.authority = std::make_shared<bench::Authority>();
    path.options.tls = path.authority->issue();
  }
  UNSCOPED_INFO(to_string(path.options.transport) << (tls ? ", TLS" : "") << (path.own_loops ? ", polled" : ", woken"));
  return path;
}

}  // namespace

TEST_CASE("The path in use is the one that was asked for, and is visible", "[threads]") {
  const Path path = each_path();
  Pair pair(path.options, path.own_loops);
  for (int side = 0; side < 2; ++side) {
    CHECK(pair.stats(side).links == 1);
    CHECK(pair.stats(side).shared_memory_links == (path.options.transport == co::Transport::tcp ? 0U : 1U));
  }
}

TEST_CASE("Tensors of every size arrive whole and in order, both ways at once", "[threads]") {
  const Path path = each_path();
  Pair pair(path.options, path.own_loops);
  // Round the largest inline tensor, a ring's record, the smallest shared buffer, and a chunk, which is a whole ring.
  std::vector<std::size_t> sizes{0, 4, 52, 60, 1'000'004};
  for (const std::size_t edge : {4096, 16'384, 32'768, 262'144}) sizes.insert(sizes.end(), {edge - 4, edge, edge + 4});

  for (const bool from_loop : {false, true}) {
    for (std::size_t i = 0; i < 2 * sizes.size(); ++i) {
      const int side = static_cast<int>(i % 2);
      const int first = static_cast<int>(i);
      pair.send(side, "x", from_loop ? pair.make(side, sizes[i / 2], first) : ramp(sizes[i / 2], first));
    }
    for (std::size_t i = 0; i < 2 * sizes.size(); ++i) {
      INFO(sizes[i / 2] << " bytes");
      CHECK(pair.receive(1 - static_cast<int>(i % 2), "x") == ramp(sizes[i / 2], static_cast<int>(i)));
    }
  }
  for (int side = 0; side < 2; ++side) eventually([&] { return holds_nothing(pair.stats(side)); });
}

TEST_CASE("Many short messages keep their order while the queues wrap", "[threads]") {
  const Path path = each_path();
  Pair pair(path.options, path.own_loops);
  constexpr int count = 1500;
  const auto message = [](int i) { return ramp(4 * static_cast<std::size_t>(i % 400), i); };
  for (int i = 0; i < count; ++i) REQUIRE(pair.ends[0].try_send(task(1), "x", message(i)));
  for (int i = 0; i < count; ++i) REQUIRE(pair.receive(1, "x") == message(i));
}

TEST_CASE("A small message passes a large one that was sent before it", "[threads]") {
  const Path path = each_path();
  Pair pair(path.options, path.own_loops);
  const co::Tensor large = ramp(std::size_t{8} << 20U);
  const auto send_both = [](co::Rendezvous end, co::Tensor tensor) -> co::Async<> {
    end.try_send(task(1), "large", tensor);
    co_await end.send(task(1), "small", number(1));
  };
  const auto note_arrival = [](co::Rendezvous end, std::string name,
                               std::shared_ptr<std::string> order) -> co::Async<> {
    co_await end.recv(task(0), name);
    *order += name + " ";
  };
  const auto order = std::make_shared<std::string>();
  auto arrivals = pair.hosts[1]->start(
      co::all(note_arrival(pair.ends[1], "large", order), note_arrival(pair.ends[1], "small", order)));
  eventually([&] { return pair.stats(1).channels == 2; });
  // On a loop with two threads the large one could be written before the small one is queued.
  if (path.own_loops) {
    pair.hosts[0]->start(send_both(pair.ends[0], large)).get();
  } else {
    pair.send(0, "small", number(1));
    pair.send(0, "large", large);
  }
  arrivals.get();
  CHECK(*order == "small large ");
}

TEST_CASE("A full channel holds its sender back until a value is received", "[threads]") {
  Path path = each_path();
  path.options.limits.channel_bytes = 100'000;
  Pair pair(path.options, path.own_loops);
  pair.send(0, "x", pair.make(0, 200'000, 1));
  CHECK_FALSE(pair.ends[0].try_send(task(1), "x", number(0)));
  Pending<> second = pair.start_send(0, "x", pair.make(0, 200'000, 2));
  pair.send(0, "other", number(3));
  CHECK(pair.receive(1, "other") == number(3));
  CHECK_FALSE(second.done());
  CHECK(pair.receive(1, "x") == ramp(200'000, 1));
  second.get();
  CHECK(pair.receive(1, "x") == ramp(200'000, 2));
}

TEST_CASE("What was accepted before a stop arrives, and never changes afterwards", "[threads]") {
  const Path path = each_path();
  Pair pair(path.options, path.own_loops);
  co::Tensor tensor = pair.make(0, 400'000);
  pair.send(0, "x", tensor);
  pair.hosts[0]->start(pair.servers[0].stop()).get();
  std::ranges::fill(tensor.mutable_values<int>(), -1);
  CHECK(pair.receive(1, "x") == ramp(400'000));
  check_error(pair.start_receive(1, "x").error(), co::Code::unavailable, task(0), "stopped");
}

TEST_CASE("A peer that vanishes fails what waits for it, and not what it had sent", "[threads]") {
  const Path path = each_path();
  Pair pair(path.options, path.own_loops);
  pair.send(0, "x", pair.make(0, 400'000));
  const co::Tensor kept = pair.receive(1, "x");
  Pending<co::Tensor> waiting = pair.start_receive(1, "x");
  pair.hosts[0].reset();
  check_error(waiting.error(), co::Code::unavailable, task(0));
  CHECK(kept == ramp(400'000));
}
