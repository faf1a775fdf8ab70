// The collectives on the caller's memory: their results, and what they refuse.

#include <array>
#include <functional>

#include "session/peer_cluster.hpp"

namespace {

using Ints = std::vector<int>;
using Sizes = std::vector<std::size_t>;

constexpr int untouched = -7;

int element(int rank, std::size_t at) { return (rank * 1'000'000) + static_cast<int>(at); }

Ints elements(int rank, std::size_t count, std::size_t first = 0) {
  Ints values(count);
  std::iota(values.begin(), values.end(), element(rank, first));
  return values;
}

Ints sums(int ranks, std::size_t count, std::size_t first = 0) {
  Ints values(count);
  for (std::size_t i = 0; i < count; ++i)
    values[i] = (1'000'000 * ranks * (ranks - 1) / 2) + (ranks * static_cast<int>(first + i));
  return values;
}

Ints joined(int ranks, const std::function<Ints(int)>& part) {
  Ints all;
  for (int rank = 0; rank < ranks; ++rank) std::ranges::copy(part(rank), std::back_inserter(all));
  return all;
}

std::size_t before(const Sizes& counts, int rank) {
  return std::accumulate(counts.begin(), counts.begin() + rank, std::size_t{0});
}

Sizes even_split(std::size_t total, int ranks) {
  Sizes counts(ranks, total / ranks);
  for (std::size_t rank = 0; rank < total % ranks; ++rank) ++counts[rank];
  return counts;
}

/// Gives each rank `count(rank)` elements and a `to` that is one too long, and checks both afterwards.
void check_call(const PeerCluster& c, const char* what, const std::function<std::size_t(int)>& count,
                const std::function<Ints(int)>& expected,
                const std::function<co::Async<>(const co::Group&, const Ints&, Ints&)>& call) {
  INFO(what);
  std::vector<Ints> from;
  std::vector<Ints> to;
  for (const int rank : c.all()) {
    from.push_back(elements(rank, count(rank)));
    to.emplace_back(expected(rank).size() + 1, untouched);
  }
  c.wait_on(c.all(), [&](int rank) { return call(c.groups[rank], from[rank], to[rank]); });
  for (const int rank : c.all()) {
    Ints wanted = expected(rank);
    wanted.push_back(untouched);
    CHECK((to[rank] == wanted));
    CHECK((from[rank] == elements(rank, count(rank))));
  }
}

void check_even_calls(const PeerCluster& c, std::size_t n) {
  const int ranks = c.groups[0].size();
  const int root = ranks / 2;
  const Sizes split = even_split(n, ranks);
  const auto each = [n](int /*rank*/) { return n; };
  const auto gathered = [&](int /*rank*/) { return joined(ranks, [&](int from) { return elements(from, n); }); };
  check_call(
      c, "all_reduce", each, [&](int) { return sums(ranks, n); },
      [](auto& group, auto& from, auto& to) { return group.all_reduce_into(from, to); });
  check_call(c, "all_gather", each, gathered,
             [](auto& group, auto& from, auto& to) { return group.all_gather_into(from, to); });
  check_call(
      c, "reduce_scatter", each, [&](int rank) { return sums(ranks, split[rank], before(split, rank)); },
      [](auto& group, auto& from, auto& to) { return group.reduce_scatter_into(from, to); });
  check_call(
      c, "all_to_all", each,
      [&](int rank) {
        return joined(ranks, [&](int from) { return elements(from, split[rank], before(split, rank)); });
      },
      [](auto& group, auto& from, auto& to) { return group.all_to_all_into(from, to); });
  check_call(
      c, "reduce", each, [&](int rank) { return rank == root ? sums(ranks, n) : Ints(); },
      [&](auto& group, auto& from, auto& to) { return group.reduce_into(from, to, root); });
  check_call(
      c, "gather", each, [&](int rank) { return rank == root ? gathered(rank) : Ints(); },
      [&](auto& group, auto& from, auto& to) {
        return group.gather_into(from, group.rank() == root ? to : co::Elements(), root);
      });
  check_call(
      c, "scatter", [&](int rank) { return rank == root ? n : 0; },
      [&](int rank) { return elements(root, split[rank], before(split, rank)); },
      [&](auto& group, auto& from, auto& to) { return group.scatter_into(from, to, root); });
}

void check_uneven_calls(const PeerCluster& c, std::size_t n) {
  const int ranks = c.groups[0].size();
  const auto between = [n](int from, int to) { return n * static_cast<std::size_t>((from + (2 * to) + 2) % 3) / 2; };
  std::vector<Sizes> sent(ranks);
  std::vector<Sizes> received(ranks);
  for (const int from : c.all()) {
    for (const int to : c.all()) {
      sent[from].push_back(between(from, to));
      received[to].push_back(between(from, to));
    }
  }
  const Sizes& counts = sent[0];
  check_call(
      c, "all_gather", [&](int rank) { return counts[rank] + 1; },
      [&](int) { return joined(ranks, [&](int from) { return elements(from, counts[from]); }); },
      [&](auto& group, auto& from, auto& to) { return group.all_gather_into(from, to, counts); });
  check_call(
      c, "reduce_scatter", [&](int) { return before(counts, ranks); },
      [&](int rank) { return sums(ranks, counts[rank], before(counts, rank)); },
      [&](auto& group, auto& from, auto& to) { return group.reduce_scatter_into(from, counts, to); });
  check_call(
      c, "all_to_all", [&](int rank) { return before(sent[rank], ranks); },
      [&](int rank) {
        return joined(ranks, [&](int from) { return elements(from, between(from, rank), before(sent[from], rank)); });
      },
      [&](auto& group, auto& from, auto& to) {
        return group.all_to_all_into(from, sent[group.rank()], to, received[group.rank()]);
      });
}

void check_in_place(const PeerCluster& c, std::size_t n) {
  const int ranks = c.groups[0].size();
  const std::size_t whole = n * ranks;
  std::vector<Ints> data(ranks);
  const auto run = [&](const std::function<co::Async<>(const co::Group&, std::span<int>, std::span<int>)>& call) {
    for (const int rank : c.all()) data[rank] = elements(rank, whole);
    c.wait_on(c.all(),
              [&](int rank) { return call(c.groups[rank], data[rank], std::span(data[rank]).subspan(rank * n, n)); });
  };
  run([](const co::Group& group, auto all, auto /*own*/) { return group.all_reduce_into(all, all); });
  for (const Ints& got : data) CHECK((got == sums(ranks, whole)));
  run([&](const co::Group& group, auto all, auto /*own*/) { return group.broadcast_in_place(all, ranks - 1); });
  for (const Ints& got : data) CHECK((got == elements(ranks - 1, whole)));
  run([](const co::Group& group, auto all, auto own) { return group.all_gather_into(own, all); });
  for (const Ints& got : data) CHECK((got == joined(ranks, [&](int from) { return elements(from, n, from * n); })));
  run([](const co::Group& group, auto all, auto own) { return group.reduce_scatter_into(all, own); });
  for (const int rank : c.all())
    CHECK(std::ranges::equal(std::span(data[rank]).subspan(rank * n, n), sums(ranks, n, rank * n)));
}

/// Repeats a few small calls, as a solver does, with now and then a message or a mismatch between them.
co::Async<bool> repeat_small_calls(co::Session session, co::Group all, int rounds) {
  const int rank = all.rank();
  const int ranks = all.size();
  const auto width = static_cast<std::size_t>(ranks);
  bool right = true;
  for (int round = 0; round < rounds; ++round) {
    const std::size_t n = round % 64 < 48 ? 3 : 300;
    const auto first = static_cast<std::size_t>(round);
    const Ints own = elements(rank, n * width, first);
    Ints got = own;
    co_await all.all_reduce_into(got, got);
    right = right && got == sums(ranks, n * width, first);
    got = own;
    co_await all.broadcast_in_place(got, 1);
    right = right && got == elements(1, n * width, first);
    co_await all.all_to_all_into(own, got);
    right = right && got == joined(ranks, [&](int from) { return elements(from, n, first + (rank * n)); });
    co_await all.gather_into(std::span(own).first(n), got, 1);
    right = right && (rank != 1 || got == joined(ranks, [&](int from) { return elements(from, n, first); }));
    co_await all.barrier();
    if (round % 16 == 5) {
      const co::Rendezvous channels = session.rendezvous();
      co_await channels.send_from(session.task((rank + 1) % ranks), "x", own);
      co_await all.barrier();
      co_await channels.recv_into(session.task((rank + ranks - 1) % ranks), "x", got);
      right = right && got == elements((rank + ranks - 1) % ranks, n * width, first);
    }
    if (round % 16 == 11) {
      got = own;
      const co::Result<> mixed =
          co_await co::attempt(rank == 0 ? all.broadcast_in_place(got, 1) : all.all_reduce_into(got, got));
      right = right && !mixed && mixed.error().code() == co::Code::invalid_argument && got == own;
    }
  }
  co_return right;
}

}  // namespace

