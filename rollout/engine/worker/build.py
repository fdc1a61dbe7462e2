"""Builds one rank's model from the options: checks, sizes, loads, and captures its graphs."""

import logging
import zlib
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...device.stream import Stream
from ...distributed.tensor_parallel import TPGroup
from ...errors import ConfigError, LoadError, PlacementError
from ...kernels.kv_layout import PAGE
from ...weights.arithmetic import Arithmetic
from ...weights.quantisation import is_widened
from ...weights.settings import forward_settings
from ...weights.store import Weights
from ..core.cache_layout import CacheLayout
from ..core.constraints import Constraints
from ..core.draft_policy import StepCost
from ..core.host_pool import HostPages
from ..core.memory_plan import plan_memory
from ..core.model_runner import ModelRunner
from ..core.scheduler import SchedulerConfig
from ..loading.checkpoint import Checkpoint
from ..loading.config import load_config, with_one_tie_setting
from ..loading.eos import eos_token_ids
from ..loading.formats.auto import lacks_head
from ..loading.loaders import LoadContext, load_weights
from ..loading.tokenizer import load_tokenizer
from ..models.base import Model
from ..models.decoder import Decoder
from ..models.placeholders import placeholder_ids
from ..models.registry import choose_model, resolve_family, text_config_of, text_side
from ..options import DTYPES, Options
from ..protocol import ModelInfo
from .offload import RankWeights
from .speculation import Speculation, candidates, no_head

logger = logging.getLogger(__name__)


class Restart(NamedTuple):
    """What a worker takes over from the one that it replaces, since clients count on the same limits and weights."""

    kv_cache_bytes: int
    has_head: bool
    drafts: bool
    behind: bool
    """Whether there has been an update, so that the loader's weights would never be served."""


class WorkerContext(NamedTuple):
    """Where a worker stands. An `Engine` has only a device."""

    device: torch.device
    tp_group: TPGroup = TPGroup()
    node: str | None = None
    gpu: str | None = None
    host_bytes: int | None = None
    """Its share of the node's free memory."""
    restart: Restart | None = None


