"""Gloo over TCP, through torch.distributed."""

# mypy: disable-error-code="import-not-found"
from collections.abc import Callable

import method
import torch
import torch.distributed as dist


def slowest(seconds: float) -> float:
    value = torch.tensor([seconds], dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value.item())


def time_echo(size: int) -> list[float]:
    rank = dist.get_rank()
    data = torch.arange(1, size // 4 + 1, dtype=torch.int32)
    received = torch.zeros_like(data)

    def lap() -> None:
        if rank == 0:
            dist.send(data, 1)
        dist.recv(received, 1 - rank)
        if rank == 1:
            dist.send(received, 0)

    def check(_: None) -> object:
        right = torch.equal(received, data)
        received.zero_()
        return right

    return method.measure(lap, check, slowest)


def time_sum(size: int) -> list[float]:
    """Repeated sums in place would overflow, so the laps sum zeros, and one more sum checks real values."""
    data = (torch.arange(size // 4) % 251 + 1).float()
    tensor, expected = torch.zeros_like(data), data * sum(range(dist.get_world_size() + 1))

    def check(_: object) -> object:
        torch.mul(data, dist.get_rank() + 1, out=tensor)
        dist.all_reduce(tensor)
        right = torch.equal(tensor, expected)
        tensor.zero_()
        return right

    return method.measure(lambda: dist.all_reduce(tensor), check, slowest)


def take_part(function: Callable[[int, int], None], time: Callable[[int], list[float]], ranks: int, rank: int) -> None:
    others = [method.spawn(function, ranks, other) for other in range(1, ranks) if rank == 0]
    dist.init_process_group("gloo", rank=rank, world_size=ranks)
    for size in method.SIZES:
        samples = time(size)
        if rank == 0:
            method.emit(function.__name__, samples, "us", size, ranks)
    dist.barrier()
    method.require(all(other.wait() == 0 for other in others))


def pingpong(ranks: int, rank: int = 0) -> None:
    take_part(pingpong, time_echo, ranks, rank)


def allreduce(ranks: int, rank: int = 0) -> None:
    take_part(allreduce, time_sum, ranks, rank)


method.main([pingpong, allreduce])
