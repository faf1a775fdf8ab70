"""Calls of Python functions on two worker processes: by Coterie's pool, by Ray and by `ProcessPoolExecutor`."""

# mypy: disable-error-code="import-not-found"
import concurrent.futures
import multiprocessing
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import method
import numpy as np

WORKERS = 2
# It submits so many calls of the function, and then gives all their results.
Run = Callable[[int, Any, tuple[Any, ...]], list[Any]]


def nothing() -> None:
    pass


def echo(array: object) -> object:
    return array


def report(run: Run, wrap: Callable[[Any], Any] = lambda function: function) -> None:
    for size in (0, 1 << 10, 10 << 20):
        array = np.full(size, 7, np.uint8) if size else None
        call = (wrap(echo), (array,)) if size else (wrap(nothing), ())
        count = 16 if size > 1 << 20 else 2000

        def check(results: list[Any], expected: Any = array) -> bool:  # noqa: ANN401
            return bool(np.array_equal(results[-1], expected))

        method.emit("call_roundtrip", method.measure(partial(run, 1, *call), check), "us", size, 3)
        times = method.measure(partial(run, count, *call), check)
        method.emit("call_rate", [count / microseconds * 1e6 for microseconds in times], "ops/s", size, 3)


def report_executor(pool: concurrent.futures.Executor) -> None:
    report(
        lambda count, function, args: [each.result() for each in [pool.submit(function, *args) for _ in range(count)]]
    )


def calls(_ranks: int) -> None:
    system = os.environ["BENCH_SYSTEM"]
    if system == "ray":
        import ray

        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init(num_cpus=WORKERS, include_dashboard=False, object_store_memory=2 << 30, _node_ip_address="127.0.0.1")
        report(lambda count, function, args: ray.get([function.remote(*args) for _ in range(count)]), ray.remote)
    elif system == "process-pool":
        report_executor(concurrent.futures.ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")))
    else:
        import coterie

        with coterie.LocalWorkers(WORKERS, allow_pickle=True) as workers, coterie.connect(workers.cluster()) as ctx:
            report_executor(ctx.pool())


method.main([calls])
