"""What the adapter refuses or warns of, before it changes the trainer."""

import logging
from typing import Any

from transformers import ProcessorMixin

from ...engine.client.engine_client import EngineClient
from ...engine.params import SamplingParams, has_mask, penalises, truncates
from ...errors import ConfigError
from ...weights.arithmetic import alignment_of
from .sampling import is_corrected


def check_settings(trainer: Any) -> None:
    args = trainer.args
    for name in ("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged"):
        if getattr(args, name, False):
            raise ConfigError(f"{name}=True asks for another way to generate; leave it off, the engine takes its place")
    if getattr(trainer, "rollout_func", None) is not None:
        raise ConfigError("the trainer has a rollout_func, which would generate in place of the engine; remove it")
    if getattr(args, "cast_lm_head_to_fp32", False) and alignment_of(trainer.model):
        raise ConfigError("cast_lm_head_to_fp32=True would give an aligned model other logits than the engine's")
    if args.vllm_tensor_parallel_size != 1:
        raise ConfigError("vllm_tensor_parallel_size must be 1; give tensor_parallel_size to the RolloutPool instead")
    if trainer.get_tp_size() > 1:
        raise ConfigError(
            "a tensor-parallel trainer is not supported: its ranks need the same samples, and each would draw its own"
        )
    if is_corrected(args) and args.loss_type == "vespo" and args.vllm_importance_sampling_mode.startswith("sequence"):
        raise ConfigError("loss_type='vespo' needs vllm_importance_sampling_mode='token_truncate' or 'token_mask'")


def check_engine(engine: Any) -> None:
    if not isinstance(engine, EngineClient):
        raise ConfigError(f"engine must be an Engine or a RolloutPool, but is {engine!r:.100}")


def check_tokenizer(engine: EngineClient, processing_class: Any) -> None:
    if engine.tokenizer is None:
        return
    is_processor = isinstance(processing_class, ProcessorMixin)
    tokenizer = processing_class.tokenizer if is_processor else processing_class
    engines, trainers = engine.tokenizer.get_vocab(), tokenizer.get_vocab()
    if engines != trainers:
        token = min(engines.items() ^ trainers.items())[0]
        raise ConfigError(
            f"the tokenizers differ: {token!r} has id {trainers.get(token)} in the trainer's and {engines.get(token)} "
            "in the engine's; start the engine with tokenizer=trainer.processing_class" + ".tokenizer" * is_processor
        )


def check_length(length: int, engine: EngineClient) -> None:
    if length >= engine.max_model_len:
        raise ConfigError(
            f"the trainer asks for completions of {length} tokens (max_completion_length), but the engine holds "
            f"{engine.max_model_len} with the prompt; lower that, or give the engine a larger max_model_len or KV cache"
        )


def check_correction(args: Any, params: SamplingParams) -> None:
    processed = truncates(params) or penalises(params) or params.logit_bias or params.bad_words or has_mask(params)
    if is_corrected(args) and processed and not params.return_kept_ids:
        logging.getLogger("rollout").warning(
            "the importance correction leaves out the sampler's truncation, penalties, biases and constraints; "
            "it covers them only with top_k set, and no penalty or finite logit_bias"
        )
