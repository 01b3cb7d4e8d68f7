"""The process group: torch's collectives as calls on a communicator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import ANY_SOURCE, Calls, Communicator, InvalidError
from ..calls import Function
from . import rendezvous
from .work import Work, check_reducible, width

_FUNCTIONS: dict[object, Function] = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "sum",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.PRODUCT: "product",
}


@dataclass(frozen=True)
class Options:
    """The `pg_options` of `init_process_group` and `new_group`."""

    communicator: Communicator | None = None
    """One that the program has made, for example with a `Listener` between MPI barriers."""
    compressed: bool = False
    """Send float32 tensors as float16."""


def create(request: Any, options: Options | None) -> "ProcessGroup":
    """Make the group that torch's `request` describes."""
    options = options or Options()
    rank, size, communicator = request.group_rank, request.group_size, options.communicator
    owned = False
    if communicator is None and isinstance(world := dist.group.WORLD, ProcessGroup):
        communicator = world.communicator.subset(request.global_ranks_in_group)
    elif communicator is None:
        timeout = request.timeout.total_seconds()
        communicator, owned = rendezvous.join(request.store, rank, size, timeout), True
    if (communicator.rank, communicator.size) != (rank, size):
        raise InvalidError(f"torch expects rank {rank} of {size}, not {communicator}")
    return ProcessGroup(communicator, options.compressed, owned)


