from typing import Self, Unpack

from . import _native, _process
from ._channels import Mailbox
from ._options import ServerOptions, prepare_server
from ._session import Session
from ._waits import Future, blocking, in_background, seconds


class Server:
    """The part of a process that owns devices, listens, and serves any number of contexts.

    It stops at the end of a `with`, once nothing refers to it, or when the process exits.
    """

    def __init__(self, *, timeout: float | None = None, **options: Unpack[ServerOptions]) -> None:
        """Starts it: by default with the standard ops, on a free port of loopback."""
        self._adopt(_native.Server.start(prepare_server(options), False).wait(seconds(timeout)))

    @classmethod
    def start_async(cls, *, timeout: float | None = None, **options: Unpack[ServerOptions]) -> Future[Self]:
        """Begins `Server(...)`, and gives a `Future` of it."""
        starting = _native.Server.start(prepare_server(options), False)
        return Future(starting.then(cls.__new__(cls)._adopt), seconds(timeout))

    def _adopt(self, core: _native.Server) -> Self:
        self._core = core
        _process.close_when_dropped(self, core.stop)
        return self

    @property
    def address(self) -> str:
        """`HOST:PORT`, for a cluster: the advertised address, or else the bound one."""
        return self._core.address()

    @property
    def bound_address(self) -> str:
        """Where it listens, with the port that it really got."""
        return self._core.bound_address()

    def session(self) -> Session:
        """Its place among peers. It must have been started with `cluster` or `meet_at`."""
        return Session(self._core.session(), self)

    def mailbox(self, name: str, *, messages: int | None = None, bytes: int | None = None) -> Mailbox:
        """The mailbox of that name, which is made if there is none. It is full at 256 `messages` or 64 MiB."""
        return Mailbox(self._core.mailbox(name, messages, bytes), self)

    @blocking
    def stats(self, *, timeout: float | None = None) -> "_native.Operation[dict[str, int]]":
        """What it holds, by the names of C++'s `Stats`."""
        return self._core.stats()

    @blocking
    def flush(self, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Waits until all that its session has sent is on its receivers' hosts."""
        return self._core.flush()

    @blocking
    def drain(self, grace: float = 20, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Takes no new work from pools, lets what it has finish for up to `grace` seconds, and then stops."""
        return self._core.drain(seconds(grace) or 0)

    @blocking
    def stop(self, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Sends what was accepted, says goodbye, and frees the port. It may be called again."""
        return self._core.stop()

    stats_async = in_background(stats)
    flush_async = in_background(flush)
    drain_async = in_background(drain)
    stop_async = in_background(stop)

    def __repr__(self) -> str:
        return f"<Server at {self.address}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop_async()


@blocking
def join(*, timeout: float | None = None, **options: Unpack[ServerOptions]) -> "_native.Operation[Session]":
    """Takes this process's place among peers, as `coterie launch`, torchrun, mpirun, Slurm or Kubernetes tells it."""
    starting = _native.Server.start(prepare_server(options), True)
    return starting.then(lambda core: Server.__new__(Server)._adopt(core).session())


join_async = in_background(join)
