"""The calls of torch.distributed. pytorch_suite.py runs PyTorch's own tests of them."""

import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from conftest import eventually, kept_port, run
from ranks import in_processes, on_ranks
from torch.testing import assert_close

import coterie

Op = dist.ReduceOp


def term(rank, dtype, size=6):
    return ((torch.arange(size) + rank) % 3 + (dtype != torch.bool)).to(dtype)


def test_every_reduction_of_every_dtype(transport):
    numbers = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MIN: torch.minimum, Op.MAX: torch.maximum}
    bits = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

    @on_ranks(3, transport=transport)
    def _(rank):
        for dtype in [*floats, torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]:
            for op, combine in (numbers if dtype in floats else numbers | bits).items():
                for size in (6, 60_000):
                    expected = combine(combine(term(0, dtype, size), term(1, dtype, size)), term(2, dtype, size))
                    whole, at_root, share = term(rank, dtype, size), term(rank, dtype, size), expected[::3].clone()
                    dist.reduce_scatter_single(share, whole, op)
                    dist.all_reduce(whole, op)
                    dist.reduce(at_root, 1, op)
                    assert torch.equal(whole, expected) and torch.equal(share, expected.chunk(3)[rank])
                    assert torch.equal(at_root, expected if rank == 1 else term(rank, dtype, size))
        for op, expected in [(Op.AVG, 1), (dist._make_nccl_premul_sum(0.5), 1.5)]:
            dist.all_reduce(tensor := torch.tensor(float(rank)), op)
            assert tensor == expected
        with pytest.raises(coterie.Error, match="bit_and"):
            dist.all_reduce(torch.ones(1), Op.BAND)


def test_odd_tensors():
    @on_ranks(2)
    def _(rank):
        for async_op in (False, True):
            grid = torch.ones(3, 4, requires_grad=True)
            with torch.inference_mode():
                inferred = torch.ones(4)[::2]
            for tensor in (grid[:, 1], grid.T, torch.empty(0), inferred):
                expected = 2 * tensor.detach()
                if work := dist.all_reduce(tensor, async_op=async_op):
                    work.get_future().wait()
                assert torch.equal(tensor, expected)
        small = torch.full([3], rank + 1.0).to(torch.float8_e4m3fn)
        dist.all_gather(gathered := [small.clone(), small.clone()], small)
        assert [each.float().sum() for each in gathered] == [3, 6]
        dist.all_gather(uneven := [torch.empty(1), torch.empty(2, 2)], torch.full([1 + 3 * rank], 1.0 * rank))
        assert [each.sum() for each in uneven] == [0, 4]
        dist.all_to_all_single(dealt := torch.arange(2) + 10 * rank, dealt)
        assert dealt.tolist() == [rank, rank + 10]


def test_wrong_calls_name_their_cause():
    @on_ranks(2)
    def _(rank):
        with pytest.raises(dist.DistBackendError, match=r"rank 1.*\[3\].*rank 0.*\[2\]"):
            dist.all_reduce(torch.ones(2 + rank))
        with pytest.raises(ValueError, match="has 3 elements, and must have 4"):
            dist.all_gather_single(torch.ones(3), torch.ones(2))
        with pytest.raises(ValueError, match="CPU tensors.*cpu:coterie,cuda:nccl"):
            dist.group.WORLD._get_backend(torch.device("cpu")).send([torch.ones(1, device="meta")], 0, 0)
        with pytest.raises(ValueError, match="no reduction SUM of torch.float8"):
            dist.all_reduce(torch.ones(1).to(torch.float8_e5m2))
        dist.barrier()


def test_sends_with_tags_and_from_any_source(transport):
    @on_ranks(3, transport=transport)
    def _(rank):
        if rank != 0:
            for tag in (1, 2):
                dist.send(torch.full([100_000], 10 * rank + tag), 0, tag=tag)
            return
        room = torch.zeros(100_000, 2, dtype=torch.int64)
        senders = {dist.recv(room[:, 0], tag=2): int(room[-1, 0]) for _ in range(2)}
        assert senders == {1: 12, 2: 22} and not room[:, 1].any()
        works = [dist.irecv(room[:, sender - 1], sender, tag=1) for sender in (1, 2)]
        eventually(lambda: all(work.is_completed() for work in works))
        assert room.unique(dim=0).tolist() == [[11, 21]]


