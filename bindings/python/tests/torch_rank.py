"""One rank under torchrun. It does the same work on our backend and on Gloo, and compares."""

import accl_peer.torch
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp


def collectives(group, async_op):
    """The tensors that each collective leaves."""
    rank, size = dist.get_rank(), dist.get_world_size()
    generator, results = torch.Generator().manual_seed(rank), []

    def new(*shape, dtype=torch.float32):
        results.append(torch.randint(0, 4, shape, generator=generator).to(dtype))
        return results[-1]

    def each(*shape, **options):
        return [new(*shape, **options) for _ in range(size)]

    def call(function, *args, **options):
        work = function(*args, **options, group=group, async_op=async_op)
        assert not async_op or work.wait()

    for op in [ReduceOp.SUM, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.PRODUCT]:
        for dtype in [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8]:
            call(dist.all_reduce, new(3, 5, dtype=dtype), op)
    call(dist.all_reduce, new(dtype=torch.bfloat16))
    call(dist.all_reduce, new(9, dtype=torch.bool))
    call(dist.all_reduce, new(300_000))
    call(dist.broadcast, new(4), 1)
    call(dist.reduce, new(5), 1)
    if rank != 1:
        # Gloo leaves partial sums there.
        results.pop()
    call(dist.all_gather, each(2, 3), new(2, 3))
    call(dist.all_gather_single, new(size * 2), new(2))
    call(dist.gather, new(3), each(3) if rank == 1 else None, 1)
    call(dist.scatter, new(3), each(3) if rank == 1 else None, 1)
    call(dist.reduce_scatter_single, new(2), new(size * 2).clone())
    call(dist.reduce_scatter, new(2), [tensor.clone() for tensor in each(2)])
    call(dist.all_to_all_single, new(size, 2), new(size, 2))
    rows = list(range(size))
    call(dist.all_to_all_single, new(size * rank, 2), new(sum(rows), 2), [rank] * size, rows)
    call(dist.barrier)
    sending = dist.isend(new(100_000), (rank + 1) % size, group, tag=3)
    assert dist.recv(new(100_000), group=group, tag=3) == (rank - 1) % size
    sending.wait()
    return results


def train(group):
    torch.manual_seed(dist.get_rank())
    layers = [torch.nn.Linear(20, 300), torch.nn.BatchNorm1d(300), torch.nn.Tanh(), torch.nn.Linear(300, 2)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
    for _ in range(10):
        data = torch.randn(16, 20)
        model.zero_grad()
        torch.nn.functional.mse_loss(model(data), data[:, :2]).backward()
        with torch.no_grad():
            for weights in model.parameters():
                weights -= 0.02 * weights.grad
    return list(model.parameters())


def what_gloo_cannot_check():
    rank, size = dist.get_rank(), dist.get_world_size()
    matrix = torch.full((3, 4), float(rank))
    dist.all_reduce(matrix[:, 1], ReduceOp.AVG, async_op=True).get_future().wait()
    assert matrix.tolist() == [[rank, (size - 1) / 2, rank, rank]] * 3
    outputs = [torch.empty(1) for _ in range(size)]
    dist.all_to_all(outputs, [torch.tensor([10.0 * rank + other]) for other in range(size)])
    assert [tensor.item() for tensor in outputs] == [10 * other + rank for other in range(size)]
    shorts = torch.tensor([300 + rank, -rank], dtype=torch.int16)
    dist.broadcast(shorts, 1)
    assert shorts.tolist() == [301, -1]
    objects = [None] * size
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["x" * other for other in range(size)]
    pair, value = dist.new_group([0, 2], pg_options=accl_peer.torch.Options(compressed=True)), torch.tensor([2049.0])
    if rank != 1:
        dist.all_reduce(value, group=pair)
        assert value.item() == 4096


dist.init_process_group("accl")
gloo = dist.new_group(backend="gloo")
for async_op in [False, True]:
    torch.testing.assert_close(collectives(None, async_op), collectives(gloo, async_op), rtol=0, atol=0)
ours, theirs = train(None), train(gloo)
torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
what_gloo_cannot_check()
print(f"agrees with Gloo within {max((one - other).abs().max().item() for one, other in zip(ours, theirs)):.1e}")
dist.destroy_process_group()

dist.init_process_group("accl")
dist.barrier()
dist.destroy_process_group()
