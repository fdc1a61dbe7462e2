"""Times updates, sleep and wake, with the trainer and the worker on one GPU. docs/benchmarks.md has the method."""

import argparse
import gc
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
import torch
from engines import IN_FP8, SETTINGS
from torch import distributed as dist

import rollout
from rollout.common.deadline import Deadline, in_thread
from rollout.distributed.network import ONE_NODE, open_store
from rollout.distributed.process_group import Channel, GroupInitInfo

SHAPES = Path(__file__).parent / "shapes"
GPU = torch.device("cuda", 0)
ROUNDS = 5


def trainer_weights(pool: rollout.RolloutPool) -> dict[str, torch.Tensor]:
    manifest = pool._connection().model.manifest
    empty = {name: torch.empty(shape, dtype=manifest.dtype, device=GPU) for name, shape in manifest.shapes.items()}
    return {name: tensor.normal_(0, 0.02) if tensor.ndim > 1 else tensor.fill_(1) for name, tensor in empty.items()}


def seconds(action: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def seconds_without_garbage(action: Callable[[], Any]) -> float:
    """Otherwise a full collection in the caller would fall in some round."""
    gc.collect()
    return seconds(action)


def summary(name: str, times: list[float]) -> dict[str, float]:
    """The first round opens connections and pins memory, so it stands apart."""
    return {name: statistics.median(times[1:]), f"{name}_worst": max(times[1:]), f"{name}_first": times[0]}


def in_worker(pool: rollout.RolloutPool, function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    """Start `function(worker, *args)` beside the worker's own threads. The result waits for its result."""
    call = pool._actors[0].__ray_call__.remote
    ray.get(call(lambda actor: setattr(actor, "job", in_thread(function, actor._worker.result(), *args))))
    return lambda: ray.get(call(lambda actor: actor.job.result()))


def used_gib() -> float:
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**30


def colocated(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Sleep and wake with the whole GPU, and then updates over IPC. The trainer's copy fits only during a sleep."""
    figures, before = dict[str, Any](), used_gib()
    with rollout.RolloutPool(folder, devices=[0], loader="dummy", **settings) as pool:
        pool.generate([[5] * 4000] * 4, {"max_tokens": 8})
        for name, keep in (("sleep_and_wake_with_weights", True), ("sleep_and_wake_without", False)):
            times = []
            for _ in range(1 + ROUNDS):
                falling = seconds_without_garbage(lambda keep=keep: pool.sleep(keep))
                figures["asleep_gib"] = max(figures.get("asleep_gib", 0), used_gib() - before)
                times.append(falling + seconds_without_garbage(pool.wake_up))
            figures |= summary(name, times)
        pool.sleep(keep_weights=False)
        weights = trainer_weights(pool)
        times = [seconds_without_garbage(lambda: pool.update_weights(weights)) for _ in range(1 + 2 * ROUNDS)]
        figures |= summary("update", times) | {"transport": pool.update_weights(weights).transport}
    return figures


def gaps(worker: Any, seconds: float) -> list[float]:
    """The times between two rises in the worker's count of tokens."""
    end, count, rises = time.perf_counter() + seconds, None, []
    while (now := time.perf_counter()) < end:
        if count != (count := worker.core.stats()["generated_tokens"]):
            rises.append(now)
        time.sleep(0.0005)
    return [later - earlier for earlier, later in itertools.pairwise(rises[1:])]


def staged(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Updates while 64 samples are under way. Beside the reported stall, it measures how much later results come."""
    settings = settings | {"gpu_memory_utilization": 0.7}
    with rollout.RolloutPool(folder, devices=[0], loader="dummy", stage_updates=True, **settings) as pool:
        weights, reports, seen = trainer_weights(pool), [], []
        future = pool.submit([5] * 512, {"n": 64, "max_tokens": 4000, "ignore_eos": True})
        time.sleep(0.5)
        for _ in range(1 + ROUNDS):
            watching = in_worker(pool, gaps, 1.2)
            time.sleep(0.1)
            reports.append(pool.update_weights(weights, running="keep"))
            seen.append(watching())
        assert not future.done()
        future.abort()
    delays = [[gap - statistics.median(gaps) for gap in gaps] for gaps in seen]
    return (
        summary("stall", [report.stall_seconds for report in reports])
        | summary("longest_delay", list(map(max, delays)))
        | summary("total_delay", list(map(sum, delays)))
        | summary("update", [report.seconds for report in reports])
        | {"usual_gap": statistics.median(seen[0])}
    )


def broadcast(holder: Any, init_info: GroupInitInfo, size: int, store: dist.Store | None = None) -> float:
    """The best of three. `holder` keeps the channel open, since the other end may not have finished yet."""
    holder.channel = Channel(init_info, GPU, store)
    holder.channel.connect(Deadline(300), lambda: None)
    data = torch.empty(size, dtype=torch.uint8, device=GPU)

    def once() -> None:
        holder.channel.group.broadcast([data]).wait()
        torch.cuda.synchronize()

    return min(seconds(once) for _ in range(3))


def nccl(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Updates against one broadcast of as many bytes, between the same two processes."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    settings = settings | {"gpu_memory_utilization": 0.3}
    with rollout.RolloutPool(folder, devices=[0], loader="dummy", **settings) as pool:
        os.environ["NCCL_HOSTID"] = "trainer"  # so that NCCL accepts the worker's GPU twice
        weights = trainer_weights(pool)
        reports = [pool.update_weights(weights) for _ in range(4)]
        store, size = open_store(ONE_NODE), reports[0].num_bytes
        init_info = GroupInitInfo("bare", "nccl", ONE_NODE, store.port, 0, 2)
        receiving = in_worker(pool, broadcast, init_info._replace(rank=1), size)
        bare = broadcast(receiver := SimpleNamespace(), init_info, size, store)
        receiving()
        receiver.channel.close()
        del os.environ["NCCL_HOSTID"]
    best = min(report.seconds for report in reports)
    return {"transport": reports[0].transport, "gb": size / 1e9, "update": best, "bare": bare, "share": bare / best}


PARTS = {part.__name__: part for part in (colocated, staged, nccl)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder under shapes/, or any folder with a config.json")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument(
        "--fp8", action="store_true", help="for the engine's weights and KV cache; the trainer sends bf16"
    )
    args = parser.parse_args()
    folder = SHAPES / args.shape if (SHAPES / args.shape).is_dir() else Path(args.shape)
    rollout.start_local_ray()
    for name in args.parts:
        figures = PARTS[name](folder, SETTINGS | (IN_FP8 if args.fp8 else {}))
        rounded = {key: round(value, 4) if isinstance(value, float) else value for key, value in figures.items()}
        print(json.dumps({"shape": args.shape, "part": name, **rounded}), flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
