// Workloads in which every process runs the same program: tensors sent back and forth, and all-reduce.

#include <fmt/format.h>
#include <unistd.h>

#include <list>
#include <sstream>

#include "measure.hpp"
#include "processes.hpp"
#include "sweep.h"

namespace bench {
namespace {

struct Team {
  co::Session session;
  co::Group all;
  /// Whether this rank does with any other.
  bool shares_memory = false;
};

/// What the two sides of a ping-pong do besides sending and receiving.
struct Style {
  enum class Source {
    echo,        ///< Rank 0 sends one tensor again and again, and rank 1 sends back what it got.
    rewritten,   ///< Each side fills a new tensor for each send.
    own_memory,  ///< Each side sends from a `std::vector`, and receives into another.
  };

  Source source;
  /// Whether each side reads every byte that it receives.
  bool reads;
};

class Rally {
 public:
  Rally(const Team& team, Style style, std::size_t bytes)
      : rendezvous_(team.session.rendezvous()),
        rank_(team.session.rank()),
        other_(team.session.task(rank_ == 0 ? 1 : 0)),
        style_(style),
        words_(bytes / sizeof(std::uint32_t)),
        all_(team.all) {}

  co::Async<> run(Laps& laps) {
    prepare();
    co_await all_.barrier();
    if (rank_ > 1) co_return;
    if (style_.source == Style::Source::own_memory) co_return co_await run_on_own_memory(laps);

    co::Tensor got;
    while (laps.next()) {
      if (style_.source == Style::Source::rewritten) ++first_;
      if (rank_ == 0) co_await rendezvous_.send(other_, "ball", outgoing(kept_));
      // As a peer overwrites its one buffer, the last tensor goes before the next comes.
      got = {};
      got = co_await rendezvous_.recv(other_, "ball");
      if (style_.reads) require(sweep_read(words(got), words_, first_) != 0, "wrong result");
      if (rank_ == 1) co_await rendezvous_.send(other_, "ball", outgoing(got));
    }
    require(sweep_matches(words(got), words_, first_) != 0, "wrong result");
  }

 private:
  co::Async<> run_on_own_memory(Laps& laps) {
    while (laps.next()) {
      if (rank_ == 0) co_await rendezvous_.send_from(other_, "ball", from_);
      const std::size_t count = co_await rendezvous_.recv_into(other_, "ball", to_);
      require(count == words_ && (!style_.reads || sweep_read(to_.data(), words_, first_) != 0), "wrong result");
      if (rank_ == 1) co_await rendezvous_.send_from(other_, "ball", from_);
    }
    require(sweep_matches(to_.data(), words_, first_) != 0, "wrong result");
  }

  /// Each batch has values of its own, so that what an earlier one left behind cannot pass for its result.
  void prepare() {
    ++first_;
    if (style_.source == Style::Source::echo && rank_ == 0) {
      kept_ = {};
      kept_ = written();
    } else if (style_.source == Style::Source::own_memory && rank_ <= 1) {
      from_.resize(words_);
      to_.resize(words_);
      sweep_write(from_.data(), words_, first_);
    }
  }

  co::Tensor written() const {
    co::Tensor tensor = co::Tensor::empty(co::DType::u32, {words_});
    sweep_write(tensor.mutable_values<std::uint32_t>().data(), words_, first_);
    return tensor;
  }

  co::Tensor outgoing(const co::Tensor& echo) const { return style_.source == Style::Source::echo ? echo : written(); }

  const std::uint32_t* words(const co::Tensor& tensor) const {
    const std::span<const std::uint32_t> values = tensor.values<std::uint32_t>();
    require(values.size() == words_, "wrong size");
    return values.data();
  }

