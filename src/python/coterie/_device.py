from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

import numpy as np

from . import _native
from ._arrays import Array, ArrayLike, readable
from ._calls import CallFuture
from ._errors import Code, Error
from ._types import value_type
from ._values import encode
from ._waits import blocking, in_background, seconds

if TYPE_CHECKING:
    from ._context import Context

T = TypeVar("T")
Lifetime: TypeAlias = Literal["step", "context", "server"]
Input: TypeAlias = "Handle | ArrayLike"


def to_lifetime(name: str) -> _native.Lifetime:
    if name not in _native.Lifetime.__members__:
        raise Error(Code.invalid_argument, f"a lifetime is 'step', 'context' or 'server', not {name!r}")
    return _native.Lifetime[name]


def _attribute(name: str, value: object) -> object:
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    plain = value if isinstance(value, bool | int | float | str) else np.asarray(value).tolist()
    numbers = plain if isinstance(plain, list) else [] if isinstance(plain, str) else [plain]
    if not all(isinstance(number, int | float) for number in numbers):
        message = f"attribute '{name}' is {value!r}, and not a number, a string, a dtype or a list of numbers"
        raise Error(Code.invalid_argument, message)
    return plain


class Handle:
    """A tensor on some device, which may not have been computed yet. In asyncio, `await handle` fetches it."""

    __slots__ = ("_core", "_owner")
    _is_handle = True
    __array_ufunc__ = None  # so that an array on the left of an operator leaves it to the handle

    def __init__(self, core: _native.Handle, owner: "Context") -> None:
        """For the package: `Device.run` and `Device.put` give you one."""
        self._core = core
        self._owner = owner

    @property
    def device(self) -> "Device":
        """Where the tensor lives, or will."""
        return Device(self._core.device(), self._owner)

    @blocking
    def fetch(self, *, timeout: float | None = None) -> "_native.Operation[Array]":
        """The value, or the error of the first op that failed on the way to it."""
        return self._core.fetch()

    @blocking
    def ready(self, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Waits like `fetch`, but does not transfer the value."""
        return self._core.ready()

    @blocking
    def dtype(self, *, timeout: float | None = None) -> "_native.Operation[np.dtype[Any]]":
        """The value's dtype. It waits like `ready`, and transfers no element."""
        return self._core.dtype()

    @blocking
    def shape(self, *, timeout: float | None = None) -> "_native.Operation[tuple[int, ...]]":
        """The value's shape, in the same way."""
        return self._core.shape()

    def to(self, device: "Device | str") -> "Handle":
        """A copy on `device`, sent straight from where this one lives. It returns at once."""
        found = self._owner.device(device) if isinstance(device, str) else device
        return Handle(self._core.to(found._core), self._owner)

    fetch_async = in_background(fetch)
    ready_async = in_background(ready)
    dtype_async = in_background(dtype)
    shape_async = in_background(shape)

    def _like(self, other: "Input | float") -> Input:
        """A plain number takes this handle's dtype."""
        return self.device.run("coterie.ScalarLike", self, value=other) if isinstance(other, int | float) else other

    def __neg__(self) -> "Handle":
        return self.device.run("Neg", self)

    def __add__(self, other: "Input | float") -> "Handle":
        return self.device.run("Add", self, self._like(other))

    def __radd__(self, other: "Input | float") -> "Handle":
        return self.device.run("Add", self._like(other), self)

    def __sub__(self, other: "Input | float") -> "Handle":
        return self.device.run("Sub", self, self._like(other))

    def __rsub__(self, other: "Input | float") -> "Handle":
        return self.device.run("Sub", self._like(other), self)

    def __mul__(self, other: "Input | float") -> "Handle":
        return self.device.run("Mul", self, self._like(other))

    def __rmul__(self, other: "Input | float") -> "Handle":
        return self.device.run("Mul", self._like(other), self)

    def __truediv__(self, other: "Input | float") -> "Handle":
        return self.device.run("Div", self, self._like(other))

    def __rtruediv__(self, other: "Input | float") -> "Handle":
        return self.device.run("Div", self._like(other), self)

    def __matmul__(self, other: "Input | float") -> "Handle":
        return self.device.run("MatMul", self, self._like(other))

    def __rmatmul__(self, other: "Input | float") -> "Handle":
        return self.device.run("MatMul", self._like(other), self)

    def __array__(self, *_: object, **__: object) -> Array:
        raise TypeError("a Handle is no array: call its fetch() for one")

    def __await__(self) -> Generator[Any, None, Array]:
        return self.fetch_async().__await__()

    def __repr__(self) -> str:
        return f"<Handle on {self.device.name}>"


class Variable:
    """A tensor that stays on one device and can be changed. Its ops take effect in the order of their calls."""

    def __init__(self, core: _native.Variable, device: "Device") -> None:
        """For the package: `Device.variable` gives you one."""
        self._core = core
        self._device = device

    def read(self) -> Handle:
        """The value at this point of the order."""
        return Handle(self._core.read(), self._device._owner)

    def assign(self, value: Input) -> Handle:
        """Replaces the value with one of the same dtype. The result is a handle to wait on."""
        return Handle(self._core.assign(self._device._input(value)), self._device._owner)

    def add(self, delta: Input) -> Handle:
        """Adds a value of the same dtype that broadcasts to the variable's shape."""
        return Handle(self._core.add(self._device._input(delta)), self._device._owner)

    def gather(self, indices: Input) -> Handle:
        """The rows at `indices`."""
        return Handle(self._core.gather(self._device._input(indices)), self._device._owner)

    def scatter_add(self, indices: Input, updates: Input) -> Handle:
        """Adds each row of `updates` to the row at its index, in place, as `numpy.add.at` does."""
        return Handle(self._core.scatter_add(*map(self._device._input, (indices, updates))), self._device._owner)

    def assign_slice(self, begin: Sequence[int], value: Input) -> Handle:
        """Replaces the block that starts at `begin` and is as large as `value`, in place."""
        return Handle(self._core.assign_slice(begin, self._device._input(value)), self._device._owner)


class Device:
    """A place where tensors live and ops run. `put` and `run` never wait: what goes wrong later is in the handles."""

    __slots__ = ("_core", "_owner")

    def __init__(self, core: _native.Device, owner: "Context") -> None:
        """For the package: `Context.device` gives you one."""
        self._core = core
        self._owner = owner

    @property
    def name(self) -> str:
        """Its full name, as in `/job:worker/replica:0/task:1/device:CPU:0`."""
        return self._core.name()

    @property
    def alive(self) -> bool:
        """False once the context knows that its task is lost or removed, until an update replaces it."""
        return self._core.alive()

    def put(self, array: ArrayLike) -> Handle:
        """Sends an array here. You may change yours at once, unless you have given it by `lend`."""
        return Handle(self._core.put(readable(array)), self._owner)

    def _input(self, given: Input) -> _native.Handle:
        return given._core if isinstance(given, Handle) else self._core.put(readable(given))

    def _issue(
        self, op: str, inputs: Sequence[Input], after: Handle | Sequence[Handle], attributes: dict[str, object]
    ) -> list[_native.Handle]:
        earlier = [after._core] if isinstance(after, Handle) else [handle._core for handle in after]
        named = [(name, _attribute(name, value)) for name, value in attributes.items()]
        return self._core.run(op, list(map(self._input, inputs)), earlier, named)

    def run(self, op: str, /, *inputs: Input, after: Handle | Sequence[Handle] = (), **attributes: object) -> Handle:
        """Runs an op here, on handles and arrays, once those in `after` exist. Other keywords are its attributes.

        An op with no output gives a handle to wait on. For one with several, use `run_all`.
        """
        outputs = self._issue(op, inputs, after, attributes)
        if len(outputs) != 1:
            raise Error(Code.invalid_argument, f"the op has {len(outputs)} outputs: use run_all", op=op)
        return Handle(outputs[0], self._owner)

    def run_all(
        self, op: str, /, *inputs: Input, after: Handle | Sequence[Handle] = (), **attributes: object
    ) -> list[Handle]:
        """Like `run`, but gives a handle for each output."""
        return [Handle(output, self._owner) for output in self._issue(op, inputs, after, attributes)]

    def call_async(
        self, function: Callable[..., T], /, *args: object, timeout: float | None = None, **kwargs: object
    ) -> CallFuture[T]:
        """Begins `call`, and gives a future of its result."""
        return CallFuture(self._core, self._owner._caller, (function, args, kwargs), seconds(timeout), self._owner)

    def call(self, function: Callable[..., T], /, *args: object, timeout: float | None = None, **kwargs: object) -> T:
        """Calls a `Procedure` here, or any function if the worker allows pickles. A `Handle` stands for its array.

        At `timeout`, or on Ctrl-C, the call is cancelled and its kernel is asked to stop.
        """
        future = self.call_async(function, *args, timeout=timeout, **kwargs)
        try:
            return future.result()
        finally:
            future.cancel()

    def ordered(self, name: str, lifetime: Lifetime = "context") -> "Device":
        """This device, but its ops and calls run one at a time, in order with all that use that name and lifetime."""
        return Device(self._core.ordered(name, to_lifetime(lifetime)), self._owner)

    def variable(self, name: str, initial: "Input | None" = None, *, lifetime: Lifetime = "context") -> Variable:
        """The variable of that name here, which is made from `initial` unless it exists."""
        first = None if initial is None else self._input(initial)
        return Variable(self._core.variable(name, first, to_lifetime(lifetime)), self)

    @blocking
    def resources(
        self, lifetime: Lifetime = "context", *, timeout: float | None = None
    ) -> "_native.Operation[list[str]]":
        """The names of the variables and other resources here, sorted."""
        return self._core.resources(to_lifetime(lifetime))

    def drop_resource(self, name: str, lifetime: Lifetime = "context") -> Handle:
        """Drops the variable or the resources of that name. The result is a handle to wait on."""
        return Handle(self._core.drop_resource(name, to_lifetime(lifetime)), self._owner)

    @blocking
    def post(self, mailbox: str, array: ArrayLike, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Puts an array in a mailbox of this device's server, and waits until there is room for it."""
        return self._core.post(mailbox, readable(array))

    @blocking
    def try_post(self, mailbox: str, array: ArrayLike, *, timeout: float | None = None) -> "_native.Operation[bool]":
        """Like `post`, but gives false, with nothing posted, if the mailbox is full."""
        return self._core.try_post(mailbox, readable(array))

    @blocking
    def post_value(
        self, mailbox: str, value: object, of: object = Any, *, timeout: float | None = None
    ) -> "_native.Operation[None]":
        """`post` for a value of the type `of`, as `Rendezvous.send_value` takes it."""
        return self._core.post(mailbox, encode(value, value_type(of)))

    post_value_async = in_background(post_value)
    resources_async = in_background(resources)
    post_async = in_background(post)
    try_post_async = in_background(try_post)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self._core.equals(other._core)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<Device {self.name}>"
