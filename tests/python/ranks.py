"""Runs a function on the ranks of a process group. They are forked, which saves importing PyTorch again."""

import multiprocessing
import os
import tempfile
import time
from datetime import timedelta

import torch
import torch._dynamo  # noqa: F401 (DDP and the optimizers would import it on each rank)
import torch.distributed as dist

torch.set_num_threads(1)


def in_processes(function, size, codes=None):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=function, args=[rank]) for rank in range(size)]
    try:
        for process in processes:
            process.start()
        until = time.monotonic() + 120
        for process in processes:
            process.join(until - time.monotonic())
        assert [process.exitcode for process in processes] == (codes or [0] * size)
    finally:
        for process in processes:
            process.kill()


def on_ranks(size, *, backend="coterie", timeout=60, transport="auto", codes=None):
    """As a decorator, it calls `function(rank)` at once."""

    def call(function):
        def main(rank):
            os.environ["COTERIE_TRANSPORT"] = transport
            place = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=timeout)}
            dist.init_process_group(backend, f"file://{folder}/store", **place)
            function(rank)
            if dist.is_initialized():
                dist.destroy_process_group()

        with tempfile.TemporaryDirectory() as folder:
            in_processes(main, size, codes)

    return call
