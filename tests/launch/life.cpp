// What a process does around Coterie: it forks, exits with static objects, and meets its limits. life_test.sh runs each
// case, which throws unless all is well.

#include <coterie/coterie.hpp>

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <iostream>
#include <map>
#include <thread>

namespace co = coterie;
using namespace std::chrono_literals;

namespace {

constexpr std::int64_t mib = 1 << 20;

void expect(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

co::Tensor filled(float value) {
  co::Tensor tensor = co::Tensor::empty(co::DType::f32, {mib / 4});
  std::ranges::fill(tensor.mutable_values<float>(), value);
  return tensor;
}

/// A field of /proc/PROCESS/status, in MiB.
std::int64_t status_of(const std::string& process, const std::string& field) {
  std::ifstream status("/proc/" + process + "/status");
  std::int64_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == field + ":") status >> kib;
  }
  return kib / 1024;
}

void leave_address_space(const std::string& process, std::int64_t spare_mib) {
  const rlimit limit{static_cast<rlim_t>((status_of(process, "VmSize") + spare_mib) * mib), RLIM_INFINITY};
  expect(prlimit(std::stoi(process), RLIMIT_AS, &limit, nullptr) == 0, "no limit could be set");
}

struct Rank {
  co::Server server;
  co::Session session;
  co::Group all;
};

co::Async<Rank> join() {
  const co::Server server = co_await co::Server::start(co::ServerOptions::from_environment());
  const co::Group all = co_await server.session().group("all");
  co_await all.barrier();
  co_return Rank{server, server.session(), all};
}

/// Rank 1 dies, and its child lives on.
co::Async<> orphan(std::vector<std::string> /*arguments*/) {
  const Rank rank = co_await join();
  if (rank.all.rank() == 1) {
    if (fork() == 0) std::this_thread::sleep_for(10min);
    _exit(0);
  }
  const co::Result<> barrier = co_await co::attempt(co::within(60s, rank.all.barrier()));
  expect(!barrier && barrier.error().code() == co::Code::unavailable, "the child hid its parent's death");
}

