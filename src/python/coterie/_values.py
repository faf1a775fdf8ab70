"""Values as C++ has them: MessagePack, with tensors beside it. docs/protocol.md gives the format."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import msgpack  # type: ignore[import-not-found, import-untyped, unused-ignore]
import numpy as np

from . import _native
from ._arrays import readable
from ._errors import Code, Error
from ._types import ValueType, is_handle, value_type

# A value's signature, its MessagePack, the tensors inside it, and those of a call's handles.
Opened: TypeAlias = tuple[bytes, bytes, list[_native.Part], list[_native.Part]]

TENSOR, OPERAND, NUMBERS = 1, 2, 3
NO_SIGNATURE = b"\xa0"


def reference(kind: int, index: int) -> object:
    return msgpack.ExtType(kind, index.to_bytes(4, "little"))


def pack(value: object, signature: str, arrays: list[_native.View], handles: list[_native.Handle] | None) -> bytes:
    """Adds what the value refers to to the two lists. Without `handles`, it may hold none."""

    def replace(item: Any) -> object:  # noqa: ANN401
        if isinstance(item, np.generic) and item.dtype.kind in "biuf":
            return item.item()
        if handles is not None and is_handle(item):
            handles.append(item._core)
            return reference(OPERAND, len(handles) - 1)
        if isinstance(item, np.ndarray) or hasattr(type(item), "__dlpack__"):
            arrays.append(readable(item))
            return reference(TENSOR, len(arrays) - 1)
        if isinstance(item, int):
            raise OverflowError("an integer has more than 64 bits")
        return value_type(type(item)).write(item)

    try:
        packed: bytes = msgpack.packb(value, default=replace, unicode_errors="surrogateescape")
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise Error(Code.invalid_argument, f"the value cannot be encoded: {error}") from error
    return (msgpack.packb(signature) if signature else NO_SIGNATURE) + packed  # type: ignore[no-any-return, unused-ignore]


def _as_key(key: object) -> object:
    return tuple(map(_as_key, key)) if type(key) is list else key


def _to_dict(pairs: Iterable[tuple[object, object]]) -> dict[object, object]:
    return {_as_key(key): value for key, value in pairs}


def unpack(opened: Opened, convert: Callable[[int, _native.Part], object]) -> Any:  # noqa: ANN401
    """`convert` is given each reference's kind and tensor."""
    _, packed, parts, operands = opened

    def resolve(kind: int, data: bytes) -> object:
        tensors, index = operands if kind == OPERAND else parts, int.from_bytes(data, "little")
        if kind not in (TENSOR, OPERAND, NUMBERS) or index >= len(tensors):
            raise ValueError("it refers to a tensor that did not come with it")
        return convert(kind, tensors[index])

    try:
        return msgpack.unpackb(
            packed, ext_hook=resolve, object_pairs_hook=_to_dict, strict_map_key=False, unicode_errors="surrogateescape"
        )
    except (TypeError, ValueError) as error:
        raise Error(Code.invalid_argument, f"the value cannot be decoded: {error}") from error


def encode(value: object, kind: ValueType, handles: list[_native.Handle] | None = None) -> _native.View:
    """A call's arguments, which come with `handles`, need no signature."""
    arrays: list[_native.View] = []
    signature = kind.signature if handles is None else ""
    return _native.view_of_value(pack(kind.write(value), signature, arrays, handles), arrays)


def decode(opened: Opened, kind: ValueType, *, writable: bool = True) -> Any:  # noqa: ANN401
    found = opened[0].decode(errors="replace")
    if found and kind.signature and found != kind.signature:
        raise Error(Code.invalid_argument, f"the value is a {found}, and not a {kind.signature}")

    lists: set[int] = set()

    def convert(reference: int, part: _native.Part) -> object:
        if reference != NUMBERS:
            return part.array(writable)
        numbers = part.array(False)
        if numbers.ndim != 1 or id(part) in lists:  # either would let a few bytes take any amount of memory
            raise ValueError("a list of numbers has several axes, or is used twice")
        lists.add(id(part))
        return numbers.tolist()

    return kind.read(unpack(opened, convert))
