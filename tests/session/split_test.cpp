// `Group::split`.

#include "session/peer_cluster.hpp"

namespace {

std::vector<co::Group> split_all(const PeerCluster& c, const std::vector<int>& colours, const std::vector<int>& keys) {
  return c.wait_on(c.all(), [&](int rank) { return c.groups[rank].split(colours.at(rank), keys.at(rank)); });
}

/// Each round splits, sums in the part at once, and closes it or drops it.
co::Async<> split_often(co::Group all, int rounds) {
  for (int round = 0; round < rounds; ++round) {
    const co::Group part = co_await all.split((all.rank() + round) % 3 == 0 ? 1 : 0);
    const co::Tensor sum = co_await part.all_reduce(number(round));
    if (sum != number(round * part.size())) throw co::Error(co::Code::internal, "a wrong sum");
    if (round % 2 == 0) co_await part.close();
  }
}

}  // namespace

TEST_CASE("split ranks the members of each colour by key, and then by rank", "[groups]") {
  PeerCluster c(6, {.transport = EACH_TRANSPORT});
  c.found();
  const std::vector<co::Group> parts = split_all(c, {7, 0, 7, -1, 7, 0}, {5, 0, -2, 0, 5, 0});
  CHECK(!parts[3]);
  CHECK(parts[0].members() == workers({2, 0, 4}));
  CHECK(parts[5].members() == workers({1, 5}));
  CHECK(parts[0].rank() == 1);
  CHECK(parts[4].name() == "all/7");

  const std::vector<int> in_parts = without(c.all(), 3);
  const auto gathered = c.wait_on(in_parts, [&](int rank) { return parts[rank].all_gather(number(rank)); });
  CHECK(gathered[0] == co::Tensor::of<int>({3}, {2, 0, 4}));
  CHECK(gathered[1] == co::Tensor::of<int>({2}, {1, 5}));

  // A part outlives its parent, and can be split again.
  for (const co::Group& group : c.groups) c.wait(group.close());
  const auto inner = c.wait_on({0, 2, 4}, [&](int rank) { return parts[rank].split(rank == 0 ? 0 : 1); });
  CHECK(inner[0].size() == 1);
  CHECK(inner[1].name() == "all/7/1");
  c.groups[2] = inner[1];
  c.groups[4] = inner[2];
  c.check_sums({2, 4});
}

TEST_CASE("two splits with the same colours give two groups", "[groups]") {
  PeerCluster c(2);
  c.found();
  const std::array parts{split_all(c, {0, 0}, {0, 0}), split_all(c, {0, 0}, {0, 0})};
  const auto sum = [&](int part, int rank) { return c.start(parts.at(part)[rank].all_reduce(number(part + 1))); };
  std::array sums{sum(0, 0), sum(1, 1), sum(1, 0), sum(0, 1)};
  CHECK(sums[0].get() == number(2));
  CHECK(sums[1].get() == number(4));
}

TEST_CASE("a loss fails only the parts that had the task", "[groups]") {
  PeerCluster c(4);
  c.found();
  c.groups = split_all(c, {0, 0, 1, 1}, {0, 0, 1, 0});
  Pending<> waiting = c.start(c.groups[2].barrier());
  c.kill(3);
  check_blames(waiting.error(), co::Code::unavailable, 3);
  c.check_sums({0, 1});
}

TEST_CASE("a member that drops its part, or its wait for it, leaves nobody waiting", "[groups]") {
  PeerCluster c(2);
  c.found();
  co::Group kept;
  SECTION("the part") { kept = split_all(c, {0, 0}, {0, 0})[0]; }
  SECTION("the wait") {
    check_error(c.error_of(co::within(1ms, c.groups[1].split(0))), co::Code::deadline_exceeded);
    kept = c.wait(c.groups[0].split(0));
  }
  check_blames(c.error_of(kept.barrier()), co::Code::unavailable, 1, "closed group 'all/0'");
  c.check_sums(c.all());
}

TEST_CASE("parts that are closed or dropped leave nothing behind", "[groups][threads]") {
  PeerCluster c(3, {}, {1});
  c.found();
  for (Pending<>& run : c.start_on(c.all(), [&](int rank) { return split_often(c.groups[rank], 1500); })) run.get();
  c.await_nothing_held(c.all());
}
