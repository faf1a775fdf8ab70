import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._errors import Error
from ._backend import Backend, Members
from ._meeting import meet
from ._work import hand_back_works, to_backend_error


def _create(opts: c10d._DistributedBackendOptions, given: object) -> Backend:
    rank, size = opts.group_rank, opts.group_size
    global_ranks = opts.global_ranks_in_group or range(size)
    if isinstance(given, Members):
        return Backend(given, global_ranks, opts.timeout, owns_server=False)
    try:
        session = meet(opts.store, rank, size, opts.timeout)
        group = session.group("all", timeout=opts.timeout.total_seconds())
    except Error as error:
        ranks = {f"/job:rank/replica:0/task:{place}": each for place, each in enumerate(global_ranks)}
        raise to_backend_error(error, ranks) from None
    return Backend(Members(session, group), global_ranks, opts.timeout, owns_server=True)


def register() -> None:
    """Makes `"coterie"` a back end. PyTorch calls this by itself, if the package is installed."""
    version = tuple(map(int, torch.__version__.split(".")[:2]))
    if version < (2, 14):
        raise RuntimeError(f"the coterie back end needs PyTorch 2.14 or later, and this is {torch.__version__}")
    if "coterie" in dist.Backend.backend_list:
        return
    dist.Backend.register_backend("coterie", _create, extended_api=True, devices=["cpu"])
    if version >= (2, 16):
        return
    starts = ("all", "_allgather", "barrier", "broadcast", "gather", "recv", "reduce", "_reduce", "scatter", "send")
    hand_back_works([name for name in dir(dist.ProcessGroup) if name.startswith(starts)])
