/* Buffers that are only partly a call's own, on three ranks that are threads. */
#define _DEFAULT_SOURCE
#include <accl_peer.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, accl_last_error()), exit(1)))
#define OK(call) CHECK((call) == ACCL_OK)
#define INVALID(call, words) CHECK((call) == ACCL_ERROR_INVALID && strstr(accl_last_error(), words))
#define HOLDS(array, ...) CHECK(!memcmp(array, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})))

static accl_cluster *cluster;
static const size_t ones[] = {1, 1, 1}, even[] = {0, 2, 4}, odd[] = {1, 3, 5};

static void interleaved(accl_comm *w, int me) {
    int both[6] = {me, -1, me + 10, -1, me + 20, -1}, other = me + 100;
    OK(accl_alltoallv(w, both, ones, even, both, ones, odd, ACCL_I32, NULL));
    HOLDS(both, me, 10 * me, me + 10, 10 * me + 1, me + 20, 10 * me + 2);
    INVALID(accl_alltoallv(w, both, ones, even, both + 1, ones, odd, ACCL_I32, NULL), "overlaps");
    INVALID(accl_allgatherv(w, both + 2, both, ones, even, 1, ACCL_I32, NULL), "overlaps");

    accl_request *requests[2];
    OK(accl_allgatherv(w, &me, both, ones, even, 1, ACCL_I32, requests));
    OK(accl_allgatherv(w, &other, both, ones, odd, 1, ACCL_I32, requests + 1));
    OK(accl_wait_all(requests, 2));
    HOLDS(both, 0, 100, 1, 101, 2, 102);
}

static void unmapped_gaps_and_constants(accl_comm *w, int me) {
    size_t page = sysconf(_SC_PAGESIZE), step = page / sizeof(int), starts[] = {0, 2 * step, 4 * step};
    int *pages = mmap(NULL, 5 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), got = -1;
    for (int rank = 0; rank < 3; rank++) CHECK(!mprotect(pages + starts[rank], page, PROT_READ | PROT_WRITE));
    OK(accl_allgatherv(w, &me, pages, ones, starts, 1, ACCL_I32, NULL));
    for (int rank = 0; rank < 3; rank++) CHECK(pages[starts[rank]] == rank && !mprotect(pages + starts[rank], page, PROT_READ));

    OK(accl_bcast(w, me ? &got : pages + starts[2], 1, ACCL_I32, 0, NULL));
    CHECK(!me || got == 2);
    OK(accl_scatterv(w, ACCL_IN_PLACE, ones, starts, me ? &got : pages, 1, ACCL_I32, 0, NULL));
    CHECK(!me || got == me);
    munmap(pages, 5 * page);
}

static void unused_arguments(accl_comm *w) {
    int from = 7, to = 0;
    accl_call copy = {0};
    copy.op = ACCL_OP_COPY, copy.count = 1, copy.dtype = ACCL_I32, copy.input.data = &from, copy.output.data = &to;
    copy.reduction = (accl_reduction *)1;
    OK(accl_run(w, &copy, NULL));
    CHECK(to == 7);

    char text[16];
    OK(accl_check(w, &copy, text, sizeof text));
    CHECK(!strcmp(text, "local"));

    size_t room[4] = {0};
    INVALID(accl_allgatherv(w, &from, &to, (size_t *)((size_t)room + 1), NULL, 0, ACCL_I32, NULL), "not aligned");
}

static void *rank(void *number) {
    accl_comm *w;
    int me = *(int *)number;
    OK(accl_join(cluster, me, &w));
    interleaved(w, me);
    unmapped_gaps_and_constants(w, me);
    unused_arguments(w);
    OK(accl_close(w));
    return NULL;
}

int main(void) {
    pthread_t threads[3];
    int numbers[] = {0, 1, 2};
    OK(accl_cluster_local(3, "auto", &cluster));
    for (int i = 0; i < 3; i++) CHECK(!pthread_create(threads + i, NULL, rank, numbers + i));
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    accl_cluster_free(cluster);
    puts("passed");
}
