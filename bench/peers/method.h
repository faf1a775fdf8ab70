// coterie-bench's method, for the peers that are written in C. `compare` puts its settings in the environment.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "../sweep.h"

#define REQUIRE(ok) ((ok) ? (void)0 : (fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #ok), exit(1)))

static int rank, ranks = 2;
static size_t size;
static void *input, *output;
/// Whether large buffers ask for huge pages, as Coterie's tensors do.
static int wants_huge_pages;

// Each peer defines these.
static void send_to_other(const void* data, size_t length);
static void receive_from_other(void* data, size_t length);
/// The greatest of all ranks' values.
static double slowest(double seconds);

typedef struct {
  const char* name;
  void (*prepare)(void);
  void (*lap)(void);
  void (*check)(void);
} Workload;

static uint32_t first_word;

static void prepare_echo(void) { sweep_write(input, size / 4, ++first_word); }

static void echo(void) {
  if (rank == 0) send_to_other(input, size);
  receive_from_other(output, size);
  if (rank == 1) send_to_other(output, size);
}

static void write_and_send(void) {
  sweep_write(input, size / 4, first_word);
  send_to_other(input, size);
}

static void rewrite(void) {
  ++first_word;
  if (rank == 0) write_and_send();
  receive_from_other(output, size);
  REQUIRE(sweep_read(output, size / 4, first_word));
  if (rank == 1) write_and_send();
}

static void check_words(void) { REQUIRE(sweep_matches(output, size / 4, first_word)); }

static const Workload pingpong = {"pingpong", prepare_echo, echo, check_words};
static const Workload pingpong_rewrite = {"pingpong_rewrite", prepare_echo, rewrite, check_words};

static const char* setting(const char* name) {
  const char* value = getenv(name);
  REQUIRE(value);
  return value;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static double time_batch(Workload workload, long count) {
  workload.prepare();
  slowest(0);  // so that all ranks start together
  const double start = now();
  for (long i = 0; i < count; ++i) workload.lap();
  const double elapsed = slowest(now() - start);
  workload.check();
  return elapsed;
}

static void* allocate(void) {
  void* data = NULL;
  REQUIRE(posix_memalign(&data, 4096, size) == 0);
  if (wants_huge_pages && size >= 2 << 20) madvise(data, size, MADV_HUGEPAGE);
  return data;
}

/// Prints the microseconds for a lap in each batch, as one line for each size.
static void measure(Workload workload) {
  const double least = atof(setting("BENCH_BATCH_SECONDS"));
  const int batches = atoi(setting("BENCH_BATCHES"));
  char* rest = NULL;
  for (size = strtoul(setting("BENCH_BYTES"), &rest, 10); size != 0; size = strtoul(rest, &rest, 10)) {
    input = allocate();
    output = allocate();
    time_batch(workload, 1);
    long count = 1;
    for (double elapsed; (elapsed = time_batch(workload, count)) < least;) {
      const double growth = 1.15 * least / elapsed;
      count = (long)((double)count * (growth < 10 ? growth : 10)) + 1;
    }

    if (rank == 0) printf("{\"workload\": \"%s\", \"bytes\": %zu, \"ranks\": %d, ", workload.name, size, ranks);
    for (int i = 0; i < batches; ++i) {
      const double microseconds = time_batch(workload, count) / (double)count * 1e6;
      if (rank == 0) printf("%s%g", i == 0 ? "\"unit\": \"us\", \"samples\": [" : ", ", microseconds);
    }
    if (rank == 0) puts("]}");
    fflush(stdout);
    free(input);
    free(output);
  }
}
