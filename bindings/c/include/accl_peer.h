/* accl-peer: CPU ranks for ACCL communicators. See docs/c.md.
 *
 * - A function returns ACCL_OK or an error, whose message `accl_last_error` has.
 * - A pointer is valid for what its function says, or NULL. NULL is an error unless the function allows
 *   it or no element is needed. The functions that end in `_free` accept it.
 * - A function that makes a handle sets it to NULL if it fails.
 *
 * This file has a short form of each call, and accl_peer_abi.h has the rest. In the short forms:
 *
 * - `count` is the elements in this rank's block. A buffer that this rank does not use may be NULL.
 * - With a NULL `request` the call blocks. Otherwise it starts, as by `accl_start`.
 * - Compression, streams as buffers and the caller's own reductions need an `accl_call`.
 */
#ifndef ACCL_PEER_H
#define ACCL_PEER_H

#include <string.h>

#include "accl_peer_abi.h"

// As the input of a collective: the output holds the input too, and is as long as the longer of them.
#define ACCL_IN_PLACE ((const void *)1)

// A call with these fields, and zeros in the others.
static inline accl_call accl_describe(accl_op op, const void *input, void *output, size_t count, int dtype) {
    accl_call call;
    memset(&call, 0, sizeof call);
    call.op = op;
    call.count = count;
    call.dtype = dtype;
    call.in_place = input == ACCL_IN_PLACE;
    call.input.data = call.in_place ? NULL : input;
    call.output.data = output;
    return call;
}

// Starts `call` if there is a `request`, and otherwise runs it.
static inline accl_error accl_submit(const accl_comm *comm, const accl_call *call, accl_request **request) {
    return request ? accl_start(comm, call, request) : accl_run(comm, call, NULL);
}

// Says, without blocking, whether `accl_wait` would return at once.
static inline accl_error accl_test(const accl_request *request, bool *over) {
    return accl_wait_for(request, 0, over);
}

// Sends `input` to `peer`, which may be this rank.
static inline accl_error accl_send(const accl_comm *comm, const void *input, size_t count, accl_dtype dtype,
                                   int peer, uint32_t tag, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_SEND, input, NULL, count, dtype);
    call.peer = peer;
    call.tag = tag;
    return accl_submit(comm, &call, request);
}

// Fills `output` with the next message from `peer` that has `tag`. A blocking call fills `status`, which may
// be NULL.
static inline accl_error accl_recv(const accl_comm *comm, void *output, size_t count, accl_dtype dtype,
                                   int peer, uint32_t tag, accl_status *status, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_RECV, NULL, output, count, dtype);
    call.peer = peer;
    call.tag = tag;
    return request ? accl_start(comm, &call, request) : accl_run(comm, &call, status);
}

// As `accl_recv`, but the message may be shorter than `count`.
static inline accl_error accl_recv_up_to(const accl_comm *comm, void *output, size_t count, accl_dtype dtype,
                                         int peer, uint32_t tag, accl_status *status,
                                         accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_RECV, NULL, output, count, dtype);
    call.peer = peer;
    call.tag = tag;
    call.up_to = true;
    return request ? accl_start(comm, &call, request) : accl_run(comm, &call, status);
}

// Sends `input` to a stream of `peer`, which makes no call for it.
static inline accl_error accl_stream_put(const accl_comm *comm, const void *input, size_t count,
                                         accl_dtype dtype, int peer, int stream_id, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_STREAM_PUT, input, NULL, count, dtype);
    call.peer = peer;
    call.stream_id = stream_id;
    return accl_submit(comm, &call, request);
}

// Gives every rank the root's `buffer`.
static inline accl_error accl_bcast(const accl_comm *comm, void *buffer, size_t count, accl_dtype dtype,
                                    int root, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_BCAST, NULL, buffer, count, dtype);
    call.root = root;
    return accl_submit(comm, &call, request);
}

// Gives rank i block i of the root's `input`.
static inline accl_error accl_scatter(const accl_comm *comm, const void *input, void *output, size_t count,
                                      accl_dtype dtype, int root, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_SCATTER, input, output, count, dtype);
    call.root = root;
    return accl_submit(comm, &call, request);
}

// Puts rank i's `input` in block i of the root's `output`.
static inline accl_error accl_gather(const accl_comm *comm, const void *input, void *output, size_t count,
                                     accl_dtype dtype, int root, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_GATHER, input, output, count, dtype);
    call.root = root;
    return accl_submit(comm, &call, request);
}

// Puts rank i's `input` in block i of every `output`.
static inline accl_error accl_allgather(const accl_comm *comm, const void *input, void *output, size_t count,
                                        accl_dtype dtype, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_ALLGATHER, input, output, count, dtype);
    return accl_submit(comm, &call, request);
}

// Reduces every `input` into the root's `output`.
static inline accl_error accl_reduce(const accl_comm *comm, const void *input, void *output, size_t count,
                                     accl_dtype dtype, int root, accl_function function,
                                     accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_REDUCE, input, output, count, dtype);
    call.root = root;
    call.function = function;
    return accl_submit(comm, &call, request);
}

