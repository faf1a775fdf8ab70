"""Turns an annotation into its signature, as C++ has it, and into checked conversions to and from MessagePack."""

import dataclasses
import enum
import functools
import numbers
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ._errors import Code, Error

Convert = Callable[[Any], Any]


class ValueType(NamedTuple):
    # Empty if any part of the type is unknown.
    signature: str
    write: Convert
    read: Convert


def _same(value: object) -> object:
    return value


ANY = ValueType("", _same, _same)


def _refuse(value: object, wanted: str) -> NoReturn:
    raise Error(Code.invalid_argument, f"the value has {reprlib.repr(value)} where {wanted} is needed")


def _plain(signature: str, accepted: type | tuple[type, ...], make: Convert = _same) -> ValueType:
    def convert(value: object) -> object:
        return make(value) if isinstance(value, accepted) else _refuse(value, signature)

    return ValueType(signature, convert, convert)


def _integer(dtype: "type[np.integer[Any]]") -> ValueType:
    limits = np.iinfo(dtype)
    least, most = int(limits.min), int(limits.max)

    def convert(value: object) -> int:
        if isinstance(value, int | np.integer) and least <= int(value) <= most:
            return int(value)
        _refuse(value, f"an integer from {least} to {most}")

    return ValueType(f"{limits.kind}{limits.bits}", convert, convert)


def is_handle(value: object) -> bool:
    """By its class, since other objects may answer for any attribute."""
    return hasattr(type(value), "_is_handle")


def _tensor(value: object) -> object:
    return value if is_handle(value) or hasattr(type(value), "__dlpack__") else _refuse(value, "an array")


def _joined(name: str, parts: Iterable[ValueType]) -> str:
    signatures = [part.signature for part in parts]
    return f"{name}[{', '.join(signatures)}]" if all(signatures) else ""


