"""Times loading a random safetensors checkpoint from the page cache, against transformers' `from_pretrained`.

Each run is a fresh process. Both clocks run from the folder's name until every weight is on the device and has been
checked for NaN there, since `from_pretrained` may otherwise return a mapping of which it has read nothing.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

import rollout
from rollout.engine import assembly

SHAPES = Path(__file__).parent / "shapes"


def write_checkpoint(shape: str, layers: int | None, folder: str, device: str) -> None:
    values = json.loads((SHAPES / shape / "config.json").read_text())
    config = AutoConfig.for_model(**values | {"num_hidden_layers": layers or values["num_hidden_layers"]})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=device).tie_weights()
    for parameter in model.parameters():
        parameter.data.uniform_(-0.02, 0.02)
    model.save_pretrained(folder, max_shard_size="4GB")


def with_transformers(folder: str, device: str, dtype: str) -> float:
    start = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype), device_map=device)
    assert torch.stack([end for weight in model.parameters() for end in weight.data.aminmax()]).isfinite().all()
    return time.perf_counter() - start


def with_rollout(folder: str, device: str, dtype: str) -> float:
    """The clock stops before the KV cache and the CUDA graphs are made, which `from_pretrained` has no part like."""
    load_weights, ends = assembly.load_weights, []

    def timed(*arguments: object) -> None:
        load_weights(*arguments)
        ends.append(time.perf_counter())

    assembly.load_weights, engine = timed, rollout.Engine
    start = time.perf_counter()
    engine(folder, device=device, dtype=dtype, max_num_seqs=1, max_model_len=256, kv_cache_bytes=1 << 28).close()
    return ends[0] - start


def warmed(function: Callable[..., float], folder: str, device: str, dtype: str) -> float:
    """Neither side pays for importing the model's code or for starting CUDA."""
    with torch.device("meta"):
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    torch.ones(1, device=device).sum().item()
    return function(folder, device, dtype)


def in_new_process(function: Callable[..., object], *arguments: object) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), logging.disable_progress_bar) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=sorted(path.name for path in SHAPES.iterdir()), default="qwen2.5-1.5b")
    parser.add_argument("--layers", type=int, help="fewer than the shape has, for a small disk")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), help="by default the engine's on that device")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    dtype = args.dtype or ("bfloat16" if args.device == "cuda" else "float32")
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write_checkpoint, args.shape, args.layers, folder, args.device)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        times = {with_transformers: [], with_rollout: []}
        for _ in range(args.runs):
            for function, seconds in times.items():
                seconds.append(in_new_process(warmed, function, folder, args.device, dtype))
    print(f"{args.shape}, {size / 1e9:.1f} GB in bfloat16, to {args.device} in {dtype}")
    for label, seconds in zip(("from_pretrained", "rollout"), times.values(), strict=True):
        print(f"{label}: {', '.join(f'{value:.2f}' for value in seconds)} s")
    theirs, ours = map(min, times.values())
    print(f"{theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
