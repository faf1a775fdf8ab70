// Started by mpirun as: openmpi pingpong|pingpong_rewrite|allreduce

#include <mpi.h>

#include "method.h"

static void send_to_other(const void* data, size_t length) {
  MPI_Send(data, (int)(length / 4), MPI_UINT32_T, 1 - rank, 0, MPI_COMM_WORLD);
}

static void receive_from_other(void* data, size_t length) {
  MPI_Recv(data, (int)(length / 4), MPI_UINT32_T, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static double slowest(double seconds) {
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

// Repeated sums in place would overflow, so the laps sum zeros, and one more sum checks real values.
static void prepare_zeros(void) { memset(output, 0, size); }

static void sum_in_place(void) {
  MPI_Allreduce(MPI_IN_PLACE, output, (int)(size / 4), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static float summand(size_t i, int factor) { return (float)(i % 251 + 1) * (float)factor; }

static void check_sum(void) {
  float* const values = output;
  for (size_t i = 0; i < size / 4; ++i) values[i] = summand(i, rank + 1);
  sum_in_place();
  for (size_t i = 0; i < size / 4; ++i) REQUIRE(values[i] == summand(i, ranks * (ranks + 1) / 2));
}

int main(int argc, char** argv) {
  REQUIRE(argc == 2);
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const Workload workloads[] = {pingpong, pingpong_rewrite, {"allreduce", prepare_zeros, sum_in_place, check_sum}};
  for (size_t i = 0; i < sizeof workloads / sizeof *workloads; ++i) {
    if (strcmp(argv[1], workloads[i].name) == 0) measure(workloads[i]);
  }
  return MPI_Finalize();
}
