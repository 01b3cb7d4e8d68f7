/* Every call of the C interface, on three ranks that are threads. */
#include <accl_peer.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, accl_last_error()), exit(1)))
#define OK(call) CHECK((call) == ACCL_OK)
#define INVALID(call, words) CHECK((call) == ACCL_ERROR_INVALID && strstr(accl_last_error(), words))
#define HOLDS(array, ...) CHECK(!memcmp(array, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})))

static accl_cluster *cluster;

static void keep_right(const void *left, const void *right, void *result, void *context) {
    (void)left, (void)context;
    *(int *)result = *(const int *)right;
}

static void collectives(accl_comm *w, int me) {
    int in[3] = {me, me + 10, me + 20}, out[4] = {0};
    OK(accl_allreduce(w, in, out, 3, ACCL_I32, ACCL_SUM, NULL)); HOLDS(out, 3, 33, 63);
    OK(accl_allgather(w, in, out, 1, ACCL_I32, NULL)); HOLDS(out, 0, 1, 2);
    OK(accl_alltoall(w, in, out, 1, ACCL_I32, NULL)); HOLDS(out, 10 * me, 10 * me + 1, 10 * me + 2);
    OK(accl_bcast(w, out, 1, ACCL_I32, 2, NULL)); HOLDS(out, 20);
    OK(accl_scatter(w, me == 1 ? in : NULL, out, 1, ACCL_I32, 1, NULL)); HOLDS(out, 10 * me + 1);
    OK(accl_gather(w, in + 1, me ? NULL : out, 1, ACCL_I32, 0, NULL)); if (!me) HOLDS(out, 10, 11, 12);
    OK(accl_reduce(w, in, out, 2, ACCL_I32, 1, ACCL_MAX, NULL)); if (me == 1) HOLDS(out, 2, 12);
    OK(accl_reduce_scatter(w, in, out, 1, ACCL_I32, ACCL_MIN, NULL)); HOLDS(out, 10 * me);
    OK(accl_scan(w, in + 1, out, 1, ACCL_I32, ACCL_MAX, NULL)); HOLDS(out, 10 + me);
    OK(accl_exscan(w, in + 1, out, 1, ACCL_I32, ACCL_MAX, NULL)); if (me) HOLDS(out, 9 + me);
    OK(accl_copy(w, in, out, 1, ACCL_I32, NULL)); HOLDS(out, me);
    OK(accl_combine(w, in, in + 1, out, 1, ACCL_I32, ACCL_SUM, NULL)); HOLDS(out, 2 * me + 10);
    OK(accl_barrier(w, NULL)); OK(accl_nop(w, NULL));

    size_t counts[] = {1, 0, 2}, starts[] = {2, 0, 0}, ones[] = {1, 1, 1}, backwards[] = {2, 1, 0}, own = counts[me];
    OK(accl_allgatherv(w, in, out, counts, starts, own, ACCL_I32, NULL)); HOLDS(out, 2, 12, 0);
    OK(accl_scatterv(w, ACCL_IN_PLACE, counts, NULL, out, own, ACCL_I32, 0, NULL)); if (me == 2) HOLDS(out, 12, 0);
    OK(accl_gatherv(w, in, out, me ? NULL : counts, NULL, own, ACCL_I32, 0, NULL)); if (!me) HOLDS(out, 0, 2, 12);
    OK(accl_reduce_scatterv(w, in, counts, NULL, out, own, ACCL_I32, ACCL_SUM, NULL)); if (me == 2) HOLDS(out, 33, 63);
    OK(accl_alltoallv(w, in, ones, NULL, out, ones, backwards, ACCL_I32, NULL)); HOLDS(out, 10 * me + 2, 10 * me + 1);

    accl_reduction *reduction; accl_shared *shared; void *data;
    OK(accl_reduction_create(ACCL_I32, false, keep_right, NULL, &reduction));
    OK(accl_shared_create(w, sizeof in, &shared, &data));
    accl_call call = accl_describe(ACCL_OP_ALLREDUCE, memcpy(data, in, sizeof in), out, 3, ACCL_I32);
    call.reduction = reduction;
    OK(accl_run(w, &call, NULL)); HOLDS(out, 2, 12, 22);
    accl_reduction_free(reduction); accl_shared_free(shared);
}

