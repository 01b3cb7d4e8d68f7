/* The symbols of libaccl_peer_c. Include accl_peer.h, which has the rules for pointers. */
/* Generated: after a change to src/, run `UPDATE_HEADER=1 cargo test -p accl-peer-c header`. */

#ifndef ACCL_PEER_ABI_H
#define ACCL_PEER_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ACCL_PEER_VERSION "0.1.0"

typedef enum {
    ACCL_OP_COPY = 1,
    ACCL_OP_COMBINE = 2,
    ACCL_OP_SEND = 3,
    ACCL_OP_RECV = 4,
    ACCL_OP_BCAST = 5,
    ACCL_OP_SCATTER = 6,
    ACCL_OP_GATHER = 7,
    ACCL_OP_REDUCE = 8,
    ACCL_OP_ALLGATHER = 9,
    ACCL_OP_ALLREDUCE = 10,
    ACCL_OP_REDUCE_SCATTER = 11,
    ACCL_OP_BARRIER = 12,
    ACCL_OP_ALLTOALL = 13,
    ACCL_OP_STREAM_PUT = 14,
    ACCL_OP_SCAN = 15,
    ACCL_OP_EXSCAN = 16,
    ACCL_OP_SCATTERV = 17,
    ACCL_OP_GATHERV = 18,
    ACCL_OP_ALLGATHERV = 19,
    ACCL_OP_REDUCE_SCATTERV = 20,
    ACCL_OP_ALLTOALLV = 21,
    ACCL_OP_NOP = 255,
} accl_op;

typedef enum {
    ACCL_F16 = 2,
    ACCL_F32 = 3,
    ACCL_F64 = 4,
    ACCL_I32 = 5,
    ACCL_I64 = 6,
    ACCL_I8 = 1,
    ACCL_U8 = 7,
    ACCL_U32 = 8,
    ACCL_U64 = 9,
    ACCL_BF16 = 10,
} accl_dtype;

typedef enum {
    ACCL_SUM = 0,
    ACCL_MAX = 1,
    ACCL_MIN = 2,
    ACCL_PRODUCT = 3,
} accl_function;

// As the peer of a receive or a probe, any rank.
#define ACCL_ANY_SOURCE -1

// The tag that matches any other.
#define ACCL_TAG_ANY 4294967295

// The schedules that the cluster file names.
#define ACCL_SCHEDULE_DEFAULT 0

// The messages that an FPGA would send. A communicator with an FPGA always uses these.
#define ACCL_SCHEDULE_FIRMWARE 1

// The fastest schedules for CPU ranks.
#define ACCL_SCHEDULE_TUNED 2

// In `accl_comm_split`, the colour of a rank that joins nothing.
#define ACCL_NO_COLOUR -1

// The length of an RDMA endpoint.
#define ACCL_ENDPOINT_BYTES 64

// What a function returns. `accl_last_error` has the message.
typedef enum {
    // Success.
    ACCL_OK = 0,
    // The cluster file or the rank is wrong, or does not suit this host. Nothing was sent.
    ACCL_ERROR_CONFIG = 1,
    // An argument is wrong. Nothing was sent, and the communicator is still usable.
    ACCL_ERROR_INVALID = 2,
    // The call would lead an FPGA into a fault. Nothing was sent. See `accl_last_refusal`.
    ACCL_ERROR_REFUSED = 3,
    // A wait reached its deadline.
    ACCL_ERROR_TIMED_OUT = 4,
    // A link ended, or lost data.
    ACCL_ERROR_PEER_LOST = 5,
    // Ranks disagree on the cluster file or on a call.
    ACCL_ERROR_MISMATCH = 6,
    // A peer broke the protocol.
    ACCL_ERROR_PROTOCOL = 7,
    // The operating system reported a failure.
    ACCL_ERROR_SYSTEM = 8,
    // This rank has been closed.
    ACCL_ERROR_CLOSED = 9,
    // A bug in the library. The rank should not be used again.
    ACCL_ERROR_INTERNAL = 10,
    // The receive was taken back by `accl_cancel`. Its buffer is untouched.
    ACCL_ERROR_CANCELLED = 11,
} accl_error;

// Who takes part, and the settings that they share.
typedef struct accl_cluster accl_cluster;

