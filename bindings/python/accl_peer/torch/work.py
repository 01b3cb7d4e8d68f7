"""One torch collective, which may be several calls, and its tensors as their buffers."""

import os
import signal
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Lock

import torch
import torch.distributed as dist
from torch import Tensor

from .. import InvalidError, Request, Status, TimedOutError, Untyped
from ..calls import DType

_DTYPES: dict[torch.dtype, DType] = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.uint32: "u32",
    torch.int64: "i64",
    torch.uint64: "u64",
}

# Its threads complete futures. They start when first needed, and leave signals to the program's threads.
_completer: ThreadPoolExecutor


def _create_completer() -> None:
    global _completer
    _completer = ThreadPoolExecutor(
        thread_name_prefix="accl-future",
        initializer=signal.pthread_sigmask,
        initargs=(signal.SIG_BLOCK, signal.valid_signals()),
    )


_create_completer()
# A forked child has none of the threads, but the executor would count on them.
os.register_at_fork(after_in_child=_create_completer)


class Work(dist.Work):
    """The calls that have been made, and what is left to do once they are over."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs
        self._requests: list[Request] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._averages: list[tuple[Tensor, int]] = []
        self._status: Status | None = None
        self._future: torch.futures.Future[list[Tensor]] | None = None
        self._finishing = Lock()

    def add(self, request: Request | None) -> None:
        """Take what a call returned."""
        if request is not None:
            self._requests.append(request)

    def input(self, tensor: Tensor) -> object:
        """A buffer with the elements of `tensor`."""
        return _buffer(tensor.contiguous())

    def output(self, tensor: Tensor) -> object:
        """A buffer with the elements of `tensor`, whose contents end up there."""
        if tensor.is_contiguous():
            return _buffer(tensor)
        dense = tensor.contiguous()
        self._copies.append((tensor, dense))
        return _buffer(dense)

    def outputs(self, tensors: Sequence[Tensor]) -> object:
        """A buffer whose blocks end up in `tensors`."""
        counts = [tensor.numel() for tensor in tensors]
        flat = tensors[0].new_empty(sum(counts))
        self._copies += ((tensor, block.view(tensor.shape)) for tensor, block in zip(tensors, flat.split(counts)))
        return _buffer(flat)

    def average(self, tensor: Tensor, ranks: int) -> None:
        """Divide `tensor` by `ranks` at the end."""
        if not tensor.is_floating_point():
            raise InvalidError(f"{tensor.dtype} cannot be averaged")
        self._averages.append((tensor, ranks))

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not all(request.test(timeout.total_seconds()) for request in self._requests):
            raise TimedOutError(f"the call is not over after {timeout}")
        for request in self._requests:
            self._status = request.wait()
        if self._copies or self._averages:
            with self._finishing:
                for tensor, source in self._copies:
                    tensor.detach().copy_(source)
                for tensor, ranks in self._averages:
                    tensor.detach().div_(ranks)
                self._copies, self._averages = [], []
        return True

    def is_completed(self) -> bool:
        return self._is_over() and self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        if self._future is None:
            # Only an exception in a callback fails a future in a way that DistributedDataParallel reports.
            trigger: torch.futures.Future[None] = torch.futures.Future()
            self._future = trigger.then(lambda _: self.result())
            if self._is_over():
                trigger.set_result(None)
            else:
                _completer.submit(trigger.set_result, None)
        return self._future

    def _source_rank(self) -> int:
        assert self._status is not None, "only a receive that has been waited for has a source"
        return self._status.source

    def _is_over(self) -> bool:
        return all(request.test() for request in self._requests)


def width(tensor: Tensor) -> int:
    """How many elements of its buffer one element of `tensor` is."""
    return 1 if tensor.dtype in _DTYPES else tensor.element_size()


def check_reducible(tensor: Tensor) -> None:
    """Raise unless the library has arithmetic for `tensor`. That of u8 serves for booleans."""
    if tensor.dtype not in _DTYPES and tensor.dtype != torch.bool:
        raise InvalidError(f"{tensor.dtype} cannot be reduced")


def _buffer(tensor: Tensor) -> object:
    """The memory of a contiguous tensor. Types that the library lacks travel as bytes."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    dtype = _DTYPES.get(tensor.dtype)
    if dtype is None or dtype == "bf16":
        return Untyped(dtype or "u8", tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy())
    return tensor.numpy()
