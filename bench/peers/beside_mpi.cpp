// Coterie and an MPI in one process, on a program's own arrays, which are written afresh before every call. The two
// take turns of some milliseconds, so that each pair of times is from one state of the machine.
//
// Started by an MPI's launcher as: beside_mpi coroutine|blocking SLICE_SECONDS SLICES BYTES...

#include <coterie/coterie.hpp>

#include <mpi.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace co = coterie;

namespace {

enum class Operation : std::uint8_t { allreduce, broadcast, allgather, alltoall, pingpong };
constexpr std::array operation_names{"allreduce", "broadcast", "allgather", "alltoall", "pingpong"};

struct Method {
  double slice_seconds = 0;
  int slices = 0;
  std::vector<std::size_t> sizes;
};

struct Peers {
  co::Server server;
  co::Group all;
  co::Rendezvous channels;
  co::DeviceName partner;
  /// If set, each call blocks in `drive`, as an MPI call does.
  co::Runtime* runtime = nullptr;
};

/// One operation at one size. A ping-pong is between ranks 0 and 1.
class Exercise {
 public:
  Exercise(const Peers& peers, Operation operation, std::size_t bytes)
      : peers_(peers),
        operation_(operation),
        rank_(peers.all.rank()),
        ranks_(peers.all.size()),
        count_(std::max(static_cast<int>(bytes / sizeof(float)) / ranks_, 1) * ranks_),
        from_(count_),
        to_(operation == Operation::allgather ? count_ * ranks_ : count_) {}

  void laps_by_mpi(int laps) {
    for (int lap = 0; lap < laps; ++lap) {
      write();
      call_mpi();
      check();
    }
    MPI_Barrier(MPI_COMM_WORLD);
  }

  co::Async<> laps_by_coterie(int laps) {
    co::Runtime* const runtime = peers_.runtime;
    for (int lap = 0; lap <= laps; ++lap) {
      if (lap != laps) write();
      co::Async<> call = lap != laps ? call_coterie() : peers_.all.barrier();
      if (runtime != nullptr) {
        runtime->drive(std::move(call));
      } else {
        co_await std::move(call);
      }
      check();
    }
  }

 private:
  void write() { std::ranges::fill(from_, static_cast<float>((++lap_ % 1024) + rank_)); }

  void check() const {
    const int base = lap_ % 1024;
    int expected = base + ranks_ - 1;
    if (operation_ == Operation::allreduce) expected = (base * ranks_) + (ranks_ * (ranks_ - 1) / 2);
    if (operation_ == Operation::broadcast) expected = base;
    if (operation_ == Operation::pingpong) expected = base + 1 - rank_;
    const bool receives =
        operation_ == Operation::broadcast ? rank_ != 0 : operation_ != Operation::pingpong || rank_ < 2;
    if (receives && to_.back() != static_cast<float>(expected)) throw std::runtime_error("a wrong result");
  }

