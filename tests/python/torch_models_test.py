"""PyTorch's parallel training, unchanged, against one process."""

import copy
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from conftest import kept_port
from ranks import in_processes, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import coterie.torch

BATCHES = torch.randn(40, 12, 6, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 3)).double()


def make_optimizer(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def train(model, rank=0, ranks=1, steps=4):
    optimizer = make_optimizer(model)
    for batch in BATCHES[:steps]:
        optimizer.zero_grad()
        model(batch[rank::ranks]).square().mean().backward()
        optimizer.step()
    return model


def assert_trained(model, steps=4):
    whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]
    assert_close(whole, list(train(make_model(), steps=steps).parameters()))


def test_ddp(transport):
    @on_ranks(3, transport=transport)
    def _(rank):
        assert_trained(train(nn.parallel.DistributedDataParallel(make_model(rank), bucket_cap_mb=1e-4), rank, 3))


def test_fsdp_with_tensor_parallelism_and_a_checkpoint_for_other_ranks(tmp_path):
    @on_ranks(4)
    def _(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        model = parallelize_module(make_model(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["data"])
        assert_trained(train(model, mesh["data"].get_local_rank(), 2))
        checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "first")

    @on_ranks(3)
    def _(rank):
        model = fully_shard(make_model(5), mesh=init_device_mesh("cpu", (3,)))
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path / "first")
        assert_trained(model)
        checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path / "second").result()


def test_dtensor_moves_between_all_placements():
    @on_ranks(3)
    def _(rank):
        mesh, whole = init_device_mesh("cpu", (3,)), torch.arange(35.0).view(5, 7)
        placements = [Shard(0), Shard(1), Replicate()]
        starts = [distribute_tensor(whole, mesh, [each]) for each in placements]
        for start in [*starts, DTensor.from_local(whole * (rank - 1 + (rank == 1)), mesh, [Partial()])]:
            for placement in placements:
                assert_close(start.redistribute(mesh, [placement]).full_tensor(), whole)


@pytest.mark.parametrize("victim", [0, 2])
def test_elastic_training_ends_as_an_undisturbed_one_would(victim, tmp_path):
    def main(process):
        rank = process if process < 3 else victim
        while process == 3 and not (tmp_path / "two").exists():
            time.sleep(0.01)
        os.environ.update(COTERIE_RANK=str(rank), COTERIE_SIZE="3", COTERIE_MEET_AT=f"127.0.0.1:{port}")
        model, sizes = make_model(rank + 7 * (process == 3)), []
        optimizer = make_optimizer(model)

        def step(ddp, number):
            sizes.append(size := dist.get_world_size())
            loss = ddp(BATCHES[number][dist.get_rank() :: size]).square().mean()
            if (process, number) == (victim, 3):
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            optimizer.step()
            if size == 2:
                (tmp_path / "two").touch()
                time.sleep(0.05 * 1.2 ** sizes.count(2))

        coterie.torch.train_elastically(step, len(BATCHES), model, optimizer)
        assert_trained(copy.deepcopy(model), len(BATCHES))
        assert sizes[-1] == 3 and (2 in sizes) == (process != 3)

    with kept_port() as port:
        in_processes(main, 4, [-signal.SIGKILL * (process == victim) for process in range(4)])
