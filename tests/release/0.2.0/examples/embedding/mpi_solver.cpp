// A blocking MPI solver that hands a column-major field to an analysis process each step, and drops frames when that is
// slow. `mpi_solver analyse MPIEXEC` is the analysis: it starts two ranks of `mpi_solver solve ADDRESS`.

#include <coterie/coterie.hpp>

#include <mpi.h>

#include <chrono>
#include <filesystem>
#include <future>
#include <iostream>
#include <string>
#include <vector>

#include "support/check.hpp"
#include "support/process.hpp"

namespace co = coterie;
using namespace std::chrono_literals;

namespace {

constexpr int rows = 24;
constexpr int columns = 16;
constexpr int steps = 40;

/// Some whole columns of a heat field, column-major as in Fortran, with one more on each side as a halo.
struct Slab {
  Slab(int first_column, int count) : width(count), cells(std::size_t{rows} * (count + 2)) {
    for (int column = 1; column <= width; ++column) {
      for (int row = 0; row < rows; ++row) at(row, column) = (row * row) + (7 * (first_column + column));
    }
  }

  double& at(int row, int column) { return cells[(column * rows) + row]; }

  void diffuse() {
    Slab before = *this;
    for (int column = 1; column <= width; ++column) {
      for (int row = 1; row < rows - 1; ++row) {
        at(row, column) = (before.at(row - 1, column) + before.at(row + 1, column) + before.at(row, column - 1) +
                           before.at(row, column + 1)) /
                          4;
      }
    }
  }

  int width;
  std::vector<double> cells;
};

/// The solver's only contact with Coterie. Offering a frame never waits for the analysis.
class Outlet {
 public:
  explicit Outlet(const std::string& address)
      : ctx_(runtime_.wait(co::Context::connect(co::ClusterSpec::parse("analysis=" + address)))) {}

  void offer(std::span<const double> field) {
    if (posted_.valid() && posted_.wait_for(0s) != std::future_status::ready) return;  // the link is slow
    settle();
    co::Tensor frame = co::Tensor::of<double>({rows, columns}, field, co::Order::column_major);
    posted_ = runtime_.future(ctx_.device("/job:analysis").try_post("frames", std::move(frame)));
  }

  /// How many frames the analysis took.
  int close() {
    settle();
    runtime_.wait(ctx_.close());
    return accepted_;
  }

 private:
  void settle() {
    if (posted_.valid() && posted_.get()) ++accepted_;  // false if the mailbox was full
  }

  co::Runtime runtime_;
  co::Context ctx_;
  std::future<bool> posted_;
  int accepted_ = 0;
};

void exchange_halos(Slab& slab, int rank, int ranks) {
  const int left = rank > 0 ? rank - 1 : MPI_PROC_NULL;
  const int right = rank + 1 < ranks ? rank + 1 : MPI_PROC_NULL;
  const auto shift = [&](int sent, int to, int received, int from) {
    MPI_Sendrecv(&slab.at(0, sent), rows, MPI_DOUBLE, to, 0, &slab.at(0, received), rows, MPI_DOUBLE, from, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  };
  shift(1, left, slab.width + 1, right);
  shift(slab.width, right, 0, left);
}

void solve(const std::string& analysis) {
  int provided = 0;
  int rank = 0;
  int ranks = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);  // the runtime's thread never calls MPI
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);

  std::optional<Outlet> outlet;
  if (rank == 0) outlet.emplace(analysis);
  Slab slab(rank * (columns / ranks), columns / ranks);
  std::vector<double> field(std::size_t{rows} * columns);
  for (int step = 0; step < steps; ++step) {
    exchange_halos(slab, rank, ranks);
    slab.diffuse();
    const int count = rows * slab.width;
    MPI_Gather(&slab.at(0, 1), count, MPI_DOUBLE, field.data(), count, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    if (outlet) outlet->offer(field);
  }
  if (outlet) std::cout << outlet->close() << '\n' << std::flush;
  MPI_Finalize();
}

/// Whether `frame`, read row by row, is the field.
bool shows(const co::Tensor& frame, Slab& whole) {
  if (frame.shape() != co::Shape{rows, columns}) return false;
  const std::span<const double> values = frame.values<double>();
  for (int i = 0; i < rows * columns; ++i) {
    if (values[i] != whole.at(i / columns, 1 + (i % columns))) return false;
  }
  return true;
}

void analyse(const std::string& mpiexec) {
  co::Runtime runtime;
  const co::Server server = runtime.wait(co::Server::start());
  const co::Mailbox frames = server.mailbox("frames", co::MailboxCapacity{.messages = 3});
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  support::Process solver({mpiexec, "-n", "2", self, "solve", server.address()});

  // As slow as an analysis can be: it looks at nothing until the solver has finished.
  const int accepted = std::stoi(solver.read_line(200s).value_or("-1"));
  support::check(solver.wait() == 0, "the solver finished without waiting for the analysis");
  support::check(
      accepted >= 1 && accepted <= 3 && frames.size() == static_cast<std::size_t>(accepted),
      "it handed over " + std::to_string(accepted) + " of " + std::to_string(steps) + " frames, and dropped the rest");

  Slab whole(0, columns);
  std::optional<co::Message> frame = frames.try_recv();
  for (int step = 0; frame && step < steps; ++step) {
    whole.diffuse();
    if (shows(frame->tensor, whole)) frame = frames.try_recv();
  }
  support::check(!frame, "each is a step of the serial solution, in order");
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string role = argc == 3 ? argv[1] : "";
  if (role == "solve") {
    solve(argv[2]);
  } else if (role == "analyse") {
    analyse(argv[2]);
  } else {
    std::cerr << "usage: mpi_solver analyse PATH_OF_MPIEXEC\n";
    return 2;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