  co::Rendezvous rendezvous_;
  int rank_;
  co::DeviceName other_;
  Style style_;
  std::size_t words_;
  co::Group all_;
  std::uint32_t first_ = 0;
  co::Tensor kept_;
  std::vector<std::uint32_t> from_;
  std::vector<std::uint32_t> to_;
};

co::Async<> time_rallies(Bench& bench, Team team, std::string workload, Style style, std::string note) {
  note += style.reads ? "; each side reads every byte" : "; neither side reads it";
  for (const std::size_t bytes : bench.sizes()) {
    bench.report.progress(size_text(bytes));
    Rally rally(team, style, bytes);
    const Batch batch = std::bind_front(&Rally::run, &rally);
    const Timing times = co_await measure(bench.method, batch, team.all);
    bench.report.add(times.in(timed(workload, bytes, 2, note)));
    if (style.reads || !team.shares_memory) bench.report.add(bandwidth(workload, bytes, times));
  }
}

co::Async<> echo_drill(Bench& bench, Team team) {
  const char* const note = team.shares_memory ? "an echo that is never rewritten, so reads may hit each side's cache"
                                              : "an echo that is never rewritten";
  return time_rallies(bench, team, "pingpong", {Style::Source::echo, team.shares_memory}, note);
}

co::Async<> rewrite_drill(Bench& bench, Team team) {
  return time_rallies(bench, team, "pingpong_rewrite", {Style::Source::rewritten, true},
                      "each side writes every byte before each send");
}

co::Async<> own_memory_drill(Bench& bench, Team team) {
  return time_rallies(bench, team, "pingpong_own_memory", {Style::Source::own_memory, team.shares_memory},
                      "between std::vectors, of which the sent ones are never rewritten");
}

co::Async<> handover_drill(Bench& bench, Team team) {
  return time_rallies(bench, team, "handover", {Style::Source::echo, false}, "an echo that is never rewritten");
}

float summand(std::size_t i, int factor) { return static_cast<float>((i % 251) + 1) * static_cast<float>(factor); }

/// Repeated sums in place would overflow, so the laps sum zeros, and one more sum checks real values.
co::Async<> sum_in_place(co::Group all, co::Tensor& tensor, Laps& laps) {
  const std::size_t size = tensor.size();
  while (laps.next()) tensor = co_await all.all_reduce(std::move(tensor));
  require(std::ranges::count(tensor.values<float>(), 0.F) == static_cast<std::ptrdiff_t>(size), "wrong result");

  const int rank = all.rank();
  std::span<float> values = tensor.mutable_values<float>();
  for (std::size_t i = 0; i < size; ++i) values[i] = summand(i, rank + 1);
  tensor = co_await all.all_reduce(std::move(tensor));

  const int total = all.size() * (all.size() + 1) / 2;
  values = tensor.mutable_values<float>();
  require(values.size() == size, "wrong size");
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < size; ++i) wrong += std::exchange(values[i], 0.F) != summand(i, total) ? 1 : 0;
  require(wrong == 0, "wrong result");
}

co::Async<> allreduce_drill(Bench& bench, Team team) {
  for (const std::size_t bytes : bench.sizes()) {
    bench.report.progress(fmt::format("{} ranks, {}", team.all.size(), size_text(bytes)));
    co::Tensor tensor = co::Tensor::zeros(co::DType::f32, {bytes / sizeof(float)});
    const Batch batch = std::bind_front(sum_in_place, team.all, std::ref(tensor));
    const Timing times = co_await measure(bench.method, batch, team.all);
    bench.report.add(times.in(timed("allreduce", bytes, team.all.size(), "in place")));
  }
}

/// Both arrays are the program's own, and `from` is written before each lap.
co::Async<> sum_own_memory(co::Group all, std::vector<float>& from, std::vector<float>& to, Laps& laps) {
  const int ranks = all.size();
  const int rank = all.rank();
  int base = 0;
  while (laps.next()) {
    base = (base + 1) % 1024;
    std::ranges::fill(from, static_cast<float>(base + rank));
    co_await all.all_reduce_into(from, to);
  }
  const int sum = (base * ranks) + (ranks * (ranks - 1) / 2);
  require(std::ranges::count(to, static_cast<float>(sum)) == std::ssize(to), "wrong result");
}

co::Async<> own_allreduce_drill(Bench& bench, Team team) {
  for (const std::size_t bytes : bench.sizes()) {
    bench.report.progress(fmt::format("{} ranks, {}", team.all.size(), size_text(bytes)));
    std::vector<float> from(bytes / sizeof(float));
    std::vector<float> to = from;
    const Batch batch = std::bind_front(sum_own_memory, team.all, std::ref(from), std::ref(to));
    const Timing times = co_await measure(bench.method, batch, team.all);
    bench.report.add(times.in(timed("allreduce_own_memory", bytes, team.all.size(), "with the writing of the input")));
  }
}

/// Makes groups, uses each once and closes it, in ten batches. The last should cost what the second does.
co::Async<> groups_drill(Bench& bench, Team team) {
  const int count = bench.method.brief ? 20 : 10'000;
  for (const bool named : {false, true}) {
    Samples times;
    Samples resident;
    for (int batch = 0; batch < 10; ++batch) {
      const Clock::time_point start = Clock::now();
      for (int i = 0; i < count; ++i) {
        co::Async<co::Group> making = named ? team.session.group(fmt::format("{} {}", batch, i)) : team.all.split(0);
        const co::Group group = co_await std::move(making);
        std::array one{1};
        co_await group.all_reduce_into(one, one);
        require(one[0] == group.size(), "wrong result");
        co_await group.close();
      }
      times.push_back(Microseconds(Clock::now() - start).count() / count);
      resident.push_back(resident_bytes(getpid()));
    }
    const std::string workload = named ? "groups_named" : "groups_split";
    const std::string note = fmt::format("for each of {} groups", count);
    bench.report.add({.workload = workload + "_early", .samples = {times[1]}, .unit = "us", .note = note});
    bench.report.add({.workload = workload + "_late", .samples = {times.back()}, .unit = "us", .note = note});
    bench.report.add(
        {.workload = workload + "_growth", .samples = {(resident.back() - resident[1]) / (8 * count)}, .unit = "B"});
  }
}

co::Async<> count_in_team(Bench& bench, co::Group all, Row row, Batch batch) {
  bench.report.progress(fmt::format("{}, {} ranks, {}", row.workload, all.size(), size_text(*row.bytes)));
  Meter meter;
  const std::int64_t count = 2 * co_await size_batch(bench.method, batch, all);
  const Costs own = co_await count_batch(meter, count, batch);
  const co::Tensor mine = co::Tensor::of<double>({own.size()}, own);
  const co::Tensor gathered = co_await all.all_gather(mine);

  const std::span<const double> values = gathered.values<double>();
  std::vector<Costs> processes(all.size());
  for (std::size_t i = 0; i < values.size(); ++i) processes.at(i / own.size())[i % own.size()] = values[i];
  report_costs(bench.report, row, processes, count);
}

co::Async<> pingpong_costs_drill(Bench& bench, Team team) {
  for (const std::size_t bytes : bench.sizes()) {
    Rally rally(team, {Style::Source::echo, team.shares_memory}, bytes);
    const Batch batch = std::bind_front(&Rally::run, &rally);
    co_await count_in_team(bench, team.all, timed("pingpong", bytes, 2), batch);
    Rally own(team, {Style::Source::own_memory, team.shares_memory}, bytes);
    const Batch own_batch = std::bind_front(&Rally::run, &own);
    co_await count_in_team(bench, team.all, timed("pingpong_own_memory", bytes, 2), own_batch);
  }
}

co::Async<> allreduce_costs_drill(Bench& bench, Team team) {
  for (const std::size_t bytes : bench.sizes()) {
    co::Tensor tensor = co::Tensor::zeros(co::DType::f32, {bytes / sizeof(float)});
    const Batch batch = std::bind_front(sum_in_place, team.all, std::ref(tensor));
    co_await count_in_team(bench, team.all, timed("allreduce", bytes, team.all.size()), batch);
    std::vector<float> from(bytes / sizeof(float));
    std::vector<float> to = from;
    const Batch own_batch = std::bind_front(sum_own_memory, team.all, std::ref(from), std::ref(to));
    co_await count_in_team(bench, team.all, timed("allreduce_own_memory", bytes, team.all.size()), own_batch);
  }
}

/// What every rank runs. It makes its tensors itself, once the links exist, so that they can cross by reference.
struct Drill {
  std::string_view name;
  co::Async<> (*run)(Bench&, Team);
};

constexpr std::array drills{
    Drill{"pingpong", echo_drill},
    Drill{"pingpong_rewrite", rewrite_drill},
    Drill{"pingpong_own_memory", own_memory_drill},
    Drill{"handover", handover_drill},
    Drill{"allreduce", allreduce_drill},
    Drill{"allreduce_own_memory", own_allreduce_drill},
    Drill{"groups", groups_drill},
    Drill{"pingpong_costs", pingpong_costs_drill},
    Drill{"allreduce_costs", allreduce_costs_drill},
};

Drill find_drill(std::string_view name) {
  const auto* const drill = std::ranges::find(drills, name, &Drill::name);
  require(drill != drills.end(), fmt::format("no team runs {}", name));
  return *drill;
}

co::Async<Team> form_team(co::Server server) {
  Team team;
  team.session = server.session();
  require(team.session.size() >= 2, "it takes two ranks at least");
  team.all = co_await team.session.group("all");
  co_await team.all.barrier();
  const co::Stats stats = co_await server.stats();
  team.shares_memory = stats.shared_memory_links != 0;
  co_return team;
}

co::Async<> take_part(Bench& bench, co::ServerOptions options, std::vector<Drill> chosen, bool launched) {
  options.transport = bench.transport;
  options.tls = bench.tls;
  const co::Server server = co_await co::Server::start(std::move(options));
  const Team team = co_await form_team(server);
  if (team.session.rank() != 0) bench.report = Report(Report::Form::nothing, false);
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    if (launched) {
      bench.report.begin(fmt::format("[{}/{}] {}", i + 1, chosen.size(), chosen[i].name), bench.via());
    }
    co_await chosen[i].run(bench, team);
  }
  // A rank that left sooner could fail a collective in which others still are.
  co_await co::attempt(team.all.barrier());
  co_await server.stop();
}

