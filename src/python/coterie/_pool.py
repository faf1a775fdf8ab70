import concurrent.futures
import copy
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

from . import _native, _pickles, _process
from ._calls import CallFuture
from ._waits import blocking, in_background, seconds

P = ParamSpec("P")
T = TypeVar("T")


# The unfinished calls of all pools. As `Executor` promises, the process waits for them before it exits.
_unfinished: dict[CallFuture[Any], object] = {}
_process.before_exit.append(lambda: _await_all(list(_unfinished)))
os.register_at_fork(after_in_child=_unfinished.clear)


def _await_all(futures: list[CallFuture[Any]]) -> None:
    for future in futures:
        future._await_callbacks()


class PoolStats(NamedTuple):
    """A pool's counts since it was made. `retried` counts the runs after a lost worker."""

    submitted: int
    unfinished: int
    retried: int
    workers: int


class Pool(concurrent.futures.Executor):
    """Runs calls on whichever of its workers is free, and follows the cluster as workers come and go.

    A call runs at least once, and may run more than once: if its worker is lost it runs again elsewhere, up to
    `retries` times. One that raises does not. One that keeps killing workers runs apart, and then fails.
    """

    def __init__(self, core: _native.Pool, owner: object) -> None:
        """For the package: `Context.pool` gives you one."""
        self._core = core
        self._owner = owner
        self._caller = _pickles.Caller()
        self._timeout: float | None = None
        # It is shared with the pools from `with_timeout`.
        self._shut_down = threading.Event()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> CallFuture[T]:
        """Queues a call of a `Procedure`, or of any function if the workers allow pickles.

        An argument that is a `Handle` arrives as its array, and the worker that holds it is preferred.
        """
        if self._shut_down.is_set():
            raise RuntimeError("cannot schedule new futures after shutdown")
        call = (fn, args, kwargs)
        return CallFuture(self._core, self._caller, call, self._timeout, self._owner, _unfinished)

    def with_timeout(self, timeout: float | None) -> Self:
        """This pool, but each call fails with `deadline_exceeded`, and is asked to stop, that long after `submit`."""
        view = copy.copy(self)
        view._timeout = seconds(timeout)
        return view

    @blocking
    def throttle(self, unfinished: int, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Waits until at most `unfinished` calls have not ended. The queue itself has no bound."""
        return self._core.throttle(unfinished)

    throttle_async = in_background(throttle)

    def stats(self) -> PoolStats:
        """It does not wait."""
        submitted, succeeded, failed, retried, workers = self._core.stats()
        return PoolStats(submitted, submitted - succeeded - failed, retried, workers)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more calls. `cancel_futures` cancels all that have not ended, even those that are running."""
        self._shut_down.set()
        futures = [future for future, pool in _unfinished.copy().items() if pool is self._core]
        if cancel_futures:
            for future in futures:
                future.cancel()
        if wait:
            _await_all(futures)
