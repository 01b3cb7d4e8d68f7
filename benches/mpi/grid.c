/* Times MPI by the method of `accl bench`, and prints its CSV columns op,ranks,bytes,median_us.
 *
 * Usage: grid BUDGET_MS OP,... BYTES,...
 * Ranks must share one host, since a broadcast is timed from the root's start on the common clock.
 */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define WORLD MPI_COMM_WORLD

enum { MIN_ITERATIONS = 7, MAX_ITERATIONS = 5000, MAX_WARM_UP_BATCH = 256, PAGE = 4096, RANGE = 1021 };
enum op {
  PINGPONG, BARRIER, BCAST, ALLREDUCE, SENDRECV, SCAN, EXSCAN,
  /* From here on, a buffer has a block for each rank. */
  ALLGATHER, REDUCE_SCATTER, ALLTOALL, SCATTERV, GATHERV, ALLGATHERV, REDUCE_SCATTERV, ALLTOALLV, OPS
};
static const char *const NAMES[OPS] = {
    "pingpong",  "barrier",        "bcast",    "allreduce", "sendrecv", "scan",       "exscan",
    "allgather", "reduce_scatter", "alltoall", "scatterv",  "gatherv",  "allgatherv", "reduce_scatterv",
    "alltoallv"};

static int rank, ranks, *counts, *starts_of;
static float *input, *output;

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void fail(const char *what, const char *name) {
  fprintf(stderr, "rank %d: %s: %s\n", rank, what, name);
  MPI_Abort(WORLD, 1);
}

static float value(int of_rank, long at) { return (at + (at >> 10) * 13) % RANGE + 7 * of_rank; }

/* One iteration. Returns when its timed part ended, and stores when it started. */
static int64_t iterate(enum op op, int count, int64_t *start) {
  if (op != PINGPONG) MPI_Barrier(WORLD);
  *start = now();
  switch (op) {
  case PINGPONG:
    if (rank == 0) MPI_Send(input, count, MPI_FLOAT, 1, 0, WORLD);
    MPI_Recv(output, count, MPI_FLOAT, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(input, count, MPI_FLOAT, 0, 0, WORLD);
    break;
  case BCAST: MPI_Bcast(rank == 0 ? input : output, count, MPI_FLOAT, 0, WORLD); break;
  case ALLGATHER: MPI_Allgather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, WORLD); break;
  case ALLREDUCE: MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, WORLD); break;
  case REDUCE_SCATTER: MPI_Reduce_scatter_block(input, output, count, MPI_FLOAT, MPI_SUM, WORLD); break;
  case ALLTOALL: MPI_Alltoall(input, count, MPI_FLOAT, output, count, MPI_FLOAT, WORLD); break;
  case SENDRECV:
    MPI_Sendrecv(input, count, MPI_FLOAT, (rank + 1) % ranks, 0, output, count, MPI_FLOAT,
                 (rank + ranks - 1) % ranks, 0, WORLD, MPI_STATUS_IGNORE);
    break;
  case SCAN: MPI_Scan(input, output, count, MPI_FLOAT, MPI_SUM, WORLD); break;
  case EXSCAN: MPI_Exscan(input, output, count, MPI_FLOAT, MPI_SUM, WORLD); break;
  case SCATTERV: MPI_Scatterv(input, counts, starts_of, MPI_FLOAT, output, count, MPI_FLOAT, 0, WORLD); break;
  case GATHERV: MPI_Gatherv(input, count, MPI_FLOAT, output, counts, starts_of, MPI_FLOAT, 0, WORLD); break;
  case ALLGATHERV: MPI_Allgatherv(input, count, MPI_FLOAT, output, counts, starts_of, MPI_FLOAT, WORLD); break;
  case REDUCE_SCATTERV: MPI_Reduce_scatter(input, output, counts, MPI_FLOAT, MPI_SUM, WORLD); break;
  case ALLTOALLV:
    MPI_Alltoallv(input, counts, starts_of, MPI_FLOAT, output, counts, starts_of, MPI_FLOAT, WORLD);
    break;
  default: MPI_Barrier(WORLD);
  }
  return now();
}

static int warm_up(enum op op, int count, int64_t budget) {
  int64_t spent = 0, fastest = INT64_MAX, start;
  for (int batch = 1;; batch *= 2) {
    int64_t took = now();
    for (int i = 0; i < batch; i++) iterate(op, count, &start);
    took = now() - took;
    MPI_Allreduce(MPI_IN_PLACE, &took, 1, MPI_INT64_T, MPI_MAX, WORLD);
    spent += took;
    if (took / batch < fastest) fastest = took / batch + 1;
    if (batch >= MAX_WARM_UP_BATCH || (batch > 1 && spent > budget / 4)) break;
  }
  int64_t fitting = budget / fastest;
  return fitting < MIN_ITERATIONS ? MIN_ITERATIONS : fitting > MAX_ITERATIONS ? MAX_ITERATIONS : fitting;
}