void take_place(Bench& bench, std::string_view drill, int rank, co::ClusterSpec cluster) {
  co::ServerOptions options;
  options.cluster = std::move(cluster);
  options.task = co::DeviceName::of_task("worker", rank);
  co::sync_wait(take_part(bench, std::move(options), {find_drill(drill)}, false));
}

/// Starts the other ranks, and is rank 0.
void lead(Bench& bench, std::string_view drill, int ranks) {
  std::list<ReservedAddress> addresses;
  co::ClusterSpec cluster;
  for (int rank = 0; rank < ranks; ++rank) cluster.set("worker", rank, addresses.emplace_back().str());
  std::list<support::Process> others;
  for (int rank = 1; rank < ranks; ++rank) {
    others.emplace_back(role_command(bench, "team_member", fmt::format("{} {} {}", drill, rank, cluster.str())));
  }
  take_place(bench, drill, 0, cluster);
  for (support::Process& other : others) require(other.wait() == 0, "another rank failed");
}

}  // namespace

void team_member(Bench& bench, const std::string& drill_rank_and_cluster) {
  std::string drill, cluster;
  int rank = 0;
  std::istringstream(drill_rank_and_cluster) >> drill >> rank >> cluster;
  take_place(bench, drill, rank, co::ClusterSpec::parse(cluster));
}