// A set of ranks that make calls together. Any thread may use it.
typedef struct accl_comm accl_comm;

// A rank that holds its address and has not yet reached the others.
typedef struct accl_listener accl_listener;

// A reduction of the caller's own, for `accl_call.reduction`.
typedef struct accl_reduction accl_reduction;

// A call in progress. It advances whether or not anyone waits for it.
typedef struct accl_request accl_request;

// Memory that the ranks on this host read in place.
typedef struct accl_shared accl_shared;

// An input or output of a call. Fields that are not needed are zero.
typedef struct {
    // The elements, at any alignment. It may be NULL if this rank's call touches none of them.
    const void *data;
    // How many elements there are, if the library is to check that they are enough.
    size_t length;
    // An `accl_dtype`, if it is not the call's. Only f16 and f32 can be mixed.
    int dtype;
    // Whether it is this rank's stream `stream_id`, and not `data`.
    bool streamed;
    // See `streamed`.
    int stream_id;
    // Where the blocks differ in length: the elements in each rank's.
    const size_t *counts;
    // The element at which each of those starts. With NULL they follow one another.
    const size_t *displacements;
} accl_buffer;

// Any call. Start from all zeros; fields that `op` has no use for are ignored.
typedef struct {
    // An `accl_op`.
    int op;
    // Elements; where a buffer holds a block for each rank, elements in this rank's block.
    size_t count;
    // An `accl_dtype`.
    int dtype;
    // `ACCL_F16` to send f32 elements as f16 and reduce them in f16, or else 0.
    int compress_dtype;
    // What it reads.
    accl_buffer input;
    // The second input of a combine, which must be in memory.
    accl_buffer operand;
    // What it writes, which may not overlap what it reads. The one buffer of a bcast.
    accl_buffer output;
    // Whether the output of a collective also holds its input. Of `input`, only the blocks are used.
    bool in_place;
    // Whether a recv also takes fewer than `count` elements.
    bool up_to;
    // The root of a bcast, scatter, gather or reduce.
    int root;
    // The other rank of a send, recv or stream_put.
    int peer;
    // The tag of a send or recv.
    uint32_t tag;
    // The peer's stream, in a stream_put.
    int stream_id;
    // An `accl_function`.
    int function;
    // The caller's own reduction, which replaces `function`.
    const accl_reduction *reduction;
} accl_call;

// The message of a receive or a probe, and the time that a request took. What does not apply is 0.
typedef struct {
    // The sender.
    int source;
    // The send's tag.
    uint32_t tag;
    // The send's length on the wire.
    size_t bytes;
    // From a request's start to its end.
    uint64_t duration_ns;
} accl_status;

// One rank of a communicator.
typedef struct {
    // Its rank in the world communicator.
    int world_rank;
    // Whether it is an FPGA.
    bool fpga;
} accl_member;

// Why a call was refused.
typedef struct {
    // The number of the firmware's fault: 1 for F1.
    int fault;
    // The FPGA that would have it.
    int rank;
    // The nearest count at which the call is safe, or 0 if none is known.
    size_t safe_count;
} accl_refusal;

// Sets one element, `result`, from two. It must be associative, may run on any thread, and must
// neither call this library nor throw.
typedef void (*accl_reducer)(const void *left, const void *right, void *result, void *context);

// One message from a stream's sink. Its fields are only for reading.
typedef struct {
    // The sender's world rank.
    int sender;
    // The payload.
    uint8_t *data;
    // Its length.
    size_t bytes;
} accl_chunk;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Allocates `bytes` zeros, aligned for any element, that calls send without a copy. A send from them
// ends only when the receiver has taken the data.
accl_error accl_shared_create(const accl_comm *comm, size_t bytes, accl_shared **shared, void **data);

// Frees the memory, which no call may still be using.
void accl_shared_free(accl_shared *shared);

// Makes a call and waits for it. A recv fills `status`, which may be NULL.
accl_error accl_run(const accl_comm *comm, const accl_call *call, accl_status *status);

// Starts a call and returns at once. Its buffers are the library's until it is over; `call`, and
// the arrays and reduction that it names, are free at once. Most errors come from `accl_wait`.
accl_error accl_start(const accl_comm *comm, const accl_call *call, accl_request **request);

