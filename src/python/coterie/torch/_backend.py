import contextlib
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .. import _native
from .._errors import Code, Error
from .._group import Group
from .._session import Session
from . import _tensors as tensors
from ._tensors import Afterwards, apart, only, readable, writable
from ._work import BackendError, Transfer, Work, to_backend_error

Operations = list["_native.Operation[Any]"]
Options = Any


class Members(NamedTuple):
    """As `pg_options`, it has the back end use a group that exists already."""

    session: Session
    group: Group


# With TORCH_DISTRIBUTED_DEBUG=DETAIL, PyTorch keeps only the C++ half of a back end alive.
_in_use: set["Backend"] = set()


def _check_size(name: str, tensor: Tensor, expected: int) -> None:
    if tensor.numel() != expected:
        raise ValueError(f"the {name} tensor has {tensor.numel()} elements, and must have {expected}")


class Backend(c10d.Backend):
    """One process group. It has a server of its own, unless it was shrunk from another or was given `Members`."""

    # PyTorch recurses until it crashes if it reads one of these, or `options`, and the subclass has not set it.
    supports_shrinking = True
    supports_abort_hooks = supports_coalescing = supports_reconfigure = supports_splitting = supports_window = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(self, members: Members, global_ranks: Sequence[int], timeout: timedelta, owns_server: bool) -> None:
        session, group = members
        super().__init__(group.rank, group.size)
        self._members = members
        self._group = group._core
        self._channels = session.rendezvous()._core
        self._rank, self._size = group.rank, group.size
        self._tasks = group.members
        self._global_ranks = dict(zip(self._tasks, global_ranks, strict=True))
        self._channel = f"{group.name}/{group.generation}/tag "
        self._seconds = timeout.total_seconds()
        self._calls = self._monitored_barriers = 0
        self._under_way: set[Work] = set()
        self._sweep_at = 1
        self._owns_server = owns_server
        _in_use.add(self)
        self.loss: BackendError | None = None

    def _translate(self, error: Error) -> BackendError:
        renamed = to_backend_error(error, self._global_ranks)
        if error.code == Code.unavailable:
            self.loss = renamed
        return renamed

    def _end(self, operations: Operations, outputs: list[Tensor], afterwards: Afterwards, opts: Options) -> Work | None:
        """Waits for a collective that has begun, or else gives its `Work`."""
        self._calls += 1
        timeout = opts.timeout.total_seconds()
        seconds = timeout if timeout > 0 else self._seconds
        if not opts.asyncOp and len(operations) == 1:
            try:
                operations[0].wait(seconds)
            except Error as error:
                raise self._translate(error) from None
            for step in afterwards:
                step()
            return None
        for operation in operations:
            operation.start(seconds)
        work = Work(operations, outputs, afterwards, self._translate, self._under_way)
        if not opts.asyncOp:
            work.wait()
            return None
        if afterwards:  # the outputs must be written even if nobody waits
            work.finish_in_background()
        if len(self._under_way) > self._sweep_at:  # some may have been dropped
            self._sweep_at = 2 * sum(not earlier.is_completed() for earlier in list(self._under_way)) + 1
        return work

    def broadcast(self, given: list[Tensor], opts: Options) -> Work | None:
        tensor, root = only(given), opts.rootRank
        afterwards: Afterwards = []
        view = readable(tensor) if root == self._rank else writable(tensor, afterwards)
        return self._end([self._group.broadcast_in_place(view, root)], given, afterwards, opts)

    def _all_reduce(self, tensor: Tensor, op: dist.ReduceOp, afterwards: Afterwards) -> Operations:
        reduce, term = tensors.reduction(op, tensor)
        if tensor.is_sparse:
            return self._all_reduce_sparse(tensor, term, reduce, afterwards)
        out = writable(tensor, afterwards)
        return [self._group.all_reduce_into(out if term is tensor else readable(term), out, reduce)]

    def _all_reduce_sparse(
        self, tensor: Tensor, term: Tensor, reduce: _native.Reduce, afterwards: Afterwards
    ) -> Operations:
        if reduce not in (_native.Reduce.sum, _native.Reduce.mean):
            raise ValueError("the coterie back end reduces sparse tensors by SUM and AVG only")
        term = term.detach().coalesce()
        indices, values = (self._group.all_gather_list(readable(part)) for part in (term.indices().T, term.values()))

        def add_up() -> None:
            places = torch.cat([tensors.from_bytes(part, torch.int64) for part in indices.result()])
            terms = torch.cat([tensors.from_bytes(part, term.dtype) for part in values.result()])
            places = places.view(-1, term.sparse_dim())
            terms = terms.view(len(places), *term.shape[term.sparse_dim() :])
            total = torch.sparse_coo_tensor(places.T, terms, term.shape, check_invariants=True).coalesce()
            with torch.no_grad():
                tensor.copy_(total if reduce == _native.Reduce.sum else total / self._size)

        afterwards.append(add_up)
        return [indices, values]

    def allreduce(self, given: list[Tensor], opts: Options) -> Work | None:
        afterwards: Afterwards = []
        return self._end(self._all_reduce(only(given), opts.reduceOp, afterwards), given, afterwards, opts)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, given: list[Tensor], opts: Options) -> Work | None:
        afterwards: Afterwards = []
        operations = [each for tensor in given for each in self._all_reduce(tensor, opts.reduceOp, afterwards)]
        return self._end(operations, given, afterwards, opts)

    def reduce(self, given: list[Tensor], opts: Options) -> Work | None:
        tensor, root = only(given), opts.rootRank
        reduce, term = tensors.reduction(opts.reduceOp, tensor)
        afterwards: Afterwards = []
        out = writable(tensor, afterwards) if root == self._rank else readable(tensor)
        operation = self._group.reduce_into(out if term is tensor else readable(term), out, root, reduce)
        return self._end([operation], given, afterwards, opts)

    def _all_gather_list(
        self, outputs: list[Tensor], tensor: Tensor, afterwards: Afterwards
    ) -> "_native.Operation[None]":
        room = tensors.room_for(outputs, self._size, afterwards)
        _check_size("input", tensor, outputs[self._rank].numel())
        return self._group.all_gather_into(readable(tensor), room, tensors.counts(outputs))

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work | None:
        afterwards: Afterwards = []
        return self._end([self._all_gather_list(only(outputs), only(inputs), afterwards)], outputs[0], afterwards, opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work | None:
        """`outputs` has a list for each rank, with a tensor for each input."""
        if len(outputs) != self._size or any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ValueError(f"the outputs must be {self._size} lists, each of {len(inputs)} tensors")
        afterwards: Afterwards = []
        columns = zip(inputs, *outputs, strict=True)
        operations = [self._all_gather_list(of_input, tensor, afterwards) for tensor, *of_input in columns]
        return self._end(operations, [tensor for of_rank in outputs for tensor in of_rank], afterwards, opts)

    def _all_gather(self, output: Tensor, tensor: Tensor, afterwards: Afterwards) -> "_native.Operation[None]":
        _check_size("output", output, self._size * tensor.numel())
        room = writable(output, afterwards)
        return self._group.all_gather_into(readable(apart(tensor, output, self._rank * tensor.nbytes)), room, None)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Options) -> Work | None:
        afterwards: Afterwards = []
        return self._end([self._all_gather(output, tensor, afterwards)], [output], afterwards, opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options) -> Work | None:
        afterwards: Afterwards = []
        operations = [self._all_gather(*pair, afterwards) for pair in zip(outputs, inputs, strict=True)]
        return self._end(operations, outputs, afterwards, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work | None:
        tensor, root = only(inputs), opts.rootRank
        afterwards: Afterwards = []
        view = room = readable(tensor)
        if root == self._rank:
            room = tensors.room_for(only(outputs), self._size, afterwards)
            for output in outputs[0]:
                _check_size("output", output, tensor.numel())
        return self._end([self._group.gather_into(view, room, root)], outputs[0] if outputs else [], afterwards, opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Options) -> Work | None:
        afterwards: Afterwards = []
        view = room = readable(tensor)
        if opts.rootRank == self._rank:
            _check_size("output", output, self._size * tensor.numel())
            room = writable(output, afterwards)
        return self._end([self._group.gather_into(view, room, opts.rootRank)], [output], afterwards, opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options) -> Work | None:
        output, root = only(outputs), opts.rootRank
        afterwards: Afterwards = []
        view = room = writable(output, afterwards)
        if root == self._rank:
            for tensor in only(inputs):
                _check_size("input", tensor, output.numel())
            view = readable(tensors.joined(inputs[0], self._size))
        return self._end([self._group.scatter_into(view, room, root)], outputs, afterwards, opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options) -> Work | None:
        output, shares = only(outputs), only(inputs)
        reduce, term = tensors.reduction(opts.reduceOp, tensors.joined(shares, self._size))
        _check_size("output", output, shares[self._rank].numel())
        afterwards: Afterwards = []
        room = writable(output, afterwards)
        operation = self._group.reduce_scatter_into(readable(term), room, reduce, tensors.counts(shares))
        return self._end([operation], outputs, afterwards, opts)

    def _reduce_scatter(
        self, output: Tensor, tensor: Tensor, op: dist.ReduceOp, afterwards: Afterwards
    ) -> "_native.Operation[None]":
        _check_size("input", tensor, self._size * output.numel())
        reduce, term = tensors.reduction(op, tensor)
        room, term = writable(output, afterwards), apart(term, output, -self._rank * output.nbytes)
        return self._group.reduce_scatter_into(readable(term), room, reduce, None)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Options) -> Work | None:
        afterwards: Afterwards = []
        return self._end([self._reduce_scatter(output, tensor, opts.reduceOp, afterwards)], [output], afterwards, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options
    ) -> Work | None:
        afterwards: Afterwards = []
        pairs = zip(outputs, inputs, strict=True)
        operations = [self._reduce_scatter(*pair, opts.reduceOp, afterwards) for pair in pairs]
        return self._end(operations, outputs, afterwards, opts)

    def _counts_of_rows(self, tensor: Tensor, given: list[int]) -> list[int]:
        total = len(tensor) if tensor.dim() != 0 else 1
        rows = given or [total // self._size] * self._size
        if len(rows) != self._size or sum(rows) != total or min(rows) < 0:
            raise ValueError(
                f"{total} rows cannot be split {f'as {given}' if given else 'evenly'} among {self._size} ranks"
            )
        return [tensors.count(tensor, each * tensor.shape[1:].numel()) for each in rows]

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Options
    ) -> Work | None:
        afterwards: Afterwards = []
        sent, received = self._counts_of_rows(tensor, input_rows), self._counts_of_rows(output, output_rows)
        room = writable(output, afterwards)
        source = apart(tensor, output)
        return self._end(
            [self._group.all_to_all_into(readable(source), room, sent, received)], [output], afterwards, opts
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options) -> Work | None:
        afterwards: Afterwards = []
        view, room = readable(tensors.joined(inputs, self._size)), tensors.room_for(outputs, self._size, afterwards)
        operation = self._group.all_to_all_into(view, room, tensors.counts(inputs), tensors.counts(outputs))
        return self._end([operation], outputs, afterwards, opts)

    def barrier(self, opts: Options) -> Work | None:
        """Like Gloo's, it also waits for this rank's earlier collectives."""
        earlier = list(self._under_way)

        def await_earlier() -> None:
            for work in earlier:
                with contextlib.suppress(BackendError):  # which is for whoever waits for that work
                    work.wait()

        return self._end([self._group.barrier()], [], [await_earlier], opts)

    def _task(self, rank: int) -> str:
        if not 0 <= rank < self._size:
            raise ValueError(f"there is no rank {rank} in a group of {self._size}")
        return self._tasks[rank]

    def _transfer(self, operation: "_native.Operation[Any]", given: list[Tensor], afterwards: Afterwards) -> Transfer:
        operation.start(None)
        work = Transfer([operation], given, afterwards, self._translate, set())
        work.seconds = self._seconds
        return work

    def send(self, given: list[Tensor], rank: int, tag: int) -> Work:
        data = readable(only(given), as_bytes=True)
        return self._transfer(self._channels.send_from(self._task(rank), f"{self._channel}{tag}", data), given, [])

    def recv(self, given: list[Tensor], rank: int, tag: int) -> Work:
        afterwards: Afterwards = []
        room = writable(only(given), afterwards, as_bytes=True)
        operation = self._channels.recv_into(self._task(rank), f"{self._channel}{tag}", room)
        work = self._transfer(operation, given, afterwards)
        work.sender = rank
        return work

    def recv_anysource(self, given: list[Tensor], tag: int) -> Work:
        tensor = only(given)
        readable(tensor)  # to refuse it before a value is taken
        operation = self._channels.recv_any(f"{self._channel}{tag}")

        def store() -> None:
            sender, data = operation.result()
            if data.nbytes > tensor.nbytes:
                raise Error(Code.out_of_range, f"it sent {data.nbytes} bytes, for a tensor of {tensor.nbytes}", sender)
            tensors.assign_bytes(tensor, data)
            work.sender = self._tasks.index(sender)

        work = self._transfer(operation, given, [store])
        return work

    def monitored_barrier(self, opts: Options, wait_all_ranks: bool) -> None:
        """Rank 0 hears from each rank and then answers. The errors have the words that tests look for in Gloo's."""
        self._monitored_barriers += 1
        name, nothing = f"{self._channel}barrier {self._monitored_barriers}", readable(torch.empty(0, device="cpu"))
        timeout = opts.timeout.total_seconds()
        seconds = timeout if timeout >= 0 else self._seconds
        if self._rank != 0:
            try:
                self._channels.send(self._tasks[0], name, nothing).wait(self._seconds)
                if late := self._channels.recv(self._tasks[0], name).wait(self._seconds).tolist():
                    raise Error(Code.aborted, f"it gave up waiting for {self._tasks[int(late[0])]}")
            except Error as error:
                said = f"Rank {self._rank} successfully reached monitoredBarrier, but received errors while waiting "
                message = f"{said}for send/recv from rank 0: {self._translate(error)}"
                raise BackendError(error.code, message) from None
            return

        until, late = time.monotonic() + seconds, []
        for rank in range(1, self._size):
            try:
                if not late or wait_all_ranks:
                    self._channels.recv(self._tasks[rank], name).wait(until - time.monotonic())
            except Error:
                late.append(rank)
        who = f"{'Ranks' if wait_all_ranks else 'Rank'} {', '.join(map(str, late))} failed to pass"
        message = f"{who if seconds > 0 else 'Rank 0 timed out in'} monitoredBarrier in {seconds * 1000:.0f} ms"
        for task in self._tasks[1:]:
            with contextlib.suppress(Error):
                self._channels.send(task, name, readable(torch.tensor(late, device="cpu"))).wait(self._seconds)
        if late:
            raise BackendError(Code.deadline_exceeded, message)

    @property
    def options(self) -> c10d.Backend.Options:
        return c10d.Backend.Options("coterie", timedelta(seconds=self._seconds))

    def shrink(self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts_override: Options = None) -> "Backend":
        """The others form a group of their own, for which they need neither the excluded ranks nor the store."""
        session, group = self._members
        staying = [task for rank, task in enumerate(self._tasks) if rank not in ranks_to_exclude]
        try:
            smaller = session.group(f"{group.name}-", staying, timeout=self._seconds)
        except Error as error:
            raise self._translate(error) from None
        global_ranks = [self._global_ranks[task] for task in staying]
        return Backend(Members(session, smaller), global_ranks, timedelta(seconds=self._seconds), self._owns_server)

    def _leave(self) -> bool:
        """Whether the server is no longer needed."""
        _in_use.discard(self)
        if not self._owns_server:
            return False
        self._group.close().wait(None)
        return all(other._members.session is not self._members.session for other in list(_in_use))

    def shutdown(self) -> None:
        """Lets this rank's collectives end, and delivers what it has sent."""
        for work in list(self._under_way):
            with contextlib.suppress(BackendError):
                work.wait()
        if self._leave():
            self._members.session.server.stop()

    def abort(self) -> None:
        """Fails the waits of this rank at once, and then those that others have for it."""
        if self._leave():
            self._members.session.server.stop_async()

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = timeout.total_seconds()

    def get_error(self) -> c10d.ErrorType:
        return c10d.ErrorType.COMM_ERROR if self.loss else c10d.ErrorType.SUCCESS

    def getBackendName(self) -> str:
        return "coterie"

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero."""

    def _get_sequence_number_for_group(self) -> int:
        return self._calls
