"""Times the RL workloads of workloads.json on one GPU, with either engine. docs/benchmarks.md has the method."""

import argparse
import asyncio
import gc
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import kernel_times
import numpy as np
import psutil
from engines import ENGINES, IN_FP8, Rollout

HERE = Path(__file__).parent
WORKLOADS = json.loads((HERE / "workloads.json").read_text())
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "active": {"type": "boolean"},
}
SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": RECORD, "required": list(RECORD), "additionalProperties": False},
    "minItems": 100,
    "x-guidance": {"whitespace_flexible": False},
}
"""No sample reaches its end. A random model cannot stay in one string or in white space, where masks are cheap."""


def requests_for(engine: Any, groups: list[dict], **sampling: Any) -> tuple[list[list[int]], list[Any]]:
    """A prompt and parameters per sample. Prompts are drawn afresh, so that no run profits from the last one."""
    rng, prompts, params = np.random.default_rng(), [], []
    for group in groups:
        prompts += [rng.integers(100_000, size=group["prompt_len"]).tolist()] * len(group["output_lens"])
        params += [engine.params(max_tokens=length, ignore_eos=True, **sampling) for length in group["output_lens"]]
    return prompts, params


def timed(
    engine: Any, groups: list[dict], generate: Callable | None = None, **sampling: Any
) -> tuple[float, list[Any]]:
    """A request per sample, all in one call."""
    prompts, params = requests_for(engine, groups, **sampling)
    gc.collect()  # or one run would pay for the garbage of those before it
    start = time.perf_counter()
    outputs = (generate or engine.generate)(prompts, params)
    seconds = time.perf_counter() - start
    for output, asked in zip(outputs, params, strict=True):
        assert asked.max_tokens in (None, len(output.outputs[0].logprobs))
    return seconds, outputs


def new_episodes(groups: list[dict]) -> list[tuple[list[int], list]]:
    """Each is a prompt, and for each turn the length of its sample and the random ids that a tool answers with."""
    rng, episodes = np.random.default_rng(), []
    for group in groups:
        prompt = rng.integers(100_000, size=group["prompt_len"]).tolist()
        for turns in group["turns"]:
            episodes.append((prompt, [(length, rng.integers(100_000, size=tool).tolist()) for length, tool in turns]))
    return episodes


def timed_episodes(engine: Any, groups: list[dict]) -> float:
    """Each round of turns is one call."""
    episodes = new_episodes(groups)
    gc.collect()
    start = time.perf_counter()
    while episodes:
        params = [engine.params(max_tokens=turns[0][0], ignore_eos=True) for _, turns in episodes]
        outputs = engine.generate([prompt for prompt, _ in episodes], params)
        episodes = [
            ([*prompt, *output.outputs[0].token_ids, *turns[0][1]], turns[1:])
            for (prompt, turns), output in zip(episodes, outputs, strict=True)
            if turns[1:]
        ]
    return time.perf_counter() - start


def seconds_for(engine: Any, groups: list[dict]) -> float:
    return timed_episodes(engine, groups) if "turns" in groups[0] else timed(engine, groups)[0]


def submit(engine: Rollout) -> dict[str, float]:
    """grpo through one `submit` per sample."""

    def one_by_one(prompts: list, params: list) -> list:
        return [future.result() for future in list(map(engine.pool.submit, prompts, params))]

    return {"seconds": timed(engine, WORKLOADS["grpo"], one_by_one)[0]}


def truncated(engine: Rollout) -> dict[str, float]:
    """grpo with top-p and top-k."""
    return {"seconds": timed(engine, WORKLOADS["grpo"], top_p=0.95, top_k=50)[0]}


def structured(engine: Rollout) -> dict[str, float]:
    """Half of grpo, which is 256 samples, all of one length: with a JSON schema, and then free."""
    groups = WORKLOADS["grpo"][:32]
    length = min(max(groups[0]["output_lens"]), 512)
    groups = [group | {"output_lens": [length] * len(group["output_lens"])} for group in groups]
    timed(engine, [{"prompt_len": 8, "output_lens": [2]}], structured_outputs={"json": SCHEMA})  # reads the tokenizer
    constrained, free = timed(engine, groups, structured_outputs={"json": SCHEMA})[0], timed(engine, groups)[0]
    return {"seconds": constrained, "seconds_if_free": free, "ratio": constrained / free}


