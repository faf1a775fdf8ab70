#include <coterie/base/version.hpp>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include "authority.hpp"
#include "workloads.hpp"

namespace {

using namespace std::chrono_literals;
using coterie::Transport;

constexpr bench::Method quick_method{.least_batch_time = 60ms, .batches = 5, .fresh_processes = 3, .idle_time = 200ms};
constexpr bench::Method brief_method{
    .least_batch_time = 2ms, .batches = 1, .fresh_processes = 1, .idle_time = 50ms, .soak_seconds = 3, .brief = true};

struct Options {
  std::vector<std::string> only, transports;
  std::vector<std::size_t> sizes;
  std::vector<int> ranks;
  std::string cluster, coterie;
  std::pair<std::string, std::string> role;
  double batch_seconds = 0;
  int batches = 0, soak_seconds = 0;
  bool launched = false, json = false, no_progress = false, quick = false, brief = false;
};

template <class Table>
CLI::IsMember one_of(const Table& table) {
  std::vector<std::string> names;
  names.reserve(table.size());
  for (const auto& entry : table) names.emplace_back(entry.name);
  return CLI::IsMember(names);
}

constexpr const char* size_rule = "a size is a multiple of 4, from 4 to 64G";

std::string unless_whole_words(const std::string& text) {
  const auto bytes = std::stoull(text);
  return bytes != 0 && bytes % 4 == 0 && bytes <= 64ULL << 30U ? "" : size_rule;
}

void describe(CLI::App& app, Options& o) {
  const bench::Method usual;
  app.set_version_flag("--version", fmt::format("coterie-bench {}", coterie::version()));
  app.add_option("--only", o.only, "Run only these workloads. soak runs only if it is named")
      ->delimiter(',')
      ->check(one_of(bench::workloads));
  app.add_option("--transport", o.transports, "What carries the data (default: tcp, then shm, where it matters)")
      ->delimiter(',')
      ->check(CLI::IsMember({"tcp", "shm", "auto", "tls"}));
  app.add_option("--bytes", o.sizes, "Sizes of the tensors that are moved (default: 4,64K,1M,64M)")
      ->delimiter(',')
      ->transform(CLI::AsSizeValue(false).description(""))
      // The last transform runs first. Versions of CLI11 differ in what they make of a negative size.
      ->transform(CLI::Validator([](const std::string& text) { return text.starts_with('-') ? size_rule : ""; }, ""))
      ->check(unless_whole_words)
      ->type_name("SIZE");
  auto* const ranks = app.add_option("--ranks", o.ranks, "Numbers of members in an all-reduce (default: 2,4)")
                          ->delimiter(',')
                          ->check(CLI::Range(2, 64));
  auto* const cluster =
      app.add_option("--cluster", o.cluster, "Use these running workers, with COTERIE_SECRET and COTERIE_TLS_*")
          ->type_name("SPEC");
  app.add_flag("--launched", o.launched, "Be one of the ranks that mpirun, srun or coterie launch has started")
      ->excludes(cluster)
      ->excludes(ranks);
  auto* const quick = app.add_flag("--quick", o.quick, "Take less than a second for each row");
  app.add_flag("--brief", o.brief, "Check the results, but measure too briefly to trust the figures")->excludes(quick);
  app.add_option("--batch-seconds", o.batch_seconds,
                 fmt::format("The least time of a batch (default: {})", usual.least_batch_time.count()))
      ->check(CLI::Range(0.001, 60.0));
  app.add_option("--batches", o.batches, fmt::format("How many batches are timed (default: {})", usual.batches))
      ->check(CLI::Range(1, 10'000));
  app.add_option("--seconds", o.soak_seconds, fmt::format("How long soak runs (default: {})", usual.soak_seconds))
      ->check(CLI::Range(1, 1'000'000));
  app.add_flag("--json", o.json, "Print one JSON object a line instead of a table");
  app.add_flag("--no-progress", o.no_progress, "Do not say on standard error what is being measured");
  app.add_option("--coterie", o.coterie, "The program that the workers run; by default the one beside this");
  app.add_option("--role", o.role)->check(one_of(bench::roles).application_index(0))->group("");
}

constexpr std::array tls_variables{std::pair{"COTERIE_TLS_CERTIFICATE", &coterie::TlsOptions::certificate},
                                   std::pair{"COTERIE_TLS_KEY", &coterie::TlsOptions::key},
                                   std::pair{"COTERIE_TLS_AUTHORITY", &coterie::TlsOptions::authority},
                                   std::pair{"COTERIE_TLS_PEER_NAME", &coterie::TlsOptions::peer_name}};

/// Otherwise somebody else has started the other processes, and the environment has their credentials.
bool starts_the_others(const Options& o) { return o.cluster.empty() && !o.launched && o.role.first.empty(); }

/// For this process and those that it starts from now on.
void use_tls(bench::Bench& bench, const coterie::TlsOptions& files) {
  bench.tls = files;
  for (const auto& [name, field] : tls_variables) {
    unsetenv(name);
    if (!(files.*field).empty()) setenv(name, (files.*field).c_str(), 1);
  }
}

void use_transport(bench::Bench& bench, std::string_view name) {
  bench.transport = name == "tls" ? Transport::tcp : coterie::parse_transport(name);
  if (name != "tls" || !bench.tls.certificate.empty()) return;
  throw std::runtime_error("tls with --cluster or --launched needs COTERIE_TLS_CERTIFICATE, _KEY and _AUTHORITY");
}

bench::Bench prepare(const Options& o) {
  using Form = bench::Report::Form;
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe");
  const Form form = o.json ? Form::json : Form::table;
  bench::Bench bench{.method = {},
                     .report = bench::Report(o.role.first.empty() ? form : Form::nothing, !o.no_progress),
                     .self = self,
                     .coterie = o.coterie.empty() ? (self.parent_path() / "coterie").string() : o.coterie,
                     .chosen_sizes = o.sizes,
                     .chosen_ranks = o.ranks};
  if (o.quick) bench.method = quick_method;
  if (o.brief) bench.method = brief_method;
  if (o.batch_seconds != 0) bench.method.least_batch_time = o.batch_seconds * 1s;
  if (o.batches != 0) bench.method.batches = o.batches;
  if (o.soak_seconds != 0) bench.method.soak_seconds = o.soak_seconds;
  if (!o.cluster.empty()) bench.cluster = coterie::ClusterSpec::load(o.cluster);

  // Workers that are started here would take it from the environment, and then refuse a client with default settings.
  if (starts_the_others(o)) {
    unsetenv("COTERIE_SECRET");
    unsetenv("COTERIE_SECRET_FILE");
    return bench;
  }
  if (const char* const secret = std::getenv("COTERIE_SECRET")) bench.secret = secret;
  for (const auto& [name, field] : tls_variables) {
    if (const char* const value = std::getenv(name)) bench.tls.*field = value;
  }
  if (!o.transports.empty()) use_transport(bench, o.transports.front());
  return bench;
}

std::vector<bench::Workload> choose_workloads(const Options& o) {
  std::vector<bench::Workload> chosen;
  for (const bench::Workload& workload : bench::workloads) {
    const bool named = std::ranges::find(o.only, workload.name) != o.only.end();
    if (!named && !(o.only.empty() && workload.by_default)) continue;
    const bool on_cluster = workload.elsewhere == bench::Elsewhere::cluster;
    const bool on_ranks = workload.elsewhere == bench::Elsewhere::launcher;
    if ((o.cluster.empty() || on_cluster) && (!o.launched || on_ranks)) {
      chosen.push_back(workload);
    } else if (named) {
      const char* const needs = on_ranks ? "runs between ranks: start coterie-bench --launched on each host"
                                         : "starts processes of its own, and cannot use others";
      throw std::runtime_error(
          fmt::format("{} {}", workload.name, on_cluster ? "runs on workers: use --cluster" : needs));
    }
  }
  return chosen;
}

std::vector<std::string> choose_transports(const Options& o, const bench::Workload& workload) {
  if (workload.over == bench::Over::nothing) return {"auto"};
  if (!o.transports.empty()) return o.transports;
  if (!o.cluster.empty() || workload.over == bench::Over::automatic) return {"auto"};
  if (workload.over == bench::Over::shared_memory) return {"shm"};
  return {"tcp", "shm"};
}

void run_each(bench::Bench& bench, const Options& o, const std::vector<bench::Workload>& chosen) {
  std::optional<bench::Authority> authority;
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    const bench::Workload& workload = chosen[i];
    for (const std::string& transport : choose_transports(o, workload)) {
      if (starts_the_others(o)) {
        use_tls(bench, transport == "tls" ? authority.emplace().issue() : coterie::TlsOptions());
      }
      use_transport(bench, transport);
      const std::string_view via = workload.over == bench::Over::nothing ? "local" : bench.via();
      bench.report.begin(fmt::format("[{}/{}] {}", i + 1, chosen.size(), workload.name), via);
      try {
        workload.run(bench);
        bench.report.clear_progress();
      } catch (const std::exception& error) {
        bench.report.clear_progress();
        const std::string what = fmt::format("{}, {}: {}", workload.name, via, error.what());
        if (!o.only.empty() || dynamic_cast<const bench::Unfit*>(&error) == nullptr) throw std::runtime_error(what);
        fmt::print(stderr, "coterie-bench: skipped {}\n", what);
      }
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 1 && std::string_view(argv[1]) == "worker") return bench::worker_with_own_ops(argc, argv);

  Options options;
  CLI::App app("Measures Coterie between separate processes: by default, ones that it starts on this host.",
               "coterie-bench");
  describe(app, options);
  try {
    app.parse(argc, argv);
    if (options.launched && options.transports.size() > 1) throw CLI::ValidationError("--launched takes one transport");
  } catch (const CLI::Success& answered) {
    return app.exit(answered);
  } catch (const CLI::ParseError& error) {
    fmt::print(stderr, "coterie-bench: {} (see --help)\n", error.what());
    return 2;
  }

  bench::Bench bench = prepare(options);
  if (!options.role.first.empty()) {
    std::ranges::find(bench::roles, options.role.first, &bench::Role::name)->play(bench, options.role.second);
  } else if (options.launched) {
    bench::run_launched(bench, choose_workloads(options));
  } else {
    run_each(bench, options, choose_workloads(options));
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "coterie-bench: %s\n", error.what());
  return 1;
}
