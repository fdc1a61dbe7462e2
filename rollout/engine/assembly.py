"""Builds one rank's model from the options: checks, sizes, loads, and captures its graphs."""

import zlib
from typing import Any, NamedTuple

import torch

from ..errors import ConfigError
from .checkpoint import Checkpoint, eos_token_ids, load_tokenizer
from .config import load_config
from .loaders import LoadContext, load_weights
from .mapper import Weights
from .messages import ModelInfo
from .models.decoder import Decoder, layout
from .models.spec import ModelSpec, rotary_table
from .options import DTYPES, Options
from .runner import Runner
from .sizing import plan_limits
from .stream import Stream
from .team import Team


class Berth(NamedTuple):
    """Where a worker stands. An `Engine` has only a device."""

    device: torch.device
    team: Team = Team()
    node: str | None = None
    gpu: str | None = None
    host_bytes: int | None = None
    """Its share of the node's free memory."""
    restarted: bool = False


class Assembly(NamedTuple):
    weights: Weights
    staging: Weights | None
    runner: Runner
    model: ModelInfo
    stream: Stream


def assemble(options: Options, berth: Berth) -> Assembly:
    device, team = berth.device, berth.team
    checkpoint = Checkpoint(options.model, options.revision)
    config = load_config(checkpoint, options.config)
    spec = ModelSpec.from_config(config)
    own = spec.of_one_rank(team.size)
    dtype = _choose_dtype(options.dtype, config, device)
    if device.type == "cuda" and any(size % 8 for size in (spec.hidden_size, spec.mlp_size, spec.head_dim)):
        raise ConfigError("on a GPU, hidden_size, intermediate_size and head_dim must be multiples of 8")
    tokenizer = load_tokenizer(checkpoint, options)
    token_limit = min(max(tokenizer.get_vocab().values()) + 1, spec.vocab_size) if tokenizer else spec.vocab_size
    eos_ids = eos_token_ids(checkpoint, config, tokenizer)

    team.connect()  # before the free memory is measured, since NCCL takes some
    digest = zlib.crc32(repr((spec, sorted(config.rope_parameters.items()))).encode())
    team.require_same("model", f"config {digest:x} in {dtype}, {token_limit} tokens and EOS {sorted(eos_ids)}")
    plan = layout(spec, team.rank, team.size)
    limits = plan_limits(own, dtype, plan.sizes(dtype), device, options, team.size, berth.host_bytes)
    pages, length = map(min, zip(*team.share("limits", (limits.pages, limits.max_length)), strict=True))
    limits = limits._replace(pages=pages, max_length=length)

    stream = Stream(device)
    with stream.active():
        weights = Weights(plan, dtype, device)
        staging = Weights(plan, dtype, device) if options.stage_updates else None
        if options.loader != "empty":
            settings = options.loader_options or {}
            context = LoadContext(options.model, config, device, dtype, team.rank, team.size, settings)
            load_weights(options.loader, checkpoint, context, weights)
        team.share("loading", None)
        if device.type == "cuda":  # else the runner's small tensors would hold on to the loader's large blocks
            torch.cuda.empty_cache()
        cos_sin = rotary_table(config, spec.head_dim, length).to(device)
        runner = Runner(Decoder(own, weights.stored, cos_sin, team), dtype, limits, token_limit, stream)
    model = ModelInfo(weights.manifest, spec.vocab_size, length, eos_ids, tokenizer, options.seed)
    return Assembly(weights, staging, runner, model, stream)


def _choose_dtype(asked: str | torch.dtype, config: Any, device: torch.device) -> torch.dtype:
    if asked != "auto":
        return DTYPES[asked] if isinstance(asked, str) else asked
    return config.dtype if device.type == "cuda" and config.dtype in DTYPES.values() else torch.float32