def unknown_lengths(engine: Rollout) -> dict[str, float]:
    """grpo's prompts with samples that end on stop tokens, then with those lengths given beforehand."""
    open_ended = [group | {"output_lens": [None] * len(group["output_lens"])} for group in WORKLOADS["grpo"]]
    unknown, outputs = timed(engine, open_ended, stop_token_ids=range(256))
    lengths = iter(len(output.outputs[0].token_ids) for output in outputs)
    given = [group | {"output_lens": [next(lengths) for _ in group["output_lens"]]} for group in open_ended]
    return {"seconds": unknown, "seconds_if_known": timed(engine, given)[0]}


def tenfold(engine: Rollout) -> dict[str, float]:
    """grpo ten times over in one call, and by how much each process has grown while the outputs are held."""
    processes = {"caller": psutil.Process(), "worker": psutil.Process(engine.pool.workers()[0].pid)}
    before = {name: process.memory_info().rss for name, process in processes.items()}
    seconds, outputs = timed(engine, WORKLOADS["grpo"] * 10)
    growth = {f"{name}_mib": (process.memory_info().rss - before[name]) / 2**20 for name, process in processes.items()}
    return {"seconds": seconds, "tokens": sum(len(output.outputs[0].token_ids) for output in outputs), **growth}


def independent(engine: Rollout) -> dict[str, float]:
    """agent with episodes that do not wait for one another, and how many times the necessary tokens are prefilled."""

    async def run(prompt: list[int], turns: list) -> None:
        for length, tool in turns:
            output = await engine.pool.submit(prompt, engine.params(max_tokens=length, ignore_eos=True))
            prompt = [*prompt, *output.outputs[0].token_ids, *tool]

    async def run_all() -> None:
        await asyncio.gather(*itertools.starmap(run, episodes))

    episodes, before = new_episodes(WORKLOADS["agent"]), engine.pool.stats()["prefill_tokens"]
    needed = sum(group["prompt_len"] for group in WORKLOADS["agent"])
    needed += sum(len(tool) for _, turns in episodes for _, tool in turns)
    gc.collect()
    start = time.perf_counter()
    asyncio.run(run_all())
    return {
        "seconds": time.perf_counter() - start,
        "prefill": (engine.pool.stats()["prefill_tokens"] - before) / needed,
    }


def streamed(engine: Rollout) -> dict[str, float]:
    """grpo through one `stream` per sample, all read in one event loop."""

    async def read(prompt: list[int], params: Any) -> Any:
        async for _ in (stream := engine.pool.stream(prompt, params)):
            pass
        return await stream

    async def read_all(prompts: list, params: list) -> list:
        return await asyncio.gather(*map(read, prompts, params))

    return {"seconds": timed(engine, WORKLOADS["grpo"], lambda *batch: asyncio.run(read_all(*batch)))[0]}


def http(engine: Rollout) -> dict[str, float]:
    """grpo as one concurrent HTTP request per sample, from another process, and then through `generate`."""
    from rollout.server import serve

    def over_http(groups: list[dict]) -> float:
        prompts, params = requests_for(engine, groups)
        settings = [{"max_tokens": each.max_tokens, "ignore_eos": True, "logprobs": 0} for each in params]
        bodies = [{"token_ids": ids, "sampling_params": each} for ids, each in zip(prompts, settings, strict=True)]
        gc.collect()
        command = [sys.executable, str(HERE / "http_client.py"), server.url]
        return float(subprocess.check_output(command, input=json.dumps(bodies), text=True))

    with serve(engine.pool) as server:
        over_http([{"prompt_len": 64, "output_lens": [8] * 4}])
        seconds = over_http(WORKLOADS["grpo"])
    direct = timed(engine, WORKLOADS["grpo"])[0]
    return {"seconds": seconds, "seconds_of_generate": direct, "ratio": seconds / direct}


