"""The threads that run callbacks and kernels for the library, whose own never take the GIL; and the process's exit."""

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from . import _native
from ._errors import Error


def _run(job: tuple[Any, ...]) -> None:
    try:
        job[0](*job[1:])
    except BaseException:
        sys.excepthook(*sys.exc_info())


def _run_lane(lanes: _native.Lanes, lane: int) -> None:
    while job := lanes.take(lane):
        _run(job)


_native.run_lanes_by(_run_lane)


class _Pool:
    """It keeps one thread free while it may, so that a job can wait for a later one."""

    MOST_THREADS = 64

    def __init__(self, queue: _native.JobQueue, name: str) -> None:
        self.queue = queue
        self.threads: list[threading.Thread] = []
        self._name = name
        self._grow()

    def _grow(self) -> None:
        thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        thread.start()
        self.threads.append(thread)

    def _serve(self) -> None:
        while job := self.queue.take():
            if not self.queue.attended() and len(self.threads) < self.MOST_THREADS:
                with contextlib.suppress(RuntimeError):  # the system, or an interpreter that is exiting, allows no more
                    self._grow()
            _run(job)
            del job


_pools: dict[str, _Pool] = {}
_open: set["weakref.finalize[Any, Any]"] = set()
# Waits that the exit makes before it closes anything.
before_exit: list[Callable[[], object]] = []
_closing: set["_native.Operation[None]"] = set()


def serve_callbacks() -> None:
    if "callbacks" not in _pools:
        _pools["callbacks"] = _Pool(_native.callbacks(), "coterie-callback")
        atexit.register(id, _AfterExitHandlers())


def serve_kernels() -> None:
    if "kernels" not in _pools:
        _pools["kernels"] = _Pool(_native.kernels(), "coterie-kernel")


def close_when_dropped(owner: object, close: Callable[[], "_native.Operation[None]"]) -> None:
    """Begins `close` once `owner` is collected, or else at exit, which waits for it: a last send is not lost."""

    def begin() -> None:
        if finalizer not in _open:  # in a forked child
            return
        _open.remove(finalizer)
        operation = close()
        _closing.add(operation)
        operation.start(None)
        operation.notify(lambda: _closing.discard(operation))

    finalizer = weakref.finalize(owner, begin)
    finalizer.atexit = False  # type: ignore[misc]
    _open.add(finalizer)


def _finish() -> None:
    try:
        for wait in list(before_exit):
            wait()
        for finalizer in list(_open):
            if attached := finalizer.detach():  # to call it would do nothing, now that the exit handlers have run
                attached[1]()
        for operation in list(_closing):
            with contextlib.suppress(Error):
                operation.wait(None)
    finally:
        for pool in _pools.values():
            pool.queue.close()
    until = time.monotonic() + 1  # a kernel may run for ever
    for thread in [thread for pool in _pools.values() for thread in pool.threads]:
        thread.join(until - time.monotonic())


class _AfterExitHandlers:
    """`atexit` drops its arguments once all handlers have run, so those that are older than this package can use it."""

    def __del__(self) -> None:
        _finish()


def _forget_parent() -> None:
    _pools.clear()
    _open.clear()
    _closing.clear()


os.register_at_fork(after_in_child=_forget_parent)
