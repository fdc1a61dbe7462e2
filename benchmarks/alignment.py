"""What `rollout.align` gains and costs on one GPU. docs/benchmarks.md has the method."""

import argparse
import contextlib
import copy
import gc
import json
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from engines import IN_FP8
from transformers import AutoConfig, AutoModelForCausalLM

import rollout

SHAPES = Path(__file__).parent / "shapes"
BATCHES = {
    "1x1024": [1024],
    "1x4096": [4096],
    "4x4096": [4096] * 4,
    "16x512": [512] * 16,
    "8 padded to 2048": list(range(256, 2049, 256)),
}
Logprobs = Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor]


def from_full_logits(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    logits = model(ids, mask, use_cache=False).logits[:, :-1]
    return logits.log_softmax(dim=2, dtype=torch.float32).gather(2, ids[:, 1:, None])[:, :, 0] * mask[:, 1:]


def batch(lengths: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randint(100_000, mask.shape).cuda(), mask.long().cuda()


def with_lora(model: Any) -> Any:
    """Adapters that change each weight by about 1%."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.003)
    return adapted


@torch.no_grad()
def gap(stock: Any, aligned: Any, engine_for: Callable[[], Any]) -> Iterator[dict[str, Any]]:
    """The absolute difference from the engine's logprobs, over sampled tokens."""
    prompts = [batch([length])[0][0].tolist() for length in (64, 7168)]
    with engine_for() as engine:
        for name, model in (("stock", stock), ("aligned", aligned)):
            engine.update_weights(model)
            for temperature in (1.0, 0.7):
                params = rollout.SamplingParams(n=4, ignore_eos=True, temperature=temperature, max_tokens=1024)
                samples = rollout.to_tensors(engine.generate(prompts, params), device="cuda")
                logprobs = rollout.token_logprobs(
                    model, samples["input_ids"], samples["attention_mask"], temperature=temperature
                )
                gaps = (logprobs - samples["logprobs"][:, 1:])[samples["completion_mask"][:, 1:] == 1].abs()
                case = {"temperature": temperature, "model": name}
                yield case | {"mean": gaps.mean().item(), "largest": gaps.max().item()}


def gradient(stock: Any, aligned: Any, _: Any) -> Iterator[dict[str, Any]]:
    """The norm of the difference from the fp32 gradient, relative to that gradient's norm."""

    def gradients(model: Any, logprobs: Logprobs) -> tuple[torch.Tensor, ...]:
        loss = (logprobs(model, ids, mask) * advantages).sum()
        return torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])

    def norm(parts: Iterable[torch.Tensor]) -> float:
        return math.hypot(*(part.norm().item() for part in parts))

    (ids, mask), advantages = batch([2048, 700]), torch.randn(2, 1).cuda()
    exact = gradients(copy.deepcopy(stock).float(), from_full_logits)
    for name, model, logprobs in (("stock", stock, from_full_logits), ("aligned", aligned, rollout.token_logprobs)):
        yield {"model": name, "error": norm(map(torch.sub, gradients(model, logprobs), exact)) / norm(exact)}


def cost(stock: Any, aligned: Any, _: Any, repeats: int) -> Iterator[dict[str, Any]]:
    """Forward plus backward: the median time after two warm-ups, and the peak memory with the model's weights.

    The ways take turns, since the host's speed drifts.
    """
    ways = {
        "stock, full logits": (stock, from_full_logits),
        "stock": (stock, rollout.token_logprobs),
        "aligned": (aligned, rollout.token_logprobs),
    }
    for checkpointing in (False, True):
        for model in (stock, aligned):
            model.gradient_checkpointing_enable() if checkpointing else model.gradient_checkpointing_disable()
        for name, lengths in BATCHES.items():
            inputs = batch(lengths)
            rounds = [[step_cost(*way, *inputs) for way in ways.values()] for _ in range(2 + repeats)]
            figures = dict(zip(ways, map(summary, zip(*rounds[2:], strict=True)), strict=True))
            yield {"batch": name, "checkpointing": checkpointing, **figures}


def step_cost(model: Any, logprobs: Logprobs, *inputs: torch.Tensor) -> tuple[float, int] | None:
    """Seconds and bytes, if it fits."""
    others = torch.cuda.memory_allocated() - sum(p.nbytes for p in model.parameters())
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.synchronize()
    start = time.perf_counter()
    try:
        logprobs(model, *inputs).sum().backward()
        torch.cuda.synchronize()
        return time.perf_counter() - start, torch.cuda.max_memory_allocated() - others
    except torch.OutOfMemoryError:
        return None
    finally:
        model.zero_grad()


def summary(steps: tuple[tuple[float, int] | None, ...]) -> dict[str, float] | str:
    if None in steps:
        return "out of memory"
    times, peaks = zip(*steps, strict=True)
    return {"ms": round(1000 * statistics.median(times), 1), "gib": round(max(peaks) / 2**30, 3)}


PARTS = {part.__name__: part for part in (gap, gradient, cost)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder under shapes/, or any folder with a config.json")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--lora", action="store_true", help="train adapters of rank 16 on every projection")
    parser.add_argument("--fp8", action="store_true", help="for the engine's weights and KV cache")
    parser.add_argument("--layers", type=int, help="keep only so many, for a model that does not fit")
    parser.add_argument("--tensor-parallel-size", type=int, default=1, help="of the engine, whose ranks share the GPU")
    parser.add_argument("--repeats", type=int, default=5, help="how many times a cost is the median of")
    args = parser.parse_args()
    folder = SHAPES / args.shape if (SHAPES / args.shape).is_dir() else Path(args.shape)
    config, size = AutoConfig.from_pretrained(folder).get_text_config(), args.tensor_parallel_size
    if args.layers:
        config.num_hidden_layers = args.layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[: args.layers]

    def engine_for() -> Any:
        options = {"loader": "empty", "config": config, "dtype": "bfloat16", "max_model_len": 8192, "max_num_seqs": 8}
        options |= IN_FP8 if args.fp8 else {}
        if size == 1:
            return rollout.Engine(folder, kv_cache_bytes=1 << 32, **options)
        ranks = {"devices": [0] * size, "tensor_parallel_size": size, "share_gpus_for_tests": True}
        return rollout.RolloutPool(folder, kv_cache_bytes=1 << 30, **ranks, **options)

    torch.manual_seed(0)
    with torch.device("cuda"):
        stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    stock = with_lora(stock) if args.lora else stock
    with engine_for() if size > 1 or args.fp8 else contextlib.nullcontext() as engine:
        aligned = rollout.align(copy.deepcopy(stock), like=engine)
    parts = PARTS | {"cost": partial(cost, repeats=args.repeats)}
    for name in args.parts:
        gc.collect()  # what an earlier part left must not be freed while memory is measured
        for figures in parts[name](stock, aligned, engine_for):
            print(json.dumps({"shape": folder.name, "part": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
