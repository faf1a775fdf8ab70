"""Calls of any Python function, which travel pickled to the procedure `_native.pickle_procedure`.

Its arguments are a token, the function if it is worth caching, the pickle of the rest, that pickle's large buffers and the
call's handles. Its result is the pickle of a value or of an exception, that pickle's buffers, and a traceback.
"""

import functools
import os
import pickle
import traceback
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle  # type: ignore[import-not-found, import-untyped, unused-ignore]
import msgpack  # type: ignore[import-not-found, import-untyped, unused-ignore]
import numpy as np

from . import _native
from ._arrays import readable
from ._errors import Code, Error
from ._values import NO_SIGNATURE, OPERAND, TENSOR, Opened, reference, unpack

# From this size on, bytes travel as a tensor.
_LARGE = 32 << 10
# The standard pickler is several times as quick as cloudpickle, and gives the same for these.
_PLAIN = frozenset([int, float, str, bytes, bool, type(None)])

REFUSAL = "it runs no pickled functions: start it with `coterie worker --allow-pickle`, or `Server(allow_pickle=True)`"

_callers: "weakref.WeakValueDictionary[bytes, Caller]" = weakref.WeakValueDictionary()


class RemoteTraceback(Exception):  # noqa: N818
    """The `__cause__` of an exception that a function has raised on a worker."""


def _dump(value: object, plain: bool, arrays: list[_native.View]) -> list[object]:
    """A pickle, followed by a pair for each of its buffers: the buffer, and whether it is writable."""
    fields: list[object] = [None]

    def as_tensor(array: Any) -> object:  # noqa: ANN401
        arrays.append(readable(array))
        return reference(TENSOR, len(arrays) - 1)

    def keep_small(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes >= _LARGE:
            fields.append((as_tensor(np.frombuffer(memory, np.uint8)), not memory.readonly))
        return memory.nbytes < _LARGE

    data = pickle.dumps(value, 5) if plain else cloudpickle.dumps(value, 5, keep_small)
    fields[0] = data if len(data) < _LARGE else as_tensor(np.frombuffer(data, np.uint8))
    return fields


def _load(fields: Sequence[Any]) -> Any:  # noqa: ANN401
    data = fields[0] if type(fields[0]) is bytes else fields[0].array(False)
    return pickle.loads(data, buffers=[part.array(writable) for part, writable in fields[1:]])


def _encode(fields: object, arrays: list[_native.View]) -> _native.View:
    return _native.view_of_value(NO_SIGNATURE + msgpack.packb(fields), arrays)


def _decode(opened: Opened) -> Any:  # noqa: ANN401
    return unpack(opened, lambda _, part: part, lists=True) if opened[2] or opened[3] else msgpack.unpackb(opened[1], strict_map_key=False)


class Caller:
    """Encodes the calls of one pool or context.

    A function without a closure is pickled once, and so has the globals that it had at its first call.
    """

    def __init__(self) -> None:
        self._token = os.urandom(16)
        self._functions: weakref.WeakKeyDictionary[object, bytes] = weakref.WeakKeyDictionary()
        _callers[self._token] = self

    def encode(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], handles: list[_native.Handle]
    ) -> _native.View:
        cached = None
        if type(function) is types.BuiltinFunctionType and isinstance(function.__self__, types.ModuleType):
            cached = pickle.dumps(function)
        elif type(function) is types.FunctionType and not function.__closure__:
            cached = self._functions.get(function) or self._functions.setdefault(function, cloudpickle.dumps(function))

        places: dict[int | str, object] = {}
        plain = not kwargs and _PLAIN.issuperset(map(type, args))
        if not plain:
            for place, argument in [*enumerate(args), *kwargs.items()]:
                if isinstance(getattr(argument, "_core", None), _native.Handle):
                    places[place] = reference(OPERAND, len(handles))  # type: ignore[index]
                    handles.append(argument._core)
        if places:
            args = tuple(None if place in places else argument for place, argument in enumerate(args))
            kwargs = {place: argument for place, argument in kwargs.items() if place not in places}

        arrays: list[_native.View] = []
        rest = _dump((None if cached else function, args, kwargs), plain and cached is not None, arrays)
        return _encode((self._token, cached, rest, places), arrays)


def read_result(opened: Opened) -> tuple[object, BaseException | None]:
    """The function's value, or what it raised."""
    fields, raised_at = _decode(opened)
    if raised_at is None:
        return _load(fields), None
    try:
        raised: BaseException = _load(fields)
    except Exception:  # such as one whose constructor takes other arguments than it keeps
        raised = Error(Code.unknown, raised_at.strip().splitlines()[-1])
    raised.__cause__ = RemoteTraceback("\n" + raised_at)
    return None, raised


@functools.lru_cache(maxsize=256)
def _cached_function(_token: bytes, data: bytes) -> Any:  # noqa: ANN401
    return pickle.loads(data)


def serve(opened: Opened, from_anyone: bool) -> _native.View:
    """Runs one call. Without `from_anyone` it must be of this process, which alone knows the tokens of its callers."""
    token, cached, rest, places = _decode(opened)
    if not from_anyone and token not in _callers:
        raise Error(Code.permission_denied, REFUSAL)
    arrays: list[_native.View] = []
    try:
        function, args, kwargs = _load(rest)
        if places:
            args = [places.pop(place).array(False) if place in places else each for place, each in enumerate(args)]
            kwargs |= {name: part.array(False) for name, part in places.items()}
        value = (_cached_function(token, cached) if cached else function)(*args, **kwargs)
        return _encode((_dump(value, type(value) in _PLAIN, arrays), None), arrays)
    except BaseException as raised:
        text = "".join(traceback.format_exception(raised)).encode(errors="replace").decode()
        arrays.clear()
        try:
            return _encode((_dump(raised, False, arrays), text), arrays)
        except Exception:
            return _encode(([b""], text), [])
