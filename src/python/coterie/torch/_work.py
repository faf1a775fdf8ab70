import functools
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._errors import Code, Error
from ._tensors import Afterwards


class BackendError(Error, dist.DistBackendError):
    """A `coterie.Error` of a process group. `rank` is the global rank to blame, if there is one."""

    rank: int | None = None


def to_backend_error(error: Error, ranks: dict[str, int]) -> BackendError:
    """Puts ranks in the place of tasks' names. `ranks` has the global rank of each task."""

    def by_rank(text: str) -> str:
        return re.sub(r"/job:\w+/replica:0/task:\d+", lambda m: f"rank {ranks[m[0]]}" if m[0] in ranks else m[0], text)

    message = by_rank(error.message)
    if error.code == Code.deadline_exceeded:
        message = f"the timeout ran out: {message}"
    renamed = BackendError(error.code, message, by_rank(error.task), error.op)
    renamed.rank = ranks.get(error.task)
    return renamed


class Work(dist.Work):
    """The operations of one call. `wait` runs the loop on the caller's thread, and only a future needs another."""

    def __init__(
        self,
        operations: Sequence["_native.Operation[Any]"],
        outputs: list[torch.Tensor],
        afterwards: Afterwards,
        translate: Callable[[Error], BackendError],
        listed_in: "set[Work]",
    ) -> None:
        """It stays in `listed_in` until it has ended."""
        super().__init__()
        self._operations = operations
        self._outputs = outputs
        self._afterwards = afterwards
        self._translate = translate
        self._listed_in = listed_in
        self._lock = threading.RLock()
        self._watched = self._ended = False
        self._error: Exception | None = None
        self._future: torch.futures.Future[Any] | None = None
        self._trigger: torch.futures.Future[None] | None = None
        listed_in.add(self)
        _latest.work = weakref.ref(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As with Gloo, the collective goes on after this `timeout`, and may be waited for again."""
        for operation in self._operations:
            if not operation.join(timeout.total_seconds() if timeout else None):
                raise BackendError(Code.deadline_exceeded, f"the timeout of this wait ran out after {timeout}")
        self._finish()
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if not self._ended and all(operation.done() for operation in self._operations):
            self._finish()
        return self._ended

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "torch.futures.Future[Any]":
        with self._lock:
            if self._future is None:
                self._trigger = torch.futures.Future()
                # PyTorch's C++ sees an error only in a future whose callback has raised it.
                self._future = self._trigger.then(lambda _: self.result())
                if self._ended:
                    self._finish()
                else:
                    self.finish_in_background()
            return self._future

    def finish_in_background(self) -> None:
        if not self._watched:
            self._watched = True
            self._finish_after(list(self._operations))

    def _finish_after(self, operations: list["_native.Operation[Any]"]) -> None:
        if operations:
            operations.pop().notify(lambda: self._finish_after(operations))
        else:
            self._finish()

    def _finish(self) -> None:
        """The future's callbacks run under the lock too, so that no `wait` returns before they have."""
        with self._lock:
            try:
                for operation in self._operations:
                    operation.result()
                for step in self._afterwards:
                    step()
            except Error as error:
                self._error = self._translate(error)
            except Exception as error:
                self._error = error
            self._operations, self._afterwards, self._ended = (), [], True
            self._listed_in.discard(self)
            trigger, self._trigger = self._trigger, None
            if trigger is not None:
                trigger.set_result(None)


class Transfer(Work):
    """A send or a receive. Its timeout counts from `wait`, since it may be posted early, and cancels it."""

    seconds: float
    sender: int | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        for operation in self._operations:
            operation.finish(timeout.total_seconds() if timeout else self.seconds)
        return super().wait()

    def source_rank(self) -> int:
        if self.sender is None:
            raise RuntimeError("only a receive that has ended has a source rank")
        return self.sender

    _source_rank = source_rank


class _Latest(threading.local):
    work: weakref.ref[Work] | None = None


_latest = _Latest()


def hand_back_works(methods: Sequence[str]) -> None:
    """Has those methods of `ProcessGroup` return our own `Work`, if they have made one.

    PyTorch 2.14 wraps what a Python back end returns in an object that passes on only `wait` and `get_future`. Through
    that, `is_completed` is never true, and a `recv` from any source fails.
    """

    def handing_back(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: object, **kwargs: object) -> object:
            _latest.work = None
            wrapped = method(*args, **kwargs)
            own = _latest.work and _latest.work()
            return wrapped if own is None or wrapped is None else own

        return call

    for name in methods:
        setattr(dist.ProcessGroup, name, handing_back(getattr(dist.ProcessGroup, name)))
