#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "net/pair.hpp"
#include "support/process.hpp"

namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20U;

struct SharedRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  bool writable = false;
};

/// A process's mappings of Coterie's shared memory.
std::vector<SharedRange> shared_ranges(const std::string& process = "self") {
  std::vector<SharedRange> ranges;
  std::ifstream maps("/proc/" + process + "/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:coterie") == std::string::npos) continue;
    SharedRange& range = ranges.emplace_back();
    char dash = 0;
    std::string rights;
    std::istringstream(line) >> std::hex >> range.begin >> dash >> range.end >> rights;
    range.writable = rights[1] == 'w';
  }
  return ranges;
}

/// Whether the tensor lies in its sender's memory, which can only be read here.
bool is_borrowed(const co::Tensor& tensor) {
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.bytes().data());
  return std::ranges::any_of(shared_ranges(), [&](const SharedRange& range) {
    return !range.writable && range.begin <= address && address < range.end;
  });
}

struct Hindered {
  explicit Hindered(const std::string& hindrance = "none", const std::string& transport = "auto")
      : process(
            {HINDERED_WORKER, hindrance, "--listen", "127.0.0.1:0", "--log-level", "error", "--transport", transport}) {
    const std::string line = process.read_line();
    REQUIRE(line.starts_with("listening on "));
    address = line.substr(line.rfind(' ') + 1);
  }

  Process process;
  std::string address;
};

/// `ramp`, made by the worker in memory of its own.
co::Handle make_ramp(const co::Device& device, std::size_t bytes, int first) {
  return device.run("Range", co::attr("start", first), co::attr("limit", first + static_cast<int>(bytes / 4)),
                    co::attr("dtype", co::DType::i32));
}

long page_faults() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt;
}

}  // namespace

TEST_CASE("A large tensor that the loop allocated crosses by reference, and its echo comes home", "[threads]") {
  Pair pair({});
  co::Tensor sent = pair.make(0, mebibyte);
  pair.send(0, "x", sent);
  co::Tensor got = pair.receive(1, "x");
  CHECK(is_borrowed(got));
  CHECK(pair.stats(0).lent_bytes == mebibyte);

  pair.send(1, "x", got);
  const co::Tensor echo = pair.receive(0, "x");
  CHECK(echo.bytes().data() == sent.bytes().data());

  // Whoever writes gets a copy.
  sent.mutable_values<int>()[0] = -1;
  CHECK(got == ramp(mebibyte));
  got.mutable_values<int>()[1] = -2;
  CHECK(echo == ramp(mebibyte));

  pair.send(0, "x", ramp(mebibyte));
  CHECK_FALSE(is_borrowed(pair.receive(1, "x")));
}

TEST_CASE("A steady loop reuses its buffers, and the pool empties on both sides when it ends") {
  Pair pair({});
  // One link, mapped at both ends. The two may have dialled each other at once, and the loser takes a moment to go.
  constexpr std::size_t rings = 2;
  eventually([&] { return shared_ranges().size() == rings; });
  constexpr std::size_t bytes = 4 * mebibyte;
  constexpr long pages = bytes / 4096;
  const auto touched = [](char mark) -> co::Async<co::Tensor> {
    co::Tensor tensor = co::Tensor::empty(co::DType::u8, {bytes});
    std::memset(tensor.mutable_bytes().data(), mark, bytes);
    co_return tensor;
  };
  const auto run = [&](long rounds) {
    for (long round = 0; round < rounds; ++round) {
      pair.send(0, "x", pair.hosts[0]->start(touched(static_cast<char>(round))).get());
      const co::Tensor got = pair.receive(1, "x");
      REQUIRE(got.values<std::uint8_t>()[bytes - 1] == round);
    }
  };
  run(20);
  const long before = page_faults();
  run(100);
  // Each round would fault every page. What is left is a sanitizer's own, or a late return that took one more buffer.
  CHECK(page_faults() - before < 10 * pages);
  CHECK(shared_ranges().size() > rings);
  eventually([&] { return shared_ranges().size() == rings; });
}

TEST_CASE("Ten thousand tensors that are kept outlive their sender, which leaves no file") {
  const std::string hindrance = GENERATE("none", "descriptors");
  INFO(hindrance);
  const auto files = [] {
    std::error_code absent;
    std::set<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator("/dev/shm", absent)) {
      if (entry.path().string().find("coterie") != std::string::npos) names.insert(entry.path());
    }
    return names;
  };
  const std::set<std::string> before = files();
  Hindered worker(hindrance);
  Cluster cluster;
  cluster.spec.set("worker", 0, worker.address);
  cluster.connect();
  CHECK(cluster.wait(cluster.ctx.stats(task(0))).shared_memory_links == 1);

  constexpr std::size_t bytes = 32 << 10;
  const int count = hindrance == "none" ? 10'000 : 200;
  std::vector<co::Tensor> kept;
  while (std::cmp_less(kept.size(), count)) {
    std::vector<co::Async<co::Tensor>> fetches;
    fetches.reserve(100);
    for (int i = 0; i < 100; ++i) {
      fetches.push_back(cluster.worker(0)
                            .run("Fill", co::attr("shape", {bytes / 4}), co::attr("value", kept.size() + i),
                                 co::attr("dtype", co::DType::i32))
                            .fetch());
    }
    for (co::Tensor& tensor : cluster.wait(co::all(std::move(fetches)))) kept.push_back(std::move(tensor));
  }
  if (hindrance == "none") CHECK(std::ranges::any_of(std::span(kept).first(100), is_borrowed));
  worker.process.kill();
  CHECK(cluster.wait(cluster.ctx.next_event()).kind == co::Event::lost);
  int wrong = 0;
  for (int i = 0; i < count; ++i)
    wrong += kept[i].values<int>().front() != i || kept[i].values<int>().back() != i ? 1 : 0;
  CHECK(wrong == 0);
  CHECK(files() == before);
}