def _items(value: object) -> Iterable[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        _refuse(value, "a list")
    return value


def _list(item: ValueType, make: Convert) -> ValueType:
    return ValueType(
        _joined("list", [item]),
        lambda value: list(map(item.write, _items(value))),
        lambda value: make(map(item.read, _items(value))),
    )


def _map(key: ValueType, mapped: ValueType) -> ValueType:
    def convert(keys: Convert, values: Convert) -> Convert:
        return lambda value: (
            {keys(k): values(v) for k, v in value.items()} if isinstance(value, Mapping) else _refuse(value, "a map")
        )

    return ValueType(_joined("map", [key, mapped]), convert(key.write, mapped.write), convert(key.read, mapped.read))


def tuple_of(fields: Sequence[ValueType], make: Convert = tuple, take_apart: Convert = _items) -> ValueType:
    def counted(value: Iterable[Any]) -> Iterable[tuple[ValueType, Any]]:
        items = tuple(value)
        if len(items) != len(fields):
            _refuse(items, f"a list of {len(fields)}")
        return zip(fields, items, strict=True)

    return ValueType(
        _joined("tuple", fields),
        lambda value: tuple(field.write(item) for field, item in counted(take_apart(value))),
        lambda value: make(field.read(item) for field, item in counted(_items(value))),
    )


def _struct(struct: Any, outer: tuple[object, ...]) -> ValueType:  # noqa: ANN401
    if struct in outer:
        return ValueType("...", lambda v: value_type(struct).write(v), lambda v: value_type(struct).read(v))
    names = [field.name for field in dataclasses.fields(struct)] if dataclasses.is_dataclass(struct) else struct._fields
    hints = typing.get_type_hints(struct, localns={struct.__name__: struct})  # type: ignore[union-attr, unused-ignore]
    later = (
        [field.name for field in dataclasses.fields(struct) if not field.init]
        if dataclasses.is_dataclass(struct)
        else []
    )

    def make(items: Iterable[Any]) -> object:
        fields = dict(zip(names, items, strict=True))
        made = struct(**{name: value for name, value in fields.items() if name not in later})
        for name in later:
            object.__setattr__(made, name, fields[name])
        return made

    return tuple_of(
        [_type_of(hints.get(name, Any), (*outer, struct)) for name in names],
        make,
        lambda value: [getattr(value, name) for name in names] if dataclasses.is_dataclass(value) else _items(value),
    )


def _optional(inner: ValueType) -> ValueType:
    return ValueType(
        _joined("optional", [inner]),
        lambda value: None if value is None else inner.write(value),
        lambda value: None if value is None else inner.read(value),
    )


def _variant(annotations: Sequence[Any], choices: Sequence[ValueType]) -> ValueType:
    classes = [typing.get_origin(annotation) or annotation for annotation in annotations]

    def write(value: object) -> object:
        # The choice of the value's own class comes first, since an int would also do for a float.
        for index in sorted(range(len(choices)), key=lambda index: classes[index] is not type(value)):
            try:
                return index, choices[index].write(value)
            except Error:
                continue
        _refuse(value, " or ".join(choice.signature for choice in choices))

    def read(value: object) -> object:
        index, held = tuple_of([ANY, ANY]).read(value)
        return (
            choices[index].read(held)
            if type(index) is int and 0 <= index < len(choices)
            else _refuse(value, "a variant")
        )

    return ValueType(_joined("variant", choices), write, read)


def _enum(members: type[enum.Enum]) -> ValueType:
    number = _integer(np.int32)

    def read(value: object) -> object:
        try:
            return members(number.read(value))
        except ValueError:
            _refuse(value, members.__name__)

    return ValueType(number.signature, lambda value: number.write(getattr(value, "value", value)), read)


_SIMPLE: dict[object, ValueType] = {
    Any: ANY,
    object: ANY,
    None: _plain("none", type(None)),
    type(None): _plain("none", type(None)),
    bool: _plain("bool", (bool, np.bool_), bool),
    int: _integer(np.int64),
    float: _plain("f64", numbers.Real, float),
    np.float64: _plain("f64", numbers.Real, float),
    np.float32: _plain("f32", numbers.Real, float),
    str: _plain("str", str),
    bytes: _plain("bytes", (bytes, bytearray, memoryview)),
    np.ndarray: ValueType("tensor", _tensor, _tensor),
    **{each: _integer(each) for each in (np.int8, np.int16, np.int32, np.int64)},
    **{each: _integer(each) for each in (np.uint8, np.uint16, np.uint32, np.uint64)},
}


def _type_of(annotation: Any, outer: tuple[object, ...]) -> ValueType:  # noqa: ANN401
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if hasattr(origin, "__value__"):  # an alias made by `type`
        return _type_of(origin.__value__, outer)
    if origin in _SIMPLE:
        return _SIMPLE[origin]
    parts = [_type_of(argument, outer) for argument in arguments if argument is not ...]
    if origin in (typing.Union, types.UnionType):
        is_optional = len(arguments) == 2 and type(None) in arguments
        return _optional(parts[arguments[0] is type(None)]) if is_optional else _variant(arguments, parts)
    if origin is tuple and hasattr(annotation, "__args__") and ... not in arguments:
        return tuple_of(parts)
    if origin in (list, set, frozenset, tuple, Sequence):
        return _list(parts[0] if parts else ANY, list if origin is Sequence else origin)
    if origin in (dict, Mapping):
        return _map(*(parts or [ANY, ANY]))
    if isinstance(origin, type) and issubclass(origin, enum.Enum):
        return _enum(origin)
    if dataclasses.is_dataclass(origin) or hasattr(origin, "_fields"):
        return _struct(origin, outer)
    raise TypeError(
        f"{getattr(annotation, '__name__', annotation)} is no value: that is a number, an enum, a str, bytes or an "
        "array; a list, set, dict, tuple or union of values; or a dataclass or named tuple of values"
    )


@functools.lru_cache(maxsize=1024)
def _of_class(annotation: type) -> ValueType:
    return _type_of(annotation, ())


def value_type(annotation: object) -> ValueType:
    """Raises `TypeError` for a type that cannot travel. Only classes are cached, since `A | B` equals `B | A`."""
    return _of_class(annotation) if isinstance(annotation, type) else _type_of(annotation, ())