static void messages(accl_comm *w, int me) {
    int next = (me + 1) % 3, last = (me + 2) % 3, out[2] = {0}, sender;
    accl_status status; accl_request *requests[2]; size_t index, indices[2]; bool found;
    OK(accl_sendrecv(w, &me, 1, next, 4, out, 1, last, 4, ACCL_I32, &status)); HOLDS(out, last);
    OK(accl_send(w, &next, 1, ACCL_I32, next, 5, NULL));
    OK(accl_probe(w, ACCL_ANY_SOURCE, 5, &status)); CHECK(status.source == last && status.bytes == 4);
    OK(accl_recv_up_to(w, out, 2, ACCL_I32, last, ACCL_TAG_ANY, &status, NULL)); CHECK(status.tag == 5 && *out == me);
    OK(accl_probe_for(w, last, 99, 0, &found, NULL)); CHECK(!found);

    OK(accl_recv(w, out, 1, ACCL_I32, me, 6, NULL, &requests[0]));
    OK(accl_test(requests[0], &found)); CHECK(!found);
    OK(accl_nop(w, &requests[1]));
    OK(accl_wait_any(requests, 2, &index)); CHECK(index == 1);
    OK(accl_wait_some(requests, 2, indices, &index)); CHECK(index == 1 && indices[0] == 1);
    INVALID(accl_wait_all((accl_request *[]){requests[1], requests[1]}, 2), "twice");
    OK(accl_wait(&requests[1], NULL)); CHECK(!requests[1]);
    OK(accl_send(w, &last, 1, ACCL_I32, me, 6, &requests[1]));
    OK(accl_wait_all(requests, 2)); HOLDS(out, last);

    float value = 2049;
    accl_call call = {.op = ACCL_OP_SEND, .count = 1, .dtype = ACCL_F32, .compress_dtype = ACCL_F16, .peer = me};
    call.input.data = call.output.data = &value;
    OK(accl_run(w, &call, NULL));
    call.op = ACCL_OP_RECV;
    OK(accl_run(w, &call, &status)); CHECK(value == 2048 && status.bytes == 2);

    accl_chunk *chunk;
    OK(accl_stream_write(w, 1, &me, sizeof me));
    call = (accl_call){.op = ACCL_OP_STREAM_PUT, .count = 1, .dtype = ACCL_I32, .peer = next, .stream_id = 9,
                       .input = {.streamed = true, .stream_id = 1}};
    OK(accl_run(w, &call, NULL));
    OK(accl_stream_read(w, 9, out, sizeof(int), &sender)); HOLDS(out, last); CHECK(sender == last);
    OK(accl_stream_put(w, &me, 1, ACCL_I32, next, 8, NULL));
    OK(accl_stream_next(w, 8, 60000, &chunk)); CHECK(chunk->bytes == 4); HOLDS(chunk->data, last);
    accl_chunk_free(chunk);
}

static void communicators(accl_comm *w, int me) {
    accl_comm *part; accl_member member; int value;
    OK(accl_comm_split(w, me == 1 ? ACCL_NO_COLOUR : 0, -me, &part)); CHECK(!part == (me == 1));
    if (part) { OK(accl_comm_member(part, 0, &member)); CHECK(member.world_rank == 2 && !member.fpga); }
    accl_comm_free(part);
    OK(accl_comm_subset(w, (int[]){2, 1, 0}, 3, ACCL_SCHEDULE_FIRMWARE, false, &part));
    OK(accl_comm_rank(part, &value)); CHECK(value == 2 - me);
    OK(accl_comm_schedule(part, &value)); CHECK(value == ACCL_SCHEDULE_FIRMWARE);
    accl_comm_free(part);
    OK(accl_comm_duplicate(w, &part)); OK(accl_comm_size(part, &value)); CHECK(value == 3);
    accl_comm_free(part);
}

static void mistakes(accl_comm *w) {
    int x[4] = {0};
    INVALID(accl_barrier(NULL, NULL), "`comm` is NULL");
    INVALID(accl_run(w, NULL, NULL), "`call` is NULL");
    INVALID(accl_wait(NULL, NULL), "`request` is NULL");
    INVALID(accl_comm_rank(w, NULL), "NULL");
    INVALID(accl_allreduce(w, NULL, x, 1, ACCL_I32, ACCL_SUM, NULL), "`input` is NULL");
    INVALID(accl_allreduce(w, x, x + 1, 2, ACCL_I32, ACCL_SUM, NULL), "overlaps");
    INVALID(accl_allreduce(w, x, x + 1, 1, 261, ACCL_SUM, NULL), "261 is not an accl_dtype");
    INVALID(accl_allreduce(w, x, x + 1, 1, ACCL_I32, 4, NULL), "4 is not an accl_function");
    INVALID(accl_allgatherv(w, x, x + 1, NULL, NULL, 1, ACCL_I32, NULL), "`counts` is NULL");
    INVALID(accl_run(w, &(accl_call){0}, NULL), "0 is not an accl_op");
    INVALID(accl_bcast(w, x, SIZE_MAX, ACCL_I32, 0, NULL), "cannot be");
    INVALID(accl_bcast(w, x, 1, ACCL_I32, 3, NULL), "no rank 3");
    INVALID(accl_send(w, x, 1, ACCL_I32, -1, 0, NULL), "no rank -1");
    OK(accl_allreduce(w, NULL, NULL, 0, ACCL_I32, ACCL_SUM, NULL));
}

