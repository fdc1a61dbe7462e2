"""Times the RL workloads of workloads.json through a pool, on random weights. docs/benchmarks.md has the method."""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch

import rollout

HERE = Path(__file__).parent
WORKLOADS = json.loads((HERE / "workloads.json").read_text())


def requests_for(
    groups: list[dict], vocab_size: int, sampling: dict
) -> tuple[list[list[int]], list[rollout.SamplingParams]]:
    """A request per sample. Prompts are drawn afresh, so that no run profits from the cache of the last."""
    rng, prompts, params = np.random.default_rng(), [], []
    for group in groups:
        prompt = rng.integers(min(vocab_size, 100_000), size=group["prompt_len"]).tolist()
        for length in group["output_lens"]:
            prompts.append(prompt)
            params.append(rollout.SamplingParams(max_tokens=length, ignore_eos=True, **sampling))
    return prompts, params


def time_run(pool: rollout.RolloutPool, prompts: list, params: list, way: str) -> float:
    start = time.perf_counter()
    if way == "submit":
        outputs = [future.result() for future in list(map(pool.submit, prompts, params))]
    else:
        outputs = pool.generate(prompts, params)
    seconds = time.perf_counter() - start
    assert [len(output.outputs[0].logprobs) for output in outputs] == [own.max_tokens for own in params]
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder under shapes/, or any folder with a config.json")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--ways", nargs="+", choices=["generate", "submit"], default=["generate"])
    parser.add_argument("--sampling", type=json.loads, default={}, help="more sampling parameters, as JSON")
    parser.add_argument("--runs", type=int, default=1)
    args = parser.parse_args()
    folder = HERE / "shapes" / args.shape if (HERE / "shapes" / args.shape).is_dir() else Path(args.shape)
    vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]

    rollout.start_local_ray()
    start = time.perf_counter()
    options = {"loader": "dummy", "max_model_len": 8192, "max_num_seqs": 512, "gpu_memory_utilization": 0.92}
    with rollout.RolloutPool(folder, devices=["cuda:0" if torch.cuda.is_available() else "cpu"], **options) as pool:
        tokens = pool.stats()["kv_capacity_tokens"]
        print(f"{folder.name}: ready in {time.perf_counter() - start:.1f} s, KV cache of {tokens} tokens")
        time_run(
            pool, *requests_for([{"prompt_len": 64, "output_lens": [8] * 4}], vocab_size, args.sampling), "generate"
        )
        for name in args.workloads:
            tokens = sum(sum(group["output_lens"]) for group in WORKLOADS[name])
            for way in args.ways:
                times = [
                    time_run(pool, *requests_for(WORKLOADS[name], vocab_size, args.sampling), way)
                    for _ in range(args.runs)
                ]
                runs = " ".join(f"{seconds:.2f}" for seconds in times)
                print(f"{name:12} {way:8} {runs} s  {tokens / min(times):8.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
