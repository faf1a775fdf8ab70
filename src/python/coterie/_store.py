import builtins
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from . import _native
from ._errors import Code, Error
from ._types import value_type
from ._values import decode, pack
from ._waits import blocking, in_background

KeyLifetime: TypeAlias = Literal["store", "task"]


def _bytes(given: str | bytes) -> bytes:
    return given.encode(errors="surrogateescape") if isinstance(given, str) else bytes(memoryview(given))


def _with_task(lifetime: str) -> bool:
    if lifetime not in ("store", "task"):
        raise Error(Code.invalid_argument, f"a key's lifetime is 'store' or 'task', not {lifetime!r}")
    return lifetime == "task"


class Store:
    """Keys with values, and named barriers, which all tasks of a context or of a cluster of peers share.

    A context's client holds it, or the peers' leader, and it is lost with that task. Values are bytes, and text is
    stored as UTF-8. A key that is written with `lifetime="task"` goes when the task that wrote it does.
    """

    def __init__(self, core: _native.Store, owner: object) -> None:
        """For the package: a context, a session or a kernel's `Call` gives you one."""
        self._core = core
        self._owner = owner

    @blocking
    def set(
        self, key: str, value: str | bytes, *, lifetime: KeyLifetime = "store", timeout: float | None = None
    ) -> "_native.Operation[None]":
        """Raises `resource_exhausted` past the limit `store_bytes`, as every write does."""
        return self._core.set(_bytes(key), _bytes(value), _with_task(lifetime))

    @blocking
    def get(self, key: str, *, timeout: float | None = None) -> "_native.Operation[bytes]":
        """Waits until the key is there, and gives its value."""
        return self._core.get(_bytes(key))

    @blocking
    def try_get(self, key: str, *, timeout: float | None = None) -> "_native.Operation[bytes | None]":
        """The value, if the key is there."""
        return self._core.try_get(_bytes(key))

    @blocking
    def add(
        self, key: str, amount: int = 1, *, lifetime: KeyLifetime = "store", timeout: float | None = None
    ) -> "_native.Operation[int]":
        """Adds to a counter, which begins at zero, and gives the sum. Its value is that number in decimal."""
        return self._core.add(_bytes(key), amount, _with_task(lifetime))

    @blocking
    def compare_set(
        self,
        key: str,
        expected: str | bytes | None,
        value: str | bytes,
        *,
        lifetime: KeyLifetime = "store",
        timeout: float | None = None,
    ) -> "_native.Operation[bool]":
        """Sets the key only if it has the value `expected` or, for `None`, is not there. Says whether it did."""
        wanted = None if expected is None else _bytes(expected)
        return self._core.compare_set(_bytes(key), wanted, _bytes(value), _with_task(lifetime))

    @blocking
    def erase(self, key: str, *, timeout: float | None = None) -> "_native.Operation[bool]":
        """Says whether the key was there."""
        return self._core.erase(_bytes(key))

    @blocking
    def list(self, folder: str = "", *, timeout: float | None = None) -> "_native.Operation[builtins.list[str]]":
        """The whole keys that begin with `folder` and a slash, sorted. All keys for an empty one."""
        return self._core.list(_bytes(folder)).then(lambda keys: [key.decode(errors="surrogateescape") for key in keys])

    @blocking
    def set_value(
        self,
        key: str,
        value: object,
        of: object = Any,
        *,
        lifetime: KeyLifetime = "store",
        timeout: float | None = None,
    ) -> "_native.Operation[None]":
        """`set` for a value of the type `of` that holds no array."""
        kind = value_type(of)
        arrays: builtins.list[_native.View] = []
        packed = pack(kind.write(value), kind.signature, arrays, None)
        if arrays:
            raise Error(Code.invalid_argument, "the store takes no arrays: use a variable, a channel or a mailbox")
        return self._core.set(_bytes(key), packed, _with_task(lifetime))

    @blocking
    def get_value(self, key: str, of: object = Any, *, timeout: float | None = None) -> "_native.Operation[Any]":
        """`get` for what `set_value` has stored."""
        kind = value_type(of)
        return self._core.get(_bytes(key)).then(lambda packed: decode(_native.open_value(packed), kind))

    @blocking
    def barrier(
        self, name: str, tasks: str | Sequence[str] = (), *, timeout: float | None = None
    ) -> "_native.Operation[None]":
        """Waits for the tasks that match, or else for all workers or peers. A timeout names who is missing."""
        return self._core.barrier(_bytes(name), [tasks] if isinstance(tasks, str) else tasks)

    set_async = in_background(set)
    get_async = in_background(get)
    try_get_async = in_background(try_get)
    add_async = in_background(add)
    compare_set_async = in_background(compare_set)
    erase_async = in_background(erase)
    list_async = in_background(list)
    set_value_async = in_background(set_value)
    get_value_async = in_background(get_value)
    barrier_async = in_background(barrier)