class ProcessGroup(dist.ProcessGroup):
    """A communicator as torch sees it. torch fixes the names and arguments of the methods."""

    def __init__(self, communicator: Communicator, compressed: bool, owned: bool) -> None:
        super().__init__(communicator.rank, communicator.size)
        self.communicator = communicator
        self._compressed = compressed
        self._owned = owned
        self._name = self._description = ""
        has_fpga = any(kind == "fpga" for _, kind in communicator.members)
        self._piece_bytes = communicator.cluster.rx_buffer_size if has_fpga else None

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        work, calls = self._begin(tensors, opts)
        for (piece,) in self._pieces(*tensors):
            work.add(calls.bcast(work.output(piece), opts.rootRank, compressed=self._compresses(piece)))
        return work

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        work, calls = self._begin(tensors, opts)
        for tensor in tensors:
            function = self._function(work, tensor, opts)
            for (piece,) in self._pieces(tensor):
                work.add(calls.allreduce(work.output(piece), function=function, compressed=self._compresses(piece)))
        return work

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        work, calls = self._begin(tensors, opts)
        root = opts.rootRank
        function = self._function(work, tensors[0], opts, has_result=root == self.communicator.rank)
        for (piece,) in self._pieces(*tensors):
            work.add(calls.reduce(work.output(piece), root=root, function=function, compressed=self._compresses(piece)))
        return work

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        work, calls = self._begin(outputs[0], opts)
        for piece, *blocks in self._pieces(*inputs, *outputs[0]):
            work.add(calls.allgather(work.input(piece), work.outputs(blocks), compressed=self._compresses(piece)))
        return work

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        gathered = outputs[0] if outputs else []
        work, calls = self._begin(gathered, opts)
        for piece, *blocks in self._pieces(*inputs, *gathered):
            out = work.outputs(blocks) if blocks else None
            work.add(calls.gather(work.input(piece), out, root=opts.rootRank, compressed=self._compresses(piece)))
        return work

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        work, calls = self._begin(outputs, opts)
        for piece, *blocks in self._pieces(*outputs, *(inputs[0] if inputs else [])):
            data = work.input(_joined(blocks)) if blocks else None
            work.add(calls.scatter(data, work.output(piece), root=opts.rootRank, compressed=self._compresses(piece)))
        return work

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        work, calls = self._begin([output], opts)
        data = work.input(_apart(input, output))
        work.add(calls.allgather(data, work.output(output), compressed=self._compresses(input)))
        return work

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        return self.reduce_scatter_single(outputs[0], _joined(inputs[0]), opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        work, calls = self._begin([output], opts)
        function, data = self._function(work, output, opts), work.input(_apart(input, output))
        work.add(calls.reduce_scatter(data, work.output(output), function=function, compressed=self._compresses(input)))
        return work

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        work, calls = self._begin(outputs, opts)
        sent, received = ([tensor.numel() * width(tensor) for tensor in side] for side in (inputs, outputs))
        work.add(calls.alltoallv(work.input(_joined(inputs)), work.outputs(outputs), blocks=sent, out_blocks=received))
        return work

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Work:
        if self._piece_bytes is not None:
            raise InvalidError(
                "all_to_all_single cannot involve an FPGA: upstream's process group gives the firmware the whole "
                "tensor's length as that of one block, so the FPGA would overrun its buffers"
            )
        work, calls = self._begin([output], opts)
        sent, received = self._blocks(input, input_rows), self._blocks(output, output_rows)
        data = work.input(_apart(input, output))
        work.add(calls.alltoallv(data, work.output(output), blocks=sent, out_blocks=received))
        return work

    def send(self, tensors: list[Tensor], dest: int, tag: int) -> Work:
        work, calls = self._begin(tensors, None)
        for (piece,) in self._pieces(*tensors, empty=True):
            work.add(calls.send(work.input(piece), dest, tag, compressed=self._compresses(piece)))
        return work

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> Work:
        work, calls = self._begin(tensors, None)
        for (piece,) in self._pieces(*tensors, empty=True):
            work.add(calls.recv(work.output(piece), source, tag, compressed=self._compresses(piece)))
        return work

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, ANY_SOURCE, tag)

    def barrier(self, opts: Any = None) -> Work:
        work, calls = self._begin([], opts)
        work.add(calls.barrier())
        return work

    def shutdown(self) -> None:
        if self._owned:
            self.communicator.close()

    def getBackendName(self) -> str:
        return "accl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _begin(self, outputs: list[Tensor], opts: Any) -> tuple[Work, Calls[Any, Any]]:
        blocks = opts is not None and not opts.asyncOp
        return Work(outputs), self.communicator if blocks else self.communicator.start

    def _pieces(self, *tensors: Tensor, empty: bool = False) -> Iterator[Sequence[Tensor]]:
        """The slices of `tensors` that go into each call, as upstream's process group cuts them for an FPGA.

        It steps through the elements but slices the first dimension, so a matrix goes as that many *rows*,
        followed by empty slices. Upstream's driver drops an empty collective, but not an `empty` send or recv.
        """
        first = tensors[0]
        if self._piece_bytes is None or first.nbytes <= self._piece_bytes:
            yield tensors
            return
        step = self._piece_bytes // first.element_size()
        for start in range(0, first.numel() if empty else len(first), step):
            yield [tensor.detach()[start : start + step] for tensor in tensors]

    def _function(self, work: Work, tensor: Tensor, opts: Any, has_result: bool = True) -> Function:
        op = dist.ReduceOp.SUM if opts is None else opts.reduceOp.op
        function = _FUNCTIONS.get(op)
        if function is None:
            raise InvalidError(f"{op} is not supported; use SUM, AVG, MAX, MIN or PRODUCT")
        check_reducible(tensor)
        if op == dist.ReduceOp.AVG:
            work.average(tensor, self.communicator.size if has_result else 1)
        return "max" if function == "sum" and tensor.dtype == torch.bool else function

    def _compresses(self, tensor: Tensor) -> bool:
        return self._compressed and tensor.dtype == torch.float32

    def _blocks(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """Each rank's elements of `tensor`, given its `rows`. With none, the ranks have equal shares."""
        size = self.communicator.size
        rows = rows or [len(tensor) // size] * size
        if sum(rows) != len(tensor):
            raise InvalidError(f"{len(tensor)} rows cannot be split as {rows}")
        return [count * tensor.shape[1:].numel() * width(tensor) for count in rows]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _apart(input: Tensor, output: Tensor) -> Tensor:
    """torch lets the input of some collectives be a view of their output, or the reverse."""
    return input.clone() if input.untyped_storage().data_ptr() == output.untyped_storage().data_ptr() else input
