// The C++ header, as one of two ranks.
#include <accl_peer.hpp>
#include <cassert>

using namespace accl_peer;
using Floats = std::vector<float>;

int main() {
    ACCL accl;
    const int me = accl.get_comm_rank();
    const auto SUM = reduceFunction::SUM;
    Floats in{1.0f + me, 10.0f + me}, out(2);
    accl.allreduce(in, out, 2, SUM);
    assert((out == Floats{3, 21}));
    accl.allreduce(out, out, 2, SUM);
    assert((out == Floats{6, 42}));
    accl.allgather(in, out, 1, accl.create_communicator({1, 0}));
    assert((out == Floats{2, 1}));
    accl.scatter(in, out, 1, 1);
    assert(out[0] == (me ? 11 : 2));
    accl.combine(2, SUM, in, in, out);
    assert(out[0] == 2 * in[0]);

    // Its destructor has nothing to wait for, and the message goes to the next receive.
    assert(accl.recv(in, 2, 1 - me, 7, GLOBAL_COMM, dataType::none, true).cancel());
    accl.barrier();
    ACCLRequest request = accl.recv(out, 2, 1 - me, 7, GLOBAL_COMM, dataType::float16, true);
    accl.copy(in, dataType::float32, 2);
    accl.send(in, 2, 1 - me, 7, GLOBAL_COMM, dataType::float16);
    assert(request.wait().bytes == 4 && request.test() && !request.cancel() && out[1] == 11 - me);
    check(accl_stream_read(accl.get_comm(), 0, out.data(), 8, nullptr));
    assert(out == in);

    try {
        accl.allgather(in, out, 2);
        return 1;
    } catch (const Error &error) {
        assert(error.code == ACCL_ERROR_INVALID && strstr(error.what(), "holds 2 elements"));
    }
    accl.barrier();
    accl.deinit();
}
