// What one lone worker costs: time to start, memory, CPU while idle, and disk.

#include <fmt/format.h>

#include <ctime>
#include <filesystem>
#include <fstream>
#include <set>
#include <stdexcept>
#include <thread>

#include <coterie/server/local_workers.hpp>
#include "processes.hpp"
#include "workloads.hpp"

namespace bench {
namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

/// Of all its threads.
Milliseconds cpu_time(pid_t process) {
  clockid_t clock{};
  timespec used{};
  if (clock_getcpuclockid(process, &clock) != 0 || clock_gettime(clock, &used) != 0) {
    throw std::runtime_error("cannot read the worker's CPU time");
  }
  return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
}

double file_mebibytes(const std::string& path) {
  return static_cast<double>(std::filesystem::file_size(path)) / mebibyte;
}

double mapped_files_mebibytes(pid_t process) {
  std::ifstream maps(fmt::format("/proc/{}/maps", process));
  std::set<std::string> paths;
  for (std::string line; std::getline(maps, line);) {
    if (const std::size_t slash = line.find('/'); slash != std::string::npos) paths.insert(line.substr(slash));
  }
  double total = 0;
  for (const std::string& path : paths) {
    if (std::filesystem::is_regular_file(path)) total += file_mebibytes(path);
  }
  return total;
}

}  // namespace

void footprint(Bench& bench) {
  Samples startup, rss, idle_cpu;
  double installed = 0;
  for (int i = 0; i <= bench.method.fresh_processes; ++i) {
    const Clock::time_point start = Clock::now();
    const coterie::LocalWorkers workers(1, {{bench.coterie}});
    const Milliseconds serving = Clock::now() - start;
    const pid_t worker = workers.process_id(0);
    if (i == 0) {
      installed = mapped_files_mebibytes(worker);
      continue;
    }
    startup.push_back(serving.count());

    std::this_thread::sleep_for(bench.method.idle_time);
    rss.push_back(resident_bytes(worker) / mebibyte);

    const Milliseconds before = cpu_time(worker);
    std::this_thread::sleep_for(bench.method.idle_time);
    idle_cpu.push_back(100 * (cpu_time(worker) - before) / bench.method.idle_time);
  }

  Report& report = bench.report;
  report.add({.workload = "footprint_startup", .samples = startup, .unit = "ms", .ranks = 1});
  report.add({.workload = "footprint_rss", .samples = rss, .unit = "MiB", .ranks = 1});
  report.add({.workload = "footprint_idle_cpu", .samples = idle_cpu, .unit = "%", .ranks = 1, .note = "of one core"});
  report.add({.workload = "footprint_installed",
              .samples = {installed},
              .unit = "MiB",
              .ranks = std::nullopt,
              .note = "coterie and the shared libraries that an idle worker has loaded"});
  report.add({.workload = "footprint_package",
              .samples = {file_mebibytes(bench.coterie)},
              .unit = "MiB",
              .ranks = std::nullopt,
              .note = "coterie"});
}

}  // namespace bench