static void check(enum op op, int count) {
  if (op == BARRIER || (rank == 0 ? op == BCAST || op == EXSCAN : op == GATHERV)) return;
  int scatters = op == REDUCE_SCATTER || op == REDUCE_SCATTERV || op == SCATTERV;
  int blocks = op >= ALLGATHER && !scatters ? ranks : 1;
  int summed = op == SCAN ? rank + 1 : op == EXSCAN ? rank : 1;
  if (op == ALLREDUCE || op == REDUCE_SCATTER || op == REDUCE_SCATTERV) summed = ranks;
  long first = scatters || op == ALLTOALL || op == ALLTOALLV ? (long)rank * count : 0;
  for (int block = 0; block < blocks; block++)
    for (long i = 0; i < count; i++) {
      int source = op == PINGPONG || op == SENDRECV ? (rank + ranks - 1) % ranks : block;
      float expected = summed * value(source, first + i) + 7 * summed * (summed - 1) / 2;
      if (output[(long)block * count + i] != expected) fail("wrong result", NAMES[op]);
    }
}

static int ascending(const void *a, const void *b) {
  return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

static void measure(enum op op, long bytes, int64_t budget) {
  static int64_t starts[MAX_ITERATIONS], times[MAX_ITERATIONS];
  int blocks = op >= ALLGATHER ? ranks : 1;
  int count = bytes / 4 / blocks > 0 ? bytes / 4 / blocks : 1;
  for (int i = 0; i < ranks; i++) counts[i] = count, starts_of[i] = i * count;
  int iterations = warm_up(op, count, budget);
  memset(output, 0xee, 4L * count * blocks);
  for (int i = 0; i < iterations; i++) times[i] = iterate(op, count, &starts[i]);
  MPI_Barrier(WORLD);
  check(op, count);
  if (op == BCAST) MPI_Bcast(starts, iterations, MPI_INT64_T, 0, WORLD);
  for (int i = 0; i < iterations; i++)
    times[i] = op != PINGPONG ? times[i] - starts[i] : rank == 0 ? (times[i] - starts[i]) / 2 : 0;
  MPI_Allreduce(MPI_IN_PLACE, times, iterations, MPI_INT64_T, MPI_MAX, WORLD);
  qsort(times, iterations, sizeof *times, ascending);
  if (rank == 0) printf("%s,%d,%ld,%.3f\n", NAMES[op], ranks, bytes, times[iterations / 2] / 1e3);
}

/* Takes the cores that this process may use in turn, by rank. */
static void pin(void) {
  cpu_set_t allowed, own;
  sched_getaffinity(0, sizeof allowed, &allowed);
  CPU_ZERO(&own);
  for (int core = 0, seen = 0; core < CPU_SETSIZE; core++)
    if (CPU_ISSET(core, &allowed) && seen++ == rank % CPU_COUNT(&allowed)) CPU_SET(core, &own);
  sched_setaffinity(0, sizeof own, &own);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &ranks);
  if (argc != 4) fail("usage", "grid BUDGET_MS OP,... BYTES,...");
  pin();
  long sizes[64], largest = 4L * ranks;
  int size_count = 0;
  for (char *size; size_count < 64 && (size = strsep(&argv[3], ","));) {
    sizes[size_count++] = atol(size);
    if (atol(size) > largest) largest = atol(size);
  }
  largest = (largest + PAGE - 1) / PAGE * PAGE;
  input = aligned_alloc(PAGE, largest);
  output = aligned_alloc(PAGE, largest);
  counts = calloc(ranks, sizeof *counts);
  starts_of = calloc(ranks, sizeof *starts_of);
  if (!input || !output || !counts || !starts_of) fail("out of memory", "buffers");
  for (long i = 0; i < largest / 4; i++) input[i] = value(rank, i);
  memset(output, 0, largest);

  if (rank == 0) puts("op,ranks,bytes,median_us");
  for (char *name; (name = strsep(&argv[2], ","));) {
    enum op op = 0;
    while (op < OPS && strcmp(name, NAMES[op])) op++;
    if (op == OPS || (op == PINGPONG && ranks != 2)) fail("cannot measure", name);
    for (int i = 0; i < (op == BARRIER ? 1 : size_count); i++)
      measure(op, op == BARRIER ? 0 : sizes[i], atol(argv[1]) * 1000000);
  }
  MPI_Finalize();
}
