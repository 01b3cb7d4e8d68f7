// accl-peer for C++17: ownership, exceptions, and upstream's names. See docs/c.md.
#ifndef ACCL_PEER_HPP
#define ACCL_PEER_HPP

#include <chrono>
#include <memory>
#include <stdexcept>
#include <vector>

#include "accl_peer.h"

namespace accl_peer {

enum class dataType { none, int8, float16, float32, float64, int32, int64 };
enum class reduceFunction { SUM = ACCL_SUM, MAX = ACCL_MAX, MIN = ACCL_MIN, PRODUCT = ACCL_PRODUCT };
using communicatorId = unsigned;
inline constexpr communicatorId GLOBAL_COMM = 0;
inline constexpr unsigned TAG_ANY = ACCL_TAG_ANY;

struct Error : std::runtime_error {
    explicit Error(accl_error code) : std::runtime_error(accl_last_error()), code(code) {}
    accl_error code;
};

// Throws the failure of a C function.
inline void check(accl_error code) {
    if (code != ACCL_OK) throw Error(code);
}

// Owns a handle of the C interface.
template <class T> using Owned = std::unique_ptr<T, void (*)(T *)>;

// A view of a vector or an array, or stream `id`.
struct BaseBuffer : accl_buffer {
    BaseBuffer() : accl_buffer{} {}
    template <class T> BaseBuffer(std::vector<T> &all) : BaseBuffer(all.data(), all.size(), type(all.data())) {}
    BaseBuffer(void *start, size_t length, dataType type)
        : accl_buffer{length ? start : nullptr, length, int(type), false, 0, nullptr, nullptr} {}
    BaseBuffer(dataType type, int id = 0) : accl_buffer{nullptr, 0, int(type), true, id, nullptr, nullptr} {}

private:
    static dataType type(float *) { return dataType::float32; }
    static dataType type(double *) { return dataType::float64; }
    static dataType type(int32_t *) { return dataType::int32; }
    static dataType type(int64_t *) { return dataType::int64; }
};

// A call made with `run_async`. Its destructor waits, and leaves any failure to `ACCL::deinit`.
class ACCLRequest {
public:
    explicit ACCLRequest(accl_request *request = nullptr) : pending(request, abandon) {}
    accl_status wait() {
        if (accl_request *request = pending.release()) check(accl_wait(&request, &status));
        return status;
    }
    bool wait(std::chrono::milliseconds timeout) {
        bool over = true;
        if (pending) check(accl_wait_for(pending.get(), timeout.count() > 0 ? timeout.count() : 0, &over));
        if (over) wait();
        return over;
    }
    bool test() { return wait(std::chrono::milliseconds(0)); }
    // Takes back a receive that no send has matched, and says whether it did. If so, `wait` throws.
    bool cancel() {
        bool cancelled = false;
        if (pending) check(accl_cancel(pending.get(), &cancelled));
        return cancelled;
    }
    uint64_t get_duration() { return wait().duration_ns; }

private:
    static void abandon(accl_request *request) {
        size_t index;
        accl_wait_any(&request, 1, &index);
        accl_request_free(request);
    }
    Owned<accl_request> pending;
    accl_status status{};
};

// The options that follow `comm_id` in upstream's calls, less `from_fpga`, `to_fpga` and `waitfor`.
#define ACCL_OPTIONS \
    communicatorId comm_id = GLOBAL_COMM, dataType compress_dtype = dataType::none, bool run_async = false
#define ACCL_SUBMIT(op, ...) \
    return submit(describe(ACCL_OP_##op, __VA_ARGS__), comm_id, compress_dtype, run_async)

// One rank, with its communicators.
class ACCL {
public:
    // Joins as `accl_init` does.
    ACCL() {
        accl_comm *world;
        check(accl_init(&world));
        adopt(world);
    }
    // Takes over the result of `accl_join` or `accl_connect`.
    explicit ACCL(accl_comm *world) { adopt(world); }
    // Closes the rank. The destructor does too, but reports nothing.
    void deinit() {
        if (auto all = std::move(comms); !all.empty()) check(accl_close(all[0].release()));
    }

    // For the functions of the C interface.
    const accl_comm *get_comm(communicatorId comm_id = GLOBAL_COMM) const { return comms.at(comm_id).get(); }
    unsigned get_comm_rank(communicatorId comm_id = GLOBAL_COMM) const {
        int rank;
        check(accl_comm_rank(get_comm(comm_id), &rank));
        return rank;
    }
    // `ranks` are world ranks. See `accl_comm_subset`.
    communicatorId create_communicator(const std::vector<int> &ranks, bool kept_apart = false) {
        accl_comm *comm;
        check(accl_comm_subset(get_comm(), ranks.data(), ranks.size(), ACCL_SCHEDULE_DEFAULT, kept_apart, &comm));
        return adopt(comm);
    }

    ACCLRequest send(BaseBuffer srcbuf, size_t count, int dst, unsigned tag = TAG_ANY, ACCL_OPTIONS) {
        ACCL_SUBMIT(SEND, srcbuf, {}, count, dst, {}, tag);
    }
    ACCLRequest recv(BaseBuffer dstbuf, size_t count, int src, unsigned tag = TAG_ANY, ACCL_OPTIONS) {
        ACCL_SUBMIT(RECV, {}, dstbuf, count, src, {}, tag);
    }
    ACCLRequest stream_put(BaseBuffer srcbuf, size_t count, int dst, unsigned stream_id, ACCL_OPTIONS) {
        ACCL_SUBMIT(STREAM_PUT, srcbuf, {}, count, dst, {}, stream_id);
    }
    ACCLRequest bcast(BaseBuffer buf, size_t count, int root, ACCL_OPTIONS) {
        ACCL_SUBMIT(BCAST, {}, buf, count, root);
    }
    ACCLRequest scatter(BaseBuffer sendbuf, BaseBuffer recvbuf, size_t count, int root, ACCL_OPTIONS) {
        ACCL_SUBMIT(SCATTER, sendbuf, recvbuf, count, root);
    }
    ACCLRequest gather(BaseBuffer sendbuf, BaseBuffer recvbuf, size_t count, int root, ACCL_OPTIONS) {
        ACCL_SUBMIT(GATHER, sendbuf, recvbuf, count, root);
    }
    ACCLRequest allgather(BaseBuffer sendbuf, BaseBuffer recvbuf, size_t count, ACCL_OPTIONS) {
        ACCL_SUBMIT(ALLGATHER, sendbuf, recvbuf, count);
    }
    ACCLRequest alltoall(BaseBuffer sendbuf, BaseBuffer recvbuf, size_t count, ACCL_OPTIONS) {
        ACCL_SUBMIT(ALLTOALL, sendbuf, recvbuf, count);
    }
    ACCLRequest reduce(BaseBuffer sendbuf, BaseBuffer recvbuf, size_t count, int root, reduceFunction func,
                       ACCL_OPTIONS) {
        ACCL_SUBMIT(REDUCE, sendbuf, recvbuf, count, root, func);
    }
    ACCLRequest allreduce(BaseBuffer sendbuf, BaseBuffer recvbuf, size_t count, reduceFunction func,
                          ACCL_OPTIONS) {
        ACCL_SUBMIT(ALLREDUCE, sendbuf, recvbuf, count, 0, func);
    }
    ACCLRequest reduce_scatter(BaseBuffer sendbuf, BaseBuffer recvbuf, size_t count, reduceFunction func,
                               ACCL_OPTIONS) {
        ACCL_SUBMIT(REDUCE_SCATTER, sendbuf, recvbuf, count, 0, func);
    }
    ACCLRequest copy(BaseBuffer srcbuf, BaseBuffer dstbuf, size_t count) {
        return submit(describe(ACCL_OP_COPY, srcbuf, dstbuf, count));
    }
    ACCLRequest combine(size_t count, reduceFunction function, BaseBuffer val1, BaseBuffer val2,
                        BaseBuffer result) {
        accl_call call = describe(ACCL_OP_COMBINE, val1, result, count, 0, function);
        call.operand = val2;
        return submit(call);
    }
    void barrier(communicatorId comm_id = GLOBAL_COMM) { check(accl_barrier(get_comm(comm_id), nullptr)); }
    void nop() { check(accl_nop(get_comm(), nullptr)); }

    // Any call of the C interface.
    ACCLRequest submit(accl_call call, ACCL_OPTIONS) {
        if (compress_dtype != dataType::none) call.compress_dtype = int(compress_dtype);
        accl_request *request = nullptr;
        check(accl_submit(get_comm(comm_id), &call, run_async ? &request : nullptr));
        return ACCLRequest(request);
    }

private:
    // A call reads only the fields that it has a use for, so `rank` and `label` each fill two.
    static accl_call describe(accl_op op, BaseBuffer input, BaseBuffer output, size_t count, int rank = 0,
                              reduceFunction func = {}, unsigned label = 0) {
        accl_call call = accl_describe(op, nullptr, nullptr, count, input.dtype ? input.dtype : output.dtype);
        call.input = input;
        call.output = output;
        call.in_place = (op == ACCL_OP_REDUCE || op == ACCL_OP_ALLREDUCE || op == ACCL_OP_ALLTOALL) &&
                        input.data && input.data == output.data;
        call.root = call.peer = rank;
        call.function = int(func);
        call.stream_id = int(call.tag = label);
        return call;
    }
    communicatorId adopt(accl_comm *comm) {
        comms.push_back(Owned<accl_comm>(comm, accl_comm_free));
        return communicatorId(comms.size() - 1);
    }
    std::vector<Owned<accl_comm>> comms;
};

#undef ACCL_OPTIONS
#undef ACCL_SUBMIT

} // namespace accl_peer

#endif
