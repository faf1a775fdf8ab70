"""Coterie and Gloo as two process groups of the same processes, which take turns through torch.distributed."""

# mypy: disable-error-code="import-not-found"
import copy
import json
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import method
import torch
import torch.distributed as dist

Lap = Callable[[], object]


def slowest(seconds: float) -> float:
    value = torch.tensor([seconds], dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value.item())


def compare(operation: str, size: int | None, make: Callable[[Any], tuple[Lap, Callable[[Any], object]]]) -> None:
    """`make(group)` gives a lap and its check. A lap that takes Gloo milliseconds still gets several in each batch."""
    sides = [make(group) for group in GROUPS]
    counts = [max(method.count_for(lap, check, slowest), 4) for lap, check in sides]
    pairs = [
        [method.time_batch(*side, count, slowest) / count * 1e6 for side, count in zip(sides, counts, strict=True)]
        for _ in range(method.BATCHES)
    ]
    ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    speed = statistics.median(gloo / coterie for coterie, gloo in pairs)
    row = {"workload": "beside_gloo" if size else "ddp", "operation": operation, "mode": "blocking", "bytes": size}
    row_times = {"ranks": dist.get_world_size(), "unit": "us", "value": ours, "peer_value": theirs, "speed": speed}
    if dist.get_rank() == 0:
        print(json.dumps(row | row_times), flush=True)


def collective(operation: str, size: int, group: Any) -> tuple[Lap, Callable[[Any], object]]:  # noqa: ANN401
    """`size` is that of the whole: the output of an all-gather, the input of a reduce-scatter."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    share = torch.zeros(max(size // 4 // ranks, 1))
    whole = torch.zeros(len(share) * ranks)
    total = torch.tensor(ranks * (ranks + 1) / 2)
    call, given, result, expected = {
        "allreduce": (partial(dist.all_reduce, whole), whole, whole, total),
        "broadcast": (partial(dist.broadcast, whole, 0), whole, whole, torch.tensor(1.0)),
        "allgather": (partial(dist.all_gather_single, whole, share), share, whole, torch.arange(1.0, ranks + 1)),
        "reducescatter": (partial(dist.reduce_scatter_single, share, whole), whole, share, total),
    }[operation]

    def lap() -> None:
        given.fill_(rank + 1)  # as a program would have written its values afresh
        call(group=group)

    def check(_: object) -> object:
        right = (result.view(expected.numel(), -1) == expected.view(-1, 1)).all()
        result.zero_()
        return right

    return lap, check


def ddp(width: int, group: Any) -> tuple[Lap, Callable[[Any], object]]:  # noqa: ANN401
    torch.manual_seed(0)
    layers = [torch.nn.Linear(784, width), torch.nn.ReLU(), torch.nn.Linear(width, width), torch.nn.Linear(width, 10)]
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(torch.nn.Sequential(*layers)), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(32, 784) + dist.get_rank()

    def lap() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    def check(_: object) -> object:
        """The ranks' batches differ, so their weights agree only if the gradients were averaged."""
        own = float(sum(parameter.detach().sum() for parameter in model.parameters()))
        return slowest(own) == -slowest(-own)

    return lap, check


GROUPS: list[Any] = []


def beside_gloo(ranks: int, rank: int = 0) -> None:
    others = [method.spawn(beside_gloo, ranks, other) for other in range(1, ranks) if rank == 0]
    dist.init_process_group("coterie", rank=rank, world_size=ranks)
    GROUPS.extend([dist.group.WORLD, dist.new_group(backend="gloo")])
    for operation in ("allreduce", "broadcast", "allgather", "reducescatter"):
        for size in method.SIZES:
            compare(operation, size, partial(collective, operation, size))
    for width in (128, 2048):
        compare(f"width {width}", None, partial(ddp, width))
    dist.barrier()
    dist.destroy_process_group()
    method.require(all(other.wait() == 0 for other in others))


method.main([beside_gloo])
