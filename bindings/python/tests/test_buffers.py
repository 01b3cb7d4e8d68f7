"""What a buffer may be, and how long it lives."""

import array
import ctypes
import gc
import mmap
import weakref

import accl_peer
import numpy as np
import pytest
from accl_peer import InvalidError, Untyped
from numpy.testing import assert_array_equal as same
from rig import on_ranks


def test_any_buffer_will_do():
    def body(world):
        unaligned = np.frombuffer(bytearray(17), "f8", offset=1)
        shared = np.frombuffer(world.shared_buffer(1 << 20), "f4")
        others = [array.array("i", [0] * 2), (ctypes.c_double * 2)(), bytearray(2), mmap.mmap(-1, 2)]
        for buffer in [np.zeros(()), np.zeros((2, 3, 4), "i4"), unaligned, shared, *others]:
            view = np.asarray(memoryview(buffer))
            view[...] = world.rank + 1
            world.allreduce(buffer)
            same(view, 3)
        bf16 = np.array([0x3F80], "u2")
        world.allreduce(Untyped("bf16", bf16))
        same(bf16, 0x4000)

    on_ranks(2, body)


def test_a_buffer_that_is_only_read_may_be_read_only():
    def body(world):
        text, out = bytearray(b"ab") if world.rank else b"hi", bytearray(2)
        world.bcast(text)
        world.allreduce(b"\1\2", out)
        world.reduce(b"\1\1" if world.rank else out)
        return bytes(text), list(out)

    assert on_ranks(2, body) == [(b"hi", [3, 5]), (b"hi", [2, 4])]


def test_an_output_that_is_the_input_means_in_place():
    def body(world):
        data = np.arange(4.0)
        world.allreduce(data, data[:])
        same(data, [0, 2, 4, 6])

    on_ranks(2, body)


ROOM = np.zeros(8)


@pytest.mark.parametrize(
    ("buffers", "words"),
    [
        ([ROOM[::2]], "not contiguous"),
        ([ROOM[::-1]], "not contiguous"),
        ([ROOM.reshape(2, 4).T], "not contiguous"),
        ([np.broadcast_to(1.0, 8), ROOM], "not contiguous"),
        ([np.zeros(2, ">f4")], "big-endian"),
        ([Untyped("f32", np.zeros(2, ">f4"))], "big-endian"),
        ([b"ab"], "read-only"),
        ([bytearray(2), b"ab"], "read-only"),
        ([ROOM[:4], ROOM[3:7]], "overlaps"),
        ([ROOM, ROOM.view("i8")], "overlaps"),
        ([np.zeros(2, object)], 'format "O"'),
        ([Untyped("u8", np.zeros(2, object))], 'format "O"'),
        ([np.zeros(2, complex)], 'format "Zd"'),
        ([ROOM, np.zeros(7)], "holds 7 elements, but the call needs 8"),
        ([ROOM, np.zeros(8, "i8")], "cannot be mixed"),
        ([Untyped("f32", bytearray(5))], "no whole number of f32"),
        ([Untyped("f24", bytearray(6))], 'no element type "f24"'),
        ([None], "needs a buffer"),
    ],
)
def test_a_bad_buffer_is_named_and_poisons_nothing(alone, buffers, words):
    with pytest.raises(InvalidError, match=words):
        alone.allreduce(*buffers)
    with pytest.raises(InvalidError, match=words):
        alone.start.allreduce(*buffers).wait()
    alone.barrier()


@pytest.mark.parametrize("thing", [[1.0], (1.0, 2.0), "text"])
def test_what_is_no_buffer_is_a_type_error(alone, thing):
    with pytest.raises(TypeError, match="required"):
        alone.allreduce(thing)


def test_a_request_holds_its_buffer_until_the_call_is_over(alone):
    out = bytearray(2)
    request = alone.start.recv(out, 0)
    assert (request.test(), request.duration) == (False, None)
    with pytest.raises(BufferError):
        out.extend(b"more")
    alone.send(b"hi", 0)
    assert request.wait().nbytes == request.wait().nbytes == 2
    out.extend(b"!")
    assert (out, request.duration > 0) == (b"hi!", True)


def test_a_dropped_request_does_so_too(alone):
    out = np.zeros(1000)
    alive = weakref.ref(out)
    alone.start.recv(out, 0)
    del out
    gc.collect()
    assert alive() is not None
    alone.start.send(np.ones(1000), 0).wait()
    alone.close()
    alone.cluster.to_toml()
    assert alive() is None


def test_waiting_for_several_requests(alone):
    requests = [alone.start.recv(bytearray(1), 0, tag) for tag in range(3)]
    alone.send(b"x", 0, 1)
    assert (accl_peer.wait_any(requests), accl_peer.wait_some(requests)) == (1, [1])
    requests[1].wait()
    assert (accl_peer.wait_any(requests), accl_peer.wait_some(requests), accl_peer.wait_any([])) == (1, [1], None)
    alone.send(b"x", 0, 0)
    alone.send(b"x", 0, 2)
    assert [status.tag for status in accl_peer.wait_all(requests)] == [0, 1, 2]