TEST_CASE("A frozen receiver holds nobody up, and then finds its tensors as they were sent") {
  const Hindered worker;
  Cluster cluster;
  cluster.spec.set("worker", 0, worker.address);
  cluster.connect({.peer_timeout = 0s});
  worker.process.freeze();
  std::vector<co::Handle> puts;
  for (int i = 0; i < 8; ++i) {
    // By reference and through the ring, which fills up, in turns.
    co::Tensor tensor = i % 2 == 0 ? cluster.wait(ramp_on_loop(mebibyte, i)) : ramp(mebibyte, i);
    puts.push_back(cluster.worker(0).put(tensor));
    CHECK(cluster.fetch(cluster.ctx.local().put(number(i))) == number(i));
    std::ranges::fill(tensor.mutable_values<int>(), -1);
  }
  worker.process.signal(SIGCONT);
  for (int i = 0; i < 8; ++i) CHECK(cluster.fetch(puts[i]) == ramp(mebibyte, i));
}

TEST_CASE("Closing ends with a frozen receiver, a loan that it never confirmed and a full ring") {
  const Hindered worker;
  Cluster cluster;
  cluster.spec.set("worker", 0, worker.address);
  cluster.connect({.peer_timeout = 0s});
  worker.process.freeze();
  const co::Handle lent = cluster.worker(0).put(cluster.wait(ramp_on_loop(mebibyte, 0)));
  const co::Handle copied = cluster.worker(0).put(ramp(mebibyte));
  Pending<co::Tensor> fetch = cluster.start(lent.fetch());
  cluster.wait(cluster.ctx.close());
  check_error(fetch.error(), co::Code::aborted, "closed");
}

TEST_CASE("Whichever call behind shared memory fails, the results are the same and the path is visible") {
  // The hindered worker accepts the client's link and, unless it `accepts` that too, dials the other worker's.
  struct Case {
    const char* hindrance;
    std::size_t shared_links;
    bool accepts = false;
  };
  const Case given =
      GENERATE(Case{"none", 2}, Case{"socket", 0}, Case{"bind", 1}, Case{"listen", 1}, Case{"connect", 1},
               Case{"accept4", 1}, Case{"memfd_create", 1}, Case{"ftruncate", 1}, Case{"add_seals", 1},
               Case{"get_seals", 1}, Case{"seal_writes", 2}, Case{"mmap", 0}, Case{"mmap_to_read", 2},
               Case{"sendmsg", 1}, Case{"recvmsg", 0, true}, Case{"file_size", 1}, Case{"descriptors", 2});
  INFO(given.hindrance);
  const Hindered worker(given.hindrance);
  Cluster cluster;
  cluster.spec.set("worker", 0, worker.address);
  cluster.spec.set("worker", 1, cluster.add_server().address());
  cluster.connect();
  const co::Device first = cluster.worker(given.accepts ? 1 : 0);
  const co::Device second = cluster.worker(given.accepts ? 0 : 1);
  for (int round = 0; round < 3; ++round) {
    CHECK(cluster.fetch(make_ramp(first, mebibyte, round).to(second)) == ramp(mebibyte, round));
    CHECK(cluster.fetch(make_ramp(second, mebibyte, round).to(first)) == ramp(mebibyte, round));
    CHECK(cluster.fetch(cluster.worker(0).put(cluster.wait(ramp_on_loop(mebibyte, round)))) == ramp(mebibyte, round));
  }
  const co::Stats stats = cluster.wait(cluster.ctx.stats(task(0)));
  CHECK(stats.links == 2);
  CHECK(stats.shared_memory_links == given.shared_links);
}

TEST_CASE("A link that must use shared memory fails where it cannot, saying why") {
  const bool refuses = GENERATE(true, false);
  const Hindered worker(refuses ? "none" : "socket", refuses ? "tcp" : "auto");
  const Cluster cluster;
  co::ContextOptions options;
  options.transport = co::Transport::shared_memory;
  const co::Error error =
      cluster.error_of(co::Context::connect(co::ClusterSpec::parse("worker=" + worker.address), options));
  check_error(error, co::Code::failed_precondition, "requires shared memory",
              refuses ? "set to use TCP" : "could not set it up");
}

TEST_CASE("A child process inherits no shared memory") {
  Pair pair({});
  pair.send(0, "x", pair.make(0, mebibyte));
  const co::Tensor kept = pair.receive(1, "x");
  const Process child({"sh", "-c", "echo started; exec sleep 60"});
  child.read_line();
  CHECK(shared_ranges(std::to_string(child.id())).empty());
  for (const auto& entry : std::filesystem::directory_iterator("/proc/" + std::to_string(child.id()) + "/fd")) {
    std::error_code gone;
    CHECK(std::filesystem::read_symlink(entry, gone).string().find("memfd:coterie") == std::string::npos);
  }
}
