"""NumPy, on the same values as coterie-bench's `kernels`. Like Coterie, it allocates each result."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import method
import numpy as np
from numpy.typing import NDArray

COUNT = 1 << 20
TOP = 10

Floats = NDArray[np.float32]


def scattered(first: int, count: int = COUNT) -> Floats:
    """Values from -4 to 4, in no order."""
    bits = np.arange(first, first + count, dtype=np.uint32) * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> np.uint32(15))) * np.uint32(0x85EBCA6B)
    return ((bits >> np.uint32(8)) / 2**21 - 4).astype(np.float32)


def softmax(x: Floats) -> Floats:
    result: Floats = x - x.max()
    np.exp(result, out=result)
    result /= result.sum()
    return result


def top_k(x: Floats) -> Floats:
    where = np.argpartition(x, -TOP)[-TOP:]
    return x[where[np.argsort(-x[where])]]


def layer_norm(x: Floats) -> Floats:
    result: Floats = x - x.mean(axis=-1, keepdims=True)
    result /= np.sqrt(np.square(result).mean(axis=-1, keepdims=True) + 1e-5)
    return result


def matvec() -> None:
    row, matrix = np.ones((1, 2048), np.float32), np.trunc(scattered(0, 2048 * 4096)).reshape(2048, 4096)
    check = partial(np.allclose, b=matrix.sum(axis=0))
    method.emit("kernel_matvec_f32", method.measure(partial(np.matmul, row, matrix), check), "us", matrix.nbytes, 1)


def push() -> None:
    table, ones = np.zeros((250_000, 64), np.float32), np.ones((256, 64), np.float32)
    pushed = 0

    def lap() -> None:
        nonlocal pushed
        np.add.at(table, np.arange(pushed + 1, pushed + 257) * 7919 % len(table), ones)
        pushed += 256

    samples = method.measure(lap, lambda _: table.sum(dtype=np.float64) == pushed * 64)
    method.emit("kernel_push", samples, "us", ones.nbytes, 1)


def kernels(_ranks: int) -> None:
    x, y = scattered(0), scattered(COUNT)
    exact = x.astype(np.float64)
    trials: dict[str, tuple[Callable[[], Any], Any, float]] = {
        "add": (partial(np.add, x, y), exact + y, 0),
        "exp": (partial(np.exp, x), np.exp(exact), 0),
        "sum": (x.sum, math.fsum(exact), 0.1),
        "softmax": (partial(softmax, x), np.exp(exact) / np.exp(exact).sum(), 0),
        "topk": (partial(top_k, x), np.sort(exact)[::-1][:TOP], 0),
        "sin": (partial(np.sin, x), np.sin(exact), 1e-6),
        "sort": (partial(np.sort, x, kind="stable"), np.sort(exact), 0),
        "layer_norm": (partial(layer_norm, x.reshape(-1, 1024)), layer_norm(exact.reshape(-1, 1024)), 1e-5),  # type: ignore[arg-type, unused-ignore]
    }
    for name, (lap, expected, slack) in trials.items():
        check = partial(np.allclose, b=expected, rtol=1e-4, atol=slack)
        method.emit(f"kernel_{name}", method.measure(lap, check), "us", x.nbytes, 1)
    matvec()
    push()


method.main([kernels])
