"""One rank of one contestant: contestant.py NAME OPS SIZES BUDGET_MS FOLDER.

It times as `accl bench` does: a barrier, then the call alone; the slowest rank's time; the median.
Rank 0 writes FOLDER/times.csv.
"""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass
class Library:
    rank: int
    size: int
    barrier: Callable[[], object]
    maximum: Callable[[Any], object]
    """Replaces an array with the maximum over all ranks."""
    calls: dict[str, Callable[..., object]]
    """Each takes an input and an output, or one buffer if it is in `IN_PLACE` or the library is torch's."""
    close: Callable[[], object]


IN_PLACE = {"bcast"}


def accl_peer_library() -> Library:
    import accl_peer

    world = accl_peer.init()
    calls = {name: getattr(world, name) for name in ("allreduce", "bcast", "allgather", "alltoall")}
    return Library(
        world.rank, world.size, world.barrier, lambda data: world.allreduce(data, function="max"), calls, world.close
    )


def mpi4py_library() -> Library:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    calls = {name: getattr(world, name.title()) for name in ("allreduce", "bcast", "allgather", "alltoall")}
    return Library(
        world.rank,
        world.size,
        world.Barrier,
        lambda data: world.Allreduce(MPI.IN_PLACE, data, MPI.MAX),
        calls,
        MPI.Finalize,
    )


def torch_library(backend: str, folder: Path) -> Library:
    import accl_peer.torch
    import torch
    import torch.distributed as dist

    rank, size = int(os.environ["ACCL_RANK"]), len(accl_peer.Cluster.from_env().ranks)
    dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=size)
    return Library(
        rank,
        size,
        dist.barrier,
        lambda data: dist.all_reduce(torch.from_numpy(data), dist.ReduceOp.MAX),
        {"allreduce": dist.all_reduce},
        dist.destroy_process_group,
    )


def zeros(count: int) -> Any:
    """float32 elements that start on a page, and have been written."""
    room = np.full(4 * count + 4096, 0, np.uint8)
    return room[-room.ctypes.data % 4096 :][: 4 * count].view(np.float32)


def slowest(library: Library, call: Callable[..., object], buffers: tuple[Any, ...], iterations: int) -> Any:
    """The nanoseconds of each iteration."""
    times, barrier, now = [], library.barrier, time.perf_counter_ns
    for _ in range(iterations):
        barrier()
        start = now()
        call(*buffers)
        times.append(now() - start)
    result = np.array(times)
    library.maximum(result)
    return result


def main(name: str, ops: str, sizes: str, budget_ms: str, folder: str) -> None:
    is_torch = name.startswith("torch-")
    if is_torch:
        library = torch_library(name.removeprefix("torch-"), Path(folder))
    else:
        library = mpi4py_library() if name == "mpi4py" else accl_peer_library()
    # Only this thread is pinned, so those that a library has started may use any core.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[library.rank % len(cores)]])
    rows = ["op,bytes,median_us"]
    for op in filter(library.calls.__contains__, ops.split(",")):
        for size in map(int, sizes.split(",")):
            blocks = library.size if op in ("allgather", "alltoall") else 1
            block = max(size // 4 // blocks, 1)
            buffers: tuple[Any, ...] = (zeros(block * blocks),)
            if is_torch:
                buffers = (sys.modules["torch"].from_numpy(buffers[0]),)
            elif op not in IN_PLACE:
                buffers = (zeros(block if op == "allgather" else block * blocks), *buffers)
            warm = np.median(slowest(library, library.calls[op], buffers, 50))
            iterations = int(np.clip(int(budget_ms) * 1e6 / warm, 7, 5000))
            rows.append(f"{op},{size},{np.median(slowest(library, library.calls[op], buffers, iterations)) / 1000}")
    if library.rank == 0:
        Path(folder, "times.csv").write_text("\n".join(rows))
    library.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
