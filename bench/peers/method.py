"""coterie-bench's method, for the peers that are driven from Python. `compare` puts its settings in the environment.

A peer is started as `SCRIPT FUNCTION [INTEGER...]`, and starts its other processes in the same way.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

SIZES = [int(size) for size in os.environ["BENCH_BYTES"].split()]
BATCH_SECONDS = float(os.environ["BENCH_BATCH_SECONDS"])
BATCHES = int(os.environ["BENCH_BATCHES"])
CHAIN = 10_000

T = TypeVar("T")


def emit(workload: str, samples: list[float], unit: str, size: int | None, ranks: int = 2, **more: str) -> None:
    row = {"workload": workload, "bytes": size, "ranks": ranks, "unit": unit, "samples": samples, **more}
    print(json.dumps(row), flush=True)


def require(condition: object) -> None:
    if not condition:
        raise RuntimeError("wrong result")


def time_batch(
    lap: Callable[[], T], check: Callable[[T], object], count: int, slowest: Callable[[float], float]
) -> float:
    slowest(0.0)  # so that all ranks start together
    start = time.perf_counter()
    for _ in range(count):
        result = lap()
    elapsed = slowest(time.perf_counter() - start)
    require(check(result))
    return elapsed


def count_for(lap: Callable[[], T], check: Callable[[T], object], slowest: Callable[[float], float]) -> int:
    """Warms up, and finds how many laps fill a batch."""
    time_batch(lap, check, 1, slowest)
    count = 1
    while (elapsed := time_batch(lap, check, count, slowest)) < BATCH_SECONDS:
        count = math.ceil(count * min(1.15 * BATCH_SECONDS / elapsed, 10))
    return count


def measure(
    lap: Callable[[], T], check: Callable[[T], object], slowest: Callable[[float], float] = float
) -> list[float]:
    """Microseconds for a lap, in each batch. `slowest` gives the greatest of all ranks' values."""
    count = count_for(lap, check, slowest)
    return [time_batch(lap, check, count, slowest) / count * 1e6 for _ in range(BATCHES)]


def emit_throughput(chain: Callable[[], T], check: Callable[[T], object]) -> None:
    """A chain takes these peers seconds, so one warms up, and no more than three are timed."""
    seconds = [time_batch(chain, check, 1, float) for _ in range(1 + min(BATCHES, 3))]
    emit("op_throughput", [CHAIN / elapsed for elapsed in seconds[1:]], "ops/s", 16)


def emit_best(workload: str, variants: dict[str, list[float]], size: int) -> None:
    medians = {name: statistics.median(samples) for name, samples in variants.items()}
    note = "the best of: " + ", ".join(f"{name} {microseconds:.0f} us" for name, microseconds in medians.items())
    emit(workload, min(variants.values(), key=statistics.median), "us", size, note=note)


def spawn(function: Callable[..., None], *arguments: int) -> subprocess.Popen[str]:
    command = [sys.executable, sys.argv[0], function.__name__, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def reply(value: object) -> None:
    print("reply", json.dumps(value), flush=True)


def answer(process: subprocess.Popen[str]) -> Any:  # noqa: ANN401
    """What the process gives to `reply` next."""
    for line in process.stdout or ():
        if line.startswith("reply "):
            return json.loads(line.removeprefix("reply "))
    raise RuntimeError(f"{process.args!r} ended without a reply")


def serve() -> None:
    """Says that this worker is up. It ends with the job's process namespace."""
    reply(None)
    time.sleep(600)


def main(functions: Iterable[Callable[..., None]]) -> None:
    {function.__name__: function for function in functions}[sys.argv[1]](*map(int, sys.argv[2:]))
    sys.stdout.flush()
    os._exit(0)  # The peers' own shutdown waits for workers that never leave.
