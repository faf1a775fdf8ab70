"""GPT-2, split by tensor parallelism. It checks the tokens against one process's, and times Coterie beside Gloo.

torchrun --nproc-per-node 2 gpt2.py "A prompt"
"""

import argparse
import copy
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, GPT2LMHeadModel


class Columns(torch.nn.Module):
    """This rank's share of a layer's outputs, or of each of its `parts`: query, key and value."""

    def __init__(self, layer: Any, parts: int = 1) -> None:  # noqa: ANN401
        super().__init__()
        self.weight, self.bias = (
            whole.unflatten(-1, (parts, dist.get_world_size(), -1))[..., dist.get_rank(), :].flatten(-2).contiguous()
            for whole in (layer.weight.data, layer.bias.data)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        share: torch.Tensor = x @ self.weight + self.bias
        return share


class Rows(torch.nn.Module):
    """A layer whose input is a `Columns` share. The ranks add up their parts of its output."""

    group: Any = None

    def __init__(self, layer: Any) -> None:  # noqa: ANN401
        super().__init__()
        self.weight = layer.weight.data.chunk(dist.get_world_size())[dist.get_rank()].clone()
        self.bias = layer.bias.data

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        part = x @ self.weight
        dist.all_reduce(part, group=Rows.group)
        total: torch.Tensor = part + self.bias
        return total


class Vocabulary(torch.nn.Module):
    """Each rank scores a share of the vocabulary, and all get the whole."""

    def __init__(self, layer: Any) -> None:  # noqa: ANN401
        super().__init__()
        self.words = len(layer.weight)
        padded = torch.nn.functional.pad(layer.weight.data, (0, 0, 0, -self.words % dist.get_world_size()))
        self.weight = padded.chunk(dist.get_world_size())[dist.get_rank()].clone()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        share = x @ self.weight.T
        shares = [torch.empty_like(share) for _ in range(dist.get_world_size())]
        dist.all_gather(shares, share, group=Rows.group)
        return torch.cat(shares, -1)[..., : self.words]


def split(model: Any) -> Any:  # noqa: ANN401
    for block in model.transformer.h:
        block.attn.c_attn, block.attn.c_proj = Columns(block.attn.c_attn, parts=3), Rows(block.attn.c_proj)
        block.attn.split_size //= dist.get_world_size()
        block.mlp.c_fc, block.mlp.c_proj = Columns(block.mlp.c_fc), Rows(block.mlp.c_proj)
    model.lm_head = Vocabulary(model.lm_head)
    return model


@torch.inference_mode()
def generate(model: Any, prompt: list[int], count: int) -> list[int]:  # noqa: ANN401
    tokens: list[int] = []
    cache = None
    while len(tokens) < count:
        output = model(torch.tensor([tokens[-1:] or prompt]), past_key_values=cache, logits_to_keep=1)
        tokens.append(int(output.logits[0, -1].argmax()))
        cache = output.past_key_values
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The best way to split a model is")
    parser.add_argument("--model", default="openai-community/gpt2", help="its name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.turns) < 1:
        parser.error("--tokens and --turns start at 1")

    dist.init_process_group("coterie")
    groups = {"Coterie": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    whole = GPT2LMHeadModel.from_pretrained(arguments.model)
    prompt = tokenizer.encode(arguments.prompt) or [tokenizer.bos_token_id]
    if whole.config.n_head % dist.get_world_size() != 0:
        parser.error(f"the number of processes must divide the model's {whole.config.n_head} heads")
    if len(prompt) + arguments.tokens > whole.config.n_positions:
        parser.error(f"the model takes {whole.config.n_positions} tokens, those of the prompt included")
    expected = generate(whole, prompt, arguments.tokens)
    model = split(copy.deepcopy(whole))

    rates: dict[str, list[float]] = {name: [] for name in groups}
    for _ in range(arguments.turns):
        for name, Rows.group in groups.items():
            dist.barrier()
            start = time.perf_counter()
            tokens = generate(model, prompt, arguments.tokens)
            rates[name].append(len(tokens) / (time.perf_counter() - start))
            if tokens != expected:
                sys.exit(f"with {name} the tokens differ from those of one process: {tokenizer.decode(tokens)!r}")
    if dist.get_rank() == 0:
        print(arguments.prompt + tokenizer.decode(expected), "\n\nThe tokens are those of one process.")
        for name, each in rates.items():
            print(f"{name}: {statistics.median(each):.1f} tokens a second")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