// Says whether a call would be invalid or refused, with no side effect. It needs no buffers.
// The name of the algorithm goes to `text` as by `snprintf`.
accl_error accl_check(const accl_comm *comm, const accl_call *call, char *text, size_t capacity);

// `accl_check` for the world communicator of `rank`, with no network.
accl_error accl_cluster_check(const accl_cluster *cluster,
                              int rank,
                              const accl_call *call,
                              char *text,
                              size_t capacity);

// A send and a recv side by side, so that ranks in a ring cannot deadlock. `status` may be NULL.
accl_error accl_sendrecv(const accl_comm *comm,
                         const void *input,
                         size_t send_count,
                         int to,
                         uint32_t send_tag,
                         void *output,
                         size_t recv_count,
                         int from,
                         uint32_t recv_tag,
                         int dtype,
                         accl_status *status);

// Reads the cluster file that `ACCL_CLUSTER` names.
accl_error accl_cluster_from_env(accl_cluster **cluster);

// Reads a cluster file.
accl_error accl_cluster_load(const char *path, accl_cluster **cluster);

// Reads the text of a cluster file.
accl_error accl_cluster_parse(const char *text, accl_cluster **cluster);

// A cluster of CPU ranks on free loopback ports. `transport` is named as in a cluster file.
accl_error accl_cluster_local(int ranks, const char *transport, accl_cluster **cluster);

// The number of ranks.
accl_error accl_cluster_size(const accl_cluster *cluster, int *size);

// This process's rank, from `ACCL_RANK` or the launcher's variables.
accl_error accl_cluster_rank_from_env(const accl_cluster *cluster, int *rank);

// Writes every effective setting, as a cluster file, to `text` as by `snprintf`, and its whole `length`.
accl_error accl_cluster_to_toml(const accl_cluster *cluster, char *text, size_t capacity, size_t *length);

// Frees a cluster. Ranks that have joined it keep a copy.
void accl_cluster_free(accl_cluster *cluster);

// This rank.
accl_error accl_comm_rank(const accl_comm *comm, int *rank);

// The number of ranks.
accl_error accl_comm_size(const accl_comm *comm, int *size);

// Who `rank` is.
accl_error accl_comm_member(const accl_comm *comm, int rank, accl_member *member);

// The schedules in use: `ACCL_SCHEDULE_FIRMWARE` or `ACCL_SCHEDULE_TUNED`.
accl_error accl_comm_schedule(const accl_comm *comm, int *schedule);

// A copy of the cluster that this rank joined.
accl_error accl_comm_cluster(const accl_comm *comm, accl_cluster **cluster);

// Sets the deadline of this rank's calls, on every communicator.
accl_error accl_set_timeout(const accl_comm *comm, uint64_t timeout_ms);

// The communicator of `ranks`, numbered in that order. Only they call it, and it sends nothing.
// `schedule` is an `ACCL_SCHEDULE_` value. `kept_apart` states that its calls never overlap in time
// with those on another communicator that shares an FPGA with it.
accl_error accl_comm_subset(const accl_comm *comm,
                            const int *ranks,
                            size_t count,
                            int schedule,
                            bool kept_apart,
                            accl_comm **subset);

// Divides the ranks by `colour` and orders them by `key`. It is a collective, for CPU ranks only.
// With `ACCL_NO_COLOUR`, `part` is NULL.
accl_error accl_comm_split(const accl_comm *comm, int colour, int64_t key, accl_comm **part);

// A communicator of the same ranks, whose messages never mix with this one's. Every rank calls it.
accl_error accl_comm_duplicate(const accl_comm *comm, accl_comm **duplicate);

// Frees a communicator. The rank closes with the last of its communicators and requests.
void accl_comm_free(accl_comm *comm);

// The message of this thread's last failure, or "". It is valid until the thread's next failure.
const char *accl_last_error(void);

// The details of this thread's last failure if that was a refusal, or NULL. Valid as long as the message.
const accl_refusal *accl_last_refusal(void);

// Makes a reduction of elements of `dtype`. Unless it is `commutative`, `left` always comes from the
// lower ranks. `context` is passed to `reducer`, and must outlive the calls that use it.
accl_error accl_reduction_create(int dtype,
                                 bool commutative,
                                 accl_reducer reducer,
                                 void *context,
                                 accl_reduction **reduction);

