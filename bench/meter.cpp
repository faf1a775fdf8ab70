// Counts allocations by standing in for malloc and its relatives, and system calls through the kernel's tracepoint.
// Unlike a tracer, neither makes a process so slow that its polling goes otherwise.

#include "meter.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <linux/perf_event.h>
#include <malloc.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <new>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>

// A sanitizer has a malloc of its own, which must not be displaced.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || !defined(__GLIBC__)
#define BENCH_KEEPS_MALLOC
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer) || __has_feature(memory_sanitizer)
#define BENCH_KEEPS_MALLOC
#endif
#endif

namespace bench {
namespace {

std::atomic<bool> counts_allocations = false;
std::atomic<std::uint64_t> allocations = 0;

#ifndef BENCH_KEEPS_MALLOC

/// The function that a stand-in hides. While no `Meter` exists, the stand-in costs two tests and a jump.
template <class Result, class... Arguments>
class Hidden {
 public:
  constexpr explicit Hidden(const char* name) noexcept : name_(name) {}

  Result operator()(Arguments... arguments) noexcept {
    const Function function = function_.load(std::memory_order_relaxed);
    if (function == nullptr || counts_allocations.load(std::memory_order_relaxed)) return count_and_call(arguments...);
    return function(arguments...);
  }

 private:
  using Function = Result (*)(Arguments...);

  [[gnu::noinline]] Result count_and_call(Arguments... arguments) noexcept {
    if (function_.load() == nullptr) {
      // Before glibc 2.34 dlsym calls calloc, and copes with its failure.
      static thread_local volatile bool looking = false;
      if (looking) return {};
      looking = true;
      function_ = reinterpret_cast<Function>(dlsym(RTLD_NEXT, name_));
      looking = false;
    }
    allocations.fetch_add(1, std::memory_order_relaxed);
    return function_.load()(arguments...);
  }

  const char* name_;
  std::atomic<Function> function_ = nullptr;
};

constinit Hidden<void*, std::size_t> hidden_malloc("malloc");
constinit Hidden<void*, std::size_t, std::size_t> hidden_calloc("calloc");
constinit Hidden<void*, void*, std::size_t> hidden_realloc("realloc");
constinit Hidden<void*, std::size_t, std::size_t> hidden_aligned_alloc("aligned_alloc");
constinit Hidden<void*, std::size_t, std::size_t> hidden_memalign("memalign");
constinit Hidden<int, void**, std::size_t, std::size_t> hidden_posix_memalign("posix_memalign");

#endif

std::optional<std::uint64_t> system_call_tracepoint() {
  for (const std::string root : {"/sys/kernel/tracing", "/sys/kernel/debug/tracing"}) {
    std::uint64_t id = 0;
    if (std::ifstream(root + "/events/raw_syscalls/sys_enter/id") >> id) return id;
  }
  return std::nullopt;
}

int open_counter(std::uint64_t tracepoint, pid_t thread) {
  perf_event_attr event{};
  event.type = PERF_TYPE_TRACEPOINT;
  event.size = sizeof event;
  event.config = tracepoint;
  event.inherit = 1;
  return static_cast<int>(syscall(SYS_perf_event_open, &event, thread, -1, -1, PERF_FLAG_FD_CLOEXEC));
}

}  // namespace

Meter::Meter() {
  if (const std::optional<std::uint64_t> tracepoint = system_call_tracepoint()) {
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task")) {
      counters_.push_back(open_counter(*tracepoint, std::stoi(entry.path().filename())));
    }
    if (std::erase(counters_, -1) != 0) close_counters();
  }

  counts_allocations = true;
  const std::uint64_t before = allocations;
  void* (*const volatile allocate)(std::size_t) = ::operator new;
  ::operator delete(allocate(1));
  sees_allocations_ = allocations != before;
}

Meter::~Meter() {
  counts_allocations = false;
  close_counters();
}

void Meter::close_counters() noexcept {
  for (const int counter : counters_) close(counter);
  counters_.clear();
}

Costs Meter::read() {
  std::uint64_t calls = 0;
  for (const int counter : counters_) {
    std::uint64_t count = 0;
    if (::read(counter, &count, sizeof count) != sizeof count) throw std::runtime_error("cannot count system calls");
    calls += count;
  }
  calls -= own_calls_;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  own_calls_ += counters_.size() + 1;

  constexpr double unknown = std::numeric_limits<double>::quiet_NaN();
  return {sees_allocations_ ? static_cast<double>(allocations) : unknown,
          counters_.empty() ? unknown : static_cast<double>(calls),
          static_cast<double>(usage.ru_minflt + usage.ru_majflt)};
}

void report_costs(Report& report, const Row& row, std::span<const Costs> processes, std::int64_t ops) {
  constexpr std::array names{"mallocs", "syscalls", "faults"};
  constexpr std::array excuses{"not counted: another tool has replaced malloc",
                               "not counted: it takes root, and tracefs mounted at /sys/kernel/tracing", ""};
  for (std::size_t kind = 0; kind < names.size(); ++kind) {
    Samples counts;
    for (const Costs& costs : processes) counts.push_back(costs[kind]);
    const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
    Row cost{fmt::format("{}_{}", row.workload, names[kind]), {}, "/op", row.bytes, row.ranks, excuses[kind]};
    if (!std::isnan(total)) {
      cost.samples = {total / static_cast<double>(ops)};
      cost.note = fmt::format("{:.0f} in {} ops", fmt::join(counts, " + "), ops);
    }
    report.add(std::move(cost));
  }
}

}  // namespace bench

#ifndef BENCH_KEEPS_MALLOC

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {
void* malloc(std::size_t size) noexcept { return bench::hidden_malloc(size); }
void* calloc(std::size_t count, std::size_t size) noexcept { return bench::hidden_calloc(count, size); }
void* realloc(void* old, std::size_t size) noexcept { return bench::hidden_realloc(old, size); }
void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept {
  return bench::hidden_aligned_alloc(alignment, size);
}
void* memalign(std::size_t alignment, std::size_t size) noexcept { return bench::hidden_memalign(alignment, size); }
int posix_memalign(void** result, std::size_t alignment, std::size_t size) noexcept {
  return bench::hidden_posix_memalign(result, alignment, size);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

#endif
