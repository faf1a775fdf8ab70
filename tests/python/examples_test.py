import os
import re
import sys
from pathlib import Path

import pytest
from conftest import kept_port, launch, run

EXAMPLES = Path(__file__).resolve().parents[2] / "docs/examples/python"


def test_the_tour_is_the_manuals():
    run(launch(3, "--", sys.executable, EXAMPLES / "tour.py"))
    lines = {line.strip() for name in ("tour.py", "elastic.py") for line in (EXAMPLES / name).read_text().splitlines()}
    for block in re.findall(r"```python\n(.*?)```", (EXAMPLES.parents[1] / "python.md").read_text(), re.DOTALL):
        assert "init_process_group" in block or {line.strip() for line in block.splitlines()} - {"..."} <= lines


def test_gpt2_gives_the_tokens_of_one_process(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    words = {word: number for number, word in enumerate(["<|endoftext|>", *"abcdefghijklmnopqrstuvwxyz"])}
    GPT2Tokenizer(vocab=words, merges=[]).save_pretrained(tmp_path)
    sizes = {"vocab_size": len(words), "n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(**sizes))
    for parameter in model.parameters():
        parameter.data.normal_()  # so that the biases count too
    model.double().save_pretrained(tmp_path)
    with kept_port() as port:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
        example = [EXAMPLES / "gpt2.py", "abc", "--model", tmp_path, "--tokens=12", "--turns=1"]
        done = run([*torchrun, "--nproc-per-node=2", *example], 180, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert re.match(r"abc.{12}", done.stdout) and "Coterie: " in done.stdout


@pytest.mark.skipif(not os.path.isdir("/usr/share/datasets/fashion-mnist"), reason="no dataset-fashion-mnist")
def test_training_survives_a_kill_and_takes_the_replacement_in(tmp_path):
    # The survivors are slowed until the replacement is there, however long its imports take.
    patient = """
import runpy, sys, time, torch, torch.distributed as dist
usual = torch.optim.lr_scheduler.LinearLR.step
def step(self):
    time.sleep(0.2 * (dist.is_initialized() and dist.get_world_size() == 2))
    usual(self)
torch.optim.lr_scheduler.LinearLR.step = step
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
    example = [sys.executable, "-c", patient, EXAMPLES / "elastic.py", "--steps=600", "--kill=1"]
    done = run(launch(3, "--restarts=1", "--", *example), 300)
    assert re.search(r"\[0\] step 60: 2 ranks", done.stdout) and re.search(r"\[1\] step [1-9]\d+: 3 ranks", done.stdout)
    (right,) = {*re.findall(r"(\d+) of 10000 right", done.stdout)}
    assert int(right) > 8300 and done.stdout.count("right") == 3
