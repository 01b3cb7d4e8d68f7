"""Posted receives, cancelling, and the two locks that a reduction holds."""

import subprocess
import sys
import time

import accl_peer
import pytest


def test_cancel(alone):
    buffers = [bytearray(b"-") for _ in range(3)]
    first, second, third = (alone.start.recv(buffer, 0, 1) for buffer in buffers)
    assert first.cancel() and first.test() and first.cancel()
    with pytest.raises(accl_peer.CancelledError):
        first.wait()
    alone.send(b"x", 0, 1)
    assert not second.cancel() and third.cancel()
    statuses = accl_peer.wait_all([first, second, third])
    assert [status and status.tag for status in statuses] == [None, 1, None]
    assert buffers == [b"-", b"x", b"-"]


def test_polling_does_not_time_out_and_waiting_does(alone):
    alone.set_timeout(0.05)
    request = alone.start.recv(bytearray(1), 0, 1)
    for _ in range(10):
        time.sleep(0.01)
        assert not request.test() and not request.test(0.01)
    with pytest.raises(accl_peer.TimedOutError):
        request.wait()


def test_deadlines_run_side_by_side(alone):
    alone.set_timeout(0.2)
    requests = [alone.duplicate().start.recv(bytearray(1), 0, 1) for _ in range(3)]
    with pytest.raises(accl_peer.TimedOutError):
        accl_peer.wait_all(requests)
    assert all(request.test() for request in requests)


def in_a_process(program):
    """A deadlock on the interpreter's lock would stop the tests too."""
    start = "import accl_peer, gc, threading, time\nworld = accl_peer.init(accl_peer.Cluster.local(1), 0)\n"
    subprocess.run([sys.executable, "-c", start + program], check=True, timeout=60)


def test_a_thread_may_use_the_rank_while_another_is_in_a_reduction():
    in_a_process("""if True:
        def slow(left, right):
            inside.set()
            time.sleep(0.1)
            return left

        for use in [lambda: world.check("barrier", 0), world.duplicate, world.start.nop]:
            inside = threading.Event()
            thread = threading.Thread(target=lambda: world.combine(b"a", b"b", bytearray(1), function=slow))
            thread.start()
            inside.wait()
            use()
            thread.join()
    """)


def test_a_communicator_may_be_collected_inside_a_reduction():
    in_a_process("""if True:
        gc.disable()
        cycle = [world.duplicate()]
        cycle.append(cycle)
        del cycle
        out = bytearray(1)
        world.combine(b"a", b"b", out, function=lambda left, right: gc.collect() and right)
        assert out == b"b"
    """)


def test_a_signal_handler_may_cancel_the_request_that_is_waited_for():
    in_a_process("""if True:
        import pytest, signal

        for wait in [accl_peer.Request.wait, lambda request: [accl_peer.wait_any([request]), request.wait()]]:
            buffer, seen = bytearray(1), []
            request = world.start.recv(buffer, 0, 1)
            signal.signal(signal.SIGALRM, lambda *_: seen.extend([request.cancel(), request.test()]))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(accl_peer.CancelledError):
                wait(request)
            assert seen == [True, True]
            buffer.clear()  # This raises while the request holds it.
    """)


def test_a_request_may_be_settled_while_another_thread_waits_for_it_among_others():
    in_a_process("""if True:
        import pytest

        buffer, statuses = bytearray(1), []
        first, second = world.start.recv(buffer, 0, 1), world.start.recv(bytearray(1), 0, 2)
        thread = threading.Thread(target=lambda: statuses.extend(accl_peer.wait_all([first, second])))
        thread.start()
        time.sleep(0.1)
        assert first.cancel()
        with pytest.raises(accl_peer.CancelledError):
            first.wait()
        world.send(b"x", 0, 2)
        thread.join()
        assert [status and status.tag for status in statuses] == [None, 2]
        buffer.clear()  # This raises while the request holds it.
    """)