/// A child keeps the values of its parent's tensors, be they the parent's own or on loan, and the parent keeps its own.
co::Async<> inherit(std::vector<std::string> /*arguments*/) {
  const Rank rank = co_await join();
  const co::Rendezvous channels = rank.session.rendezvous();
  if (rank.all.rank() == 1) {
    for (int round = 0; round < 8; ++round) {
      co_await channels.send(rank.session.task(0), "x", filled(static_cast<float>(round)));
      co_await rank.all.barrier();
    }
    co_return co_await rank.server.stop();
  }
  co::Tensor borrowed = co_await channels.recv(rank.session.task(1), "x");
  co::Tensor own = filled(1);
  co::Tensor kept = filled(1);
  const std::span<float> written = kept.mutable_values<float>();
  std::array<int, 2> go{};
  expect(pipe(go.data()) == 0, "no pipe");
  const pid_t child = fork();
  if (child == 0) {
    written.back() = 3;
    char byte = 0;
    const bool same = read(go[0], &byte, 1) == 1 && borrowed.values<float>()[0] == 0 && own.values<float>()[0] == 1;
    _exit(same && written.front() == 1 ? 0 : 1);
  }
  written.front() = 2;
  borrowed = own = {};
  for (int round = 1; round < 8; ++round) {
    co_await rank.all.barrier();
    own = filled(2);
    const co::Tensor next = co_await channels.recv(rank.session.task(1), "x");
    expect(next.values<float>()[0] == static_cast<float>(round), "a wrong value came after the fork");
  }
  co_await rank.all.barrier();
  int status = 1;
  expect(write(go[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0, "the child's tensors changed");
  expect(written.back() == 1, "the child wrote to its parent's tensor");
}

/// The last rank has no descriptor for the links that a large all-reduce needs.
co::Async<> few_files(std::vector<std::string> arguments) {
  const Rank rank = co_await join();
  const int poor = std::stoi(arguments.at(0));
  if (rank.all.rank() == poor) {
    const rlimit limit{64, 64};
    setrlimit(RLIMIT_NOFILE, &limit);
    while (dup(STDOUT_FILENO) >= 0) {
    }
  }
  co_await rank.all.barrier();
  const co::Result<co::Tensor> sum = co_await co::attempt(co::within(60s, rank.all.all_reduce(filled(1))));
  expect(!sum, "no descriptor was needed");
  const co::Error& error = sum.error();
  expect(error.task() == rank.session.task(poor).str() && error.message().find("ulimit -n") != std::string::npos,
         std::string("the error misleads: ") + error.what());
  co_await co::sleep(2s);  // so that no rank hears of another's exit first
}

/// It waits, with or without bytes in flight, until the other rank's host is found to be gone.
co::Async<> outlast(std::vector<std::string> /*arguments*/) {
  const Rank rank = co_await join();
  std::cout << "joined\n" << std::flush;
  for (;;) {
    co_await co::sleep(1s);
    co_await rank.all.barrier();
  }
}

co::Async<co::Context> connect(std::string address, co::TlsOptions tls = {}) {
  co::ClusterSpec cluster;
  cluster.set("worker", 0, address);
  const co::ContextOptions options{.peer_timeout = 0s, .tls = std::move(tls)};
  co_return co_await co::Context::connect(cluster, options);
}

/// arguments: the worker's address, and its process
co::Async<> exhaust(std::vector<std::string> arguments) {
  const co::Context ctx = co_await connect(arguments.at(0));
  const co::Device worker = ctx.device("/job:worker");
  const std::string& process = arguments.at(1);
  co_await co::ops::fill(worker, {mib}, 1.F).ready();
  const std::int64_t resident = status_of(process, "VmRSS");
  leave_address_space(process, 160);
  for (const std::int64_t elements : {mib, std::int64_t{256}, mib, std::int64_t{1}}) {
    std::vector<co::Handle> kept;
    co::Result<> synced;
    do {
      for (int i = 0; i < 1000; ++i) kept.push_back(co::ops::fill(worker, {elements}, 1.F));
      synced = co_await co::attempt(ctx.sync());
    } while (synced);
    expect(synced.error().code() == co::Code::resource_exhausted, synced.error().what());
    // One late tensor stays, so that the heap cannot shrink, and the worker has time to trim its memory.
    const co::Handle late = kept.size() > 1000 ? kept[kept.size() - 1001] : co::Handle();
    kept.clear();
    while (!co_await co::attempt(ctx.sync())) {
    }
    co_await co::sleep(1200ms);
    const co::Tensor next = co_await co::ops::fill(worker, {2}, 3.F).fetch();
    expect(next.values<float>()[1] == 3, "the worker does not serve on");
  }
  co_await ctx.close();
  for (int tries = 0; status_of(process, "VmRSS") > resident + 30; ++tries) {
    expect(tries < 300, "the worker keeps the memory of a burst");
    co_await co::sleep(100ms);
  }
}

/// Freed tensors starve neither later ones nor `malloc`, and holes between tensors do not use the mappings up.
co::Async<> spares(std::vector<std::string> /*arguments*/) {
  std::vector<co::Tensor> tensors(70'000);
  for (co::Tensor& tensor : tensors) tensor = co::Tensor::empty(co::DType::u8, {128 * 1024});
  for (std::size_t i = 0; i < tensors.size(); i += 2) tensors[i] = {};
  std::ifstream maps("/proc/self/maps");
  expect(std::count(std::istreambuf_iterator<char>(maps), {}, '\n') < 40'000, "there are too many mappings");
  tensors.clear();
  co_await co::sleep(3s);

  leave_address_space(std::to_string(getpid()), 500);
  for (int i = 0; i < 100; ++i) tensors.push_back(co::Tensor::empty(co::DType::u8, {4 * mib}));
  tensors.clear();
  expect(std::vector<char>(250 * mib, 1).back() == 1, "a wrong value");
  co::Tensor::empty(co::DType::u8, {440 * mib});
}

/// arguments: the address of a worker with more threads than OpenBLAS was built for
co::Async<> multiply(std::vector<std::string> arguments) {
  const co::Context ctx = co_await connect(arguments.at(0));
  const co::Device worker = ctx.device("/job:worker");
  const co::Handle a = co::ops::fill(worker, {20, 1, 128, 8192}, 1.F);
  const co::Handle b = co::ops::fill(worker, {1, 20, 8192, 128}, 1.F);
  const co::Tensor product = co_await co::ops::matmul(a, b).fetch();
  expect(std::ranges::count(product.values<float>(), 8192.F) == std::ssize(product.values<float>()), "a wrong product");
}

co::Async<> keep_connecting(std::vector<std::string> arguments) {
  const co::TlsOptions tls{arguments.at(1), arguments.at(2), arguments.at(1)};
  for (;;) {
    const co::Context ctx = co_await connect(arguments.at(0), tls);
    co_await ctx.close();
  }
}

/// Returns from `main` while a static runtime is in OpenSSL, in this process and in a child.
void exit_busily(std::vector<std::string> arguments) {
  static co::Runtime runtime;
  std::future<void> work = runtime.future(keep_connecting(std::move(arguments)));
  if (work.wait_for(50ms) == std::future_status::ready) work.get();
  const pid_t child = fork();
  if (child == 0) {
    try {
      runtime.wait(co::sleep(0s));
    } catch (const co::Error& error) {
      if (error.code() == co::Code::failed_precondition) std::exit(0);  // NOLINT(concurrency-mt-unsafe): one thread
    }
    _exit(1);
  }
  int status = 1;
  expect(waitpid(child, &status, 0) == child && status == 0, "the child could not exit");
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, co::Async<> (*)(std::vector<std::string>)> cases{
      {"orphan", orphan},   {"inherit", inherit}, {"few_files", few_files}, {"outlast", outlast},
      {"exhaust", exhaust}, {"spares", spares},   {"multiply", multiply}};
  expect(argc > 1, "usage: launch_life CASE [ARGUMENT...]");
  const std::vector<std::string> arguments(argv + 2, argv + argc);
  if (std::string(argv[1]) == "exit") {
    exit_busily(arguments);
  } else {
    co::sync_wait(cases.at(argv[1])(arguments));
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string("life: ") + error.what() + "\n";
  return 1;
}
