"""Makes a wait's blocking form and its asyncio form from one function that gives an `Operation`."""

import concurrent.futures
import functools
import inspect
import threading
from collections.abc import Callable, Generator
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

from . import _native
from ._errors import Code, Error

P = ParamSpec("P")
T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """A wait that is under way. It is a `concurrent.futures.Future`, and asyncio can await it.

    Dropping it neither waits nor cancels.
    """

    def __init__(self, operation: "_native.Operation[T]", timeout: float | None = None) -> None:
        """For the package: a call whose name ends in `_async` gives you one."""
        super().__init__()
        self._operation = operation
        self._cancelling = False
        self._settled = False
        self._settling = threading.RLock()
        operation.start(timeout)
        operation.notify(self._settle)

    def cancel(self) -> bool:
        """Ends the wait, after which the call's arrays are not touched. False if it had a result or an error first."""
        self._cancelling = True
        self._operation.cancel()
        if self._operation.done():
            self._settle()
        return self.cancelled()

    def result(self, timeout: float | None = None) -> T:
        """Waits, and gives the value or raises the error. This `timeout` raises `TimeoutError`, and cancels nothing."""
        if not self.done():
            self._operation.done()  # which raises in a forked child, where nothing would end the wait
        return super().result(timeout)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # which takes longer to import than this package does

        try:
            return (yield from asyncio.wrap_future(self).__await__())
        except asyncio.CancelledError:
            self.cancel()
            task = asyncio.current_task()
            if task is None or not self.done() or self.cancelled() or self.exception():
                raise

        # A value has crossed the cancellation. It is returned, and the task's next wait is cancelled instead.
        def cancel_again() -> None:
            if task.cancelling():
                task.uncancel()
                task.cancel()

        task.get_loop().call_soon(cancel_again)
        return self.result()

    def _settle(self) -> None:
        with self._settling:
            if self._settled:
                return
            self._settled = True
            try:
                value = self._operation.result()
            except Exception as error:
                if self._cancelling and isinstance(error, Error) and error.code == Code.cancelled:
                    super().cancel()
                    self.set_running_or_notify_cancel()
                else:
                    self.set_exception(error)
            else:
                self.set_result(value)


def seconds(timeout: float | timedelta | None) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else None if timeout is None else float(timeout)


def _timeout_in(kwargs: dict[str, Any]) -> float | None:
    """It is checked before the call begins, since a collective that has begun has taken its turn."""
    if "timeout" in kwargs:
        kwargs["timeout"] = seconds(kwargs["timeout"])
    return kwargs.get("timeout")


def blocking(begin: Callable[P, "_native.Operation[T]"]) -> Callable[P, T]:
    """`begin` declares the keyword `timeout`, which is applied here."""

    @functools.wraps(begin)
    def wait(*args: P.args, **kwargs: P.kwargs) -> T:
        timeout = _timeout_in(kwargs) if kwargs else None
        return begin(*args, **kwargs).wait(timeout)

    wait.__signature__ = inspect.signature(begin).replace(return_annotation=inspect.Signature.empty)  # type: ignore[attr-defined]
    return wait


def in_background(wait: Callable[P, T]) -> Callable[P, Future[T]]:
    """The twin of a function that `blocking` has made."""
    begin = wait.__wrapped__  # type: ignore[attr-defined]

    @functools.wraps(wait)
    def start(*args: P.args, **kwargs: P.kwargs) -> Future[T]:
        timeout = _timeout_in(kwargs) if kwargs else None
        return Future(begin(*args, **kwargs), timeout)

    start.__name__ += "_async"
    start.__qualname__ += "_async"
    start.__doc__ = f"Begins `{wait.__name__}`, and gives a `Future` of its result."
    return start
