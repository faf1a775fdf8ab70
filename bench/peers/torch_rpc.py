"""torch.distributed.rpc, over TensorPipe's default transports."""

# mypy: disable-error-code="import-not-found"
from functools import partial

import method
import torch
from torch.distributed import rpc

A = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
B = 2 * A


def worker() -> None:
    rpc.init_rpc("worker", rank=1, world_size=2)
    method.serve()


def connect() -> None:
    process = method.spawn(worker)
    rpc.init_rpc("client", rank=0, world_size=2)
    method.answer(process)


def add_references(a: rpc.RRef, b: rpc.RRef) -> torch.Tensor:
    return a.local_value() + b.local_value()


def add_globals() -> torch.Tensor:
    return A + B


def echo(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def place(tensor: torch.Tensor) -> rpc.RRef:
    reference = rpc.remote("worker", echo, (tensor,))
    reference.to_here()
    return reference


def op_roundtrip(_ranks: int) -> None:
    connect()
    laps = {
        "RRef operands": partial(rpc.rpc_sync, "worker", add_references, (place(A), place(B))),
        "worker globals": partial(rpc.rpc_sync, "worker", add_globals),
    }
    method.emit_best("op_roundtrip", {name: method.measure(lap, (3 * A).equal) for name, lap in laps.items()}, 16)


def op_throughput(_ranks: int) -> None:
    def chain() -> torch.Tensor:
        total = a
        for _ in range(method.CHAIN):
            total = rpc.remote("worker", add_references, (total, a))
        return total.to_here()

    connect()
    a = place(A)
    method.emit_throughput(chain, ((method.CHAIN + 1) * A).equal)


def pingpong(_ranks: int) -> None:
    connect()
    for size in method.SIZES:
        data = torch.arange(1, size // 4 + 1, dtype=torch.int32)
        # A built-in op spares the worker from running Python.
        lap = partial(rpc.rpc_sync, "worker", torch.detach, (data,))
        method.emit("pingpong", method.measure(lap, data.equal), "us", size)


method.main([worker, op_roundtrip, op_throughput, pingpong])
