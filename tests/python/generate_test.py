"""The program in $GENERATE against `transformers`, on DistilGPT2 and on a small model in shards."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

ROOT = Path(__file__).resolve().parents[2]
TEXTS = [
    "The capital of France is",
    "It's  12.5°C in Zürich,\n\n\tthey'VE said: 你好 🙂 ١٢٣ e\u0301\u00a0  <|endoftext|> x  ",
]


@pytest.fixture(scope="module")
def published():
    folder = ROOT / ".cache/models/distilbert/distilgpt2"
    if subprocess.run([ROOT / "docs/examples/gpt2/fetch", "distilbert/distilgpt2", folder]).returncode != 0:
        pytest.skip("DistilGPT2 cannot be downloaded")
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Random weights, with a token for each byte and a few merges."""
    from tokenizers import ByteLevelBPETokenizer

    folder = tmp_path_factory.mktemp("small model")
    tokeniser = ByteLevelBPETokenizer()
    tokeniser.train_from_iterator(TEXTS, vocab_size=280, min_frequency=1, special_tokens=["<|endoftext|>"])
    tokeniser.save(str(folder / "tokenizer.json"))
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 6, "n_embd": 96, "n_positions": 96, "vocab_size": 281}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 8
    model.save_pretrained(folder, max_shard_size="300KB")
    assert (folder / "model.safetensors.index.json").exists()
    return folder


def run(folder, prompt, *flags):
    command = [os.environ["GENERATE"], "--model", folder, "--generate", prompt, *flags]
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=120)


def compare(folder, prompt, scratch, *flags, tolerance=1e-3):
    ended = run(folder, prompt, "--tokens", "12", "--logits", scratch / "logits.npy", *flags)
    assert ended.returncode == 0, ended.stderr
    logits = np.load(scratch / "logits.npy")
    tokeniser = AutoTokenizer.from_pretrained(folder)
    given = tokeniser(prompt)["input_ids"] or [tokeniser.eos_token_id]
    chosen = logits.argmax(axis=1).tolist()
    with torch.no_grad():
        expected = GPT2LMHeadModel.from_pretrained(folder)(torch.tensor([given + chosen[:-1]])).logits[
            0, len(given) - 1 :
        ]
    np.testing.assert_allclose(logits, expected.numpy(), rtol=0, atol=tolerance)
    if tolerance == 1e-3:
        assert chosen == expected.argmax(dim=1).tolist()
    assert len(chosen) == 12 or chosen[-1] == tokeniser.eos_token_id
    text = tokeniser.decode(chosen, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert ended.stdout.replace("\r", "\n") == (prompt + text + "\n").replace("\r\n", "\n").replace("\r", "\n")


@pytest.mark.parametrize("prompt", TEXTS)
def test_a_published_model(published, prompt, tmp_path):
    compare(published, prompt, tmp_path)


@pytest.mark.parametrize(("prompt", "workers"), [(TEXTS[0], "1"), (TEXTS[1], "2"), ("", "3")])
def test_a_model_in_shards(small, prompt, workers, tmp_path):
    compare(small, prompt, tmp_path, "--workers", workers)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f16", 0.05), ("bf16", 0.4)])
def test_half_precision(small, dtype, tolerance, tmp_path):
    compare(small, TEXTS[0], tmp_path, "--dtype", dtype, tolerance=tolerance)


def test_a_snapshot_of_links(small, tmp_path):
    shutil.copytree(small, tmp_path / "blobs")
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    for file in small.iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    compare(snapshot, TEXTS[0], tmp_path)


def test_wrong_input_is_named(small, tmp_path):
    def refused(cause, *arguments):
        ended = run(*arguments)
        assert (ended.returncode, cause in ended.stderr) == (1, True), ended.stderr

    refused("6 heads", small, "a", "--workers", "4")
    refused("the model takes 96", small, "q" * 97)
    refused("not UTF-8", small, b"\xff")
    refused("config.json", tmp_path, "a")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    refused("model_type", tmp_path, "a")