TEST_CASE("each collective on the caller's memory gives its result, and writes nothing else", "[into]") {
  const co::Transport transport = EACH_TRANSPORT;
  PeerCluster c(GENERATE(1, 2, 3, 4, 7), {.transport = transport});
  c.found();
  // Either side of each change of algorithm.
  for (const std::size_t n : {0, 1, 10, 1500, 5000, 14'001, 70'003}) {
    INFO(n << " elements on " << c.names.size() << " ranks");
    check_even_calls(c, n);
    check_uneven_calls(c, n);
    check_in_place(c, n);
  }
  if (c.names.size() == 2) check_in_place(c, 1'200'000);
  c.await_nothing_held(c.all());
}

TEST_CASE("a call on the caller's memory matches the call on a tensor", "[into]") {
  PeerCluster c(2, {.transport = EACH_TRANSPORT});
  c.found();
  for (const std::size_t n : {5, 10'000, 200'000}) {
    Ints own = elements(0, n);
    Pending<> in_place = c.start(c.groups[0].all_reduce_into(own, own));
    const co::Tensor sum = c.wait(c.groups[1].all_reduce(co::Tensor::of<int>({n}, elements(1, n))));
    in_place.get();
    CHECK((own == sums(2, n)));
    CHECK(std::ranges::equal(sum.values<int>(), own));
  }
  std::array<std::array<bool, 3>, 2> flags{{{true, true, false}, {true, false, false}}};
  c.wait_on(c.all(), [&](int rank) {
    return c.groups[rank].all_reduce_into(flags.at(rank), flags.at(rank), co::Reduce::bit_xor);
  });
  CHECK(flags[1] == std::array{false, true, false});
}

