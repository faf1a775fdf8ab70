// Whether a cluster under load stays right, and no larger, when one of its workers is killed every second.

#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <thread>

#include "measure.hpp"
#include "processes.hpp"

namespace bench {
namespace {

using namespace std::chrono_literals;

/// The first tasks are never killed, and the others take turns.
constexpr int tasks = 4;
constexpr int survivors = 2;
constexpr int pairs = tasks * (tasks - 1);
/// A wait that takes longer has hung.
constexpr std::chrono::seconds patience = 30s;

std::string task_name(int task) { return fmt::format("/job:worker/replica:0/task:{}", task); }

/// Differs by position and by seed, and its small multiples are exact.
co::Tensor pattern(std::size_t size, int seed, int factor = 1) {
  co::Tensor tensor = co::Tensor::empty(co::DType::f32, {size});
  int next = seed % 10'007;
  for (float& value : tensor.mutable_values<float>()) value = static_cast<float>(factor * ++next);
  return tensor;
}

/// Two workers, and a function across them that outlives their replacements.
struct Pair {
  int first_task, second_task;
  co::Device first, second;
  co::Function triple{};
};

co::Function trace_triple(const co::Context& ctx, const Pair& pair) {
  return ctx.trace("triple",
                   [&](const co::Handle& x) { return pair.second.run("Add", pair.first.run("Add", x, x), x); });
}

// Each kind of round checks its values, and gives the number of ops that it ran.

co::Async<int> run_ops(co::Context /*ctx*/, Pair pair, int seed) {
  constexpr int length = 50;
  const co::Handle x = pair.first.put(pattern(4, seed));
  co::Handle total = x;
  for (int i = 0; i < length; ++i) total = (i % 10 < 5 ? pair.first : pair.second).run("Add", total, x);
  check_result(co_await total.fetch(), pattern(4, seed, length + 1));
  co_return length;
}

co::Async<int> run_transfers(co::Context /*ctx*/, Pair pair, int seed) {
  constexpr std::array<std::size_t, 5> sizes{1, 257, 4'099, 32'771, 262'147};
  const co::Tensor tensor = pattern(sizes[seed % sizes.size()], seed);
  const co::Handle there = place(pair.first, tensor).to(pair.second);
  const co::Handle back = pair.second.run("Identity", there).to(pair.first);
  check_result(co_await back.fetch(), tensor);
  co_return 2;
}

co::Async<int> run_functions(co::Context ctx, Pair pair, int seed) {
  const co::Function fresh = trace_triple(ctx, pair);
  const co::Handle result = pair.triple(fresh(pair.triple(pair.first.put(pattern(16, seed)))));
  check_result(co_await result.fetch(), pattern(16, seed, 27));
  co_return 6;
}

co::Async<> feed_step(co::Step step, Pair pair, int seed) {
  const co::Handle result = pair.triple.in(step)(step.device(pair.first).run("Receive"));
  co_await step.rendezvous().send(pair.second.name(), "never received", pattern(64, seed));
  co_await co::sleep(2ms);  // so that some kills find the kernel waiting
  co_await step.rendezvous().send(pair.first.name(), "value", pattern(16, seed));
  check_result(co_await result.fetch(), pattern(16, seed, 3));
}

co::Async<int> run_step(co::Context ctx, Pair pair, int seed) {
  // The copy that `feed_step` holds has gone before the end, which therefore waits for every task.
  const co::Step step = ctx.step();
  const co::Result<> fed = co_await co::attempt(feed_step(step, pair, seed));
  if (!fed) step.cancel();
  co_await step.end();
  fed.value();
  co_return 3;
}

struct Kind {
  std::string_view name;
  co::Async<int> (*run)(co::Context, Pair, int);
};

constexpr std::array kinds{Kind{"ops", run_ops}, Kind{"transfers", run_transfers}, Kind{"functions", run_functions},
                           Kind{"a step", run_step}};

/// What the thread that kills shares with the coroutines that work.
struct Load {
  explicit Load(co::Context context) : ctx(std::move(context)) {
    for (int first = 0; first < tasks; ++first) {
      for (int second = 0; second < tasks; ++second) {
        if (first == second) continue;
        Pair pair{first, second, ctx.device(task_name(first)), ctx.device(task_name(second))};
        pair.triple = trace_triple(ctx, pair);
        all_pairs.push_back(std::move(pair));
      }
    }
  }

  co::Context ctx;
  std::vector<Pair> all_pairs;
  /// For each task; it is odd from just before a kill until the update has returned.
  std::array<std::atomic<int>, tasks> eras{};
  /// Whether to work without pauses.
  std::atomic<bool> rush = false;
  std::atomic<std::int64_t> ops = 0, interrupted = 0;
};

/// A round may fail only for a task that it uses, and that was down at some moment of it.
co::Async<> run_round(Load& load, Kind kind, int seed) {
  const Pair& pair = load.all_pairs[seed % pairs];
  const int first_era = load.eras[pair.first_task];
  const int second_era = load.eras[pair.second_task];
  const co::Result<int> ops = co_await co::attempt(co::within(patience, kind.run(load.ctx, pair, seed)));
  if (ops) {
    load.ops += *ops;
    co_return;
  }

  const co::Error& error = ops.error();
  const auto explains = [&](int task, int era) {
    return error.task() == task_name(task) && (era % 2 != 0 || era != load.eras[task]);
  };
  const bool loss = error.code() == co::Code::unavailable || error.code() == co::Code::aborted;
  if (!loss || !(explains(pair.first_task, first_era) || explains(pair.second_task, second_era))) {
    throw std::runtime_error(fmt::format("{} on tasks {} and {} gave {}: {}", kind.name, pair.first_task,
                                         pair.second_task, to_string(error.code()), error.what()));
  }
  ++load.interrupted;
}

co::Async<> keep_working(Load& load, Kind kind, std::stop_token stop) {
  for (int seed = 0; !stop.stop_requested(); ++seed) {
    co_await run_round(load, kind, seed);
    if (!load.rush) co_await co::sleep(20ms);
  }
}

co::Async<> work(Load& load, std::stop_token stop) {
  std::vector<co::Async<>> lanes;
  lanes.reserve(kinds.size());
  for (const Kind& kind : kinds) lanes.push_back(keep_working(load, kind, stop));
  return co::all(std::move(lanes));
}

/// No error is excused here, and it leaves every link open, so that counts of descriptors can be compared.
co::Async<> use_every_pair(Load& load) {
  for (int seed = 0; seed < pairs; ++seed) co_await run_round(load, kinds.front(), seed);
}

co::Async<> take_back(Load& load, co::ClusterSpec cluster, int task) {
  co_await load.ctx.update(cluster);
  ++load.eras[task];
  for (const co::Event::Kind expected : {co::Event::lost, co::Event::replaced}) {
    const co::Event event = co_await load.ctx.next_event();
    require(event.kind == expected && event.task.str() == task_name(task), "an event does not match the kill");
  }
  co_await use_every_pair(load);
}

co::Async<> check_nothing_is_left(co::Context ctx) {
  const Clock::time_point deadline = Clock::now() + patience;
  std::vector<co::DeviceName> names = ctx.tasks();
  names.push_back(ctx.local().name());
  for (const co::DeviceName& name : names) {
    for (;;) {
      const co::Stats s = co_await ctx.stats(name);
      if (s.handles + s.bytes + s.buffered_bytes + s.pending_ops + s.channels + s.functions + s.steps == 0) break;
      require(Clock::now() < deadline,
              fmt::format("{} keeps {} handles, {} bytes, {} buffered bytes, {} ops, {} channels, {} functions and {} "
                          "steps",
                          name.str(), s.handles, s.bytes, s.buffered_bytes, s.pending_ops, s.channels, s.functions,
                          s.steps));
      co_await co::sleep(10ms);
    }
  }
}

/// The workers' processes.
class Herd {
 public:
  explicit Herd(std::string program) : program_(std::move(program)) {
    for (int task = 0; task < tasks; ++task) start(task, /*new_address=*/true);
  }

  void kill(int task) { processes_[task].reset(); }
  void start(int task, bool new_address) {
    if (new_address) addresses_[task] = std::make_unique<ReservedAddress>();
    processes_[task].emplace(addresses_[task]->start_worker(program_));
    cluster_.set("worker", task, addresses_[task]->str());
  }

  pid_t id(int task) const { return processes_[task]->id(); }
  const co::ClusterSpec& cluster() const noexcept { return cluster_; }

 private:
  std::string program_;
  std::array<std::unique_ptr<ReservedAddress>, tasks> addresses_;
  std::array<std::optional<support::Process>, tasks> processes_;
  co::ClusterSpec cluster_;
};

/// What a process that is never killed holds, once after each kill.
struct Holdings {
  std::string name;
  pid_t process;
  Samples mebibytes{}, descriptors{};
};

/// Reports the second tenth of `samples`, which leaves the first for warming up, and the last. Gives the growth.
double report_growth(Report& report, const std::string& workload, const Samples& samples, const std::string& unit) {
  const std::ptrdiff_t tenth = std::ssize(samples) / 10;
  const std::ptrdiff_t length = std::max<std::ptrdiff_t>(tenth, 1);
  const Samples early(samples.begin() + tenth, samples.begin() + tenth + length);
  const Samples late(samples.end() - length, samples.end());
  report.add({.workload = workload + "_early", .samples = early, .unit = unit, .ranks = 1});
  report.add({.workload = workload + "_late", .samples = late, .unit = unit, .ranks = 1});
  return median(late) - median(early);
}

void check_flat(Bench& bench, const std::vector<Holdings>& holdings) {
  // Pools and links come and go, so a reading depends a little on its moment.
  constexpr double spare_mebibytes = 2;
  constexpr double spare_descriptors = 2;
  std::string grown;
  for (const Holdings& held : holdings) {
    const double memory = report_growth(bench.report, "soak_" + held.name + "_rss", held.mebibytes, "MiB");
    const double descriptors = report_growth(bench.report, "soak_" + held.name + "_fds", held.descriptors, "fds");
    // A brief run ends before memory has warmed up.
    if (memory > spare_mebibytes && !bench.method.brief) grown += fmt::format("; {} by {:.1f} MiB", held.name, memory);
    if (descriptors > spare_descriptors) grown += fmt::format("; {} by {} descriptors", held.name, descriptors);
  }
  require(grown.empty(), "a process grew" + grown);
}

/// Ends the process with SIGALRM unless it is renewed: a loop that is stuck cannot enforce its own deadlines.
struct Watchdog {
  Watchdog() { renew(); }
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { alarm(0); }

  static void renew() { alarm(4 * patience.count()); }
};

void kill_every_second(int kills, co::Runtime& runtime, Load& load, Herd& herd, std::vector<Holdings>& holdings) {
  std::packaged_task<void(std::stop_token)> job([&](std::stop_token stop) { runtime.wait(work(load, stop)); });
  std::future<void> worked = job.get_future();
  std::jthread waiter(std::move(job));

  const Clock::time_point start = Clock::now();
  for (int kill = 0; kill < kills; ++kill) {
    if (worked.wait_until(start + (kill + 1) * 1s) == std::future_status::ready) break;
    Watchdog::renew();
    const int task = survivors + (kill % (tasks - survivors));
    // Working flat out only round the kill puts messages in flight when it matters, at little cost in CPU.
    load.rush = true;
    std::this_thread::sleep_for(40ms);
    ++load.eras[task];
    herd.kill(task);
    herd.start(task, /*new_address=*/kill % 3 == 0);
    runtime.wait(co::within(2 * patience, take_back(load, herd.cluster(), task)));
    load.rush = false;

    for (Holdings& held : holdings) {
      held.mebibytes.push_back(resident_bytes(held.process) / mebibyte);
      held.descriptors.push_back(open_descriptors(held.process));
    }
  }
  waiter.request_stop();
  worked.get();
}

}  // namespace

void soak(Bench& bench) {
  const Watchdog watchdog;
  Herd herd(bench.self);
  std::vector<Holdings> holdings{{"client", getpid()}};
  for (int task = 0; task < survivors; ++task) holdings.push_back({fmt::format("worker{}", task), herd.id(task)});

  co::Runtime runtime;
  Load load(runtime.wait(co::Context::connect(herd.cluster(), context_options(bench))));
  runtime.wait(use_every_pair(load));
  kill_every_second(bench.method.soak_seconds, runtime, load, herd, holdings);
  load.all_pairs.clear();
  runtime.wait(check_nothing_is_left(load.ctx));
  runtime.wait(load.ctx.close());

  const auto count = [&](const char* workload, std::int64_t number, const char* unit, const char* note) {
    const Samples samples{static_cast<double>(number)};
    bench.report.add({.workload = workload, .samples = samples, .unit = unit, .ranks = tasks + 1, .note = note});
  };
  count("soak_kills", std::ssize(holdings.front().descriptors), "kills", "");
  count("soak_ops", load.ops, "ops", "in rounds whose results were checked");
  count("soak_interrupted", load.interrupted, "rounds", "each with an error that named the killed task");
  check_flat(bench, holdings);
}

}  // namespace bench
