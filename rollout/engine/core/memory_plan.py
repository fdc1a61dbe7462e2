"""How much of everything an engine gets, worked out before anything is allocated."""

import bisect
import os
import sys

import torch

from ...device.host_memory import free_host_bytes
from ...errors import ConfigError, PlacementError
from ...kernels.attention_plan import CHUNK
from ...kernels.backend import cdiv
from ...kernels.kv_layout import PAGE, KVSpec
from ...kernels.ngrams import MOST_ENTRIES
from ...kernels.slots import MAX_DRAFTS
from ..models.base import Dimensions
from ..options import Options
from .cache_layout import CacheLayout
from .host_cache import PARKING_BYTES
from .host_pool import HostPages
from .scheduler import SchedulerConfig

GIB = 2**30
PREFILL_TOKENS = {"cuda": 8192, "cpu": 1024}
DECODE_STEPS = {"cuda": 4, "cpu": 1}
"""Steps per round trip to the host. More would hide more of the host's work, and notice ended rows later."""
MIXED_ROWS = {"cuda": (128, 256, 512), "cpu": ()}
"""Up to 128 rows a GPU's matmuls wait for the weights. Beyond 512 they gain little, and 384 take nearly as long."""
_CPU_CACHE_BYTES = 2 * GIB
_DECODE_CHUNKS = 512 * 32
"""Summed over 512 rows or fewer. With longer sequences than that, fewer decode at once."""
_DRAFT_ROWS = 1024
"""With more rows, a step's time grows as fast as its rows do."""
_DRAFT_QUERIES = 64
"""A sequence's queries to one KV head must fit in a tile."""
_RUNTIME_BYTES = GIB
"""The CUDA context, the graphs and two buckets of weights."""


def largest_attention(model: Dimensions) -> KVSpec:
    """The layer that has the largest partial results."""
    layers = (layer for layer in model.layers if isinstance(layer, KVSpec))
    return max(layers, key=lambda layer: layer.heads * (layer.head_dim + 4), default=KVSpec(1, 1, 0))


def logit_rows(limits: SchedulerConfig) -> int:
    """Scoring goes through the same buffer as decoding, and would crawl through a tiny one."""
    return max(limits.decode_rows, 128)