TEST_CASE("a call whose ranges are wrong fails at once, and on every member", "[into][mismatch]") {
  PeerCluster c(3);
  c.found();
  const std::size_t n = GENERATE(6, 90'000);
  std::vector<Ints> from(3, Ints(n, 1));
  std::vector<Ints> to(3, Ints(3 * n, untouched));
  const std::span<int> own(to[1]);
  std::vector<float> floats(n);
  const Sizes counts{1, 2, 3};
  const co::Group& odd = c.groups[1];
  const auto refuse = [&](co::Async<> wrong, const char* part) {
    check_blames(c.error_of(std::move(wrong)), co::Code::invalid_argument, 1, part);
    for (Pending<>& call :
         c.start_on({0, 2}, [&](int rank) { return c.groups[rank].all_reduce_into(from[rank], to[rank]); }))
      check_blames(call.error(), co::Code::invalid_argument, 1, part);
  };
  refuse(odd.all_reduce_into(from[1], own.first(n - 1)), "`to` has");
  refuse(odd.all_gather_into(from[1], own.subspan(1)), "`to` has");
  refuse(odd.all_reduce_into(from[1], floats), "holds f32");
  refuse(odd.all_reduce_into(own.subspan(1, n), own), "overlap");
  refuse(odd.all_gather_into(own.first(n), own), "overlap");
  refuse(odd.all_to_all_into(own, own), "overlap");
  refuse(odd.all_gather_into(from[1], own, std::span(counts).first(2)), "2 counts");
  refuse(odd.reduce_scatter_into(std::span(from[1]).first(5), counts, own), "`from` has");
  refuse(odd.all_gather_into(from[1], own, Sizes{SIZE_MAX, 2, 3}), "larger than any memory");
  for (const Ints& kept : to) CHECK(std::ranges::count(kept, untouched) == std::ssize(kept));
  c.check_sums(c.all());

  const std::span<std::byte> bytes = std::as_writable_bytes(own);
  check_error(error_of([&] { co::Elements(co::DType::i32, bytes.subspan(1, 4)); }), co::Code::invalid_argument,
              "aligned");
}

TEST_CASE("members whose ranges or counts disagree all fail, and their memory stays as it was", "[into][mismatch]") {
  PeerCluster c(3, {.transport = EACH_TRANSPORT});
  c.found();
  const std::size_t n = GENERATE(3, 90'000);
  std::vector<Ints> data(3, elements(0, 6 * n));
  const auto differ = [&](const char* part,
                          const std::function<co::Async<>(const co::Group&, std::span<int>, bool)>& call) {
    for (Pending<>& wrong : c.start_on(c.all(), [&](int rank) { return call(c.groups[rank], data[rank], rank == 2); }))
      check_blames(wrong.error(), co::Code::invalid_argument, 2, part);
    for (const Ints& kept : data) CHECK((kept == elements(0, 6 * n)));
  };
  differ("shape", [](auto& group, auto all, bool odd) {
    return group.all_reduce_into(all.subspan(odd ? 1 : 0), all.subspan(odd ? 1 : 0));
  });
  differ("shape", [](auto& group, auto all, bool odd) { return group.broadcast_in_place(all.subspan(odd ? 1 : 0)); });
  differ("counts", [&](auto& group, auto all, bool odd) {
    return group.reduce_scatter_into(all.first(3 * n), Sizes{n + (odd ? 2 : 1), n - (odd ? 2 : 1), n}, all.last(3 * n));
  });
  differ("counts send", [&](auto& group, auto all, bool odd) {
    return group.all_to_all_into(all.first(3 * n), Sizes{n - (odd ? 1 : 0), n, n}, all.last(3 * n), Sizes{n, n, n});
  });
  differ("`to` has", [&](auto& group, auto all, bool odd) {
    return group.scatter_into(all.first(3 * n), all.last(odd ? n - 1 : n));
  });
  c.check_sums(c.all());
  c.await_nothing_held(c.all());
}

TEST_CASE("small calls that repeat stay right, whatever comes between them", "[into][threads]") {
  const int ranks = GENERATE(2, 3);
  const bool drives = GENERATE(false, true);
  PeerCluster c(ranks, {}, {0, 1, 2});
  c.found();
  std::vector<std::future<bool>> runs;
  for (const int rank : c.all()) {
    runs.push_back(std::async(std::launch::async, [&, rank] {
      co::Runtime& loop = c.loops.at(rank);
      bool right = drives || loop.wait(repeat_small_calls(c.session(rank), c.groups[rank], 400));
      for (int round = 0; drives && round < 2000; ++round) {
        const std::array own{round + rank};
        std::array sum{0};
        loop.drive(c.groups[rank].all_reduce_into(own, sum));
        right = right && sum[0] == (ranks * round) + (ranks * (ranks - 1) / 2);
      }
      return right;
    }));
  }
  for (std::future<bool>& run : runs) CHECK(run.get());
  c.await_nothing_held(c.all());
}

TEST_CASE("two threads may call one group at once", "[into][threads]") {
  PeerCluster c(2, {}, {0, 1});
  c.found();
  std::vector<std::future<void>> runs;
  for (const int rank : {0, 0, 1, 1}) {
    runs.push_back(std::async(std::launch::async, [&, rank] {
      for (int round = 0; round < 2000; ++round) c.loops.at(rank).drive(c.groups[rank].barrier());
    }));
  }
  for (std::future<void>& run : runs) run.get();
  c.check_sums(c.all());
}

TEST_CASE("a shape that is wrong and too large is a mismatch, and the group goes on", "[mismatch]") {
  PeerCluster c(2, {.max_memory = 1024 * kib});
  c.found();
  auto gathers =
      c.start_on(c.all(), [&](int rank) { return c.groups[rank].all_gather(ramp(rank == 0 ? 800 * kib : 8)); });
  for (Pending<co::Tensor>& gather : gathers) check_error(gather.error(), co::Code::invalid_argument, "shape");
  c.check_sums(c.all());
}

TEST_CASE("a large group keeps the bits of rank order, and lets go of the links that formed it", "[into][groups]") {
  constexpr int ranks = 20;
  PeerCluster c(ranks, {.transport = EACH_TRANSPORT});
  c.found();
  const auto by_tree =
      c.wait_on(c.all(), [&](int rank) { return c.session(rank).group("tree", {}, {co::ReduceOrder::tree}); });
  constexpr std::size_t n = 40'000;
  std::vector<std::vector<co::BFloat16>> halves(ranks);
  std::vector<float> sum(n);
  for (const int rank : c.all()) {
    for (std::size_t i = 0; i < n; ++i) {
      const auto term = halves[rank].emplace_back(static_cast<float>((i * (rank + 3)) % 997) / 7.F);
      sum[i] += static_cast<float>(term);
    }
  }
  c.wait_on(c.all(),
            [&](int rank) { return c.groups[rank].all_reduce_into(halves[rank], halves[rank], co::Reduce::mean); });
  for (const auto& got : halves) {
    CHECK(std::ranges::equal(got, sum, [](co::BFloat16 mean, float total) {
      return static_cast<float>(mean) == static_cast<float>(co::BFloat16(total / ranks));
    }));
  }
  check_in_place(c, 1000);
  c.await_stats(0, [](const co::Stats& stats) { return stats.links <= 12; });

  // A task that has no link to the first keeps its place there.
  co::ServerOptions twin = c.options_of(7);
  twin.listen = "127.0.0.1:0";
  const co::Server elsewhere = c.wait(co::Server::start(twin));
  check_error(c.error_of(elsewhere.session().group("all")), co::Code::already_exists, task(7));

  // The links come back when they are needed.
  check_even_calls(c, 9000);
  c.groups = by_tree;
  c.check_sums(c.all());
  c.groups = c.wait_on(c.all(), [&](int rank) { return c.session(rank).regroup("all"); });
  c.check_sums(c.all());
}

TEST_CASE("members that give different orders are refused", "[groups]") {
  const PeerCluster c(2);
  const auto found = [&](int rank) {
    return c.session(rank).group("g", {}, {rank == 0 ? co::ReduceOrder::ranks : co::ReduceOrder::tree});
  };
  for (Pending<co::Group>& founding : c.start_on(c.all(), found))
    check_error(founding.error(), co::Code::invalid_argument, "order");
}
