from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self

from . import _native
from ._channels import Rendezvous
from ._cluster import ClusterView
from ._errors import Code, Error
from ._group import Group
from ._waits import blocking, in_background

if TYPE_CHECKING:
    from ._server import Server


class StepSequence:
    """Gives every task the same run of step ids, with no message for each step."""

    def __init__(self, core: _native.StepSequence, owner: object) -> None:
        """For the package: `Session.step_sequence` gives you one."""
        self._core = core
        self._owner = owner

    @blocking
    def refresh(self, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Once every task that is not lost has called it, the leader draws a new id for all."""
        return self._core.refresh()

    @blocking
    def catch_up(self, *, timeout: float | None = None) -> "_native.Operation[None]":
        """For one task alone: copies the leader's present id."""
        return self._core.catch_up()

    def next(self) -> int:
        """The present id, the same until it is retired."""
        return self._core.next()

    def retire(self, step: int) -> None:
        """Ends that step on this task, and moves on by one."""
        self._core.retire(step)

    refresh_async = in_background(refresh)
    catch_up_async = in_background(catch_up)


class Session(ClusterView):
    """A server's place among peers that all run the same program. The end of a `with` stops the server."""

    _core: _native.Session

    def __init__(self, core: _native.Session, server: "Server") -> None:
        """For the package: `join` or `Server.session` gives you one."""
        self._core = core
        self._server = server

    @property
    def server(self) -> "Server":
        """The server whose session this is."""
        return self._server

    @property
    def rank(self) -> int:
        """This task's place in the cluster, by job and index. Losses and joiners never change it."""
        return self._core.rank()

    @property
    def size(self) -> int:
        """The number of tasks in the cluster, lost or not."""
        return self._core.size()

    @property
    def leader(self) -> str:
        """The task that draws step ids."""
        return self._core.leader()

    def task(self, rank: int) -> str:
        """The task of that rank."""
        return self._core.task(rank)

    def rank_of(self, task: str) -> int:
        """The rank of the one task that matches."""
        return self._core.rank_of(task)

    def rendezvous(self, step: int | None = None) -> Rendezvous:
        """The rendezvous that lasts as long as the session, or that of one step."""
        return Rendezvous(self._core.rendezvous(step), self)

    def end_step(self, step: int) -> None:
        """Ends a step on this task: its waits get `aborted`, and what was sent to it is dropped."""
        self._core.end_step(step)

    def step_sequence(self, key: int) -> StepSequence:
        """The sequence of that key, which has no id until it is refreshed."""
        return StepSequence(self._core.step_sequence(key), self)

    @blocking
    def group(
        self,
        name: str,
        members: str | Sequence[str] = (),
        *,
        order: Literal["ranks", "tree"] = "ranks",
        timeout: float | None = None,
    ) -> "_native.Operation[Group]":
        """The group of the tasks that match `members`, or else of all. It waits until they have all called it.

        With `order="tree"` large groups reduce faster, but a float sum then depends on the size and the hosts.
        """
        if order not in ("ranks", "tree"):
            raise Error(Code.invalid_argument, f"the order is 'ranks' or 'tree', not {order!r}")
        patterns = [members] if isinstance(members, str) else members
        return self._core.group(name, patterns, order == "tree").then(lambda core: Group(core, self))

    @blocking
    def regroup(self, name: str, *, min_size: int = 1, timeout: float | None = 300) -> "_native.Operation[Group]":
        """The group's next generation: the members that survive, each of which must call it, and any joiners.

        It waits for joiners until there are `min_size` members.
        """
        return self._core.regroup(name, min_size, timeout or 0).then(lambda core: Group(core, self))

    group_async = in_background(group)
    regroup_async = in_background(regroup)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.stop_async()
