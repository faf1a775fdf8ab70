"""Coterie's Python package. As in torch_rpc.py, the worker runs a Python function for each add."""

# mypy: disable-error-code="import-not-found"
import time
from typing import Any

import method
import numpy as np

import coterie

A = np.array([[1, 2], [3, 4]], np.float32)


def worker() -> None:
    ops = coterie.Registry()
    ops.add("AddInPython", lambda a, b: a + b)
    with coterie.Server(ops=ops) as server:
        method.reply(server.address)
        time.sleep(600)


def connect() -> Any:  # noqa: ANN401
    return coterie.connect({"worker": [method.answer(method.spawn(worker))]}).device("/job:worker")


def op_roundtrip(_ranks: int) -> None:
    device = connect()
    a, b = device.put(A), device.put(2 * A)
    samples = method.measure(lambda: device.run("AddInPython", a, b).fetch(), lambda got: (got == 3 * A).all())
    method.emit("op_roundtrip", samples, "us", 16)


def op_throughput(_ranks: int) -> None:
    def chain() -> Any:  # noqa: ANN401
        total = a
        for _ in range(method.CHAIN):
            total = device.run("AddInPython", total, a)
        return total.fetch()

    device = connect()
    a = device.put(A)
    method.emit_throughput(chain, lambda got: (got == (method.CHAIN + 1) * A).all())


method.main([worker, op_roundtrip, op_throughput])
