#include <coterie/base/version.hpp>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "workloads.hpp"

namespace {

using namespace std::chrono_literals;

constexpr bench::Method brief_method{
    .least_batch_time = 2ms, .batches = 1, .fresh_processes = 1, .idle_time = 50ms, .soak_seconds = 3, .brief = true};

template <class Table>
CLI::IsMember one_of(const Table& table) {
  std::vector<std::string> names;
  names.reserve(table.size());
  for (const auto& entry : table) names.emplace_back(entry.name);
  return CLI::IsMember(names);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 1 && std::string_view(argv[1]) == "worker") return bench::worker_with_own_ops(argc, argv);

  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe");
  std::string coterie = self.parent_path() / "coterie";
  std::vector<std::string> only;
  std::string transport = "tcp";
  std::pair<std::string, std::string> role;
  int seconds = 0;
  bool json = false;
  bool brief = false;

  CLI::App app("Measures Coterie, with the client and the workers as separate processes on loopback.", "coterie-bench");
  app.set_version_flag("--version", fmt::format("coterie-bench {}", coterie::version()));
  app.add_option("--only", only, "Run only this workload; may be repeated. soak runs only if it is named")
      ->check(one_of(bench::workloads));
  app.add_option("--seconds", seconds, fmt::format("How long soak runs (default: {})", bench::Method().soak_seconds))
      ->check(CLI::Range(1, 1'000'000));
  app.add_option("--transport", transport, "What carries the data")->check(CLI::IsMember({"tcp"}));
  app.add_flag("--json", json, "Print one JSON object a line instead of a table");
  app.add_flag("--brief", brief, "Check the results, but measure too briefly to trust the figures");
  app.add_option("--coterie", coterie, "The program that the workers run; by default the one beside this");
  app.add_option("--role", role)->check(one_of(bench::roles).application_index(0))->group("");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& answered) {
    return app.exit(answered);
  } catch (const CLI::ParseError& error) {
    fmt::print(stderr, "coterie-bench: {} (see --help)\n", error.what());
    return 2;
  }

  // Workers would take it from the environment, and then refuse a client with default settings.
  unsetenv("COTERIE_SECRET");

  bench::Bench bench{.method = brief ? brief_method : bench::Method(),
                     .report = bench::Report("coterie-" + transport, json),
                     .self = self,
                     .coterie = coterie};
  if (seconds != 0) bench.method.soak_seconds = seconds;
  if (!role.first.empty()) {
    std::ranges::find(bench::roles, role.first, &bench::Role::name)->play(bench, role.second);
    return 0;
  }

  for (const bench::Workload& workload : bench::workloads) {
    if (only.empty() ? !workload.by_default : std::ranges::find(only, workload.name) == only.end()) continue;
    try {
      workload.run(bench);
    } catch (const std::exception& error) {
      throw std::runtime_error(fmt::format("{}: {}", workload.name, error.what()));
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "coterie-bench: %s\n", error.what());
  return 1;
}
