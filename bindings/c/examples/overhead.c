/* Times a small allreduce on one rank, as overhead.rs does in Rust. */
#include <accl_peer.h>
#include <stdio.h>
#include <time.h>

enum { CALLS = 100000 };

int main(void) {
    accl_cluster *cluster;
    accl_comm *world;
    if (accl_cluster_local(1, "auto", &cluster) || accl_join(cluster, 0, &world)) return 1;
    float input[16] = {0}, output[16];
    double best = 1e9;
    for (int round = 0; round < 50; round++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int i = 0; i < CALLS; i++) {
            if (accl_allreduce(world, input, output, 16, ACCL_F32, ACCL_SUM, NULL)) return 1;
        }
        clock_gettime(CLOCK_MONOTONIC, &end);
        double each = ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / CALLS;
        if (each < best) best = each;
    }
    printf("C: %.0f ns\n", best);
    accl_cluster_free(cluster);
    return accl_close(world);
}