static void *rank(void *number) {
    int me = *(int *)number;
    accl_listener *listener; accl_comm *world;
    OK(accl_listen(cluster, me, &listener)); OK(accl_connect(listener, &world));
    mistakes(world); collectives(world, me); messages(world, me); communicators(world, me);
    OK(accl_barrier(world, NULL)); OK(accl_close(world));
    return NULL;
}

static void endpoints(void) {
    accl_listener *listeners[2];
    char endpoint[ACCL_ENDPOINT_BYTES] = {0}, text[4096];
    size_t length; int size;
    OK(accl_cluster_local(2, "roce", &cluster));
    OK(accl_cluster_size(cluster, &size)); CHECK(size == 2);
    OK(accl_cluster_to_toml(cluster, text, sizeof text, &length)); CHECK(length == strlen(text) && strstr(text, "roce"));
    for (int i = 0; i < 2; i++) OK(accl_listen(cluster, i, &listeners[i]));
    OK(accl_export_endpoint(listeners[0], 1, endpoint));
    OK(accl_import_endpoint(listeners[1], 0, endpoint, sizeof endpoint));
    CHECK(accl_import_endpoint(listeners[1], 0, endpoint, 3) != ACCL_OK);
    INVALID(accl_export_endpoint(listeners[0], 0, endpoint), "no link to rank 0");
    for (int i = 0; i < 2; i++) accl_listener_free(listeners[i]);
    accl_cluster_free(cluster);
}

static void deadline(void) {
    accl_comm *world; accl_request *request; int value;
    OK(accl_cluster_local(1, "auto", &cluster)); OK(accl_join(cluster, 0, &world));
    accl_cluster_free(cluster);
    OK(accl_comm_cluster(world, &cluster)); OK(accl_cluster_size(cluster, &value)); CHECK(value == 1);
    accl_cluster_free(cluster);
    OK(accl_check(world, &(accl_call){.op = ACCL_OP_BARRIER}, NULL, 0));
    OK(accl_set_timeout(world, 1));
    OK(accl_recv(world, &value, 1, ACCL_I32, 0, 0, NULL, &request));
    CHECK(accl_wait(&request, NULL) == ACCL_ERROR_TIMED_OUT && !request);
    OK(accl_close(world));
}

static void cancel(void) {
    accl_comm *world; accl_request *requests[3]; int values[] = {-1, -1, -1}, sent = 5; bool cancelled;
    OK(accl_cluster_local(1, "auto", &cluster)); OK(accl_join(cluster, 0, &world));
    accl_cluster_free(cluster);
    for (int i = 0; i < 3; i++) OK(accl_recv(world, values + i, 1, ACCL_I32, 0, 0, NULL, requests + i));
    OK(accl_cancel(requests[0], &cancelled)); CHECK(cancelled);
    CHECK(accl_wait(requests, NULL) == ACCL_ERROR_CANCELLED && !requests[0]);
    INVALID(accl_cancel(requests[0], NULL), "request");
    OK(accl_send(world, &sent, 1, ACCL_I32, 0, 0, NULL));
    OK(accl_cancel(requests[1], &cancelled)); CHECK(!cancelled);
    OK(accl_cancel(requests[2], NULL));
    OK(accl_wait_all(requests, 3)); HOLDS(values, -1, 5, -1);
    OK(accl_close(world));
}

int main(void) {
    endpoints(); deadline(); cancel();
    OK(accl_cluster_parse("transport = 'tcp'\nrank = [{kind = 'cpu', address = '192.0.2.10:5500'},"
                          "{kind = 'fpga', address = '192.0.2.11:5501'}]", &cluster));
    accl_call call = accl_describe(ACCL_OP_ALLREDUCE, NULL, NULL, 1, ACCL_F32);
    CHECK(accl_cluster_check(cluster, 0, &call, NULL, 0) == ACCL_ERROR_REFUSED);
    CHECK(accl_last_refusal()->fault == 1 && accl_last_refusal()->safe_count == 2);
    char text[4];
    call.count = 2;
    OK(accl_cluster_check(cluster, 0, &call, text, sizeof text)); CHECK(strlen(text) == 3);
    accl_cluster_free(cluster);
    CHECK(accl_cluster_load("", &cluster) == ACCL_ERROR_CONFIG && !cluster);

    pthread_t threads[3];
    int numbers[] = {0, 1, 2};
    OK(accl_cluster_local(3, "auto", &cluster));
    for (int i = 0; i < 3; i++) CHECK(!pthread_create(&threads[i], NULL, rank, &numbers[i]));
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    accl_cluster_free(cluster);
    puts("passed");
}
