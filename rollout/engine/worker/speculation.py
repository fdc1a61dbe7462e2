"""Turns the `speculation` option into a drafter, with its weights and its share of the cache."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ...distributed.tensor_parallel import TPGroup
from ...errors import ConfigError, LoadError
from ...weights.store import Layout, Weights
from ..core.draft_policy import StepCost
from ..core.drafters.base import Drafter, Workspace
from ..core.drafters.neural import DraftModel, MtpDrafter
from ..core.drafters.ngram import NgramDrafter
from ..loading.checkpoint import Checkpoint
from ..loading.config import load_config, with_one_tie_setting
from ..loading.formats.auto import lacks_head
from ..loading.loaders import LoadContext, load_weights
from ..loading.tokenizer import load_tokenizer
from ..models.base import Dimensions, Model
from ..models.decoder import Decoder
from ..models.family import family_names, find_family
from ..models.mtp import MtpHead
from ..models.registry import choose_model, text_side
from ..options import DRAFTERS, Options

BALANCE = {"cuda": 205.0, "cpu": 4.0}
"""See `StepCost`. Fitted to the matmuls of an 8B model on an H200, and to SmolLM2's steps on two cores."""


class Speculation(NamedTuple):
    """One way to draft."""

    name: str
    start: Callable[[Workspace], Drafter]
    model: Decoder | None = None
    load: Callable[[Weights], None] | None = None
    """For a draft model. A head's weights come with the target's."""

    @property
    def drafts(self) -> bool:
        return self.start is not Drafter

    @property
    def head(self) -> MtpHead | None:
        return self.model if isinstance(self.model, MtpHead) else None

    def dimensions(self, target: Dimensions) -> Dimensions:
        """Those of both models together."""
        if not self.model:
            return target
        own = self.model.dimensions
        return target._replace(layers=target.layers + own.layers, activations=max(target.activations, own.activations))

    def step_cost(self, target: Model, dtype: torch.dtype, page_bytes: int, device: torch.device) -> StepCost:
        read = _bytes_read(target.layout, dtype)
        experts = {key: size for key, size in read.items() if ".experts." in key and target.dimensions.routed_layers}
        chosen = (
            target.dimensions.experts_per_token / len(target.layout.blanks(dtype)[min(experts)][0]) if experts else 1
        )
        drafter = _bytes_read(self.model.layout, dtype) if self.model else {}
        drafter |= {key: read[key] for key in ("embedding", "head") if self.head and key in read}
        drafting = sum(size * (chosen if ".experts." in key else 1) for key, size in drafter.items())
        total = sum(read.values())
        cost = StepCost(BALANCE[device.type], sum(experts.values()) / total, chosen, page_bytes / total)
        return cost._replace(drafter=drafting / total, extra_passes=int(bool(self.model and not self.head)))


def _bytes_read(layout: Layout, dtype: torch.dtype) -> dict[str, int]:
    sizes = dict(zip(layout.stored, layout.sizes(dtype), strict=True))
    return {key: size for key, size in sizes.items() if key != "embedding" or layout.tied}


def candidates(
    options: Options, target: Model, tokenizer: Any, dtype: torch.dtype, device: torch.device
) -> list[Speculation]:
    """The best first. A drafter may turn out to have no room, or the loader to lack a head."""
    asked = options.speculation
    if asked is None:
        return [Speculation("nothing", Drafter)]
    if asked not in DRAFTERS:
        try:
            return [_draft_model(asked, options, target.dimensions.vocab_size, tokenizer, dtype, device)]
        except ConfigError as error:
            others = f"None or one of {', '.join(map(repr, DRAFTERS))}"
            raise ConfigError(
                f"speculation={asked!r} is taken for a draft model, not being {others}: {error}"
            ) from error
    found = [] if asked == "mtp" else [Speculation("n-grams", NgramDrafter)]
    wants_head = asked == "mtp" or (asked == "auto" and options.loader != "dummy")
    if wants_head and isinstance(target, Decoder) and target.spec.family.mtp_head and options.loader != "empty":
        found.insert(0, Speculation("the MTP head", partial(MtpDrafter, head := MtpHead(target)), head))
    if not found:
        raise no_head("loader='empty' loads none" if options.loader == "empty" else "only Qwen3.5's are known")
    return [*found, Speculation("nothing", Drafter)] if asked == "auto" else found


def no_head(cause: str) -> ConfigError:
    return ConfigError(f"speculation='mtp' needs the model's MTP head, but {cause}; use 'ngram' or a draft model")


def _draft_model(
    name: str, options: Options, vocab_size: int, tokenizer: Any, dtype: torch.dtype, device: torch.device
) -> Speculation:
    """Every rank has all of it."""
    checkpoint = Checkpoint(name)
    config = with_one_tie_setting(load_config(checkpoint, None), partial(lacks_head, checkpoint, {}))
    text = text_side(config, "auto")
    if not find_family(text.config.model_type):
        raise ConfigError(f"its model_type is {config.model_type!r}, and not one of {', '.join(family_names())}")
    model = choose_model(text.config, "auto", dtype, device, TPGroup(), options.quantization == "fp8")
    assert isinstance(model, Decoder)
    model.layout = model.layout._replace(ignored=text.ignored)
    own = tokenizer and load_tokenizer(checkpoint, Options(model=name, trust_remote_code=options.trust_remote_code))
    if own and not (_agree(own.get_vocab(), tokenizer.get_vocab()) and model.dimensions.vocab_size <= 2 * vocab_size):
        raise ConfigError("its tokenizer has another vocabulary than the model's")
    if not own and model.dimensions.vocab_size != vocab_size:
        raise ConfigError(f"its vocabulary has {model.dimensions.vocab_size} tokens, and the model's {vocab_size}")
    context = LoadContext(name, config, device, dtype, 0, 1, {})

    def load(weights: Weights) -> None:
        try:
            load_weights("dummy" if options.loader == "dummy" else "auto", checkpoint, context, weights)
        except LoadError as error:
            raise LoadError(f"the draft model {name!r} did not load: {error}") from error

    return Speculation(name, partial(DraftModel, model), model, load)


def _agree(one: dict[str, int], other: dict[str, int]) -> bool:
    """Training may have added tokens to one of them."""
    return one.items() <= other.items() or other.items() <= one.items()
