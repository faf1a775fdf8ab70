// A search service whose index lives in its workers' memory, and so outlasts a shard's death and the front end's own.
//
// Run it with no arguments. It starts itself again as each `worker`, and as the second `front-end`.

#include <coterie/coterie.hpp>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <limits>
#include <random>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <sys/wait.h>
#include <csignal>
#include "support/check.hpp"
#include "support/process.hpp"

namespace co = coterie;
using namespace std::chrono_literals;
using support::check;

namespace {

constexpr int shard_count = 3;
constexpr std::size_t shard_rows = 1000;
constexpr std::size_t width = 16;

/// Stands for data that is slow to load.
co::Tensor read_shard(int shard) {
  co::Tensor rows = co::Tensor::empty(co::DType::f32, {shard_rows, width});
  std::mt19937 random(shard);
  for (float& value : rows.mutable_values<float>()) value = std::normal_distribution<float>()(random);
  return rows;
}

// The workers.

struct Index {
  co::Tensor rows;
  std::int64_t first_id;
};

void build(co::Call& call, co::Tensor rows) {
  call.set_resource("shard", co::Lifetime::server, Index{std::move(rows), call.attr<std::int64_t>("first_id")});
}

/// The id of the nearest row, and its squared distance.
std::tuple<co::Tensor, co::Tensor> nearest(co::Call& call, const co::Tensor& query) {
  if (query.shape() != co::Shape{width}) throw co::Error(co::Code::invalid_argument, "the query has the wrong shape");
  const auto index = call.find_resource<Index>("shard", co::Lifetime::server);
  const std::span<const float> rows = index->rows.values<float>();
  const std::span<const float> wanted = query.values<float>();
  std::vector<float> distances(rows.size() / width);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const float gap = rows[i] - wanted[i % width];
    distances[i / width] += gap * gap;
  }
  const auto best = std::ranges::min_element(distances);
  return {co::Tensor::scalar<std::int64_t>(index->first_id + (best - distances.begin())), co::Tensor::scalar(*best)};
}

// The front end.

struct Answer {
  std::int64_t id = -1;
  float distance = std::numeric_limits<float>::infinity();
  int shards = 0;  // that answered in time
};

/// Builds the index on each worker that has none, and says how many that was.
co::Async<int> load_missing(co::Context ctx) {
  const std::vector<co::Device> workers = ctx.devices();
  int loaded = 0;
  for (int shard = 0; shard < shard_count; ++shard) {
    const std::vector<std::string> held = co_await workers[shard].resources(co::Lifetime::server);
    if (std::ranges::find(held, "shard") != held.end()) continue;
    workers[shard].run("Build", read_shard(shard), co::attr("first_id", shard * shard_rows));
    ++loaded;
  }
  co_await ctx.sync();
  co_return loaded;
}

co::Async<Answer> ask(co::Device worker, co::Tensor query) {
  const std::array<co::Handle, 2> outputs = worker.run<2>("Nearest", query);
  const std::tuple<co::Tensor, co::Tensor> hit = co_await co::all(outputs[0].fetch(), outputs[1].fetch());
  co_return Answer{.id = get<0>(hit).item<std::int64_t>(), .distance = get<1>(hit).item<float>(), .shards = 1};
}

/// Asks every shard at once, and makes do with those that answer by the deadline.
co::Async<Answer> search(co::Context ctx, co::Tensor query, std::chrono::milliseconds deadline) {
  std::vector<co::Async<co::Result<Answer>>> asked;
  for (const co::Device& worker : ctx.devices()) asked.push_back(co::attempt(co::within(deadline, ask(worker, query))));
  const std::vector<co::Result<Answer>> replies = co_await co::all(std::move(asked));
  Answer best;
  for (const co::Result<Answer>& reply : replies) {
    if (!reply) continue;
    if (reply->distance < best.distance) std::tie(best.id, best.distance) = std::tie(reply->id, reply->distance);
    ++best.shards;
  }
  co_return best;
}

/// Searches for ten rows of every shard, all at once. Gives how many were found, and the most shards that one heard.
co::Async<std::pair<int, int>> serve(co::Context ctx, std::chrono::milliseconds deadline = 60s) {
  std::vector<co::Async<Answer>> queries;
  std::vector<std::size_t> ids;
  for (int shard = 0; shard < shard_count; ++shard) {
    const co::Tensor rows = read_shard(shard);
    for (std::size_t row = 0; row < shard_rows; row += shard_rows / 10) {
      const co::Tensor query = co::Tensor::of<float>({width}, rows.values<float>().subspan(row * width, width));
      queries.push_back(search(ctx, query, deadline));
      ids.push_back((shard * shard_rows) + row);
    }
  }
  const std::vector<Answer> answers = co_await co::all(std::move(queries));
  int found = 0;
  for (std::size_t i = 0; i < ids.size(); ++i) found += std::cmp_equal(answers[i].id, ids[i]) ? 1 : 0;
  co_return std::pair(found, std::ranges::max(answers, {}, &Answer::shards).shards);
}

void restarted_front_end(const co::ClusterSpec& cluster) {
  co::Runtime runtime;
  const co::Context ctx = runtime.wait(co::Context::connect(cluster, {.peer_timeout = 60s}));
  check(runtime.wait(load_missing(ctx)) == 0, "a restarted front end loads nothing");
  check(runtime.wait(serve(ctx)) == std::pair(30, 3), "it finds all 30 rows");
  runtime.wait(ctx.close());
}

void tell_story(const std::string& program) {
  co::LocalWorkers workers(shard_count);
  co::ClusterSpec cluster = workers.cluster();
  co::Runtime runtime;
  const co::Context ctx = runtime.wait(co::Context::connect(cluster, {.peer_timeout = 60s}));
  check(runtime.wait(load_missing(ctx)) == 3, "the front end loads three shards");
  check(runtime.wait(serve(ctx)) == std::pair(30, 3), "30 concurrent queries find their rows");

  kill(workers.process_id(1), SIGSTOP);
  waitpid(workers.process_id(1), nullptr, WUNTRACED);
  check(runtime.wait(serve(ctx, 200ms)).second < 3, "while a shard hangs, queries end at their deadline");
  workers.kill(1);
  check(runtime.wait(ctx.next_event()).kind == co::Event::lost, "the front end learns of its death");
  check(runtime.wait(serve(ctx)) == std::pair(20, 2), "the other two shards still find their 20 rows");

  cluster.set("worker", 1, workers.add().address);
  runtime.wait(ctx.update(cluster));
  check(runtime.wait(load_missing(ctx)) == 1, "only the replacement is loaded");
  check(runtime.wait(serve(ctx)) == std::pair(30, 3), "all 30 rows are found again");
  runtime.wait(ctx.close());

  support::Process front_end({program, "front-end", cluster.str()});
  while (const auto line = front_end.read_line(120s)) std::puts(line->c_str());
  check(front_end.wait() == 0, "and it ends well");
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string role = argc > 1 ? argv[1] : "";
  if (role == "worker") return co::worker_main(argc, argv, co::Registry().add("Build", build).add("Nearest", nearest));
  if (role == "front-end" && argc == 3) {
    restarted_front_end(co::ClusterSpec::parse(argv[2]));
  } else {
    tell_story(std::filesystem::read_symlink("/proc/self/exe"));
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "search_service: %s\n", error.what());
  return 1;
}
