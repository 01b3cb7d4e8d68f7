"""Every call, against NumPy."""

import accl_peer
import numpy as np
import pytest
from accl_peer import Cluster, Streamed
from numpy.testing import assert_array_equal as same
from rig import on_ranks

SIZE = 3
DTYPES = ["f2", "f4", "f8", "i1", "u1", "i4", "u4", "i8", "u8"]


def inputs(count, dtype="f4"):
    return np.random.default_rng(1).integers(1, 5, (SIZE, count)).astype(dtype)


class Waiting:
    """Makes each call as a request, and waits for it."""

    def __init__(self, world):
        self.start = world.start

    def __getattr__(self, name):
        return lambda *args, **options: getattr(self.start, name)(*args, **options).wait()


@pytest.fixture(params=[lambda world: world, Waiting], ids=["blocking", "request"])
def style(request):
    return request.param


def test_reductions_of_every_type(style):
    def body(world):
        for dtype in DTYPES:
            data = inputs(7, dtype)
            for function, expected in [("sum", np.sum), ("max", np.max), ("min", np.min), ("product", np.prod)]:
                own = data[world.rank].copy()
                style(world).allreduce(own, function=function)
                same(own, expected(data, axis=0))
            own = data[world.rank].copy()
            style(world).allreduce(own, function=lambda _, right: right)
            same(own, data[-1])

    on_ranks(SIZE, body)


@pytest.mark.parametrize("block", [0, 2, 100_000])
def test_collectives_with_two_buffers_and_in_place(style, block):
    data = inputs(SIZE * block)
    total, blocks = data.sum(axis=0), data.reshape(SIZE, SIZE, block)

    def body(world):
        me, calls = world.rank, style(world)
        mine, whole = slice(me * block, (me + 1) * block), slice(None)
        gathered = np.concatenate([blocks[rank, rank] for rank in range(SIZE)])
        # The call, its options, the parts of the in-place buffer that are input and output, and the result.
        for name, options, read, written, expected in [
            ("allreduce", {}, whole, whole, total),
            ("reduce", {"root": 1}, whole, whole, total if me == 1 else None),
            ("scatter", {"root": 1}, whole, mine, blocks[1, me]),
            ("gather", {"root": 2}, mine, whole, gathered if me == 2 else None),
            ("allgather", {}, mine, whole, gathered),
            ("reduce_scatter", {}, whole, mine, total[mine]),
            ("alltoall", {}, whole, whole, blocks[:, me].ravel()),
            ("scan", {}, whole, whole, data[: me + 1].sum(axis=0)),
            ("exscan", {}, whole, whole, data[:me].sum(axis=0) if me else None),
        ]:
            buffer = data[me].copy()
            out = np.zeros_like(buffer[written])
            getattr(calls, name)(buffer[read], out, **options)
            same(buffer, data[me])
            one_block = name in ("scatter", "gather") and me != options["root"]
            getattr(calls, name)(buffer[mine] if one_block else buffer, **options)
            if expected is not None:
                same(out, expected, name)
                same(buffer[written], expected, f"{name} in place")
        buffer = data[me].copy()
        calls.bcast(buffer, 2)
        same(buffer, data[2])
        calls.barrier()

    on_ranks(SIZE, body)


