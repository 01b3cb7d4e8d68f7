"""Communicators, their streams, and start-up."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Literal, Self

from . import _native
from ._native import ANY_SOURCE, TAG_ANY, Cluster, Handle, Request, SharedBuffer, Status
from .calls import Buffer, Calls, DType
from .errors import Error

# Seconds that stuck requests get when an exception leaves a `with` block.
_GRACE = 1.0


def init(cluster: Cluster | None = None, rank: int | None = None) -> "Communicator":
    """Join `cluster` as `rank`, and return the world communicator. Both default to the environment's."""
    return Listener(cluster, rank).connect()


class Listener(_native.Listener):
    """The first half of `init`: it claims the rank's address, and sends nothing.

    An FPGA host gives up if its connection is refused, so a mixed job joins the barriers of upstream's
    network set-up between this and `connect`. A card loses what it is sent before its host's `initialize()`.
    With one more barrier after that and `connect`, the cluster's `settle` can be zero.
    """

    def connect(self) -> "Communicator":
        """Reach every other rank, and return the world communicator."""
        return Communicator(self._connect())


class Communicator(Calls[None, Status]):
    """A set of ranks that make calls together. Any thread may use it."""

    rank: int
    size: int
    start: Calls[Request, Request]
    """The same calls, each of which returns a request at once."""

    def __init__(self, handle: Handle) -> None:
        super().__init__(handle)
        self._handle = handle
        self._is_world = True
        self.rank = handle.rank()
        self.size = len(handle.members())
        self.start = Calls(handle.starter())

    @property
    def members(self) -> list[tuple[int, str]]:
        """The world rank of each rank, and its kind: "cpu" or "fpga"."""
        return self._handle.members()

    @property
    def schedule(self) -> str:
        """The schedules in use: "tuned" or "firmware"."""
        return self._handle.schedule()

    @property
    def cluster(self) -> Cluster:
        """The cluster that this rank joined."""
        return self._handle.cluster()

    def sendrecv(
        self, data: Buffer, dest: int, out: Buffer, source: int, *, send_tag: int = TAG_ANY, recv_tag: int = TAG_ANY
    ) -> Status:
        """A `send` and a `recv` side by side, so that ranks in a ring cannot deadlock."""
        return self._handle.sendrecv(data, dest, send_tag, out, source, recv_tag)

    def probe(self, source: int = ANY_SOURCE, tag: int = TAG_ANY) -> Status:
        """Wait for a send that such a `recv` would take, and describe it."""
        status = self._handle.probe(source, tag, None)
        assert status is not None
        return status

    def try_probe(self, source: int = ANY_SOURCE, tag: int = TAG_ANY, *, timeout: float = 0.0) -> Status | None:
        """As `probe`, but give up after `timeout` seconds."""
        return self._handle.probe(source, tag, timeout)

    def check(
        self,
        op: str,
        count: int,
        dtype: DType = "f32",
        *,
        root: int = 0,
        function: str = "sum",
        compressed: bool = False,
    ) -> None:
        """Raise if this call would be invalid or refused, with no side effect. `root` is also a send's peer."""
        self._handle.check(op, count, dtype, root, function, compressed)

    def subset(
        self, ranks: Sequence[int], *, kept_apart: bool = False, schedule: Literal["tuned", "firmware"] | None = None
    ) -> "Communicator":
        """The communicator of `ranks`, numbered in that order. Only they call this, and it sends nothing.

        Subsets and duplicates of one parent with the same `ranks` must be made in the same order on every rank.
        `kept_apart` states that its calls never overlap in time with others that share an FPGA with it.
        """
        return _derived(self._handle.subset(ranks, kept_apart, schedule))

    def split(self, colour: int | None, key: int = 0) -> "Communicator | None":
        """The communicator of the ranks that gave this `colour`, ordered by `key`. It is a collective."""
        handle = self._handle.split(colour, key)
        return None if handle is None else _derived(handle)

    def duplicate(self) -> "Communicator":
        """A communicator of the same ranks, whose messages never mix with this one's."""
        return _derived(self._handle.duplicate())

    def shared_buffer(self, nbytes: int) -> SharedBuffer:
        """Zeros that the ranks on this host read in place, for `numpy.frombuffer` or `memoryview`."""
        return self._handle.shared_buffer(nbytes)

    def stream(self, id: int) -> "Stream":
        """This rank's stream `id`. Streams belong to the rank, not to one communicator."""
        return Stream(self._handle, id)

    def set_timeout(self, seconds: float) -> None:
        """Set the deadline of this rank's calls, on every communicator."""
        self._handle.set_timeout(seconds)

    def close(self) -> None:
        """Close this rank, with all its communicators, once the requests that send have finished."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Close the rank if this is the world. Other communicators go when nothing refers to them."""
        if self._is_world and kind is None:
            self.close()
        elif self._is_world:
            self.set_timeout(_GRACE)
            with contextlib.suppress(Error):
                self.close()

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size}>"


class Stream:
    """A *source*, which calls read through `Streamed`, and a *sink*, which they and `stream_put` fill."""

    def __init__(self, handle: Handle, id: int) -> None:
        self._handle = handle
        self.id = id

    def write(self, data: Buffer) -> None:
        """Append to the source. It never blocks."""
        self._handle.stream_write(self.id, data)

    def read(self, out: Buffer) -> int:
        """Fill `out` from the sink with the data of one sender, and return its world rank."""
        return self._handle.stream_read(self.id, out)

    def next_chunk(self, timeout: float) -> tuple[int, bytes] | None:
        """Take the sink's next message with its sender, waiting at most `timeout` seconds for one."""
        return self._handle.stream_chunk(self.id, timeout)


def wait_all(requests: Iterable[Request]) -> list[Status | None]:
    """Wait for all under one deadline, and return what they return, or `None` for one that was cancelled."""
    return _native.wait_all(list(requests))


def _derived(handle: Handle) -> Communicator:
    communicator = Communicator(handle)
    communicator._is_world = False
    return communicator
