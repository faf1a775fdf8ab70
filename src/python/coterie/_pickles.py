"""Calls of any Python function, which travel pickled to the procedure `_native.pickle_procedure`.

Its arguments are a token, the function if it is worth caching, the pickle of the rest, its large buffers and the
call's handles. Its result is the pickle of a value or of an exception, its large buffers, and a traceback.
"""

import functools
import os
import pickle
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-not-found, import-untyped, unused-ignore]
import msgpack  # type: ignore[import-not-found, import-untyped, unused-ignore]
import numpy as np

from . import _native
from ._arrays import readable
from ._errors import Code, Error
from ._types import is_handle
from ._values import NO_SIGNATURE, OPERAND, TENSOR, Opened, reference, unpack

# From this size on, bytes travel as a tensor.
_LARGE = 32 << 10
# These never change, and the standard pickler, which is several times as quick as cloudpickle, gives the same for them.
_PLAIN = frozenset([int, float, str, bytes, bool, type(None)])
_ABSENT = object()

REFUSAL = "it runs no pickled functions: start it with `coterie worker --allow-pickle`, or `Server(allow_pickle=True)`"

_callers: "weakref.WeakValueDictionary[bytes, Caller]" = weakref.WeakValueDictionary()


class RemoteTraceback(Exception):  # noqa: N818
    """The `__cause__` of an exception that a function has raised on a worker."""


def _is_dense_array(value: Any) -> bool:  # noqa: ANN401
    return (
        type(value) is np.ndarray
        and value.dtype.kind in "biufc"
        and value.flags.c_contiguous
        and not value.dtype.metadata
    )


def _dump(value: object, plain: bool, arrays: list[_native.View]) -> list[object]:
    """A pickle, followed by a pair for each of its large buffers: the buffer, and whether it is writable."""
    fields: list[object] = [None]

    def as_tensor(memory: memoryview | bytes) -> object:
        arrays.append(readable(np.frombuffer(memory, np.uint8)))
        return reference(TENSOR, len(arrays) - 1)

    def keep_small(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes >= _LARGE:
            fields.append((as_tensor(memory), not memory.readonly))
        return memory.nbytes < _LARGE

    data = pickle.dumps(value, 5, buffer_callback=keep_small) if plain else cloudpickle.dumps(value, 5, keep_small)
    fields[0] = data if len(data) < _LARGE else as_tensor(data)
    return fields


class _Array(NamedTuple):
    """Pickles as its dense array does, but sooner: NumPy's own way looks up two functions and a class."""

    array: Any

    def __reduce__(self) -> tuple[Any, ...]:
        array = self.array
        return np.ndarray, (array.shape, array.dtype.str, pickle.PickleBuffer(array))


def _quick(value: object) -> object:
    """The value in a form that the standard pickler takes, or else `_ABSENT`."""
    return value if type(value) in _PLAIN else _Array(value) if _is_dense_array(value) else _ABSENT


def _load(fields: Sequence[Any]) -> Any:  # noqa: ANN401
    data = fields[0] if type(fields[0]) is bytes else fields[0].array(False)
    return pickle.loads(data, buffers=[part.array(writable) for part, writable in fields[1:]])


def _encode(fields: object, arrays: list[_native.View]) -> _native.View:
    return _native.view_of_value(NO_SIGNATURE + msgpack.packb(fields, buf_size=2048), arrays)


def _decode(opened: Opened) -> Any:  # noqa: ANN401
    return unpack(opened, lambda _, part: part) if opened[2] or opened[3] else msgpack.unpackb(opened[1])


def _is_importable(thing: Any) -> bool:  # noqa: ANN401
    """Whether it is pickled as its name."""
    module = getattr(thing, "__module__", None)
    if module == "__main__" or cloudpickle.list_registry_pickle_by_value():
        return False
    return getattr(sys.modules.get(module or ""), getattr(thing, "__qualname__", ""), None) is thing


def _global_names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_global_names(each) for each in code.co_consts if type(each) is types.CodeType))


def _bindings(function: Any, found: list[tuple[Any, str, object]], seen: set[object]) -> bool:  # noqa: ANN401
    """Lists the globals that its pickle holds. False if that may change while they stay bound to the same objects."""
    if type(function) in (types.FunctionType, types.BuiltinFunctionType, type) and _is_importable(function):
        return True
    if type(function) is not types.FunctionType or function.__closure__ or function.__dict__ or function.__kwdefaults__:
        return False
    if not _PLAIN.issuperset(map(type, function.__defaults__ or ())):
        return False
    seen.add(function)
    for name in _global_names(function.__code__):
        value = function.__globals__.get(name, _ABSENT)
        found.append((function.__globals__, name, value))
        if value is _ABSENT or type(value) in _PLAIN or type(value) is types.ModuleType:
            continue
        if not (type(value) is types.FunctionType and value in seen) and not _bindings(value, found, seen):
            return False
    return True


class Caller:
    """Encodes the calls of one pool or context."""

    def __init__(self) -> None:
        self._token = os.urandom(16)
        self._pickles: dict[object, tuple[bytes, list[tuple[Any, str, object]]]] = {}
        _callers[self._token] = self

    def _pickle_of(self, function: object) -> bytes | None:
        """Nothing for a function that must be pickled anew for each call, because what it holds may change."""
        if type(function) not in (types.FunctionType, types.BuiltinFunctionType):
            return None
        if known := self._pickles.get(function):
            for scope, name, value in known[1]:
                if scope.get(name, _ABSENT) is not value:
                    break
            else:
                return known[0]
        found: list[tuple[Any, str, object]] = []
        if not _bindings(function, found, set()):
            return None
        if len(self._pickles) >= 256:
            self._pickles.clear()
        data: bytes = cloudpickle.dumps(function)
        self._pickles[function] = data, found
        return data

    def encode(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], handles: list[_native.Handle]
    ) -> _native.View:
        cached = self._pickle_of(function)
        arrays: list[_native.View] = []
        # One array at most, since the same one twice must arrive as one.
        quick = tuple(map(_quick, args))
        if cached and not kwargs and object not in (kinds := list(map(type, quick))) and kinds.count(_Array) < 2:
            return _encode((self._token, cached, _dump((None, quick, kwargs), True, arrays), ()), arrays)

        places = []
        for place, argument in [*enumerate(args), *kwargs.items()]:
            if is_handle(argument):
                places.append((place, reference(OPERAND, len(handles))))
                handles.append(argument._core)
        if places:
            args = tuple(None if is_handle(argument) else argument for argument in args)
            kwargs = {name: argument for name, argument in kwargs.items() if not is_handle(argument)}
        rest = _dump((None if cached else function, args, kwargs), False, arrays)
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
            args = list(args)
            for place, part in places:
                (kwargs if type(place) is str else args)[place] = part.array(False)
        value = (_cached_function(token, cached) if cached else function)(*args, **kwargs)
        quick = _quick(value)
        return _encode((_dump(value if quick is _ABSENT else quick, quick is not _ABSENT, arrays), None), arrays)
    except BaseException as raised:
        text = "".join(traceback.format_exception(raised)).encode(errors="replace").decode()
        arrays.clear()
        try:
            return _encode((_dump(raised, False, arrays), text), arrays)
        except Exception:
            return _encode(([b""], text), [])
