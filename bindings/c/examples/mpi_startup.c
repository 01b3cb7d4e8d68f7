/* A CPU rank under mpirun, which joins the two barriers of upstream's configure_tcp, and a third
 * that the FPGA hosts pass after initialize(). Because of the third, the cluster file can have
 * settle = "0s".
 *
 *     mpicc mpi_startup.c $(pkg-config --cflags --libs accl-peer) -o mpi_startup
 *     ACCL_CLUSTER=cluster.toml mpirun -n 2 ./mpi_startup
 */
#include <accl_peer.h>
#include <mpi.h>
#include <stdio.h>

static void check(accl_error error) {
    if (error != ACCL_OK) {
        fprintf(stderr, "error: %s\n", accl_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

int main(int argc, char **argv) {
    int rank;
    accl_cluster *cluster;
    accl_listener *listener;
    accl_comm *world;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    check(accl_cluster_from_env(&cluster));

    check(accl_listen(cluster, rank, &listener));
    MPI_Barrier(MPI_COMM_WORLD); // The FPGAs' network stacks are up.
    MPI_Barrier(MPI_COMM_WORLD); // Every port is open.
    check(accl_connect(listener, &world));
    MPI_Barrier(MPI_COMM_WORLD); // Every host is past initialize(), which drops what a card has received.
    accl_cluster_free(cluster);

    int value = rank == 0 ? 42 : 0;
    check(accl_bcast(world, &value, 1, ACCL_I32, 0, NULL));
    printf("rank %d has %d\n", rank, value);
    check(accl_close(world));
    return MPI_Finalize();
}
