/* Sums a vector over all ranks.
 *
 *     cc allreduce.c $(pkg-config --cflags --libs accl-peer) -o allreduce
 *     accl run -n 4 -- ./allreduce
 */
#include <accl_peer.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1024 };

static void check(accl_error error) {
    if (error != ACCL_OK) {
        fprintf(stderr, "error: %s\n", accl_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(void) {
    accl_comm *world;
    int rank, size;
    check(accl_init(&world));
    check(accl_comm_rank(world, &rank));
    check(accl_comm_size(world, &size));

    float values[COUNT];
    for (int i = 0; i < COUNT; i++) values[i] = (float)rank;
    check(accl_allreduce(world, ACCL_IN_PLACE, values, COUNT, ACCL_F32, ACCL_SUM, NULL));
    printf("rank %d of %d: the sum of all rank numbers is %.0f\n", rank, size, values[0]);
    check(accl_close(world));
    return EXIT_SUCCESS;
}
