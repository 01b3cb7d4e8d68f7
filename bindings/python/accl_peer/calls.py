"""The calls that move data. Each blocks on a communicator, and returns a request on its `start`."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from ._native import TAG_ANY, Handle

DType: TypeAlias = Literal["f16", "bf16", "f32", "f64", "i8", "u8", "i32", "u32", "i64", "u64"]
# Anything with the buffer protocol, an Untyped or a Streamed. Python 3.11 has no type for the first.
Buffer: TypeAlias = Any
# A callable must be associative. It is applied to single elements, in rank order.
Function: TypeAlias = Literal["sum", "max", "min", "product"] | Callable[[Any, Any], Any]
# In elements: a count for each rank, or a start and a count.
Blocks: TypeAlias = Sequence[int] | Sequence[tuple[int, int]]

Done = TypeVar("Done")
Received = TypeVar("Received")


class Untyped(NamedTuple):
    """A buffer whose bytes are to be read as `dtype`."""

    dtype: DType
    buffer: Buffer


class Streamed(NamedTuple):
    """So many `elements` of one of this rank's streams, in place of a buffer."""

    id: int
    elements: int
    dtype: DType


class Calls(Generic[Done, Received]):
    """Counts come from the buffers. A *block* is one rank's share.

    A collective with no `out` works in place. Where only one side has a block for each rank, `data` is
    then that side, and holds the other as this rank's block. `compressed` sends f32 as f16.
    """

    def __init__(self, handle: Handle) -> None:
        self._call = handle.call

    def send(self, data: Buffer, dest: int, tag: int = TAG_ANY, *, compressed: bool = False) -> Done:
        """Send to `dest`, which may be this rank. It ends when the buffer is free again."""
        return self._call("send", data, None, compressed, None, dest, tag)

    def recv(
        self, out: Buffer, source: int, tag: int = TAG_ANY, *, up_to: bool = False, compressed: bool = False
    ) -> Received:
        """Fill `out` with the next message from `source` that has `tag`. With `up_to` it may be shorter."""
        return self._call("recv", None, out, compressed, None, source, tag, up_to)

    def stream_put(self, data: Buffer, dest: int, stream_id: int, *, compressed: bool = False) -> Done:
        """Send to a stream of `dest`, which makes no call for it."""
        return self._call("stream_put", data, None, compressed, None, dest, stream_id)

    def bcast(self, data: Buffer, root: int = 0, *, compressed: bool = False) -> Done:
        """Give every rank the root's `data`."""
        return self._call("bcast", data, None, compressed, None, root)

    def scatter(self, data: Buffer, out: Buffer = None, *, root: int = 0, compressed: bool = False) -> Done:
        """Give rank `i` block `i` of the root's `data`."""
        return self._call("scatter", data, out, compressed, None, root)

    def gather(self, data: Buffer, out: Buffer = None, *, root: int = 0, compressed: bool = False) -> Done:
        """Put rank `i`'s `data` in block `i` of the root's `out`."""
        return self._call("gather", data, out, compressed, None, root)

    def allgather(self, data: Buffer, out: Buffer = None, *, compressed: bool = False) -> Done:
        """Put rank `i`'s `data` in block `i` of every `out`."""
        return self._call("allgather", data, out, compressed)

    def reduce(
        self, data: Buffer, out: Buffer = None, *, root: int = 0, function: Function = "sum", compressed: bool = False
    ) -> Done:
        """Reduce every `data` into the root's `out`."""
        return self._call("reduce", data, out, compressed, function, root)

    def allreduce(
        self, data: Buffer, out: Buffer = None, *, function: Function = "sum", compressed: bool = False
    ) -> Done:
        """Reduce every `data` into every `out`."""
        return self._call("allreduce", data, out, compressed, function)

    def reduce_scatter(
        self, data: Buffer, out: Buffer = None, *, function: Function = "sum", compressed: bool = False
    ) -> Done:
        """Reduce block `i` of every `data` into rank `i`'s `out`."""
        return self._call("reduce_scatter", data, out, compressed, function)

    def alltoall(self, data: Buffer, out: Buffer = None, *, compressed: bool = False) -> Done:
        """Put block `j` of rank `i`'s `data` in block `i` of rank `j`'s `out`."""
        return self._call("alltoall", data, out, compressed)

    def scan(self, data: Buffer, out: Buffer = None, *, function: Function = "sum", compressed: bool = False) -> Done:
        """Reduce the `data` of ranks 0 to `i` into rank `i`'s `out`."""
        return self._call("scan", data, out, compressed, function)

    def exscan(self, data: Buffer, out: Buffer = None, *, function: Function = "sum", compressed: bool = False) -> Done:
        """Reduce the `data` of the ranks before `i` into rank `i`'s `out`. Rank 0's is left alone."""
        return self._call("exscan", data, out, compressed, function)

    def scatterv(
        self, data: Buffer, out: Buffer = None, *, blocks: Blocks | None, root: int = 0, compressed: bool = False
    ) -> Done:
        """A `scatter` of blocks that differ in length. Only the root's `blocks` are used."""
        return self._call("scatterv", data, out, compressed, None, root, blocks=blocks)

    def gatherv(
        self, data: Buffer, out: Buffer = None, *, blocks: Blocks | None, root: int = 0, compressed: bool = False
    ) -> Done:
        """A `gather` of blocks that differ in length. Only the root's `blocks` are used."""
        return self._call("gatherv", data, out, compressed, None, root, blocks=blocks)

    def allgatherv(self, data: Buffer, out: Buffer = None, *, blocks: Blocks, compressed: bool = False) -> Done:
        """An `allgather` of blocks that differ in length."""
        return self._call("allgatherv", data, out, compressed, blocks=blocks)

    def reduce_scatterv(
        self, data: Buffer, out: Buffer = None, *, blocks: Blocks, function: Function = "sum", compressed: bool = False
    ) -> Done:
        """A `reduce_scatter` of blocks that differ in length."""
        return self._call("reduce_scatterv", data, out, compressed, function, blocks=blocks)

    def alltoallv(
        self,
        data: Buffer,
        out: Buffer = None,
        *,
        blocks: Blocks,
        out_blocks: Blocks | None = None,
        compressed: bool = False,
    ) -> Done:
        """An `alltoall` with a length for each pair of ranks. `out_blocks` defaults to `blocks`."""
        return self._call("alltoallv", data, out, compressed, blocks=blocks, output_blocks=out_blocks)

    def barrier(self) -> Done:
        """End once every rank has entered."""
        return self._call("barrier")

    def copy(self, data: Buffer, out: Buffer) -> Done:
        """Copy on this rank."""
        return self._call("copy", data, out)

    def combine(self, left: Buffer, right: Buffer, out: Buffer, *, function: Function = "sum") -> Done:
        """Set `out` to the reduction of `left` and `right`, on this rank."""
        return self._call("combine", left, out, False, function, operand=right)

    def nop(self) -> Done:
        """Do nothing, which measures the cost of a call."""
        return self._call("nop")
