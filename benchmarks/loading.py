"""Times loading a random safetensors checkpoint from the page cache, against transformers' `from_pretrained`.

Both clocks run from the folder's name until every weight is on the device and has been checked for NaN there, since
`from_pretrained` may otherwise return a mapping of which it has read nothing.
"""

import argparse
import contextlib
import gc
import json
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

import rollout
from rollout.engine.worker import build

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
    load_weights, ends = build.load_weights, []

    def load_and_stop(*arguments: object) -> None:
        load_weights(*arguments)
        ends.append(time.perf_counter())
        raise InterruptedError

    engine, build.load_weights, start = rollout.Engine, load_and_stop, time.perf_counter()
    with contextlib.suppress(InterruptedError):
        engine(folder, device=device, dtype=dtype, max_num_seqs=1, max_model_len=256, kv_cache_bytes=1 << 28)
    build.load_weights = load_weights
    return ends[0] - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=sorted(path.name for path in SHAPES.iterdir()), default="qwen2.5-1.5b")
    parser.add_argument("--layers", type=int, help="fewer than the shape has, for a small disk")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), help="by default the engine's on that device")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    dtype = args.dtype or ("bfloat16" if args.device == "cuda" else "float32")
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(args.shape, args.layers, folder, args.device)  # it also imports the model and starts CUDA
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        print(f"{args.shape}, {size / 1e9:.1f} GB in bfloat16, to {args.device} in {dtype}", flush=True)
        times = {with_transformers: [], with_rollout: []}
        for function in [*times] * args.runs:
            gc.collect()
            torch.cuda.empty_cache()
            times[function].append(function(folder, args.device, dtype))
            print(f"{function.__name__}: {times[function][-1]:.2f} s", flush=True)
    theirs, ours = map(min, times.values())
    print(f"{theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
