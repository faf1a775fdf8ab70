"""GPT-2's tokens a second: the demo on two workers, in turns with `transformers` and llama.cpp in one process each.

    ./dev demo --generate Hello  # which builds it, and fetches the model
    ./dev python bench/peers/generation.py build/docs/examples/generate .cache/models/openai-community/gpt2

All run on every core that this process may use, always take the likeliest token, and must give the same text. The
time to the first token is left out.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found]
from transformers import AutoTokenizer, GPT2LMHeadModel  # type: ignore[import-not-found]

PROMPT = "The capital of France is"
TOKENS = 128
CORES = len(os.sched_getaffinity(0))
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

Run = Callable[[], tuple[float, str]]


def command(words: list[str], rate: str) -> Run:
    def run() -> tuple[float, str]:
        ended = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
        return float(re.findall(rate, ended.stderr)[-1]), ended.stdout

    return run


def in_transformers(model: Any, tokeniser: Any) -> Run:  # noqa: ANN401
    """A plain loop over the model with its cache, which is faster than `generate`."""

    def run() -> tuple[float, str]:
        tokens, cache, times = tokeniser(PROMPT)["input_ids"], None, []
        new = tokens[:]
        for _ in range(TOKENS):
            result = model(torch.tensor([new]), past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache, new = result.past_key_values, [int(result.logits[0, -1].argmax())]
            tokens += new
            times.append(time.perf_counter())
        return (TOKENS - 1) / (times[-1] - times[0]), tokeniser.decode(tokens, clean_up_tokenization_spaces=False)

    return run


def write_gguf(model: Any, folder: Path, file: Path) -> None:  # noqa: ANN401
    """llama.cpp's own converter is not packaged. Vectors and the positions stay in f32, as it leaves them."""
    import gguf  # type: ignore[import-not-found]

    config, tokeniser = model.config, json.loads((folder / "tokenizer.json").read_text())["model"]
    writer = gguf.GGUFWriter(file, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(tokeniser["vocab"], key=tokeniser["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokeniser["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer)
    for name, weights in model.named_parameters():
        stored = (weights.T if ".c_" in name and weights.ndim == 2 else weights).detach().contiguous()
        short = stored.ndim == 2 and "wpe" not in name and stored.dtype != torch.float32
        kind = gguf.GGMLQuantizationType["BF16" if stored.dtype == torch.bfloat16 else "F16"] if short else None
        array = (stored.view(torch.uint8) if short else stored.float()).numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_bandwidth(memory: torch.Tensor) -> float:
    """Bytes a second, at the best of five sums on all cores."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        memory.sum()
        times.append(time.perf_counter() - start)
    return int(memory.nbytes) / min(times)


def compare(given: argparse.Namespace, scratch: Path) -> None:
    torch.set_num_threads(CORES)
    model = GPT2LMHeadModel.from_pretrained(given.model, dtype=DTYPES[given.dtype])
    flags = [f"--model={given.model}", f"--generate={PROMPT}", f"--tokens={TOKENS}", f"--dtype={given.dtype}"]
    runs = {
        "coterie": command([given.program, *flags], r"([0-9.]+) a second"),
        "transformers": in_transformers(model, AutoTokenizer.from_pretrained(given.model)),
    }
    if given.llama:
        write_gguf(model, given.model, scratch / "model.gguf")
        flags = ["-m", str(scratch / "model.gguf"), "-p", PROMPT, "-n", str(TOKENS), "-t", str(CORES), "--temp", "0"]
        runs["llama.cpp"] = command([given.llama, *flags, "-no-cnv"], r" eval time .* ([0-9.]+) tokens per second")

    weights = sum(each.nbytes for name, each in model.named_parameters() if "wpe" not in name)
    memory, bandwidths = torch.ones(weights // 4), []
    rates: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(given.turns):
        texts = {}
        for name, run in runs.items():
            rate, text = run()
            rates[name].append(rate)
            # Rounding to 16 bits changes a token sooner or later.
            texts[name] = text.strip()[: None if given.dtype == "f32" else len(PROMPT) + 4]
        if len(set(texts.values())) != 1:
            raise SystemExit(f"the texts differ: {texts}")
        bandwidths.append(read_bandwidth(memory))

    bandwidth = statistics.median(bandwidths)
    print(
        f"{given.dtype}, {CORES} cores, {weights / 1e6:.0f} MB for a token, memory read at {bandwidth / 1e9:.1f} GB/s"
    )
    for name, samples in rates.items():
        median = statistics.median(samples)
        ratio = statistics.median(ours / theirs for ours, theirs in zip(rates["coterie"], samples, strict=True))
        print(f"{name:13}{median:6.1f} tokens/s ({min(samples):.1f} to {max(samples):.1f}),", end=" ")
        print(f"{median * weights / bandwidth:4.0%} of the bandwidth; Coterie is {ratio:.2f} times as fast")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("program")
parser.add_argument("model", type=Path)
parser.add_argument("--dtype", choices=DTYPES, default="f32")
parser.add_argument("--turns", type=int, default=5)
parser.add_argument("--llama", help="the path of llama-completion; this needs the package gguf")
with tempfile.TemporaryDirectory() as temporary, torch.inference_mode():
    compare(parser.parse_args(), Path(temporary))
