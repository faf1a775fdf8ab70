// `offload`, and the limits of a control group.

#include <coterie/base/offload.hpp>
#include <coterie/base/runtime.hpp>

#include <atomic>
#include <latch>
#include <thread>

#include "base/control_group.hpp"
#include "support/catch.hpp"
#include "support/scratch.hpp"

namespace {

using namespace std::chrono_literals;

co::Async<> open_later(std::latch* latch) {
  co_await co::sleep(1ms);
  latch->count_down();
}

co::Async<int> use_own_variable(std::latch* begun, std::atomic<int>* seen) {
  const std::vector<int> local(1000, 7);
  co_await co::offload([&] {
    begun->count_down();
    std::this_thread::sleep_for(50ms);
    *seen = local.back();
  });
  co_return local.front();
}

}  // namespace

TEST_CASE("offload gives the result or the error, while the loop goes on", "[offload]") {
  std::latch opened(1);
  const auto compute = [&opened, owned = std::make_unique<int>(4)] {
    opened.wait();
    return std::make_unique<int>(*owned);
  };
  CHECK(*std::get<0>(co::sync_wait(co::all(co::offload(std::ref(compute)), open_later(&opened)))) == 4);
  CHECK(co::sync_wait(co::offload([owned = std::make_unique<int>(5)] { return *owned; })) == 5);
  CHECK_THROWS_AS(co::sync_wait(co::offload([] { throw std::domain_error("as asked"); })), std::domain_error);

  std::latch together(8);
  std::vector<co::Async<>> calls;
  calls.reserve(8);
  for (int call = 0; call < 8; ++call) calls.push_back(co::offload([&] { together.arrive_and_wait(); }));
  co::sync_wait(co::all(std::move(calls)));
}

TEST_CASE("an offloaded function outlasts a timeout, and the end of its loop waits for it", "[offload]") {
  std::latch begun(1);
  std::atomic<int> seen = 0;
  SECTION("a timeout") { CHECK(co::sync_wait(co::within(10ms, use_own_variable(&begun, &seen))) == 7); }
  SECTION("the loop's end") {
    co::Runtime runtime;
    std::ignore = runtime.future(use_own_variable(&begun, &seen));
    begun.wait();
  }
  CHECK(seen == 7);
}

TEST_CASE("the tightest limits of a control group count, in either version", "[limits]") {
  const Scratch root;
  const auto write = [&](const std::string& path, std::string_view text) {
    std::filesystem::create_directories(std::filesystem::path(root.path(path)).parent_path());
    root.write(path, text);
  };
  write("proc/meminfo", "MemTotal: 900 kB\nSwapTotal: 2 kB\n");
  SECTION("the second, on a host") {
    write("proc/self/cgroup", "0::/job/step/task\n");
    write("sys/fs/cgroup/job/step/task/cpu.max", "max 100000\n");
    write("sys/fs/cgroup/job/step/task/memory.max", "max\n");
    write("sys/fs/cgroup/job/step/cpu.max", "150000 100000\n");
    write("sys/fs/cgroup/job/step/memory.max", "9000\n");
    write("sys/fs/cgroup/job/cpu.max", "400000 100000\n");
    write("sys/fs/cgroup/job/memory.max", "4000\n");
    write("sys/fs/cgroup/job/memory.swap.max", "1000\n");
    write("sys/fs/cgroup/job/memory.stat", "anon 100\nfile 700\nshmem 20\nanon_thp 50\n");
  }
  SECTION("the first, in a container whose mount begins at its own group") {
    write("proc/self/cgroup", "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n");
    write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "75000\n");
    write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000\n");
    write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
    write("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "5000\n");
    write("sys/fs/cgroup/memory/memory.stat", "cache 700\nrss 1\nshmem 2\ntotal_rss 100\ntotal_shmem 20\n");
  }
  const co::detail::ControlGroup group(root.path(""));
  CHECK(group.cores() == 1.5);
  CHECK(group.memory() == std::size_t{5000});
  CHECK(group.memory_in_use() == 120);
  const co::detail::ControlGroup none(root.path("nowhere"));
  CHECK((!none.cores() && !none.memory()));
}