def plan_memory(
    layout: CacheLayout,
    weight_bytes: list[int],
    device: torch.device,
    options: Options,
    ranks: int = 1,
    host_bytes: int | None = None,
) -> SchedulerConfig:
    """For one of `ranks`, whose weights take `weight_bytes` each, and which may use `host_bytes` of its node."""
    model, dtype, needs = layout.model, layout.dtype, layout.needs
    length = options.max_model_len or model.context_limit
    if length > model.context_limit:
        raise ConfigError(
            f"max_model_len={length} is beyond the model's context of {model.context_limit} tokens, which its "
            "max_position_embeddings and RoPE settings give; config={...} can override those"
        )
    group = max((layer.heads // layer.kv_heads for layer in model.layers if isinstance(layer, KVSpec)), default=1)
    widths = tuple(n for n in range(2, 2 + MAX_DRAFTS) if options.speculation and n * group <= _DRAFT_QUERIES)
    if not widths and options.speculation not in (None, "auto"):
        raise ConfigError(
            f"speculation={options.speculation!r} needs at most {_DRAFT_QUERIES // 2} query heads to a KV head, but "
            f"there are {group}"
        )
    chunks, rows = cdiv(length, CHUNK), options.max_num_seqs * max(widths, default=1)
    limits = SchedulerConfig(
        pages=options.max_num_seqs * (len(needs.windows) * cdiv(length, PAGE) + needs.most_state_pages),
        slots=options.max_num_seqs,
        max_length=length,
        # A recurrent state can only be taken up again where a page starts.
        prefill_tokens=max(options.max_prefill_tokens or PREFILL_TOKENS[device.type], PAGE if needs.state_pages else 1),
        decode_steps=DECODE_STEPS[device.type],
        decode_chunks=min(rows * chunks, max(_DECODE_CHUNKS * cdiv(options.max_num_seqs, 512), chunks)),
        needs=needs,
        draft_widths=widths,
        draft_rows=min(rows, _DRAFT_ROWS) if widths else 0,
    )
    if not needs.state_pages:  # the launches that prefill recurrent layers vary too much for a graph
        mixed_rows = tuple(rows for rows in MIXED_ROWS[device.type] if rows <= limits.prefill_tokens)
        limits = limits._replace(mixed_rows=mixed_rows)
    page, weights = layout.page_bytes, sum(weight_bytes) * (2 if options.stage_updates else 1)
    shortest = options.max_model_len or min(PAGE, length)
    if device.type == "cuda":
        _spare_host_bytes(2 * max(weight_bytes), "to load its largest weight", host_bytes)
        room = _gpu_cache_bytes(weights + _working_bytes(model, dtype, limits, ranks), device, options)
    else:
        least = options.kv_cache_bytes or needs.least(shortest) * page
        spare = _spare_host_bytes(weights + least, "for its weights and KV cache", host_bytes)
        room = options.kv_cache_bytes or max(min(_CPU_CACHE_BYTES, least + spare // 2), least)
    # Beyond what all slots can fill, pages only lengthen the prefix cache's memory.
    pages = room // page if options.kv_cache_bytes else min(room // page, 2 * limits.pages)

    longest = bisect.bisect_right(range(1, length + 1), pages, key=needs.least)
    if longest < shortest:
        states = f" beside {needs.most_state_pages * page} bytes of recurrent states" if needs.state_pages else ""
        raise ConfigError(
            f"a KV cache of {room} bytes holds {longest} tokens{states}, but one sequence may need {shortest}; "
            "raise kv_cache_bytes or gpu_memory_utilization, or lower max_model_len"
        )
    parked = _host_cache_bytes(pages * page if device.type == "cuda" else 0, options, host_bytes) // page
    host_pages = HostPages(parked, on_trial=options.host_cache_bytes is None)
    return limits._replace(pages=pages, max_length=longest, host_pages=host_pages)


def _host_cache_bytes(gpu_cache: int, options: Options, share: int | None) -> int:
    if share is None:  # each of a trainer's ranks on this node may have an engine
        share = free_host_bytes() // max(torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    if options.host_cache_bytes is None:
        return min(max(4 * gpu_cache, 2 * GIB), share // 4)
    _spare_host_bytes(options.host_cache_bytes, "for host_cache_bytes", share)
    return options.host_cache_bytes


def _spare_host_bytes(needed: int, purpose: str, share: int | None) -> int:
    if share is not None and needed > share:
        raise PlacementError(
            f"the worker needs {needed / GIB:.2f} GiB of host memory {purpose}, but its share of the node's free "
            f"memory is {share / GIB:.2f} GiB"
        )
    return sys.maxsize if share is None else share - needed


def _working_bytes(model: Dimensions, dtype: torch.dtype, limits: SchedulerConfig, ranks: int) -> int:
    """All but weights and KV. It is reckoned, since a measurement would count other processes' allocations."""
    activations = (limits.prefill_tokens + limits.slots + limits.decode_rows) * model.activations * dtype.itemsize
    logits = logit_rows(limits) * model.vocab_size * (dtype.itemsize + 4)
    if ranks > 1:  # they are gathered through temporaries, in the graphs and for scoring
        logits += 3 * logit_rows(limits) * model.vocab_size * dtype.itemsize
    widest = largest_attention(model)
    partials = limits.decode_chunks * widest.heads * (widest.head_dim + 4) * 4
    tables = limits.max_length * ((4 + cdiv(len(limits.needs.windows), 4)) * limits.slots + 4 * widest.head_dim)
    masks = 2 * limits.slots * model.vocab_size // 8  # the table, and a step's upload
    drafting = MAX_DRAFTS * masks + 8 * MOST_ENTRIES if limits.draft_widths else 0
    return activations + logits + partials + tables + masks + drafting + PARKING_BYTES + _RUNTIME_BYTES


def _gpu_cache_bytes(fixed: int, device: torch.device, options: Options) -> int:
    free, total = torch.cuda.mem_get_info(device)
    if options.kv_cache_bytes:
        wanted, basis = fixed + options.kv_cache_bytes, f"kv_cache_bytes={options.kv_cache_bytes}"
    elif options.gpu_memory_utilization:
        wanted = int(options.gpu_memory_utilization * total)
        basis = f"gpu_memory_utilization={options.gpu_memory_utilization:g}"
    else:
        wanted, basis = int(0.9 * free), "the default, 90% of the free memory,"
    state = f"{device} has {free / GIB:.1f} of {total / GIB:.1f} GiB free"
    if wanted > free + _RUNTIME_BYTES // 2:  # the context is among both what is wanted and what is in use
        raise PlacementError(f"{basis} needs {wanted / GIB:.1f} GiB in all, but {state}")
    if wanted <= fixed:
        weights = "two copies of the weights (stage_updates)" if options.stage_updates else "weights"
        raise PlacementError(
            f"{weights} and working memory take {fixed / GIB:.1f} GiB, but {basis} allows {wanted / GIB:.1f}; {state}"
        )
    return wanted - fixed