  void call_mpi() {
    const int share = count_ / ranks_;
    switch (operation_) {
      case Operation::allreduce:
        MPI_Allreduce(from_.data(), to_.data(), count_, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
      case Operation::broadcast:
        MPI_Bcast((rank_ == 0 ? from_ : to_).data(), count_, MPI_FLOAT, 0, MPI_COMM_WORLD);
        break;
      case Operation::allgather:
        MPI_Allgather(from_.data(), count_, MPI_FLOAT, to_.data(), count_, MPI_FLOAT, MPI_COMM_WORLD);
        break;
      case Operation::alltoall:
        MPI_Alltoall(from_.data(), share, MPI_FLOAT, to_.data(), share, MPI_FLOAT, MPI_COMM_WORLD);
        break;
      case Operation::pingpong:
        if (rank_ == 0) MPI_Send(from_.data(), count_, MPI_FLOAT, 1, 0, MPI_COMM_WORLD);
        if (rank_ < 2) MPI_Recv(to_.data(), count_, MPI_FLOAT, 1 - rank_, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank_ == 1) MPI_Send(from_.data(), count_, MPI_FLOAT, 0, 0, MPI_COMM_WORLD);
    }
  }

  co::Async<> call_coterie() {
    const co::Group& all = peers_.all;
    if (operation_ == Operation::allreduce) return all.all_reduce_into(from_, to_);
    if (operation_ == Operation::broadcast) return all.broadcast_in_place(rank_ == 0 ? from_ : to_);
    if (operation_ == Operation::allgather) return all.all_gather_into(from_, to_);
    if (operation_ == Operation::alltoall) return all.all_to_all_into(from_, to_);
    return rally();
  }

  co::Async<> rally() {
    if (rank_ == 0) co_await peers_.channels.send_from(peers_.partner, "ball", from_);
    if (rank_ < 2) co_await peers_.channels.recv_into(peers_.partner, "ball", to_);
    if (rank_ == 1) co_await peers_.channels.send_from(peers_.partner, "ball", from_);
  }

  const Peers& peers_;
  const Operation operation_;
  const int rank_;
  const int ranks_;
  const int count_;
  std::vector<float> from_;
  std::vector<float> to_;
  int lap_ = 0;
};

double slowest(double seconds) {
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

/// The slowest rank's seconds for each lap.
co::Async<double> time_slice(Exercise* exercise, bool by_mpi, int laps) {
  MPI_Barrier(MPI_COMM_WORLD);
  const auto start = std::chrono::steady_clock::now();
  if (by_mpi) {
    exercise->laps_by_mpi(laps);
  } else {
    co_await exercise->laps_by_coterie(laps);
  }
  co_return slowest(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()) / laps;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

co::Async<> measure(const Peers* peers, const Method* method, Operation operation, std::size_t bytes) {
  Exercise exercise(*peers, operation, bytes);
  std::array<int, 2> laps{};  // Coterie's, and then MPI's
  for (const bool by_mpi : {false, true}) {
    int& count = laps.at(by_mpi ? 1 : 0);
    for (double seconds = 0; seconds < method->slice_seconds / 2;) {
      count = std::max(2 * count, 2);
      seconds = count * co_await time_slice(&exercise, by_mpi, count);
    }
  }
  std::vector<double> ours;
  std::vector<double> theirs;
  std::vector<double> speeds;
  for (int slice = 0; slice < method->slices; ++slice) {
    const double mpi = co_await time_slice(&exercise, true, laps[1]);
    const double coterie = co_await time_slice(&exercise, false, laps[0]);
    theirs.push_back(mpi);
    ours.push_back(coterie);
    speeds.push_back(mpi / coterie);
  }
  if (peers->all.rank() != 0) co_return;
  std::printf(R"({"workload": "beside_mpi", "operation": "%s", "mode": "%s", "bytes": %zu, "ranks": %d, "unit": "us", )"
              R"("value": %.4g, "coterie": %.4g, "speed": %.4g})"
              "\n",
              operation_names.at(static_cast<std::size_t>(operation)),
              peers->runtime != nullptr ? "blocking" : "coroutine", bytes, peers->all.size(), 1e6 * median(theirs),
              1e6 * median(ours), median(speeds));
}

co::Async<> measure_all(const Peers* peers, const Method* method) {
  for (std::size_t operation = 0; operation < operation_names.size(); ++operation) {
    for (const std::size_t bytes : method->sizes)
      co_await measure(peers, method, static_cast<Operation>(operation), bytes);
  }
}

co::Async<Peers> join(int rank, int ranks) {
  setenv("COTERIE_RANK", std::to_string(rank).c_str(), 1);
  setenv("COTERIE_SIZE", std::to_string(ranks).c_str(), 1);
  Peers peers;
  peers.server = co_await co::Server::start(co::ServerOptions::from_environment());
  const co::Session session = peers.server.session();
  peers.all = co_await session.group("all");
  peers.channels = session.rendezvous();
  peers.partner = session.task(rank == 0 ? 1 : 0);
  co_await peers.all.barrier();
  co_return peers;
}

co::Async<> run_as_coroutine(int rank, int ranks, const Method* method) {
  const Peers peers = co_await join(rank, ranks);
  co_await measure_all(&peers, method);
  co_await peers.server.stop();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  Method method{std::stod(arguments.at(1)), std::stoi(arguments.at(2)), {}};
  for (const std::string& size : std::span(arguments).subspan(3)) method.sizes.push_back(std::stoul(size));
  int provided = 0;
  int rank = 0;
  int ranks = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (arguments[0] == "blocking") {
    co::Runtime runtime;
    Peers peers = runtime.drive(join(rank, ranks));
    peers.runtime = &runtime;
    co::sync_wait(measure_all(&peers, &method));
    runtime.drive(peers.server.stop());
  } else {
    co::sync_wait(run_as_coroutine(rank, ranks, &method));
  }
  return MPI_Finalize();
} catch (const std::exception& error) {
  std::fprintf(stderr, "beside_mpi: %s\n", error.what());
  return 1;
}