// Frees a reduction. Requests that use it carry on.
void accl_reduction_free(accl_reduction *reduction);

// Waits for a request, frees it, sets it to NULL, and returns the call's outcome. `status` may be NULL.
accl_error accl_wait(accl_request **request, accl_status *status);

// Waits at most about `timeout_ms`, which may be 0, and says whether `accl_wait` would return at once.
// The limit takes the place of the rank's timeout, and fails nothing.
accl_error accl_wait_for(const accl_request *request, uint64_t timeout_ms, bool *over);

// Takes back a receive that no send has matched, and says in `cancelled`, which may be NULL, whether it
// did. If so, `accl_wait` returns `ACCL_ERROR_CANCELLED` at once. Otherwise the call goes on. Either way
// the request remains to be waited for or freed.
accl_error accl_cancel(const accl_request *request, bool *cancelled);

// `accl_wait` for each request that is not NULL, under one deadline. It returns the failure of the first
// that has one, and takes a cancelled receive for none.
accl_error accl_wait_all(accl_request **requests, size_t count);

// Waits until a request is over, and gives the place of the one that ended first, to pass to `accl_wait`.
// NULL requests are passed over; if all are, `index` is `count`.
accl_error accl_wait_any(accl_request *const *requests, size_t count, size_t *index);

// As `accl_wait_any`, but gives the places of all `found` that are over. `indices` has room for `count`.
accl_error accl_wait_some(accl_request *const *requests, size_t count, size_t *indices, size_t *found);

// Gives up a request without cancelling it. Its buffers must stay valid until it is over, which
// `accl_close` ensures; that also reports its failure.
void accl_request_free(accl_request *request);

// Waits for a send that a receive from `from` with `tag` would take, and describes it.
accl_error accl_probe(const accl_comm *comm, int from, uint32_t tag, accl_status *status);

// As `accl_probe`, but waits at most about `timeout_ms`, which may be 0. `status` may be NULL.
accl_error accl_probe_for(const accl_comm *comm,
                          int from,
                          uint32_t tag,
                          uint64_t timeout_ms,
                          bool *found,
                          accl_status *status);

// Joins the cluster in `ACCL_CLUSTER`, as the rank that the launcher's variables name.
accl_error accl_init(accl_comm **world);

// `accl_listen` and `accl_connect` in one.
accl_error accl_join(const accl_cluster *cluster, int rank, accl_comm **world);

// Claims the address of `rank`, and sends nothing.
accl_error accl_listen(const accl_cluster *cluster, int rank, accl_listener **listener);

// Writes this rank's end of its RDMA connection to `rank`: the `ACCL_ENDPOINT_BYTES` that Coyote's
// hosts exchange.
accl_error accl_export_endpoint(accl_listener *listener, int rank, void *endpoint);

// Connects this rank's end to the `endpoint` that the host of `rank` has sent.
accl_error accl_import_endpoint(accl_listener *listener, int rank, const void *endpoint, size_t bytes);

// Reaches every other rank. It frees `listener`, even if it fails.
accl_error accl_connect(accl_listener *listener, accl_comm **world);

// Frees a listener that will not connect.
void accl_listener_free(accl_listener *listener);

// Closes this rank, once the requests that send are over, and frees `comm`. Its other communicators
// must still be freed. It returns the first failure of a request that was given up.
accl_error accl_close(accl_comm *comm);

// Appends to the source of stream `id`, which calls with a streamed input read. It never blocks.
accl_error accl_stream_write(const accl_comm *comm, int id, const void *data, size_t bytes);

// Waits for `bytes` from one sender in the sink of stream `id`. `sender`, a world rank, may be NULL.
accl_error accl_stream_read(const accl_comm *comm, int id, void *data, size_t bytes, int *sender);

// Takes the sink's next message, of whatever length. `chunk` is NULL if none came in `timeout_ms`.
accl_error accl_stream_next(const accl_comm *comm, int id, uint64_t timeout_ms, accl_chunk **chunk);

// Frees a chunk and its payload.
void accl_chunk_free(accl_chunk *chunk);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ACCL_PEER_ABI_H */
