"""A software peer for ACCL: CPU ranks that join FPGA communicators, or work among themselves.

with accl_peer.init() as world:
    x = numpy.full(1024, world.rank, numpy.float32)
    world.allreduce(x)
"""

from ._native import ANY_SOURCE, TAG_ANY, Cluster, Request, SharedBuffer, Status, wait_any, wait_some
from .calls import Calls, Streamed, Untyped
from .communicator import Communicator, Listener, Stream, init, wait_all
from .errors import (
    CancelledError,
    ClosedError,
    ConfigError,
    Error,
    InvalidError,
    MismatchError,
    PeerLostError,
    ProtocolError,
    RefusedError,
    TimedOutError,
)

__all__ = [
    "ANY_SOURCE",
    "TAG_ANY",
    "Calls",
    "CancelledError",
    "ClosedError",
    "Cluster",
    "Communicator",
    "ConfigError",
    "Error",
    "InvalidError",
    "Listener",
    "MismatchError",
    "PeerLostError",
    "ProtocolError",
    "RefusedError",
    "Request",
    "SharedBuffer",
    "Status",
    "Stream",
    "Streamed",
    "TimedOutError",
    "Untyped",
    "init",
    "wait_all",
    "wait_any",
    "wait_some",
]
