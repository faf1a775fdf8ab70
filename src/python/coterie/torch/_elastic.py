import io
import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol, Unpack

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.nn.parallel import DistributedDataParallel

from .._errors import Code, Error
from .._group import Group
from .._options import ServerOptions
from .._server import join
from .._session import Session
from ._backend import Backend, Members
from ._registration import register

_logger = logging.getLogger("coterie")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...  # noqa: ANN401
    def load_state_dict(self, state: Any, /) -> Any: ...  # noqa: ANN401


def _catch_up(group: Group, done: int, state: Sequence[Stateful], seconds: float) -> int:
    """Gives every member the state of the one that has come furthest, and returns how many steps that has done."""
    progress = group.all_gather(done, timeout=seconds)
    root = int(progress.argmax())
    saved = io.BytesIO()
    if group.rank == root:
        torch.save([part.state_dict() for part in state], saved)
    size = np.array(saved.tell())
    group.broadcast(size, root, timeout=seconds)
    data = saved.getbuffer() if group.rank == root else np.empty(size, np.uint8).data
    group.broadcast(data, root, timeout=seconds)
    if group.rank != root:
        for part, values in zip(state, torch.load(io.BytesIO(data), weights_only=True), strict=True):
            part.load_state_dict(values)
    return int(progress[root])


class _Training:
    def __init__(self, model: torch.nn.Module, state: Sequence[Stateful], timeout: timedelta) -> None:
        self.model = model
        self.state = [model, *state]
        self.timeout = timeout
        self.done = 0

    def run(
        self, members: Members, step: Callable[[Any, int], object], steps: int, ddp_options: dict[str, Any]
    ) -> None:
        """Trains in one generation of the group, until the end or until a task waits to join."""
        group, seconds = members.group, self.timeout.total_seconds()
        self.done = _catch_up(group, self.done, self.state, seconds)
        place: dict[str, Any] = {"rank": group.rank, "world_size": group.size, "store": HashStore()}
        dist.init_process_group("coterie", timeout=self.timeout, pg_options=members, **place)
        backend = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
        assert isinstance(backend, Backend)
        wrapped = None
        try:
            wrapped = DistributedDataParallel(self.model, init_sync=False, **ddp_options)
            while self.done < steps and not group.joiners_waiting:
                self.model.zero_grad()  # a step that failed has left its gradients
                step(wrapped, self.done)
                self.done += 1
                group.barrier(timeout=seconds)  # so that all read `joiners_waiting` after the same collective
        except RuntimeError:
            if backend.loss is None:
                raise
            raise backend.loss from None  # DDP turns an error into text
        finally:
            if wrapped is not None:
                wrapped._remove_autograd_hooks()
            dist.destroy_process_group()


def _regroup(session: Session, min_size: int, timeout: timedelta) -> Group:
    group = session.regroup("training", min_size=min_size, timeout=timeout.total_seconds())
    _logger.info("training goes on with %d ranks, as rank %d", group.size, group.rank)
    return group


def train_elastically(
    step: Callable[[Any, int], object],
    steps: int,
    model: torch.nn.Module,
    *state: Stateful,
    min_size: int = 1,
    timeout: timedelta = timedelta(minutes=30),
    ddp_options: dict[str, Any] | None = None,
    **options: Unpack[ServerOptions],
) -> int:
    """Calls `step(ddp, number)` for each number below `steps`, on as many ranks as are alive. Returns the final rank.

    `ddp` is `model` in `DistributedDataParallel`, with its gradients cleared, and `state` is whatever else has a
    `state_dict` that all ranks share, such as the optimizer. Each process finds its place as `coterie.join` does.
    Do not call `init_process_group`: during `step` the default process group is that of the present members, so ask
    `dist.get_rank()` and `dist.get_world_size()` each time.

    When a rank is lost the others repeat the step, so update `state` only after the step's last collective. A process
    that is started in a lost one's place is taken in between two steps, and is sent the state. With fewer than
    `min_size` ranks, training waits for such processes.
    """
    register()
    training = _Training(model, state, timeout)
    with join(**options) as session:
        group = session.group("training", timeout=timeout.total_seconds())
        while True:
            try:
                training.run(Members(session, group), step, steps, ddp_options or {})
                if training.done >= steps and not group.joiners_waiting:
                    return group.rank
            except Error as error:
                if error.code != Code.unavailable:
                    raise
                _logger.warning("after %d steps: %s", training.done, error)
            group = _regroup(session, min_size, timeout)