def build_model(options: Options, worker: WorkerContext) -> tuple[RankWeights, ModelRunner, ModelInfo]:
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
    model.layout = model.layout._replace(ignored=(*model.layout.ignored, *text.ignored))
    model.read_as = text.read_as
    vocab_size = model.dimensions.vocab_size
    tokenizer = load_tokenizer(checkpoint, options)
    eos_ids = eos_token_ids(checkpoint, options.config, tokenizer, vocab_size)
    drafters = candidates(options, model, tokenizer, dtype, device)
    if restart := worker.restart:
        options = replace(options, kv_cache_bytes=restart.kv_cache_bytes)
        drafters = [drafter for drafter in drafters if bool(drafter.head) == restart.has_head]
        drafters = drafters if restart.drafts else drafters[-1:]

    tp_group.connect()  # before the free memory is measured, since NCCL takes some
    digest = zlib.crc32(model.fingerprint.encode())
    tp_group.require_same(
        "model", f"config {digest:x} in {dtype}, {len(tokenizer or ())} tokens and EOS {sorted(eos_ids)}"
    )
    plans = _plan(model, drafters, dtype, options, worker)

    stream = Stream(device)
    with stream.active(), ExitStack() as stack:
        stack.callback(stream.synchronize)  # an error frees the arenas, which queued work must not outlive
        context = LoadContext(options.model, config, device, dtype, tp_group.rank, tp_group.size, loader_options)
        weights, speculation = _load(model, list(plans), options, checkpoint, context, stream, restart)
        cache, limits = plans[speculation]
        logger.info("the KV cache holds %d tokens", limits.pages * PAGE // len(limits.needs.windows))
        logger.info("drafting with %s", speculation.name if limits.draft_widths else "nothing")
        if device.type == "cuda":  # else the runner's small tensors would hold on to the loader's large blocks
            torch.cuda.empty_cache()
        model.attach(weights.live.stored, limits.max_length)
        if speculation.model and weights.drafter:
            speculation.model.attach(weights.drafter.stored, limits.max_length)
        runner = ModelRunner(
            model, cache, limits, Constraints(tokenizer, vocab_size, eos_ids), stream, speculation.start
        )
    route_shape = (model.dimensions.routed_layers, model.dimensions.experts_per_token)
    info = ModelInfo(
        manifest=weights.live.manifest,
        settings=forward_settings(config)._replace(wrapper_counts=text.needs_wrapper),
        vocab_size=vocab_size,
        max_model_len=limits.max_length,
        context_limit=options.max_model_len or model.dimensions.context_limit,
        eos_ids=eos_ids,
        tokenizer=tokenizer,
        seed=options.seed,
        route_shape=route_shape,
        name=options.model,
        placeholder_ids=tuple(placeholder_ids(config)),
        arithmetic=arithmetic if isinstance(model, Decoder) else None,
    )
    return weights, runner, info


def _plan(
    model: Model, drafters: list[Speculation], dtype: torch.dtype, options: Options, worker: WorkerContext
) -> dict[Speculation, tuple[CacheLayout, SchedulerConfig]]:
    """For each drafter that there is room for, limits that all ranks can meet. There must be room for the last."""
    plans, device, tp_group = {}, worker.device, worker.tp_group
    for nth, drafter in enumerate(drafters):
        cache = CacheLayout(drafter.dimensions(model.dimensions), dtype, options.kv_cache_dtype == "fp8")
        sizes = [size for each in (model, drafter.model) if each for size in each.layout.sizes(dtype)]
        limits = None
        with nullcontext() if drafter is drafters[-1] else suppress(ConfigError, PlacementError):
            asked = options if drafter.drafts else replace(options, speculation=None)
            limits = plan_memory(cache, sizes, device, asked, tp_group.size, worker.host_bytes)
        shared = tp_group.share(f"limits {nth}", limits and (limits.pages, limits.max_length, *limits.host_pages))
        cost, *_ = tp_group.share(f"step cost {nth}", drafter.step_cost(model, dtype, cache.page_bytes, device))
        if limits and all(shared):
            pages, length, *host_pages = map(min, zip(*shared, strict=True))
            limits = limits._replace(pages=pages, max_length=length, host_pages=HostPages(*host_pages))
            plans[drafter] = cache, limits._replace(step_cost=StepCost(*cost))
    return {drafter: plan for drafter, plan in plans.items() if _leaves_the_cache(*plan, *plans[drafters[-1]])}


def _leaves_the_cache(cache: CacheLayout, limits: SchedulerConfig, plain: CacheLayout, usual: SchedulerConfig) -> bool:
    """A drafter that nobody has asked for must neither refuse a request that would fit, nor crowd the cache."""
    lost_bytes = usual.pages * plain.page_bytes - (limits.pages + 1) * cache.page_bytes
    return limits.max_length >= usual.max_length and 8 * lost_bytes <= usual.pages * plain.page_bytes


def _load(
    model: Model,
    drafters: list[Speculation],
    options: Options,
    checkpoint: Checkpoint,
    context: LoadContext,
    stream: Stream,
    restart: Restart | None,
) -> tuple[RankWeights, Speculation]:
    def allocate(owner: Model | None) -> Weights | None:
        return Weights(owner.layout, context.dtype, context.device) if owner else None

    live, chosen = Weights(model.layout, context.dtype, context.device), drafters[0]
    drafter = allocate(chosen.model)
    if drafter and chosen.load:
        chosen.load(drafter)
    live.join(drafter if chosen.head else None)
    fault = None
    if restart and restart.behind:
        _reload_head(live, options, checkpoint, context)
    elif options.loader != "empty":
        fault = load_weights(options.loader, checkpoint, context, live)
    stream.synchronize()  # a head that is dropped must not have writes queued
    if (fault := next(filter(None, model.tp_group.share("loading", fault)), None)) and not restart:
        if len(drafters) == 1:
            raise no_head(fault)
        chosen, drafter = drafters[1], None
        live.join(None)
    if staging := allocate(model if options.stage_updates else None):
        staging.join(allocate(chosen.head))
    return RankWeights(live, staging, drafter), chosen


def _reload_head(live: Weights, options: Options, checkpoint: Checkpoint, context: LoadContext) -> None:
    """Updates need not bring an MTP head. It only drafts, so a loader whose files are gone does not stop a restart.

    A user's loader may wait for a trainer that has moved on, so it runs again only if the head was asked for by name.
    """
    if (head := live.optional) and (options.loader == "auto" or options.speculation == "mtp"):
        try:
            fault = load_weights(options.loader, checkpoint, context, live)
        except LoadError as error:
            fault = str(error)
        if fault:
            logger.warning("the MTP head is blank until an update brings one: %s", fault)
            head.arena.bytes.zero_()


def _choose_dtype(asked: str | torch.dtype, config: Any, device: torch.device) -> torch.dtype:
    if asked != "auto":
        return DTYPES[asked] if isinstance(asked, str) else asked
    unstated = torch.bfloat16 if is_widened(config) else torch.float32
    stored = config.dtype or (text_config_of(config) or config).dtype or unstated
    return stored if device.type == "cuda" and stored in DTYPES.values() else torch.float32