void run_launched(Bench& bench, std::span<const Workload> chosen) {
  std::vector<Drill> to_run;
  for (const Workload& workload : chosen) to_run.push_back(find_drill(workload.name));
  co::ServerOptions options = co::ServerOptions::from_environment();
  if (options.secret.empty()) options.secret = bench.secret;
  co::sync_wait(take_part(bench, std::move(options), std::move(to_run), true));
}

void pingpong(Bench& bench) { lead(bench, "pingpong", 2); }

void pingpong_rewrite(Bench& bench) { lead(bench, "pingpong_rewrite", 2); }

void pingpong_own_memory(Bench& bench) { lead(bench, "pingpong_own_memory", 2); }

void handover(Bench& bench) { lead(bench, "handover", 2); }

void allreduce(Bench& bench) {
  for (const int ranks : bench.ranks()) lead(bench, "allreduce", ranks);
}

void allreduce_own_memory(Bench& bench) {
  for (const int ranks : bench.ranks()) lead(bench, "allreduce_own_memory", ranks);
}

void groups(Bench& bench) { lead(bench, "groups", 2); }

void team_costs(Bench& bench) {
  lead(bench, "pingpong_costs", 2);
  for (const int ranks : bench.ranks()) lead(bench, "allreduce_costs", ranks);
}

}  // namespace bench
