import json
import os
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from . import _native
from ._errors import Error
from ._store import Store
from ._waits import blocking, in_background

ClusterLike: TypeAlias = "ClusterSpec | str | os.PathLike[str] | Mapping[str, Sequence[str] | Mapping[int, str]]"


class ClusterSpec:
    """Which tasks make up a cluster, and where each listens."""

    # What runs its tasks, if that must be kept alive.
    _owner: object = None

    def __init__(self, spec: "ClusterLike | None" = None) -> None:
        """Takes `{"worker": ["h1:7070", "h2:7070"]}`, the text `worker=h1:7070,h2:7070`, JSON, or a file of either."""
        text = str(spec) if isinstance(spec, ClusterSpec) else spec
        self._core = to_core_cluster(text) if text else _native.ClusterSpec()

    def set(self, job: str, index: int, address: str) -> None:
        """Adds a task, or moves it."""
        self._core.set(job, index, address)

    def erase(self, job: str, index: int) -> None:
        """Removes a task."""
        self._core.erase(job, index)

    def tasks(self) -> list[tuple[str, int, str]]:
        """Each task's job, index and address, in order."""
        return self._core.tasks()

    def __str__(self) -> str:
        return self._core.text()

    def __repr__(self) -> str:
        return f"ClusterSpec({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClusterSpec) and self.tasks() == other.tasks()


def to_core_cluster(spec: ClusterLike) -> _native.ClusterSpec:
    if isinstance(spec, ClusterSpec):
        return spec._core
    if not isinstance(spec, Mapping | str | os.PathLike):
        raise TypeError(f'a cluster is a dict such as {{"worker": ["HOST:PORT"]}}, its text or a path, not {spec!r}')
    return _native.ClusterSpec.load(json.dumps(dict(spec)) if isinstance(spec, Mapping) else os.fspath(spec))


class Event(NamedTuple):
    """A change in the cluster. `cause` says why a task was lost."""

    kind: Literal["lost", "replaced", "added", "removed", "draining"]
    task: str
    cause: Error | None


def _to_event(fields: tuple[int, str, Error | None]) -> Event:
    return Event(("lost", "replaced", "added", "removed", "draining")[fields[0]], fields[1], fields[2])


class ClusterView:
    """What a context and a session have in common."""

    _core: _native.Context | _native.Session

    def tasks(self, job: str = "") -> list[str]:
        """The cluster's tasks, lost or not, or those of one job, in order."""
        return self._core.tasks(job)

    def cluster(self) -> ClusterSpec:
        """A copy of the cluster, lost tasks included."""
        spec = ClusterSpec()
        spec._core = self._core.cluster()
        return spec

    def store(self) -> Store:
        """The store that all its tasks share."""
        return Store(self._core.store(), self)

    @blocking
    def next_event(self, *, timeout: float | None = None) -> "_native.Operation[Event]":
        """The oldest change in the cluster that no caller has been given."""
        return self._core.next_event().then(_to_event)

    @blocking
    def start_tracing(self, capacity: int = 1_000_000, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Has every task record its ops, transfers and collectives, up to `capacity` each."""
        return self._core.start_tracing(capacity)

    @blocking
    def stop_tracing(self, *, timeout: float | None = None) -> "_native.Operation[None]":
        """Stops the recording. What has been recorded can still be collected."""
        return self._core.stop_tracing()

    @blocking
    def collect_trace(self, step: int | None = None, *, timeout: float | None = None) -> "_native.Operation[str]":
        """Takes what the tasks have recorded, of one step or of everything, as JSON that Perfetto opens."""
        return self._core.collect_trace(step)

    next_event_async = in_background(next_event)
    start_tracing_async = in_background(start_tracing)
    stop_tracing_async = in_background(stop_tracing)
    collect_trace_async = in_background(collect_trace)
