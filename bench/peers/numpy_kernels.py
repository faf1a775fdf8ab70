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


def scattered(first: int) -> Floats:
    """Values from -4 to 4, in no order."""
    bits = np.arange(first, first + COUNT, dtype=np.uint32) * np.uint32(0x9E3779B1)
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


def kernels(_ranks: int) -> None:
    x, y = scattered(0), scattered(COUNT)
    exact = x.astype(np.float64)
    trials: dict[str, tuple[Callable[[], Any], Any, float]] = {
        "add": (partial(np.add, x, y), exact + y, 0),
        "exp": (partial(np.exp, x), np.exp(exact), 0),
        "sum": (x.sum, math.fsum(exact), 0.1),
        "softmax": (partial(softmax, x), np.exp(exact) / np.exp(exact).sum(), 0),
        "topk": (partial(top_k, x), np.sort(exact)[::-1][:TOP], 0),
    }
    for name, (lap, expected, slack) in trials.items():
        check = partial(np.allclose, b=expected, rtol=1e-4, atol=slack)
        method.emit(f"kernel_{name}", method.measure(lap, check), "us", x.nbytes, 1)


method.main([kernels])