def test_futures_coalescing_and_functional_collectives():
    @on_ranks(2)
    def _(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        assert dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait() == 4
        parts = [torch.ones(2), torch.ones(3, dtype=torch.int64)]
        with dist._coalescing_manager():
            for part in parts:
                dist.all_reduce(part)
        assert [part.sum() for part in parts] == [4, 6]
        world, mine = dist.group.WORLD, torch.tensor([1.0, 2.0]) + rank
        assert functional.all_reduce(mine, "avg", world).tolist() == [1.5, 2.5]
        assert functional.all_to_all_single(mine, None, None, world).tolist() == [1 + rank, 2 + rank]
        assert functional.all_gather_into_tensor_coalesced([mine, mine], world)[1].tolist() == [1, 2, 2, 3]
        assert functional.reduce_scatter_tensor_coalesced([mine], "sum", [0], world)[0] == 3 + 2 * rank
        unawaited = torch.ones(1 << 20, 2)[:, 0]
        dist.all_reduce(unawaited, async_op=True)
        dist.barrier()
        assert (unawaited == 2).all()


def test_what_programs_for_gloo_rely_on():
    @on_ranks(2)
    def _(rank):
        if rank == 0:  # a wait that times out can be repeated
            work = dist.all_reduce(total := torch.ones(1), async_op=True)
            with pytest.raises(RuntimeError, match="timeout"):
                work.wait(timedelta(seconds=0.01))
            dist.send(torch.ones(2), 1)
            assert work.wait() and total == 2
        else:  # a receive takes bytes, and fewer than it has room for
            assert dist.recv(room := torch.zeros(3, dtype=torch.int32)) == 0
            assert room.view(torch.float32).tolist() == [1, 1, 0]
            dist.all_reduce(torch.ones(1))

        for _ in range(50):  # callbacks have run when `wait` returns, and both may want the result
            work = dist.all_reduce(sparse := torch.ones(10_000).to_sparse(), async_op=True)
            work.get_future().then(lambda future: future.value()[0].mul_(3))
            assert work.wait() and sparse.sum() == 60_000

        dist.all_gather(outputs := [torch.zeros(1), torch.zeros(1)], torch.ones(1), async_op=True)
        eventually(lambda: outputs[1] == 1)

        whole = torch.arange(4) + rank
        dist.reduce_scatter_single(whole[:2], whole)
        dist.all_gather_single(whole, whole[:2])
        assert whole.tolist() == [1, 3, 5, 7]

        with torch.autocast("cpu"):
            dist.reduce_scatter(half := torch.ones(1).half(), [half.clone(), half.clone()])
        assert half == 2

        dist.all_reduce(dropped := torch.ones(1), async_op=True).wait()
        alive = weakref.ref(dropped.untyped_storage())
        del dropped
        assert alive() is None


def test_a_timeout_names_the_global_rank_and_the_group_goes_on():
    @on_ranks(3)
    def _(rank):
        pair = dist.new_group([1, 2])
        if rank == 1:
            dist.set_timeout(timedelta(seconds=0.1), pair)
            with pytest.raises(dist.DistBackendError, match="timeout.*waiting for rank 2") as caught:
                dist.all_reduce(torch.ones(1), group=pair)
            assert (caught.value.rank, caught.value.code) == (2, coterie.Code.deadline_exceeded)
            with pytest.raises(RuntimeError, match="timeout"):
                dist.irecv(torch.ones(1), 0).wait(timedelta(seconds=0.05))
        dist.barrier()
        if rank == 2:
            dist.all_reduce(late := torch.ones(1), group=pair)
            assert late == 2
        dist.barrier()


def test_a_killed_rank_is_named_and_the_rest_shrink():
    @on_ranks(3, codes=[-signal.SIGKILL, 0, 0])
    def _(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        dist.barrier()
        if rank == 0:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="all_reduce on rank 0"):
            model(torch.ones(2)).sum().backward()
        dist.shrink_group([0])
        dist.all_reduce(total := torch.tensor(rank))
        assert (total, dist.get_rank(), dist.get_world_size()) == (3, rank - 1, 2)


def test_abort_ends_the_waits_of_both_sides():
    @on_ranks(2)
    def _(rank):
        works = [dist.irecv(torch.ones(1), 1 - rank)]
        dist.barrier()
        if rank == 0:
            works.append(dist.all_reduce(torch.ones(1), async_op=True))
            dist.distributed_c10d._abort_process_group()
        for work in works:
            with pytest.raises(dist.DistBackendError) as caught:
                work.wait()
            assert caught.value.code == (coterie.Code.unavailable if rank else coterie.Code.aborted)


def test_a_missing_rank_is_named():
    def main(rank):
        with pytest.raises(dist.DistBackendError, match="rank 1, rank 2 did not join"):
            dist.init_process_group("coterie", store=dist.HashStore(), rank=0, world_size=3, timeout=timedelta(0, 0.1))

    in_processes(main, 1)


def test_one_store_serves_again_and_groups_leave_nothing_behind():
    def main(rank):
        store = dist.TCPStore(
            "127.0.0.1", port, 2, is_master=rank == 0, master_listen_fd=listener if rank == 0 else None
        )
        counts = []
        for attempt in range(6):
            time.sleep(0.05 * (attempt % 2 == rank))
            dist.init_process_group("cpu:coterie", store=store, rank=rank, world_size=2)
            dist.all_reduce(total := torch.tensor(attempt), group=dist.new_group())
            assert total == 2 * attempt
            dist.destroy_process_group()
            counts.append(len(os.listdir("/proc/self/fd")))
        assert counts[-1] <= counts[1] + 1
        store.set(f"done/{rank}", "")
        if rank == 0:
            store.wait(["done/1"])

    with socket.create_server(("127.0.0.1", 0)) as listening:
        port, listener = listening.getsockname()[1], listening.fileno()
        in_processes(main, 2)


@pytest.mark.parametrize("first_host", ["10.9.0.1", "localhost"])
def test_ranks_on_two_hosts_meet(first_host):
    """Ranks 0 and 2 are in one network namespace and rank 1 in another. Some launchers give rank 0 `localhost`."""
    if not hasattr(os, "unshare") or subprocess.run("unshare --net ip link set lo up", shell=True).returncode != 0:
        pytest.skip("it needs Python 3.12, ip and root")

    def shell(commands):
        subprocess.run(commands, shell=True, check=True)

    def main(rank):
        if rank == 1:
            os.unshare(os.CLONE_NEWNET)
            shell(f"ip link set lo up && ip link add far type veth peer name near netns {os.getppid()}")
            shell("ip address add 10.9.0.2/24 dev far && ip link set far up")
            shell(f"nsenter -n -t {os.getppid()} sh -c 'ip address add 10.9.0.1/24 dev near && ip link set near up'")
        else:
            eventually(lambda: b"10.9.0.1" in subprocess.check_output(["ip", "address", "show", "up"]))
        dist.init_process_group("coterie", f"tcp://{first_host if rank == 0 else '10.9.0.1'}:7070", None, 3, rank)
        for ranks in ([0, 1, 2], [1, 2], [0, 2]):
            group = dist.new_group(ranks)
            if rank in ranks:
                dist.all_reduce(total := torch.full([100_000], rank), group=group)
                assert (total == sum(ranks)).all()
        dist.barrier()
        dist.destroy_process_group()

    def near_host(_):
        os.unshare(os.CLONE_NEWNET)
        shell("ip link set lo up")
        in_processes(main, 3)

    in_processes(near_host, 1)


def test_beside_another_back_end():
    """Gloo stands in for NCCL, which needs a GPU."""
    assert str(dist.BackendConfig("cpu:coterie,cuda:nccl")) == "cpu:coterie,cuda:nccl"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    @on_ranks(2, backend="cpu:coterie,cuda:gloo")
    def _(rank):
        assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "coterie"
        dist.all_reduce(total := torch.ones(1))
        assert_close(total, torch.tensor([2.0]))


def test_torchrun_needs_no_import_and_data_loaders_may_fork(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch, torch.distributed as dist
dist.init_process_group("coterie")
for batch in torch.utils.data.DataLoader(range(8), 4, num_workers=2, multiprocessing_context="fork"):
    dist.all_reduce(batch)
print(f"last {batch.tolist()}\\n", end="")
""")
    with kept_port() as port:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
        assert run([*torchrun, "--nproc-per-node=2", tmp_path / "train.py"], 120).stdout == "last [8, 10, 12, 14]\n" * 2
