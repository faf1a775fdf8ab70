#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iterator>
#include <string>
#include <utility>

#include <fmt/format.h>

#include "simulation/runs.hpp"
#include "support/catch.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): the sanitizers' name
extern "C" [[gnu::weak]] void __sanitizer_set_death_callback(void (*callback)());

namespace {

using simulation::Exchange;

std::uint64_t seed_in_progress = 0;

bool tracing() { return std::getenv("COTERIE_TRACE") != nullptr; }

/// `COTERIE_SEEDS` is one seed, or `FIRST-LAST`.
std::pair<std::uint64_t, std::uint64_t> seed_range() {
  const char* given = std::getenv("COTERIE_SEEDS");
  const std::string text = given != nullptr ? given : "1-200";
  const std::size_t dash = text.find('-');
  return {std::stoull(text), std::stoull(dash == std::string::npos ? text : text.substr(dash + 1))};
}

/// Catch2 prints the seed of a crash, but a sanitizer exits behind its back.
void name_seed_at_death() {
  if (__sanitizer_set_death_callback == nullptr) return;
  __sanitizer_set_death_callback([] {
    if (seed_in_progress != 0) fmt::print(stderr, "replay with COTERIE_SEEDS={}\n", seed_in_progress);
  });
}

using Scenario = simulation::Summary (*)(std::uint64_t seed, bool trace);

/// The library shares a tensor's pages only while three quarters of the limit on descriptors is free. All simulated
/// processes draw on this process's limit, and a low one would change what a seed does.
void raise_descriptor_limit() {
  rlimit limit{};
  REQUIRE(getrlimit(RLIMIT_NOFILE, &limit) == 0);
  limit.rlim_cur = limit.rlim_max;
  REQUIRE(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

std::ptrdiff_t open_descriptors() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

/// Runs one seed, and checks that it has closed every memory file that it made.
simulation::Summary run_one(Scenario scenario, std::uint64_t seed, bool trace = false) {
  const std::ptrdiff_t before = open_descriptors();
  const simulation::Summary run = scenario(seed, trace);
  CHECK(open_descriptors() == before);
  return run;
}

void run_seeds(Scenario scenario) {
  raise_descriptor_limit();
  name_seed_at_death();
  const auto [first, last] = seed_range();
  simulation::Summary total;
  for (std::uint64_t seed = first; seed <= last; ++seed) {
    INFO("replay with COTERIE_SEEDS=" << seed << " COTERIE_TRACE=1");
    seed_in_progress = seed;
    try {
      const simulation::Summary run = run_one(scenario, seed, tracing());
      total = {total.digest ^ run.digest,       total.steps + run.steps,   std::max(total.tasks, run.tasks),
               total.successes + run.successes, total.errors + run.errors, total.taken};
      total.taken += run.taken;
    } catch (const std::exception& violation) {
      FAIL_CHECK("seed " << seed << ": " << violation.what());
    }
  }
  seed_in_progress = 0;
  fmt::print("seeds {}-{}: up to {} tasks, {} steps, {} waits succeeded and {} failed with cause; digest {:016x}\n",
             first, last, total.tasks, total.steps, total.successes, total.errors, total.digest);
  fmt::print("fast paths: {}\n", total.taken.str());
  CHECK(total.steps > 0);
}

void check_cost_of_collectives(std::size_t ranks) {
  const simulation::CollectiveCost cost = simulation::cost_of_collectives(ranks, 8);
  fmt::print(
      "{} ranks: {} messages for a small collective, and {} links; a large all-reduce sends {:.2f} tensors from a "
      "rank, and {:.2f} from a machine\n",
      ranks, cost.small_messages, cost.links, cost.sent_by_rank, cost.sent_by_machine);
  const auto log = static_cast<std::size_t>(std::bit_width(ranks) - 1);
  CHECK(cost.small_messages <= 2 * log);
  CHECK(cost.links <= 4 * log);
  CHECK(cost.sent_by_rank <= 2.2);
  CHECK(cost.sent_by_machine <= 2.2);
}

}  // namespace

TEST_CASE("a cluster under faults keeps its promises", "[seeds]") { run_seeds(simulation::run_seed); }

TEST_CASE("peer programs under faults keep their promises", "[peers]") { run_seeds(simulation::run_peers); }

TEST_CASE("a pool outlasts faults and rolling restarts", "[farm]") { run_seeds(simulation::run_farm); }

TEST_CASE("a seed replays exactly", "[replay]") {
  const Scenario scenario = GENERATE(&simulation::run_seed, &simulation::run_peers, &simulation::run_farm);
  raise_descriptor_limit();
  std::uint64_t previous = 0;
  for (std::uint64_t seed = 1; seed <= 8; ++seed) {
    INFO("seed " << seed);
    const simulation::Summary first = run_one(scenario, seed);
    const simulation::Summary second = run_one(scenario, seed);
    CHECK(second.digest == first.digest);
    CHECK(second.taken == first.taken);
    CHECK(first.digest != std::exchange(previous, first.digest));
  }
}

TEST_CASE("the fixed seeds take every fast path, and replay when they do", "[fast_paths]") {
  const bool peers = GENERATE(false, true);
  const Scenario scenario = peers ? &simulation::run_peers : &simulation::run_seed;
  raise_descriptor_limit();
  const auto count_paths = [peers](const simulation::FastPathCounts& taken) {
    // Only a client has batches, and only peers call a `Group`.
    const std::array counts{taken.direct_sends, peers ? taken.inline_collectives : taken.early_batches,
                            taken.waits_in_place, taken.regions_lent, taken.descriptors_lost};
    return std::ranges::count_if(counts, [](std::size_t count) { return count != 0; });
  };
  constexpr std::ptrdiff_t all_paths = 5;
  simulation::FastPathCounts total;
  for (std::uint64_t seed = 1; seed <= 100 && count_paths(total) < all_paths; ++seed) {
    INFO("seed " << seed);
    const std::ptrdiff_t before = count_paths(total);
    const simulation::Summary run = run_one(scenario, seed);
    total += run.taken;
    if (count_paths(total) != before) CHECK(run_one(scenario, seed).digest == run.digest);
  }
  INFO(total.str());
  CHECK(count_paths(total) == all_paths);
}

TEST_CASE("an exchange survives a cut at each step", "[cuts]") {
  const Exchange exchange = GENERATE(Exchange::connect, Exchange::update, Exchange::transfer);
  INFO("exchange " << static_cast<int>(exchange));
  const std::vector<std::size_t> writes = simulation::replay(exchange, std::nullopt);
  REQUIRE(writes.size() >= 10);
  std::size_t start = 0;
  for (const std::size_t size : writes) {
    for (const std::size_t cut : {start, start + (size / 2)}) {
      INFO("cut at byte " << cut);
      CHECK_NOTHROW(simulation::replay(exchange, cut, tracing()));
    }
    start += size;
  }
}

TEST_CASE("the messages for connect and update grow linearly", "[scale]") {
  constexpr std::size_t fewest = 16;
  simulation::Cost base;
  for (const std::size_t tasks : {fewest, std::size_t{64}, std::size_t{256}}) {
    const simulation::Cost cost = simulation::cost_of_membership(tasks);
    fmt::print("{} tasks: connect {} messages, {} bytes; update {} messages, {} bytes\n", tasks, cost.connect.messages,
               cost.connect.bytes, cost.update.messages, cost.update.bytes);
    if (tasks == fewest) base = cost;
    CHECK(cost.connect.messages >= tasks);
    CHECK(cost.update.messages >= tasks);
    CHECK(cost.connect.messages * fewest <= base.connect.messages * tasks * 11 / 10);
    CHECK(cost.update.bytes * fewest <= base.update.bytes * tasks * 11 / 10);
    CHECK(cost.update.messages * fewest <= base.update.messages * tasks * 11 / 10);
  }
}

TEST_CASE("a call costs as much with 256 workers as with 2", "[scale]") {
  simulation::CallCost base;
  for (const std::size_t workers : {2U, 16U, 256U}) {
    const simulation::CallCost cost = simulation::cost_of_calls(workers);
    fmt::print("{} workers: a call takes {:.2f} messages, {:.0f} bytes, {:.2f} turns of the client and {:.1f} us\n",
               workers, cost.messages, cost.bytes, cost.client_turns, cost.microseconds);
    if (workers == 2) base = cost;
    CHECK(cost.messages >= 2);
    CHECK(cost.messages <= base.messages * 1.1);
    CHECK(cost.bytes <= base.bytes * 1.1);
    CHECK(cost.client_turns <= base.client_turns * 1.1);
  }
}

TEST_CASE("collectives cost each of 72 ranks log N messages and links", "[scale]") { check_cost_of_collectives(72); }

TEST_CASE("collectives cost each of 1,024 ranks log N messages and links", "[.][thousand]") {
  check_cost_of_collectives(1024);
}
