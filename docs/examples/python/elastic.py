"""Data-parallel training on Fashion-MNIST that goes on when a rank is killed, and takes its replacement in.

coterie launch -n 3 --restarts 1 -- python elastic.py --kill 1
"""

import argparse
import gzip
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import coterie.torch

BATCH = 192


def load(folder: Path, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    def read(name: str, header: int) -> torch.Tensor:
        data = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 784), read("labels-idx1", 8).long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--kill", type=int, metavar="RANK", help="this rank gets SIGKILL after a tenth of the steps")
    arguments = parser.parse_args()
    if not (arguments.data / "train-images-idx3-ubyte.gz").exists():
        parser.error(f"Fashion-MNIST is not in {arguments.data}: install dataset-fashion-mnist, or give --data")
    images, labels = load(arguments.data, "train")

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, arguments.steps)
    first_life = os.environ.get("COTERIE_RESTART_COUNT", "0") == "0"
    last_ranks, last_end = 0, time.monotonic()

    def step(ddp: nn.Module, number: int) -> None:
        nonlocal last_ranks, last_end
        rank, ranks = dist.get_rank(), dist.get_world_size()
        if first_life and (rank, number) == (arguments.kill, arguments.steps // 10) and last_ranks == ranks:
            os.kill(os.getpid(), signal.SIGKILL)

        # A step has the same batch, and so the same gradient, however many ranks share it.
        batch = torch.randint(len(images), [BATCH], generator=torch.Generator().manual_seed(number))[rank::ranks]
        loss = nn.functional.cross_entropy(ddp(images[batch] / 255), labels[batch], reduction="sum")
        torch.autograd.backward(loss * ranks / BATCH)
        optimizer.step()
        schedule.step()

        if ranks != last_ranks:
            print(f"step {number}: {ranks} ranks, after {time.monotonic() - last_end:.3f} s", flush=True)
        last_ranks, last_end = ranks, time.monotonic()

    coterie.torch.train_elastically(step, arguments.steps, model, optimizer, schedule)
    images, labels = load(arguments.data, "t10k")
    print(f"{int((model(images / 255).argmax(1) == labels).sum())} of {len(labels)} right")


if __name__ == "__main__":
    main()
