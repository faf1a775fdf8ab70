"""Worker processes that run Python."""

import sys
from collections.abc import Sequence
from typing import Self

from . import _native, _process
from ._cluster import ClusterSpec
from ._kernels import Registry


def worker_main(ops: Registry | None = None, arguments: Sequence[str] | None = None) -> int:
    """`coterie worker` with your own ops and procedures. It takes that command's flags, and gives its exit code.

    Call it on the main thread. It serves until SIGTERM drains it, or SIGINT stops it.
    """
    words = list(sys.argv[1:] if arguments is None else arguments)
    _process.serve_callbacks()
    _process.serve_kernels()
    ops = ops or Registry()
    return _native.worker_main(["coterie", *words], ops._with_pickles(True) if "--allow-pickle" in words else ops._core)


class LocalWorkers:
    """Worker processes on this host's loopback address.

    They end with a `with`, once neither this object nor a context on its `cluster` is left, or with this process.
    """

    def __init__(
        self,
        count: int,
        *,
        allow_pickle: bool = False,
        program: Sequence[str] = (),
        flags: Sequence[str] = (),
        job: str = "worker",
        timeout: float = 60,
    ) -> None:
        """Returns once tasks 0 to `count - 1` serve.

        Each runs `program`, or else this package's command, with `worker` and `flags`. With `allow_pickle` they run
        Python functions, one at a time unless `flags` has `--threads`, and import modules from where this process does.
        """
        if isinstance(program, str) or isinstance(flags, str):
            raise TypeError("`program` and `flags` are lists of words")
        path = [entry for entry in sys.path if isinstance(entry, str)]
        start = f"import sys; sys.path[:] = {path!a}; from coterie.__main__ import main; main()"
        more = ["--allow-pickle"] if allow_pickle else []
        if allow_pickle and not any(flag.startswith("--threads") for flag in flags):
            more.append("--threads=1")
        command = list(program) or [sys.executable, "-u", "-c", start]
        self._core = _native.LocalWorkers.start(count, command, [*more, *flags], job, timeout)

    def cluster(self) -> ClusterSpec:
        """The workers that have been neither stopped nor killed through this object."""
        spec = ClusterSpec()
        spec._core = self._core.cluster()
        spec._owner = self
        return spec

    def add(self) -> tuple[str, int, str]:
        """Starts one more, and gives its job, index and address."""
        return self._core.add()

    def restart(self, index: int) -> None:
        """Stops that worker, unless it has ended, and starts another at its address."""
        self._core.restart(index)

    def stop(self, index: int) -> int:
        """Has the worker drain, and waits for its end. Gives its exit code, or 128 plus the signal that ended it."""
        return self._core.stop(index)

    def kill(self, index: int) -> int:
        """Like `stop`, but ends it at once."""
        return self._core.kill(index)

    def process_id(self, index: int) -> int:
        """For other signals."""
        return self._core.process_id(index)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _job, index, _address in self.cluster().tasks():
            self.kill(index)
