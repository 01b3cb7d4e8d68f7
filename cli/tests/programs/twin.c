/* The calls of twin.rs, made with MPI on the same inputs. Rank 0 prints every rank's results. */
#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
enum { BYTES = 512, MAX_RANKS = 8 };

static int rank, size;
static _Alignas(8) unsigned char in[BYTES], out[BYTES];

/* Prints each rank's output, and clears it for the next call. */
static void report(const char *type, const char *function, const char *call) {
    unsigned char all[MAX_RANKS][BYTES];
    MPI_Gather(out, BYTES, MPI_BYTE, all, BYTES, MPI_BYTE, 0, WORLD);
    for (int from = 0; rank == 0 && from < size; from++) {
        printf("%s %s %s on rank %d: ", type, function, call, from);
        for (int at = 0; at < BYTES; at++) printf("%02x", all[from][at]);
        puts("");
    }
    memset(out, 0, BYTES);
}

static void reductions(const char *name, MPI_Datatype type, const char *function, MPI_Op op) {
    int counts[MAX_RANKS];
    for (int other = 0; other < size; other++) counts[other] = (other + 1) % 3 * 4;
    MPI_Reduce(in, out, 50, type, op, size - 1, WORLD);
    report(name, function, "reduce");
    MPI_Allreduce(in, out, 50, type, op, WORLD);
    report(name, function, "allreduce");
    MPI_Reduce_scatter_block(in, out, 7, type, op, WORLD);
    report(name, function, "reduce_scatter");
    MPI_Reduce_scatter(in, out, counts, type, op, WORLD);
    report(name, function, "reduce_scatterv");
    MPI_Scan(in, out, 50, type, op, WORLD);
    report(name, function, "scan");
    MPI_Exscan(in, out, 50, type, op, WORLD);
    if (rank == 0) memset(out, 0, BYTES); /* MPI leaves it undefined. */
    report(name, function, "exscan");
}

/* An element is the map x -> high * x + low. This applies the left one first. */
static void compose(void *left, void *right, int *count, MPI_Datatype *type) {
    uint32_t(*f)[2] = left, (*g)[2] = right;
    for (int at = 0; at < *count; at++) {
        g[at][0] += f[at][0] * g[at][1];
        g[at][1] *= f[at][1];
    }
}

static void moves(void) {
    MPI_Datatype type = MPI_INT32_T;
    int counts[MAX_RANKS], starts[MAX_RANKS], sent[MAX_RANKS], received[MAX_RANKS];
    for (int other = 0; other < size; other++) {
        counts[other] = (other + 1) % 3 * 4;
        starts[other] = (size - 1 - other) * 9;
        sent[other] = (2 * rank + other) % 4;
        received[other] = (2 * other + rank) % 4;
    }
    MPI_Scatterv(in, counts, starts, type, out, counts[rank], type, 1, WORLD);
    report("i32", "-", "scatterv");
    MPI_Gatherv(in, counts[rank], type, out, counts, starts, type, 1, WORLD);
    report("i32", "-", "gatherv");
    MPI_Allgatherv(in, counts[rank], type, out, counts, starts, type, WORLD);
    report("i32", "-", "allgatherv");
    MPI_Alltoallv(in, sent, starts, type, out, received, starts, type, WORLD);
    report("i32", "-", "alltoallv");

    MPI_Status status;
    MPI_Sendrecv(in, 9, type, (rank + 1) % size, 20 + rank, out, 9, type, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD,
                 &status);
    out[BYTES - 2] = status.MPI_SOURCE;
    out[BYTES - 1] = status.MPI_TAG;
    report("i32", "-", "sendrecv");

    MPI_Comm team;
    MPI_Comm_split(WORLD, rank % 2, -(rank / 3), &team);
    MPI_Allgather(in, 2, type, out, 2, type, team);
    report("i32", "-", "split");
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    if (size > MAX_RANKS) MPI_Abort(WORLD, 2);
    uint32_t state = rank + 1;
    for (int at = 0; at < BYTES; at++) {
        state = state * 1664525 + 1013904223;
        in[at] = state >> 24;
    }

    const char *names[] = {"i8", "u8", "i32", "u32", "i64", "u64"};
    MPI_Datatype types[] = {MPI_INT8_T, MPI_UINT8_T, MPI_INT32_T, MPI_UINT32_T, MPI_INT64_T, MPI_UINT64_T};
    const char *functions[] = {"sum", "max", "min", "product"};
    MPI_Op ops[] = {MPI_SUM, MPI_MAX, MPI_MIN, MPI_PROD}, ordered;
    for (int type = 0; type < 6; type++)
        for (int op = 0; op < 4; op++) reductions(names[type], types[type], functions[op], ops[op]);
    MPI_Op_create(compose, 0, &ordered);
    reductions("u64", MPI_UINT64_T, "ordered", ordered);
    moves();
    return MPI_Finalize();
}