def score_top_k(engine: Rollout) -> dict[str, float]:
    """Random sequences as long as grpo's samples with their prompts, scored with k=20 and then with `score`."""
    lengths = [group["prompt_len"] + length for group in WORKLOADS["grpo"] for length in group["output_lens"]]
    rng, figures = np.random.default_rng(), {}
    sequences = [rng.integers(100_000, size=length).tolist() for length in lengths]
    for name, score in (("seconds", partial(engine.pool.score_top_k, k=20)), ("seconds_of_score", engine.pool.score)):
        score(sequences[:16])
        gc.collect()
        start = time.perf_counter()
        score(sequences)
        figures[name] = time.perf_counter() - start
    return figures | {"tokens": sum(lengths)}


def profile(engine: Rollout, groups: list[dict]) -> dict[str, float]:
    import ray

    ray.cloudpickle.register_pickle_by_value(kernel_times)
    in_worker = engine.pool._actors[0].__ray_call__.remote
    ray.get(in_worker(kernel_times.start))
    return {"seconds": seconds_for(engine, groups), **ray.get(in_worker(kernel_times.stop))}


VARIANTS = {
    each.__name__: each
    for each in (submit, truncated, structured, unknown_lengths, tenfold, independent, streamed, http, score_top_k)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder under shapes/, or any folder with a config.json")
    parser.add_argument("--engine", choices=ENGINES, default="rollout")
    parser.add_argument("--fp8", action="store_true", help="for the weights and the KV cache")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=[], help="for rollout only")
    parser.add_argument("--profile", nargs="*", choices=WORKLOADS, default=[], help="workloads to break down by kernel")
    parser.add_argument("--kv-cache-bytes", type=int, help="for rollout only")
    parser.add_argument("--speculation", help="for rollout only: a drafter, or none")
    parser.add_argument("--greedy", action="store_true", help="so that shared noise cannot make random drafts right")
    parser.add_argument("--tokenizer", default=TOKENIZER, help="for the variant `structured`")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--output", type=Path, help="a file to append each result to, as a line of JSON")
    args = parser.parse_args()
    if (args.variants or args.profile or args.kv_cache_bytes or args.speculation) and args.engine != "rollout":
        parser.error("--variants, --profile, --kv-cache-bytes and --speculation need --engine rollout")
    folder = HERE / "shapes" / args.shape if (HERE / "shapes" / args.shape).is_dir() else Path(args.shape)

    def report(workload: str, **figures: float) -> None:
        rounded = {name: round(value, 3) for name, value in figures.items()}
        case = {"engine": args.engine, "format": "fp8" if args.fp8 else "bf16", "shape": folder.name}
        line = json.dumps({**case, "workload": workload, **rounded})
        print(line, flush=True)
        if args.output:
            with args.output.open("a") as file:
                print(line, file=file)

    engine = ENGINES[args.engine]()
    engine.params = partial(engine.params, temperature=0.0 if args.greedy else 1.0)
    options = {"kv_cache_bytes": args.kv_cache_bytes} if args.kv_cache_bytes else {}
    options |= {"speculation": None if args.speculation == "none" else args.speculation} if args.speculation else {}
    options |= IN_FP8 if args.fp8 else {}
    options |= {"tokenizer": args.tokenizer} if "structured" in args.variants else {}
    start = time.perf_counter()
    with engine.serving(folder, **options):
        cache = {"kv_tokens": engine.pool.stats()["kv_capacity_tokens"]} if args.engine == "rollout" else {}
        report("start", seconds=time.perf_counter() - start, **cache)
        timed(engine, [{"prompt_len": 64, "output_lens": [8] * 4}])
        for name in args.workloads * args.runs:
            report(name, seconds=seconds_for(engine, WORKLOADS[name]))
        for name in args.variants:
            report(name, **VARIANTS[name](engine))
        for name in args.profile:  # last, since the profiler slows all that follows it
            report(f"profile of {name}", **profile(engine, WORKLOADS[name]))


if __name__ == "__main__":
    main()