def test_blocks_that_differ_in_length(style):
    counts, everything = [1, 0, 3], np.array([10, 30, 31, 32])

    def body(world):
        me, calls = world.rank, style(world)
        own, out = np.zeros(counts[me], int), np.zeros(4, int)
        calls.scatterv(everything if me == 0 else None, own, blocks=counts if me == 0 else None)
        same(own, [[10], [], [30, 31, 32]][me])
        calls.gatherv(own, out, blocks=[(3, 1), (0, 0), (0, 3)], root=1)
        same(out, [30, 31, 32, 10] if me == 1 else 0)
        calls.allgatherv(own, out, blocks=np.array(counts))
        same(out, everything)
        calls.reduce_scatterv(everything, own, blocks=counts)
        same(own, [[30], [], [90, 93, 96]][me])
        out = np.zeros(SIZE * counts[me], int)
        calls.alltoallv(everything + 100 * me, out, blocks=counts, out_blocks=[counts[me]] * SIZE)
        same(out, np.concatenate([own // SIZE + 100 * rank for rank in range(SIZE)]))

    on_ranks(SIZE, body)


def test_point_to_point(style):
    def body(world):
        calls, out = style(world), np.zeros(3, "f4")
        if world.rank == 1:
            calls.send(np.array([1, 2], "f4"), 0, 7)
            calls.send(np.array([0.5, 2049, 3], "f4"), 0, 8, compressed=True)
        else:
            assert (world.probe().tag, world.try_probe(1, 9)) == (7, None)
            status = calls.recv(out, accl_peer.ANY_SOURCE, up_to=True)
            assert (status.source, status.tag, status.nbytes, list(out)) == (1, 7, 8, [1, 2, 0])
            assert (calls.recv(out, 1, compressed=True).nbytes, list(out)) == (6, [0.5, 2048, 3])
        other = 1 - world.rank
        assert world.sendrecv(np.full(3, world.rank, "f4"), other, out, other, send_tag=4).tag == 4
        same(out, other)

    on_ranks(2, body)


def test_local_calls_and_streams(alone, style):
    calls, out = style(alone), np.zeros(2, "f4")
    calls.nop()
    calls.copy(np.array([1, 2], "f2"), out)
    same(out, [1, 2])
    calls.combine(np.array([1, 9], "f4"), np.array([5, 2], "f4"), out, function="max")
    same(out, [5, 9])
    alone.stream(1).write(np.array([10, 20, 30], "f4"))
    calls.stream_put(Streamed(1, 2, "f32"), 0, 9)
    assert (alone.stream(9).read(out), list(out)) == (0, [10, 20])
    calls.copy(Streamed(1, 1, "f32"), Streamed(2, 1, "f32"))
    assert alone.stream(2).next_chunk(60) == (0, np.float32(30).tobytes())
    assert alone.stream(2).next_chunk(0) is None


def test_derived_communicators():
    def body(world):
        with world.split(world.rank % 2, -world.rank) as half:
            assert [rank for rank, _ in half.members] == [[2, 0], [1], [2, 0]][world.rank]
        assert world.split(None) is None
        value = np.array([world.rank])
        if world.rank:
            pair = world.subset([2, 1], schedule="firmware")
            assert (pair.schedule, pair.size) == ("firmware", 2)
            pair.bcast(value)
        world.duplicate().allreduce(value)
        return value[0]

    assert on_ranks(SIZE, body) == [4] * SIZE


def test_start_up_from_the_environment_and_in_steps(tmp_path, monkeypatch):
    (tmp_path / "cluster.toml").write_text(Cluster.local(1).to_toml())
    monkeypatch.setenv("ACCL_CLUSTER", str(tmp_path / "cluster.toml"))
    listener = accl_peer.Listener()
    with pytest.raises(accl_peer.InvalidError, match="no link to rank 1"):
        listener.export_endpoint(1)
    with listener.connect() as world:
        assert world.cluster.ranks == Cluster.load(tmp_path / "cluster.toml").ranks
    with pytest.raises(accl_peer.InvalidError, match="connected already"):
        listener.connect()
    listed = Cluster.parse("127.0.0.1\n127.0.0.2\n", transport="tcp", cpu_ranks=[1], start_port=6000)
    assert listed.ranks == [("fpga", "127.0.0.1", 6000), ("cpu", "127.0.0.2", 6001)]
    text = Cluster.parse("127.0.0.1\n", transport="udp", settle=0, ordered_network=True).to_toml()
    assert 'settle = "0s"' in text and "ordered_network = true" in text
