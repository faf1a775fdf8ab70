// Jacobi's method for the heat in a square plate, on a solver's own arrays: each rank has a band of rows, swaps its
// edges with its neighbours, and reduces the largest change. Only the class that communicates differs between
// libraries.
//
//   c++ stencil.cpp ...                        coterie launch -n 2 -- ./stencil [ROWS]
//   mpicxx -DWITH_MPI stencil.cpp ...          mpirun -n 2 ./stencil [ROWS]: runs both, and compares them
//   mpicxx -DWITH_MPI -DNO_COTERIE stencil.cpp

#ifndef NO_COTERIE
#include <coterie/coterie.hpp>
#endif
#ifdef WITH_MPI
#include <mpi.h>
#endif

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Row = std::span<double>;

/// A band's first and last rows, and the halo rows beyond them.
struct Edges {
  Row above, top, bottom, below;
};

#ifndef NO_COTERIE
namespace co = coterie;

class CoterieRanks {
 public:
  CoterieRanks()
      : server_(runtime_.drive(co::Server::start(co::ServerOptions::from_environment()))),
        session_(server_.session()),
        all_(runtime_.drive(session_.group("all"))),
        channels_(session_.rendezvous()) {}

  int rank() const { return all_.rank(); }
  int size() const { return all_.size(); }
  void swap_halos(const Edges& edges) { runtime_.drive(swap(edges)); }
  double largest(double value) {
    runtime_.drive(all_.all_reduce_into(std::span(&value, 1), std::span(&value, 1), co::Reduce::max));
    return value;
  }
  void leave() { runtime_.drive(server_.stop()); }

 private:
  co::Async<> swap(Edges edges) {
    const int up = rank() - 1;
    const int down = rank() + 1;
    if (up >= 0) co_await channels_.send_from(session_.task(up), "halo", edges.top);
    if (down < size()) co_await channels_.send_from(session_.task(down), "halo", edges.bottom);
    if (up >= 0) co_await channels_.recv_into(session_.task(up), "halo", edges.above);
    if (down < size()) co_await channels_.recv_into(session_.task(down), "halo", edges.below);
  }

  co::Runtime runtime_;
  co::Server server_;
  co::Session session_;
  co::Group all_;
  co::Rendezvous channels_;
};
#endif

#ifdef WITH_MPI
class MpiRanks {
 public:
  MpiRanks() {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }

  int rank() const { return rank_; }
  int size() const { return size_; }
  void swap_halos(const Edges& edges) const {
    const int up = rank_ > 0 ? rank_ - 1 : MPI_PROC_NULL;
    const int down = rank_ + 1 < size_ ? rank_ + 1 : MPI_PROC_NULL;
    const auto count = static_cast<int>(edges.top.size());
    MPI_Sendrecv(edges.top.data(), count, MPI_DOUBLE, up, 0, edges.below.data(), count, MPI_DOUBLE, down, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(edges.bottom.data(), count, MPI_DOUBLE, down, 0, edges.above.data(), count, MPI_DOUBLE, up, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  static double largest(double value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }
  static void leave() { MPI_Finalize(); }

 private:
  int rank_ = 0;
  int size_ = 0;
};
#endif

/// The plate's left side is at one degree, and the other three at zero. Returns this rank's band.
template <class Ranks>
std::vector<double> solve(const char* library, Ranks& ranks, std::size_t side) {
  const auto first_row = [&](int rank) {
    return side * static_cast<std::size_t>(rank) / static_cast<std::size_t>(ranks.size());
  };
  const std::size_t first = first_row(ranks.rank());
  const std::size_t rows = first_row(ranks.rank() + 1) - first;
  const std::size_t width = side + 2;
  std::vector<double> now((rows + 2) * width);
  for (std::size_t row = 1; row <= rows; ++row) now[row * width] = 1;
  std::vector<double> next = now;

  ranks.largest(0);
  const auto start = std::chrono::steady_clock::now();
  const double tolerance = 1e-3 / static_cast<double>(side * side);
  int sweeps = 0;
  for (double change = 1; change > tolerance; ++sweeps) {
    const auto row_at = [&](std::size_t row) { return Row(now).subspan(row * width, width); };
    ranks.swap_halos({row_at(0), row_at(1), row_at(rows), row_at(rows + 1)});
    change = 0;
    for (std::size_t row = 1; row <= rows; ++row) {
      for (std::size_t at = (row * width) + 1; at <= (row * width) + side; ++at) {
        next[at] = (now[at - width] + now[at + width] + now[at - 1] + now[at + 1]) / 4;
        change = std::max(change, std::abs(next[at] - now[at]));
      }
    }
    now.swap(next);
    change = ranks.largest(change);
  }
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;

  // By symmetry the centre is at a quarter of a degree.
  const std::size_t middle = side / 2;
  const bool has_centre = first <= middle && middle < first + rows;
  const double* const row = has_centre ? &now[(middle - first + 1) * width] : nullptr;
  const double centre = ranks.largest(has_centre ? (row[middle + 1] + row[side - middle]) / 2 : 0);
  if (std::abs(centre - 0.25) > 0.01) throw std::runtime_error("the centre is at " + std::to_string(centre));
  if (ranks.rank() == 0)
    std::printf("%s: %d sweeps in %.3f s, and the centre is at %.9f\n", library, sweeps, took.count(), centre);
  return now;
}

template <class Ranks>
std::vector<double> solve_with(const char* library, std::size_t side) {
  Ranks ranks;
  if (side < 8 || side < static_cast<std::size_t>(ranks.size())) throw std::runtime_error("there are too few rows");
  std::vector<double> band = solve(library, ranks, side);
  ranks.leave();
  return band;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::size_t side = argc > 1 ? std::stoul(argv[1]) : 192;
  std::vector<std::vector<double>> bands;
#ifndef NO_COTERIE
  bands.push_back(solve_with<CoterieRanks>("Coterie", side));
#endif
#ifdef WITH_MPI
  bands.push_back(solve_with<MpiRanks>("MPI", side));
#endif
  if (bands.front() != bands.back()) throw std::runtime_error("the two libraries' answers differ");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "stencil: %s\n", error.what());
  return 1;
}
