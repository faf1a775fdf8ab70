"""The caller's side of a call, on a device or in a pool."""

import concurrent.futures
import reprlib
import time
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from . import _native, _pickles
from ._errors import Code, Error
from ._procedures import Procedure
from ._values import decode, encode

T = TypeVar("T")


class CallFuture(concurrent.futures.Future[T]):
    """A call that is under way. It is a `concurrent.futures.Future`, and asyncio can await it.

    It never counts as `running`, so it can be cancelled until it has ended, which asks its kernel to stop.
    """

    def __init__(
        self,
        place: _native.Pool | _native.Device,
        caller: _pickles.Caller,
        call: tuple[Callable[..., T], tuple[Any, ...], dict[str, Any]],
        timeout: float | None,
        owner: object,
    ) -> None:
        """For the package: `Pool.submit` and `Device.call_async` give you one."""
        super().__init__()
        function, args, kwargs = call
        handles: list[_native.Handle] = []
        if isinstance(function, Procedure):
            name, signature = function.name, function.signature
            arguments = encode(function._in_order(args, kwargs), function._arguments, handles)
        elif callable(function):
            name, signature = _native.pickle_procedure, ""
            arguments = caller.encode(function, args, kwargs, handles)
        else:
            raise TypeError(f"{function!r} is neither a Procedure nor a function")
        # Whoever takes this from the list settles the future. It keeps the context open meanwhile.
        self._unsettled: list[Any] = [(call, caller, owner)]
        self._core: _native.StartedCall
        limit = 0 if timeout is None else max(timeout, 1e-9)
        _native.start_call(place, name, signature, arguments, handles, limit, self)

    def _settle(self) -> None:
        try:
            (function, args, kwargs), *_ = self._unsettled.pop()
        except IndexError:
            return
        raised: BaseException | None = None
        try:
            opened = self._core.take()
            if isinstance(function, Procedure):
                value = decode(opened, function._result)
            else:
                value, raised = _pickles.read_result(opened)
        except Error as error:
            raised = _named(error, function, args, kwargs) if error.op == _native.pickle_procedure else error
        except BaseException as error:
            self.set_exception(error)
            if not isinstance(error, Exception):
                raise
            return
        if raised is None:
            self.set_result(value)
        else:
            self.set_exception(raised)

    def cancel(self) -> bool:
        """False if the call had ended first."""
        if self._core.has_ended():
            self._settle()
        try:
            self._unsettled.pop()
        except IndexError:
            return self.cancelled()
        self._core.cancel()
        super().cancel()
        self.set_running_or_notify_cancel()
        return True

    def _wait(self, timeout: float | None) -> float | None:
        """Runs the loop on this thread, which saves two thread hops. Gives what is left of `timeout`."""
        if not self._unsettled:
            return timeout
        began = time.monotonic()
        try:
            if not self._core.has_ended():
                self._core.wait().finish(timeout)
        finally:
            if self._core.has_ended():
                self._settle()
        return None if timeout is None else timeout - (time.monotonic() - began)

    def result(self, timeout: float | None = None) -> T:
        """Waits, and gives the value or raises the error. This `timeout` raises `TimeoutError`, and cancels nothing."""
        return super().result(self._wait(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Like `result`, but gives the error or `None`."""
        return super().exception(self._wait(timeout))

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # which takes longer to import than this package does

        return asyncio.wrap_future(self).__await__()


def _named(error: Error, function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Error:
    """The library sees only bytes, and so cannot name a pickled function or show its arguments."""
    name = getattr(function, "__qualname__", None) or reprlib.repr(function)
    if error.code == Code.not_found and "no such procedure" in error.message:
        return Error(Code.permission_denied, _pickles.REFUSAL, error.task, name)
    message = error.message
    if message.startswith(f"{_native.pickle_procedure}("):
        shown = [*map(reprlib.repr, args), *(f"{key}={reprlib.repr(value)}" for key, value in kwargs.items())]
        message = f"{name}({', '.join(shown)}) {message.partition(') ')[2]}"
    return Error(error.code, message, error.task, name)
