"""Exceptions by kind, signals, and the end of a process."""

import contextlib
import pickle
import signal
import subprocess
import sys
import time

import accl_peer
import numpy as np
import pytest
from accl_peer import Cluster
from rig import beside_fpga, cluster_with_fpga, on_ranks


def test_refused():
    with pytest.raises(accl_peer.RefusedError, match="F1"):
        cluster_with_fpga().check(0, "allreduce", 1)
    with beside_fpga() as (world, fpga):
        with pytest.raises(accl_peer.RefusedError, match="F1"):
            world.check("allreduce", 1)
        world.send(np.int32(5), 1)
        assert fpga.receive() == b"\5\0\0\0"
        with pytest.raises(accl_peer.RefusedError, match="^rank 0: allreduce") as caught:
            world.allreduce(np.zeros(1, "f4"))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.fault, error.safe_count) == ("F1", 2)


def test_timed_out():
    with beside_fpga() as (world, _):
        world.set_timeout(0.05)
        with pytest.raises(accl_peer.TimedOutError, match="rank 1"):
            world.recv(np.zeros(1), 1)
        with pytest.raises(TimeoutError, match="failed earlier"):
            world.send(np.zeros(1), 1)


def test_peer_lost():
    def body(world):
        if world.rank == 0:
            with pytest.raises(accl_peer.PeerLostError, match="rank 1"):
                world.recv(bytearray(1), 1)

    on_ranks(2, body)


def test_mismatch():
    def body(world):
        if world.rank == 1:
            return world.send(np.zeros(2, "f4"), 0)
        with pytest.raises(accl_peer.MismatchError, match="f32"):
            world.recv(np.zeros(2, "i4"), 1)

    on_ranks(2, body)


def test_config_invalid_and_closed(alone, monkeypatch):
    monkeypatch.delenv("ACCL_CLUSTER", raising=False)
    with pytest.raises(accl_peer.ConfigError, match="ACCL_CLUSTER is not set"):
        accl_peer.init()
    for call, words in [
        (lambda: alone.send(b"", -1), "no rank -1"),
        (lambda: alone.bcast(bytearray(1), 1), "no rank 1"),
        (lambda: alone.allreduce(bytearray(1), function="mean"), 'no function "mean"'),
        (lambda: alone.allgatherv(bytearray(1), blocks=[-1]), "none negative"),
        (lambda: alone.stream_put(b"", 0, 300), "no stream 300"),
        (lambda: alone.set_timeout(-1), "cannot be -1 seconds"),
        (lambda: Cluster.local(1, transport="tpc"), 'no transport "tpc"; use auto, tcp'),
    ]:
        with pytest.raises(accl_peer.InvalidError, match=words):
            call()
    alone.close()
    with pytest.raises(accl_peer.ClosedError):
        alone.barrier()


def test_an_exception_in_a_reduction_is_shown_and_fails_the_call(alone, monkeypatch):
    shown = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: shown.append(report.exc_type))
    with pytest.raises(accl_peer.Error, match="reduction function"):
        alone.combine(b"\1", b"\0", bytearray(1), function=lambda left, right: left // right)
    assert shown == [ZeroDivisionError]


@contextlib.contextmanager
def interrupted():
    """Expects the block to be ended by Ctrl-C's own handler, long before any deadline."""
    previous, start = signal.signal(signal.SIGALRM, signal.default_int_handler), time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        yield
    signal.signal(signal.SIGALRM, previous)
    assert time.monotonic() - start < 30


def test_ctrl_c_ends_a_blocking_call_and_poisons_its_communicator(alone):
    with interrupted():
        alone.recv(bytearray(1), 0)
    with pytest.raises(accl_peer.Error, match="failed earlier: .*recv.*interrupted"):
        alone.barrier()


def test_ctrl_c_ends_other_waits_and_poisons_nothing(alone):
    request = alone.start.recv(bytearray(1), 0, 1)
    for wait in [
        request.wait,
        lambda: accl_peer.wait_any([request]),
        lambda: alone.probe(0, 2),
        lambda: alone.stream(3).read(bytearray(1)),
        lambda: accl_peer.init(Cluster.local(2, timeout=60), 0),
    ]:
        with interrupted():
            wait()
    alone.send(b"x", 0, 1)
    assert request.wait().tag == 1


def test_a_handler_that_returns_lets_the_wait_go_on(alone):
    previous = signal.signal(signal.SIGALRM, lambda *_: alone.send(b"x", 0, 5))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    assert alone.recv(bytearray(1), 0).tag == 5
    signal.signal(signal.SIGALRM, previous)


def test_a_process_ends_cleanly_with_requests_pending_and_so_does_its_child():
    program = """if True:
        import accl_peer, os, sys
        world = accl_peer.init(accl_peer.Cluster.local(1, timeout=60), 0)
        pending = world.start.recv(bytearray(1), 0, 1)
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0
        world.barrier()
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