// Reduces every `input` into every `output`.
static inline accl_error accl_allreduce(const accl_comm *comm, const void *input, void *output, size_t count,
                                        accl_dtype dtype, accl_function function, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_ALLREDUCE, input, output, count, dtype);
    call.function = function;
    return accl_submit(comm, &call, request);
}

// Reduces block i of every `input` into rank i's `output`.
static inline accl_error accl_reduce_scatter(const accl_comm *comm, const void *input, void *output,
                                             size_t count, accl_dtype dtype, accl_function function,
                                             accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_REDUCE_SCATTER, input, output, count, dtype);
    call.function = function;
    return accl_submit(comm, &call, request);
}

// Puts block j of rank i's `input` in block i of rank j's `output`.
static inline accl_error accl_alltoall(const accl_comm *comm, const void *input, void *output, size_t count,
                                       accl_dtype dtype, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_ALLTOALL, input, output, count, dtype);
    return accl_submit(comm, &call, request);
}

// Reduces the inputs of ranks 0 to i into rank i's `output`.
static inline accl_error accl_scan(const accl_comm *comm, const void *input, void *output, size_t count,
                                   accl_dtype dtype, accl_function function, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_SCAN, input, output, count, dtype);
    call.function = function;
    return accl_submit(comm, &call, request);
}

// Reduces the inputs of the ranks before i into rank i's `output`. Rank 0's is left alone.
static inline accl_error accl_exscan(const accl_comm *comm, const void *input, void *output, size_t count,
                                     accl_dtype dtype, accl_function function, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_EXSCAN, input, output, count, dtype);
    call.function = function;
    return accl_submit(comm, &call, request);
}

// A scatter of blocks that differ in length. Only the root's `counts` and `displacements` are used.
static inline accl_error accl_scatterv(const accl_comm *comm, const void *input, const size_t *counts,
                                       const size_t *displacements, void *output, size_t count,
                                       accl_dtype dtype, int root, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_SCATTERV, input, output, count, dtype);
    call.input.counts = counts;
    call.input.displacements = displacements;
    call.root = root;
    return accl_submit(comm, &call, request);
}

// A gather of blocks that differ in length. Only the root's `counts` and `displacements` are used.
static inline accl_error accl_gatherv(const accl_comm *comm, const void *input, void *output,
                                      const size_t *counts, const size_t *displacements, size_t count,
                                      accl_dtype dtype, int root, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_GATHERV, input, output, count, dtype);
    call.output.counts = counts;
    call.output.displacements = displacements;
    call.root = root;
    return accl_submit(comm, &call, request);
}

// An allgather of blocks that differ in length.
static inline accl_error accl_allgatherv(const accl_comm *comm, const void *input, void *output,
                                         const size_t *counts, const size_t *displacements, size_t count,
                                         accl_dtype dtype, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_ALLGATHERV, input, output, count, dtype);
    call.output.counts = counts;
    call.output.displacements = displacements;
    return accl_submit(comm, &call, request);
}

// A reduce_scatter of blocks that differ in length.
static inline accl_error accl_reduce_scatterv(const accl_comm *comm, const void *input, const size_t *counts,
                                              const size_t *displacements, void *output, size_t count,
                                              accl_dtype dtype, accl_function function,
                                              accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_REDUCE_SCATTERV, input, output, count, dtype);
    call.input.counts = counts;
    call.input.displacements = displacements;
    call.function = function;
    return accl_submit(comm, &call, request);
}

// An alltoall with a length for each pair of ranks. In place, the output's blocks serve both ways.
static inline accl_error accl_alltoallv(const accl_comm *comm, const void *input, const size_t *input_counts,
                                        const size_t *input_displacements, void *output,
                                        const size_t *output_counts, const size_t *output_displacements,
                                        accl_dtype dtype, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_ALLTOALLV, input, output, 0, dtype);
    call.input.counts = input_counts;
    call.input.displacements = input_displacements;
    call.output.counts = output_counts;
    call.output.displacements = output_displacements;
    return accl_submit(comm, &call, request);
}

// Ends once every rank has entered it.
static inline accl_error accl_barrier(const accl_comm *comm, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_BARRIER, NULL, NULL, 0, 0);
    return accl_submit(comm, &call, request);
}

// Copies on this rank.
static inline accl_error accl_copy(const accl_comm *comm, const void *input, void *output, size_t count,
                                   accl_dtype dtype, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_COPY, input, output, count, dtype);
    return accl_submit(comm, &call, request);
}

// Sets `output` to the reduction of `input` and `operand`, on this rank.
static inline accl_error accl_combine(const accl_comm *comm, const void *input, const void *operand,
                                      void *output, size_t count, accl_dtype dtype, accl_function function,
                                      accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_COMBINE, input, output, count, dtype);
    call.operand.data = operand == ACCL_IN_PLACE ? NULL : operand;
    call.function = function;
    return accl_submit(comm, &call, request);
}

// Does nothing, which measures the cost of a call.
static inline accl_error accl_nop(const accl_comm *comm, accl_request **request) {
    accl_call call = accl_describe(ACCL_OP_NOP, NULL, NULL, 0, 0);
    return accl_submit(comm, &call, request);
}

#endif
