"""The task that the examples share: sums of two digits, with a reward that can be checked."""

import argparse
import random
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from rollout import Completion

MAX_TOKENS = 20


def new_problem(rng: random.Random) -> tuple[list[dict[str, str]], int]:
    """A chat prompt and its answer."""
    a, b = rng.randint(1, 9), rng.randint(1, 9)
    return [{"role": "user", "content": f"What is {a} + {b}?"}], a + b


def reward(sample: Completion, answer: int) -> float:
    """Half for ending on the right number, and half for being brief."""
    numbers = re.findall(r"\d+", sample.text)
    return 0.5 * (numbers[-1:] == [str(answer)]) + 0.5 * (1 - len(sample.token_ids) / MAX_TOKENS)


def add_model_arguments(parser: argparse.ArgumentParser, *, trains: bool = True) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--tiny", action="store_true", help="use a tiny random model, with no download")
    parser.add_argument("--seed", type=int, default=0)
    if trains:
        parser.add_argument("--steps", type=int, default=12)


def device(text: str) -> int | str:
    """A device as a flag names it: a GPU's id or UUID, `cuda:N` or `cpu`."""
    return int(text) if text.isdecimal() else text


def tiny_model(seed: int, hidden_size: int = 64) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    """A random model, and a tokenizer of single characters."""
    vocabulary = {token: i for i, token in enumerate(["<eos>", "_", *"0123456789 +?=.,abcdefghijklmnopqrstuvwxyz"])}
    characters = Tokenizer(models.WordLevel(vocabulary, unk_token="_"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}={% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<eos>", chat_template=template)
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=hidden_size,
        intermediate_size=2 * hidden_size,
        num_hidden_layers=2,
        num_attention_heads=2,
        eos_token_id=0,
    )
    torch.manual_seed(seed)
    return LlamaForCausalLM(config), tokenizer


@contextmanager
def saved(model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast) -> Iterator[str]:
    """A folder that holds them until the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield folder


@contextmanager
def model_from(args: argparse.Namespace) -> Iterator[tuple[str, float]]:
    """The model's name or folder, and a learning rate that suits it."""
    if not args.tiny:
        yield args.model, 2e-5
        return
    with saved(*tiny_model(args.seed)) as folder:
        yield folder, 1e-2
