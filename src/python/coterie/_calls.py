"""The caller's side of a call, on a device or in a pool."""

import concurrent.futures
import contextlib
import reprlib
import threading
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

    _called_back: threading.Event | None = None
    _calling_thread = 0

    def __init__(
        self,
        place: _native.Pool | _native.Device,
        caller: _pickles.Caller,
        call: tuple[Callable[..., T], tuple[Any, ...], dict[str, Any]],
        timeout: float | None,
        owner: object,
        listed_in: "dict[CallFuture[Any], object] | None" = None,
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
        self._listed_in = {} if listed_in is None else listed_in
        self._core: _native.StartedCall
        limit = 0 if timeout is None else max(timeout, 1e-9)
        _native.start_call(place, name, signature, arguments, handles, limit, self)
        self._listed_in[self] = place
        if not self._unsettled and self.done():
            self._listed_in.pop(self, None)

    def _outcome(
        self, function: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, BaseException | None]:
        try:
            opened = self._core.take()
            return (
                (decode(opened, function._result), None)
                if isinstance(function, Procedure)
                else _pickles.read_result(opened)
            )
        except Error as error:
            # Its traceback would keep this future alive, and so the call's arguments.
            pickled = error.op == _native.pickle_procedure
            return None, _named(error, function, args, kwargs) if pickled else error.with_traceback(None)
        except Exception as error:
            return None, error

    def _settle(self) -> None:
        taken = None
        try:
            try:
                taken = self._unsettled.pop()
            except IndexError:
                return
            value, raised = self._outcome(*taken[0])
            if raised is None:
                self.set_result(value)
            else:
                self.set_exception(raised)
        except BaseException:  # such as Ctrl-C, which must lose nothing
            if taken and not self.done():
                self._unsettled.append(taken)
                _native.call_soon(self._settle)
            raise

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Unless the future is done already, `fn` runs on a thread of the package, and may wait for other futures."""
        with self._condition:
            if not self.done():
                self._called_back = self._called_back or threading.Event()
                return super().add_done_callback(fn)
        return super().add_done_callback(fn)

    def _invoke_callbacks(self) -> None:
        """The base class calls this once. One thread settles most futures, and no callback may hold that up."""
        if self._called_back:
            _native.call_soon(self._call_back)
        else:
            self._listed_in.pop(self, None)

    def _call_back(self) -> None:
        self._calling_thread = threading.get_ident()
        try:
            super()._invoke_callbacks()  # type: ignore[misc]
        finally:
            self._listed_in.pop(self, None)
            if self._called_back:
                self._called_back.set()

    def _await_callbacks(self) -> None:
        with contextlib.suppress(concurrent.futures.CancelledError):
            self.exception()
        if self._called_back and self._calling_thread != threading.get_ident():
            self._called_back.wait()

    def cancel(self) -> bool:
        """False if the call had ended first."""
        if self._unsettled and self._core.has_ended():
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
