"""Builds one rank's model from the options: checks, sizes, loads, and captures its graphs."""

import zlib
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from ...device.stream import Stream
from ...distributed.tensor_parallel import TPGroup
from ...weights.arithmetic import Arithmetic
from ...weights.quantisation import is_widened
from ...weights.settings import forward_settings
from ...weights.store import Weights
from ..core.cache_layout import CacheLayout
from ..core.constraints import Constraints
from ..core.host_pool import HostPages
from ..core.memory_plan import plan_memory
from ..core.model_runner import ModelRunner
from ..loading.checkpoint import Checkpoint
from ..loading.config import load_config, with_one_tie_setting
from ..loading.eos import eos_token_ids
from ..loading.formats.auto import lacks_head
from ..loading.loaders import LoadContext, load_weights
from ..loading.tokenizer import load_tokenizer
from ..models.decoder import Decoder
from ..models.registry import choose_model, resolve_family, text_config_of, text_side
from ..options import DTYPES, Options
from ..protocol import ModelInfo


class WorkerContext(NamedTuple):
    """Where a worker stands. An `Engine` has only a device."""

    device: torch.device
    tp_group: TPGroup = TPGroup()
    node: str | None = None
    gpu: str | None = None
    host_bytes: int | None = None
    """Its share of the node's free memory."""
    restarted: bool = False


def build_model(options: Options, worker: WorkerContext) -> tuple[Weights, Weights | None, ModelRunner, ModelInfo]:
    """The second weights are for staging updates."""
    device, tp_group = worker.device, worker.tp_group
    checkpoint = Checkpoint(options.model, options.revision)
    family = resolve_family(options.family)
    loader_options = options.loader_options or {}
    config = load_config(checkpoint, options.config)
    config = with_one_tie_setting(config, lambda: options.loader == "auto" and lacks_head(checkpoint, loader_options))
    dtype = _choose_dtype(options.dtype, config, device)
    arithmetic = Arithmetic(dtype, tp_group.size, options.quantization, options.kv_cache_dtype)
    arithmetic.check_for(device)
    text = text_side(config, family)
    model = choose_model(text.config, family, dtype, device, tp_group, options.quantization == "fp8")
    cache = CacheLayout(model.dimensions, dtype, options.kv_cache_dtype == "fp8")
    plan = model.layout._replace(ignored=(*model.layout.ignored, *text.ignored))
    vocab_size = model.dimensions.vocab_size
    tokenizer = load_tokenizer(checkpoint, options)
    eos_ids = eos_token_ids(checkpoint, options.config, tokenizer, vocab_size)

    tp_group.connect()  # before the free memory is measured, since NCCL takes some
    digest = zlib.crc32(model.fingerprint.encode())
    tp_group.require_same(
        "model", f"config {digest:x} in {dtype}, {len(tokenizer or ())} tokens and EOS {sorted(eos_ids)}"
    )
    limits = plan_memory(cache, plan.sizes(dtype), device, options, tp_group.size, worker.host_bytes)
    own = (limits.pages, limits.max_length, *limits.host_pages)
    pages, length, *host_pages = map(min, zip(*tp_group.share("limits", own), strict=True))
    limits = limits._replace(pages=pages, max_length=length, host_pages=HostPages(*host_pages))

    stream = Stream(device)
    with stream.active(), ExitStack() as stack:
        stack.callback(stream.synchronize)  # an error frees the arenas, which queued work must not outlive
        weights = Weights(plan, dtype, device)
        staging = Weights(plan, dtype, device) if options.stage_updates else None
        if options.loader != "empty":
            context = LoadContext(options.model, config, device, dtype, tp_group.rank, tp_group.size, loader_options)
            load_weights(options.loader, checkpoint, context, weights)
        tp_group.share("loading", None)
        if device.type == "cuda":  # else the runner's small tensors would hold on to the loader's large blocks
            torch.cuda.empty_cache()
        model.attach(weights.stored, length)
        runner = ModelRunner(model, cache, limits, Constraints(tokenizer, vocab_size, eos_ids), stream)
    route_shape = (model.dimensions.routed_layers, model.dimensions.experts_per_token)
    info = ModelInfo(
        manifest=weights.manifest,
        settings=forward_settings(config)._replace(wrapper_counts=text.needs_wrapper),
        vocab_size=vocab_size,
        max_model_len=length,
        context_limit=options.max_model_len or model.dimensions.context_limit,
        eos_ids=eos_ids,
        tokenizer=tokenizer,
        seed=options.seed,
        route_shape=route_shape,
        name=options.model,
        arithmetic=arithmetic if isinstance(model, Decoder) else None,
    )
    return weights, staging, runner, info


def _choose_dtype(asked: str | torch.dtype, config: Any, device: torch.device) -> torch.dtype:
    if asked != "auto":
        return DTYPES[asked] if isinstance(asked, str) else asked
    unstated = torch.bfloat16 if is_widened(config) else torch.float32
    stored = config.dtype or (text_config_of(config) or config).dtype or unstated
    return stored if device.type == "cuda" and stored in DTYPES.values() else torch.float32
