// Runs large collectives under a launcher, checks them, and prints what this rank holds and how long an all-reduce
// took.
//
// usage: launch_collectives FLOATS [tree]

#include <coterie/base/async.hpp>
#include <coterie/base/runtime.hpp>
#include <coterie/server/server.hpp>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

namespace co = coterie;

namespace {

float term(int rank, std::size_t at) {
  return static_cast<float>((at + (7 * static_cast<std::size_t>(rank))) % 1009) / 3;
}

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("a wrong result of ") + what);
}

co::Async<> run(std::size_t count, co::ReduceOrder order) {
  co::ServerOptions options = co::ServerOptions::from_environment();
  options.connect_timeout = std::chrono::minutes(2);
  const co::Server server = co_await co::Server::start(std::move(options));
  const co::GroupOptions group_options{order};
  const co::Group all = co_await server.session().group("all", {}, group_options);
  const auto ranks = static_cast<std::size_t>(all.size());
  std::vector<float> own(count);
  std::vector<float> sum(count);
  for (std::size_t i = 0; i < count; ++i) own[i] = term(all.rank(), i);

  co_await all.barrier();
  const auto start = std::chrono::steady_clock::now();
  co_await all.all_reduce_into(own, sum);
  co_await all.barrier();
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  for (std::size_t i = 0; i < count; i += 101) {
    float expected = 0;
    for (int rank = 0; rank < all.size(); ++rank) expected += term(rank, i);
    require(order == co::ReduceOrder::tree ? std::abs(sum[i] - expected) < 0.1F : sum[i] == expected, "all_reduce");
  }

  // The rest is on a part, so that the all-reduce makes most of the traffic.
  const std::size_t share = std::min<std::size_t>(count / ranks, 2500);
  std::vector<float> part(share * ranks);
  const std::span<float> mine = std::span(part).subspan(static_cast<std::size_t>(all.rank()) * share, share);
  co_await all.reduce_scatter_into(std::span(own).first(part.size()), mine);
  co_await all.all_gather_into(mine, part);
  require(order == co::ReduceOrder::tree || std::equal(part.begin(), part.end(), sum.begin()),
          "reduce_scatter and all_gather");
  co_await all.broadcast_in_place(std::span(own).first(part.size()), all.size() / 2);
  require(own[part.size() - 1] == term(all.size() / 2, part.size() - 1), "broadcast");

  // The first rank lets go of the links that only formed the group.
  co::Stats stats = co_await server.stats();
  for (int tries = 0; stats.links > 16 && tries < 600; ++tries) {
    co_await co::sleep(std::chrono::milliseconds(100));
    stats = co_await server.stats();
  }
  co_await all.barrier();
  std::printf("rank %d has %d links; the all-reduce took %.3f s\n", all.rank(), static_cast<int>(stats.links),
              took.count());
  co_await server.stop();
}

}  // namespace

int main(int argc, char** argv) try {
  co::sync_wait(
      run(argc > 1 ? std::stoul(argv[1]) : 100'000, argc > 2 ? co::ReduceOrder::tree : co::ReduceOrder::ranks));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "collectives: %s\n", error.what());
  return 1;
}
