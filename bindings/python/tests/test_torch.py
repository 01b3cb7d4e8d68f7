"""The torch.distributed backend."""

import datetime
import os
import socket
import subprocess
import sys
from pathlib import Path

import accl_peer
import numpy as np
import pytest
from rig import beside_fpga

torch = pytest.importorskip("torch")
backend = pytest.importorskip("accl_peer.torch")
dist = torch.distributed


def test_collectives_and_training_agree_with_gloo_under_torchrun():
    here = Path(__file__).parent
    done = subprocess.run(
        [sys.executable, here / "loopback_torchrun.py", "--nproc-per-node=3", here / "torch_rank.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        timeout=600,
        check=True,
    )
    print(done.stdout)
    assert done.stdout.count("agrees with Gloo") == 3


@pytest.fixture
def fpga():
    with beside_fpga() as (world, fpga):
        options = backend.Options(communicator=world)
        dist.init_process_group("accl", store=dist.HashStore(), rank=0, world_size=2, pg_options=options)
        yield fpga
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("shape", "calls"),
    [((256,), [256]), ((600,), [256, 256, 88]), ((300, 1), [256, 44])],
)
def test_an_fpga_gets_the_calls_that_upstreams_process_group_makes(fpga, shape, calls):
    """Its `bufsize` is 1024 bytes here. A larger call would be refused."""
    tensor = torch.arange(np.prod(shape), dtype=torch.float32).reshape(shape)
    expected = tensor + 1
    work = dist.all_reduce(tensor, async_op=True)
    for count in calls:
        # The ring of two ranks, where the FPGA's elements are all 1: swap halves, then swap their sums.
        half = np.frombuffer(fpga.receive(), "f4")
        assert len(half) == count // 2
        fpga.send(np.ones_like(half).tobytes())
        assert len(fpga.receive()) == half.nbytes
        fpga.send((half + 1).tobytes())
    work.wait()
    assert torch.equal(tensor, expected)


def test_a_matrix_is_cut_by_rows_as_upstream_does_and_refused_where_that_hangs(fpga):
    with pytest.raises(accl_peer.RefusedError, match=r"allreduce \(sum\) of 16384 f32.* over max_eager_bytes"):
        dist.all_reduce(torch.zeros(258, 64))


def test_what_cannot_be_done_is_named(fpga):
    for call, words in [
        (lambda: dist.all_to_all_single(torch.zeros(2), torch.zeros(2)), "would overrun"),
        (lambda: dist.all_reduce(torch.zeros(2, dtype=torch.int16)), "int16 cannot be reduced"),
        (lambda: dist.all_reduce(torch.zeros(2, dtype=torch.int32), dist.ReduceOp.AVG), "cannot be averaged"),
        (lambda: dist.all_reduce(torch.zeros(2, dtype=torch.int32), dist.ReduceOp.BXOR), "BXOR is not supported"),
    ]:
        with pytest.raises(accl_peer.InvalidError, match=words):
            call()


def test_a_failure_reaches_the_future(fpga):
    work = dist.all_reduce(torch.zeros(2), async_op=True)
    with pytest.raises(accl_peer.TimedOutError):
        work.wait(datetime.timedelta(milliseconds=10))
    future = work.get_future()
    fpga.link.shutdown(socket.SHUT_RDWR)
    with pytest.raises(RuntimeError, match="PeerLostError"):
        future.wait()


def test_futures_complete_with_signals_blocked_and_in_a_forked_child():
    program = """if True:
        import os, signal, time
        import accl_peer
        from accl_peer.torch.work import Work

        def job():
            with accl_peer.init(accl_peer.Cluster.local(1), 0) as world:
                work = Work([])
                work.add(world.start.recv(bytearray(1), 0, 1))
                mask = work.get_future().then(lambda _: signal.pthread_sigmask(signal.SIG_BLOCK, []))
                world.send(b"x", 0, 1)
                assert {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1} <= mask.wait()

        job()
        time.sleep(0.1)  # An idle thread is what keeps an executor from starting another.
        if os.fork() == 0:
            signal.alarm(20)
            job()
            os._exit(0)
        assert os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
