"""Where a worker's time goes on the GPU. These functions run inside the worker."""

from collections import Counter
from typing import Any

import torch

_PHASES = {"_prefill": "prefill", "_scan": "prefill", "_decode": "decode", "_step": "decode"}
_KINDS = {
    "_linear": "matmul",
    "_grouped_linear": "experts",
    "_quantise": "quantise",
    **dict.fromkeys(("_prefill", "_decode", "_merge"), "attention"),
    **dict.fromkeys(("_convolve", "_keep_inputs", "_solve", "_scan", "_step", "_gated_norm"), "delta_net"),
}
_SAMPLING = ("_process_logits", "_summarise_blocks", "_draw", "_advance")
_IDLE_NS = 20_000
"""A shorter gap is the cost of a launch, and counts towards the kernel after it."""


def start(actor: Any) -> None:
    actor.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    actor.profiler.start()


def stop(actor: Any) -> dict[str, float]:
    actor.profiler.stop()
    events = actor.profiler.profiler.kineto_results.events()
    on_gpu = (event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA)
    return summarise(sorted((event.end_ns(), event.start_ns(), event.name()) for event in on_gpu))


def summarise(kernels: list[tuple[int, int, str]]) -> dict[str, float]:
    """Seconds by kind of work. They add up to the time from the first kernel to the last."""
    times, phase, clock, previous = Counter(), "prefill", kernels[0][1], ""
    for end, begin, name in kernels:
        if begin - clock > _IDLE_NS:
            times["idle"] += begin - clock
            clock = begin
        if previous != "_prefill":  # a step that does both counts as a prefill
            phase = _PHASES.get(name, phase)
        times["sampling" if name in _SAMPLING else f"{phase}_{_KINDS.get(name, 'other')}"] += end - clock
        clock, previous = end, name
    return {label: nanoseconds / 1e9 for label, nanoseconds in sorted(times.items())}
