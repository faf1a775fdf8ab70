from collections.abc import Sequence
from typing import Literal, TypeAlias

from . import _native
from ._arrays import Array, ArrayLike, readable, writing
from ._errors import Code, Error
from ._waits import blocking, in_background

Reduction: TypeAlias = Literal["sum", "product", "min", "max", "mean", "bit_and", "bit_or", "bit_xor"]
Counts: TypeAlias = Sequence[int] | None

_REDUCTIONS = dict(_native.Reduce.__members__)


def _reduction(op: str) -> _native.Reduce:
    if op not in _REDUCTIONS:
        raise Error(Code.invalid_argument, f"there is no reduction {op!r}, only {', '.join(_REDUCTIONS)}")
    return _REDUCTIONS[op]


class Group:
    """Tasks that run collectives together.

    Members' collectives match in the order of their calls. If one differs in kind, dtype, size, reduction or root, all
    get `invalid_argument`, and the next works. Once a member is lost, all get `unavailable` until `Session.regroup`.
    A timeout says who is missing. It ends only the wait: the collective goes on, in a copy of its arrays.

    The calls that write to your arrays take them as one axis. Those that give new arrays join and deal along the first.
    """

    def __init__(self, core: _native.Group, owner: object) -> None:
        """For the package: `Session.group` gives you one."""
        self._core = core
        self._owner = owner
        self._rank = core.rank()
        self._size = core.size()

    @property
    def rank(self) -> int:
        """This task's place among the members, from zero."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of members."""
        return self._size

    @property
    def members(self) -> list[str]:
        """The tasks, by rank."""
        return self._core.members()

    @property
    def name(self) -> str:
        """The name given to `Session.group`. After `split` it is the parent's name, a slash and the colour."""
        return self._core.name()

    @property
    def generation(self) -> int:
        """Zero when it is founded, and one more after each `Session.regroup`."""
        return self._core.generation()

    @property
    def joiners_waiting(self) -> bool:
        """Whether a task waits for the members to regroup. It changes at the same collective on every member."""
        return self._core.joiners_waiting()

    def __repr__(self) -> str:
        return f"<Group {self.name!r}: rank {self.rank} of {self.size}>"

    @blocking
    def all_reduce(
        self, array: ArrayLike, op: Reduction = "sum", *, timeout: float | None = None
    ) -> "_native.Operation[None]":
        """Combines the members' arrays in place. Every member gets the same bits."""
        return writing(array, lambda view: self._core.all_reduce_into(view, view, _reduction(op)))

    @blocking
    def reduce(
        self, array: ArrayLike, root: int = 0, op: Reduction = "sum", *, timeout: float | None = None
    ) -> "_native.Operation[None]":
        """`all_reduce` that changes only the array of `root`."""

        def begin(view: _native.View) -> "_native.Operation[None]":
            return self._core.reduce_into(view, view, root, _reduction(op))

        return writing(array, begin) if root == self._rank else begin(readable(array))

    @blocking
    def broadcast(self, array: ArrayLike, root: int = 0, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Copies the array of `root` to the others', in place."""
        if root == self._rank:
            return self._core.broadcast_in_place(readable(array), root)
        return writing(array, lambda view: self._core.broadcast_in_place(view, root))

    @blocking
    def all_gather_into(
        self, array: ArrayLike, out: ArrayLike, counts: Counts = None, *, timeout: float | None = None
    ) -> "_native.Operation[None]":
        """Writes the members' elements to `out`, by rank. With `counts`, rank r gives `counts[r]` of them."""
        return writing(out, lambda view: self._core.all_gather_into(readable(array), view, counts))

    @blocking
    def reduce_scatter_into(
        self,
        array: ArrayLike,
        out: ArrayLike,
        op: Reduction = "sum",
        counts: Counts = None,
        *,
        timeout: float | None = None,
    ) -> "_native.Operation[None]":
        """Writes this rank's share of what `all_reduce` would give to `out`. With `counts`, rank r gets `counts[r]`."""
        return writing(out, lambda view: self._core.reduce_scatter_into(readable(array), view, _reduction(op), counts))

    @blocking
    def all_to_all_into(
        self,
        array: ArrayLike,
        out: ArrayLike,
        send_counts: Counts = None,
        receive_counts: Counts = None,
        *,
        timeout: float | None = None,
    ) -> "_native.Operation[None]":
        """Sends each rank its share of `array`, and writes the shares that it receives to `out`, by rank."""
        return writing(out, lambda view: self._core.all_to_all_into(readable(array), view, send_counts, receive_counts))

    @blocking
    def all_gather(self, array: ArrayLike, *, timeout: float | None = None) -> "_native.Operation[Array]":
        """The members' arrays, joined. A scalar counts as one row."""
        return self._core.all_gather(readable(array))

    @blocking
    def reduce_scatter(
        self, array: ArrayLike, op: Reduction = "sum", *, timeout: float | None = None
    ) -> "_native.Operation[Array]":
        """This rank's rows of what `all_reduce` would give. Where they do not divide evenly, lower ranks get more."""
        return self._core.reduce_scatter(readable(array), _reduction(op))

    @blocking
    def all_to_all(self, array: ArrayLike, *, timeout: float | None = None) -> "_native.Operation[Array]":
        """This rank's rows of every member's array, joined."""
        return self._core.all_to_all(readable(array))

    @blocking
    def gather(
        self, array: ArrayLike, root: int = 0, *, timeout: float | None = None
    ) -> "_native.Operation[Array | None]":
        """On `root`, what `all_gather` would give. The others get `None`."""
        return self._core.gather(readable(array), root)

    @blocking
    def scatter(
        self, array: ArrayLike | None, root: int = 0, *, timeout: float | None = None
    ) -> "_native.Operation[Array]":
        """This rank's rows of the array of `root`. The others give `None`."""
        return self._core.scatter(None if array is None else readable(array), root)

    @blocking
    def all_gather_list(self, array: ArrayLike, *, timeout: float | None = None) -> "_native.Operation[list[Array]]":
        """Every member's array, by rank. Each may have any dtype and shape."""
        return self._core.all_gather_list(readable(array))

    @blocking
    def all_to_all_list(
        self, arrays: Sequence[ArrayLike], *, timeout: float | None = None
    ) -> "_native.Operation[list[Array]]":
        """Sends `arrays[r]` to rank r, and gives what each member sent to this one."""
        return self._core.all_to_all_list([readable(array) for array in arrays])

    @blocking
    def barrier(self, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Ends once every member has called it."""
        return self._core.barrier()

    @blocking
    def split(self, colour: int, key: int = 0, *, timeout: float | None = None) -> "_native.Operation[Group | None]":
        """The group of the members that gave the same `colour`, ranked by `key`. A negative colour gives `None`."""
        return self._core.split(colour, key).then(lambda part: Group(part, self._owner) if part else None)

    def in_step(self, step: int) -> "Group":
        """The same members, with an order of collectives of their own that lasts until that step ends."""
        return Group(self._core.in_step(step), self._owner)

    @blocking
    def close(self, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Frees the group, and its name, on this member. It waits for nobody."""
        return self._core.close()

    all_reduce_async = in_background(all_reduce)
    reduce_async = in_background(reduce)
    broadcast_async = in_background(broadcast)
    all_gather_into_async = in_background(all_gather_into)
    reduce_scatter_into_async = in_background(reduce_scatter_into)
    all_to_all_into_async = in_background(all_to_all_into)
    all_gather_async = in_background(all_gather)
    reduce_scatter_async = in_background(reduce_scatter)
    all_to_all_async = in_background(all_to_all)
    gather_async = in_background(gather)
    scatter_async = in_background(scatter)
    all_gather_list_async = in_background(all_gather_list)
    all_to_all_list_async = in_background(all_to_all_list)
    barrier_async = in_background(barrier)
    split_async = in_background(split)
    close_async = in_background(close)
