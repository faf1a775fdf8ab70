from typing import Any, NamedTuple

from . import _native
from ._arrays import Array, ArrayLike, readable, writing
from ._errors import Error
from ._types import value_type
from ._values import decode, encode
from ._waits import blocking, in_background


class Message(NamedTuple):
    """An array, with the device or the task that sent it."""

    sender: str
    array: Array


class Rendezvous:
    """Named channels to every other task. Each is first-in first-out, and send and receive may come in either order."""

    def __init__(self, core: _native.Rendezvous, owner: object) -> None:
        """For the package: a context, a step, a session or a kernel's `Call` gives you one."""
        self._core = core
        self._owner = owner

    @blocking
    def send(self, to: str, name: str, array: ArrayLike, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Ends once the value is accepted, which is at once unless its channel is full."""
        return self._core.send(to, name, readable(array))

    def try_send(self, to: str, name: str, array: ArrayLike) -> bool:
        """`send` that never waits: false, with nothing sent, if the channel is full."""
        return self._core.try_send(to, name, readable(array))

    @blocking
    def send_from(
        self, to: str, name: str, array: ArrayLike, *, timeout: float | None = None
    ) -> "_native.Operation[None]":
        """Sends the elements as one axis, without a copy, and ends once they have left `array`."""
        return self._core.send_from(to, name, readable(array))

    @blocking
    def recv(self, sender: str, name: str, *, timeout: float | None = None) -> "_native.Operation[Array]":
        """The next value. A receive that times out loses none."""
        return self._core.recv(sender, name)

    @blocking
    def recv_any(self, name: str, *, timeout: float | None = None) -> "_native.Operation[Message]":
        """The next value of that name from anyone, taking the senders in turn."""
        return self._core.recv_any(name).then(Message._make)

    @blocking
    def recv_into(
        self, sender: str, name: str, out: ArrayLike, *, timeout: float | None = None
    ) -> "_native.Operation[int]":
        """Receives the next value's elements, and gives their number. One that does not fit stays in the channel."""
        return writing(out, lambda view: self._core.recv_into(sender, name, view))

    @blocking
    def send_value(
        self, to: str, name: str, value: object, of: object = Any, *, timeout: float | None = None
    ) -> "_native.Operation[None]":
        """`send` for numbers, strings, containers, dataclasses and arrays, nested freely, which C++ reads too.

        With a type such as `dict[str, float]` for `of`, the value is checked, and so is the type of its receive.
        """
        return self._core.send(to, name, encode(value, value_type(of)))

    @blocking
    def recv_value(
        self, sender: str, name: str, of: object = Any, *, timeout: float | None = None
    ) -> "_native.Operation[Any]":
        """`recv` for such a value. One that was sent as another type stays in the channel."""
        kind = value_type(of)
        return self._core.recv_value(sender, name, kind.signature).then(lambda opened: decode(opened, kind))

    @blocking
    def recv_any_value(
        self, name: str, of: object = Any, *, timeout: float | None = None
    ) -> "_native.Operation[tuple[str, Any]]":
        """`recv_any` for such a value: its sender, and the value."""
        kind = value_type(of)
        return self._core.recv_any_value(name).then(lambda got: (got[0], decode(got[1], kind)))

    def abort(self, error: Error) -> None:
        """Gives `error` to all present and later users of this rendezvous, on every task."""
        self._core.abort(error.code, error.message)

    send_async = in_background(send)
    send_from_async = in_background(send_from)
    recv_async = in_background(recv)
    recv_any_async = in_background(recv_any)
    recv_into_async = in_background(recv_into)
    send_value_async = in_background(send_value)
    recv_value_async = in_background(recv_value)
    recv_any_value_async = in_background(recv_any_value)


class Mailbox:
    """A bounded queue that belongs to a server. Any client may post to it, by `Device.post`."""

    def __init__(self, core: _native.Mailbox, owner: object) -> None:
        """For the package: `Server.mailbox` gives you one."""
        self._core = core
        self._owner = owner

    @blocking
    def recv(self, *, timeout: float | None = None) -> "_native.Operation[Message]":
        """The oldest message. Once the mailbox is closed and empty, it raises `aborted`."""
        return self._core.recv().then(Message._make)

    @blocking
    def recv_value(self, of: object = Any, *, timeout: float | None = None) -> "_native.Operation[tuple[str, Any]]":
        """`recv` for what `Device.post_value` has posted: its sender, and the value."""
        kind = value_type(of)
        return self._core.recv_value().then(lambda got: (got[0], decode(got[1], kind)))

    def try_recv(self) -> Message | None:
        """The oldest message, if there is one."""
        fields = self._core.try_recv()
        return Message(*fields) if fields else None

    @property
    def size(self) -> int:
        """How many messages it holds."""
        return self._core.size()

    def close(self) -> None:
        """Frees its name, and fails the receives and the posts that are waiting."""
        self._core.close()

    recv_async = in_background(recv)
    recv_value_async = in_background(recv_value)
