import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

from . import _native, _pickles, _process
from ._channels import Rendezvous
from ._cluster import ClusterLike, ClusterView, to_core_cluster
from ._device import Device, Handle, Input
from ._errors import Code, Error
from ._options import ContextOptions, prepare
from ._pool import Pool
from ._waits import blocking, in_background, seconds


class Step:
    """A scope with its own id, rendezvous and resources on every task that it touches. A `with` ends it."""

    def __init__(self, core: _native.Step, context: "Context") -> None:
        """For the package: `Context.step` gives you one."""
        self._core = core
        self._context = context

    @property
    def id(self) -> int:
        """Unique in its context, and never zero."""
        return self._core.id()

    def device(self, device: str | Device) -> Device:
        """That device, but its ops run in this step."""
        found = self._context.device(device) if isinstance(device, str) else device
        return Device(self._core.device(found._core), self._context)

    def rendezvous(self) -> Rendezvous:
        """The client's end of the step's rendezvous."""
        return Rendezvous(self._core.rendezvous(), self)

    def cancel(self) -> None:
        """Has the step's ops and its rendezvous give `cancelled`, on every task. It returns at once."""
        self._core.cancel()

    @blocking
    def end(self, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Waits for the step's ops, and then frees its resources and its unreceived values."""
        return self._core.end()

    end_async = in_background(end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        if raised:
            self.cancel()  # its ops may wait for what the block would have sent
            self.end_async()
        else:
            self.end()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, raised: object, *_: object) -> None:
        if raised:
            self.__exit__(raised)
        else:
            await self.end_async()


class Function:
    """Ops that `Context.trace` has recorded. Each task is sent its part once, and then one message for each call."""

    def __init__(self, core: _native.Function, context: "Context", gives_tuple: bool) -> None:
        """For the package: `Context.trace` gives you one."""
        self._core = core
        self._context = context
        self._gives_tuple = gives_tuple

    def __call__(self, *inputs: Input) -> Any:  # noqa: ANN401
        """Gives a `Handle` or a tuple of them, as its body did. One that returned nothing gives a handle to wait on."""
        results = self._core.call(list(map(self._context.local._input, inputs)))
        handles = tuple(Handle(result, self._context) for result in results)
        return handles if self._gives_tuple else handles[0]

    def in_step(self, step: Step) -> "Function":
        """The same function, but its calls run in `step`."""
        return Function(self._core.in_step(step._core), self._context, self._gives_tuple)


class Context(ClusterView):
    """A client's connection to a cluster.

    It closes at the end of a `with`, once nothing refers to it, or when the process exits.
    """

    _core: _native.Context

    def __init__(self, core: _native.Context, workers: object = None) -> None:
        """For the package: `connect` gives you one."""
        self._core = core
        self._workers = workers
        self._caller = _pickles.Caller()
        _process.close_when_dropped(self, core.close)

    def device(self, name: str) -> Device:
        """The one device that matches; for a task, its first."""
        return Device(self._core.device(name), self)

    def devices(self, pattern: str = "") -> list[Device]:
        """The workers' devices that match, in the order of their names."""
        return [Device(device, self) for device in self._core.devices(pattern)]

    @property
    def local(self) -> Device:
        """The client's own device."""
        return Device(self._core.local(), self)

    def rendezvous(self) -> Rendezvous:
        """The client's end of the context's own rendezvous."""
        return Rendezvous(self._core.rendezvous(), self)

    def pool(
        self,
        tasks: str = "",
        *,
        retries: int = 3,
        in_flight: int = 0,
        worker_timeout: float = 30,
        reconnect: bool = True,
    ) -> Pool:
        """A pool of the tasks that match, now or later. The keywords are the fields of C++'s `PoolOptions`."""
        return Pool(
            _native.Pool.of(self._core, tasks, retries, in_flight, seconds(worker_timeout) or 0, reconnect), self
        )

    def step(self) -> Step:
        """Opens a step."""
        return Step(self._core.step(), self)

    def trace(self, body: Callable[..., Handle | Sequence[Handle] | None]) -> Function:
        """Calls `body` once, with a handle for each parameter, and makes a function of the ops that it issues."""
        gives_tuple = False

        def record(parameters: list[_native.Handle]) -> list[_native.Handle]:
            nonlocal gives_tuple
            result = body(*(Handle(parameter, self) for parameter in parameters))
            handles = list(result) if isinstance(result, Sequence) else [] if result is None else [result]
            if not all(isinstance(handle, Handle) for handle in handles):
                raise Error(Code.invalid_argument, f"a traced function returns handles, not {result!r}")
            gives_tuple = isinstance(result, Sequence) and len(handles) != 0
            return [handle._core for handle in handles]

        inputs = sum(each.default is each.empty for each in inspect.signature(body).parameters.values())
        return Function(self._core.trace(getattr(body, "__name__", "function"), inputs, record), self, gives_tuple)

    @blocking
    def sync(self, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Waits for all work issued so far, and raises the earliest error that no wait has raised."""
        return self._core.sync()

    @blocking
    def save(self, path: str, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Writes all variables, atomically, to the folder `path` in the data directory that the workers share."""
        return self._core.save(path)

    @blocking
    def restore(self, path: str, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Assigns all variables their values from a checkpoint. If one is missing or does not fit, none changes."""
        return self._core.restore(path)

    @blocking
    def throttle(self, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Waits while some task is far behind the ops that it was given."""
        return self._core.throttle()

    @blocking
    def stats(self, task: str, *, timeout: float | None = None) -> "_native.Operation[dict[str, int]]":
        """What the task holds, for all its contexts, by the names of C++'s `Stats`."""
        return self._core.stats(task)

    @blocking
    def update(self, cluster: ClusterLike, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Changes the cluster in place. A spec that came from `cluster()` changes only what was set or erased in it."""
        return self._core.update(to_core_cluster(cluster))

    @blocking
    def add(
        self, job: str, index: int | None, address: str, *, timeout: float | None = None
    ) -> "_native.Operation[str]":
        """Adds one task, or replaces it if it is lost, and gives its name. For `None` it chooses the index."""
        return self._core.add(job, index, address)

    @blocking
    def remove(self, task: str, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Removes the one task that matches."""
        return self._core.remove(task)

    @blocking
    def close(self, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Frees the context on every task, and fails what still waits. It waits for no op: `sync` first for that."""
        return self._core.close()

    sync_async = in_background(sync)
    save_async = in_background(save)
    restore_async = in_background(restore)
    throttle_async = in_background(throttle)
    stats_async = in_background(stats)
    update_async = in_background(update)
    add_async = in_background(add)
    remove_async = in_background(remove)
    close_async = in_background(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()


@blocking
def connect(
    cluster: ClusterLike, *, timeout: float | None = None, **options: Unpack[ContextOptions]
) -> "_native.Operation[Context]":
    """Makes a context on every task of `cluster`, which is a `ClusterSpec` or anything that makes one."""
    connecting = _native.Context.connect(to_core_cluster(cluster), prepare(options))
    return connecting.then(lambda core: Context(core, getattr(cluster, "_owner", None)))


@blocking
def follow(
    head: str, *, timeout: float | None = None, **options: Unpack[ContextOptions]
) -> "_native.Operation[Context]":
    """Makes a context on the workers that have joined the server at `head`, and follows them as they come and go."""
    return _native.Context.follow(head, prepare(options)).then(Context)


connect_async = in_background(connect)
follow_async = in_background(follow)
