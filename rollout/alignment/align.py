"""Gives the modules of one transformers model the engine's forward passes."""

from typing import Any, TypeVar

from ..engine.client.engine_client import EngineClient
from ..engine.models.family import family_names, find_family
from ..engine.models.spec import ModelSpec, unsupported_setting
from ..errors import ConfigError
from ..weights.arithmetic import Alignment, Arithmetic
from .body import Body
from .packing import Packer
from .parts import Parts
from .watch import Watch
from .wrappers import inside, language_model

_NOISE = ("attention_dropout", "router_jitter_noise")

Wrapped = TypeVar("Wrapped")


def align(model: Wrapped, *, like: EngineClient | None = None) -> Wrapped:
    """Make this instance of a native family compute with the engine's arithmetic, and return it.

    It may already be inside PEFT, DDP, DeepSpeed or FSDP. No class, parameter or buffer changes. It takes its dtype,
    number formats and tensor-parallel size from `like`, an `Engine` or a pool. Without that, it computes as an engine
    on one GPU without FP8 does, in the dtype of autocast or else of its weights.
    """
    align_with(model, _arithmetic_of(like))
    return model


def align_with(model: Any, arithmetic: Arithmetic) -> None:
    causal_lm = language_model(model)
    body = inside(causal_lm.get_decoder())[0]
    try:
        spec = _spec(getattr(body, "config", causal_lm.config))
        spec.dimensions(arithmetic.tensor_parallel_size)
        causal_lm.use_kernels = False  # or else `train` and `eval` would put transformers' choice of kernels back
        replacements = list(Parts(spec, arithmetic, body).replacements(causal_lm.get_output_embeddings()))
    except ConfigError as error:
        raise ConfigError(f"cannot align {type(causal_lm).__name__}: {error}") from None
    for module, forward in replacements:
        module.forward = forward
    watch = Watch(causal_lm, body)
    body.forward = Body(body, Packer(body.config, spec, arithmetic), Alignment(arithmetic), watch)
    outer = inside(causal_lm.base_model)[0]
    if outer is not body and not any(isinstance(hook, Watch) for hook in outer._forward_pre_hooks.values()):
        outer.register_forward_pre_hook(watch)  # a multimodal wrapper embeds the tokens before it calls the body


def _arithmetic_of(like: EngineClient | None) -> Arithmetic:
    if like is None:
        return Arithmetic()
    if not isinstance(like, EngineClient):
        raise ConfigError(f"like must be an Engine or a RolloutPool, but is a {type(like).__name__}")
    if (arithmetic := like._connection().model.arithmetic) is None:
        raise ConfigError("like runs transformers' modules, but a model can be aligned only with a native family")
    return arithmetic


def _spec(config: Any) -> ModelSpec:
    if (describe := find_family(config.model_type)) is None:
        raise ConfigError(f"its model_type is {config.model_type!r}, and not one of {', '.join(family_names())}")
    for name in _NOISE:
        if value := getattr(config, name, 0):
            raise ConfigError(f"its config has {name}={value}, which the engine lacks")
    if setting := unsupported_setting(config, family := describe(config)):
        raise ConfigError(f"its config has {setting}, which the engine's own arithmetic lacks")
    return ModelSpec.of(config, family)
