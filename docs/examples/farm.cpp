// A farm of uneven tasks, which loses a worker and gains one.

#include <coterie/coterie.hpp>

#include <cstdio>
#include <string>

namespace co = coterie;

struct Primes {
  std::int64_t count = 0;
  bool run_again = false;
};

constexpr co::Procedure<Primes(std::int64_t, std::int64_t)> count_primes{"count_primes"};

/// Later ranges take longer.
Primes count_between(co::Call& call, std::int64_t from, std::int64_t to) {
  Primes found{.run_again = call.attempt() > 1};
  for (std::int64_t n = std::max<std::int64_t>(from, 2); n < to && !call.stop_requested(); ++n) {
    std::int64_t divisor = 2;
    while (divisor * divisor <= n && n % divisor != 0) ++divisor;
    if (divisor * divisor > n) ++found.count;
  }
  return found;
}

int main(int argc, char** argv) try {
  if (co::started_as_worker(argc, argv))
    return co::worker_main(argc, argv, co::Registry().add(count_primes, count_between));

  co::LocalWorkers workers(3, {.flags = {"--threads", "1"}});
  co::Runtime runtime;
  const co::Context ctx = runtime.wait(co::Context::connect(workers.cluster()));
  const co::Pool pool = ctx.pool("/job:worker");

  constexpr std::size_t tasks = 50;
  constexpr std::int64_t width = 40'000;
  co::Completions<Primes> results;
  for (std::int64_t from = 0; results.size() < tasks; from += width)
    results.add(pool.submit(count_primes, from, from + width));

  std::int64_t primes = 0;
  int run_again = 0;
  while (const auto result = runtime.wait(results.next())) {
    primes += result->value->count;
    run_again += result->value->run_again ? 1 : 0;
    const std::size_t done = tasks - results.size();
    std::fprintf(stderr, "\r[%-50s] on %zu workers", std::string(done, '#').c_str(), pool.stats().workers);
    if (done == 10) workers.kill(0);
    if (done == 25) runtime.wait(ctx.add("worker", workers.add().address));
  }
  std::printf("\n%s primes below two million; tasks that ran again: %d\n", std::to_string(primes).c_str(), run_again);
  return primes == 148'933 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "farm: %s\n", error.what());
  return 1;
}
