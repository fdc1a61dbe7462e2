"""A trainer whose config changes the forward pass is refused, and any other is taken."""

import copy
import threading

import pytest
import torch
from torch import nn
from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM, LlavaConfig

from rollout import Engine, WeightSyncError
from rollout.weights.settings import first_difference, forward_settings

from ..models import assert_matches_oracle, fixed, oracle_logits, random_model, random_prompts, tiny_model
from ..trainers.adapters import WithValueHead, lora
from ..trainers.wrappers import checkpointed, compiled, unchanged

PROMPTS = random_prompts(40)
SIZES = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "pad_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
FULL = {"layer_types": ["full_attention"] * 2}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 1e4} | parameters}


# A model type, what both configs have, what one has instead, and the field to be named.
PAIRS = [
    ("llama", {}, {"rope_theta": 5e5}, "rope_parameters.rope_theta"),
    ("llama", {}, rope(**YARN), "rope_parameters.rope_type"),
    ("llama", rope(**YARN), rope(**YARN, beta_fast=2.0, beta_slow=0.1), "rope_parameters.beta_fast"),
    ("llama", rope(**YARN), rope(**YARN, attention_factor=1.0), "rope_parameters.attention_factor"),
    ("llama", rope(**YARN, rope_theta=9), rope(**YARN, rope_theta=9, truncate=False), "rope_parameters.truncate"),
    ("llama", rope(rope_type="dynamic", factor=2.0), {"max_position_embeddings": 16}, "max_position_embeddings"),
    ("llama", {}, {"rms_norm_eps": 1e-2}, "rms_norm_eps"),
    ("llama", {}, {"hidden_act": "gelu"}, "hidden_act"),
    ("llama", {}, {"is_causal": False}, "is_causal"),
    ("llama", {}, {"num_attention_heads": 8, "num_key_value_heads": 4}, "num_attention_heads"),
    ("llama", {"head_dim": 8}, {"model_type": "gemma"}, "model_type"),
    ("llama", {"sliding_window": 9}, {"model_type": "mistral"}, "sliding_window"),
    ("mistral", {}, {"sliding_window": 9}, "sliding_window"),
    ("qwen2", {"sliding_window": 9, "max_window_layers": 1}, {"use_sliding_window": True}, "sliding_window"),
    ("qwen2", {"use_sliding_window": True} | MIXED, {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
    ("qwen3_moe", MOE, {"num_experts_per_tok": 3}, "num_experts_per_tok"),
    ("qwen3_moe", MOE, {"norm_topk_prob": True}, "norm_topk_prob"),
    ("phimoe", {"num_local_experts": 4}, {"router_jitter_noise": 0.5}, "router_jitter_noise"),
    ("granite", {}, {"residual_multiplier": 0.5}, "residual_multiplier"),
    ("gemma2", {}, {"final_logit_softcapping": None}, "final_logit_softcapping"),
    ("gemma3_text", MIXED, {"rope_local_base_freq": 50.0}, "sliding_attention.rope_theta"),
    ("exaone4", FULL, {"sliding_window": None}, "sliding_window"),
    ("gpt2", {}, {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ("gpt_neox", {}, {"rotary_pct": 0.5}, "rope_parameters.partial_rotary_factor"),
    ("llama", {}, {"rope_theta": 10000, "head_dim": 8, "hidden_act": "swish", "is_causal": True}, None),
    ("llama", {}, {"max_position_embeddings": 4096, "pretraining_tp": 2, "sliding_window": 9}, None),
    ("llama", {}, {"use_cache": False, "eos_token_id": [5, 6], "pad_token_id": 7, "attention_dropout": 0.1}, None),
    ("llama", {}, {"dtype": "bfloat16", "initializer_range": 0.1, "num_labels": 1, "architectures": ["X"]}, None),
    ("llama", {"global_step": 1}, {"global_step": 2, "value_head_prefix": "score", "temperature": 0.6}, None),
    ("llama", {}, rope(rope_type="linear", factor=1.0), None),
    ("llama", {}, {"model_type": "mistral"}, None),
    ("llama", rope(**YARN), {"rope_parameters": None, "rope_scaling": {"type": "yarn"} | YARN}, None),
    ("llama", rope(**YARN), rope(**YARN, beta_fast=32.0, truncate=True) | {"max_position_embeddings": 99}, None),
    ("llama", rope(**YARN), rope(**YARN | {"factor": None}), None),
    ("mistral", {"sliding_window": 64}, {"max_position_embeddings": 128}, None),
    ("mistral", {"sliding_window": 9, "head_dim": 8}, {"model_type": "ministral"}, None),
    ("qwen2", {}, {"head_dim": 8, "sliding_window": 9, "max_window_layers": 1}, None),
    ("qwen2", {}, {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}, None),
    ("qwen3_moe", MOE, {"output_router_logits": True, "router_aux_loss_coef": 0.5, "intermediate_size": 8}, None),
    ("mixtral", {}, {"router_jitter_noise": 0.1, "head_dim": 8}, None),
    ("gemma2", FULL, {"sliding_window": 9, "hidden_activation": "gelu_new"}, None),
    ("gpt2", {}, {"resid_pdrop": 0.0, "summary_first_dropout": 0.0, "reorder_and_upcast_attn": True}, None),
]


@pytest.mark.parametrize(("kind", "shared", "changed", "field"), PAIRS)
def test_a_difference_is_found_just_when_the_logits_differ(kind, shared, changed, field):
    def config(changes):
        return AutoConfig.for_model(**copy.deepcopy({"model_type": kind} | SIZES | shared | changes))

    one, other = (random_model(config(each), 0, dtype=torch.float32) for each in ({}, changed))
    other.load_state_dict(one.state_dict())
    gap = (oracle_logits(one, PROMPTS[0]) - oracle_logits(other, PROMPTS[0])).abs().max()
    assert (gap > 1e-4) == bool(field)
    pair = forward_settings(config({})), forward_settings(other.config)
    for found in (first_difference(*pair), first_difference(*pair[::-1])):
        assert found.field.endswith(field) if field else found is None


class Gained(LlamaConfig):
    gain = 1.0


class Aliased(LlamaConfig):
    __module__ = LlamaConfig.__module__  # so that only what it declares counts
    attribute_map = {"gain": "factor"}  # noqa: RUF012
    gain: float = 1.0


class WrittenByHand(LlamaConfig):
    def __init__(self, shift=None, **others):
        self.shift = shift
        super().__init__(**others)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (Gained(), Gained(gain=2.0), ("gain", 1.0, 2.0)),
        (Gained(scale=(1, 2)), Gained(scale=[1, 3]), ("scale", [1, 2], [1, 3])),
        (Gained(scale=(1, 2)), Gained(scale=[1.0, 2.0], note="x"), None),
        (WrittenByHand(), WrittenByHand(shift=3), ("shift", None, 3)),
        (LlamaConfig(), LlamaConfig(per_layer_config={1: {"rms_norm_eps": 0.1}}), "per_layer_config"),
        (Aliased(), Aliased(gain=2.0), ("factor", 1.0, 2.0)),
        (LlamaConfig(), LlavaConfig(text_config=LlamaConfig()), None),
        (LlamaConfig(), LlavaConfig(text_config=LlamaConfig(rms_norm_eps=0.1)), ("rms_norm_eps", 1e-6, 0.1)),
    ],
)
def test_custom_and_nested_configs_are_compared(one, other, expected):
    found = first_difference(forward_settings(one), forward_settings(other))
    assert (found.field if isinstance(expected, str) else found) == expected


@pytest.fixture(scope="module")
def engine(checkpoint):
    with Engine(checkpoint()[1], max_num_seqs=4, kv_cache_bytes=1 << 22) as engine:
        yield engine


def beside_a_critic(model):
    critic = nn.ModuleDict({"model": tiny_model(rms_norm_eps=0.1).model, "score": nn.Linear(96, 1)})
    both = nn.ModuleDict({"critic": critic, "actor": model})
    both.config = critic.model.config
    return both


def in_parts(model):
    return nn.ModuleDict({"model": model.model, "lm_head": model.lm_head})


def with_a_wrapped_config(model):
    model.config = LlavaConfig(text_config=model.config)
    return model


WRAPPERS = [unchanged, compiled, checkpointed, lora(), WithValueHead, beside_a_critic, in_parts, with_a_wrapped_config]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_the_policys_config_is_found_inside_any_wrapper(engine, model, wrap):
    version = engine.update_weights(wrap(tiny_model(seed=1, attention_dropout=0.1))).version
    before = engine.score(PROMPTS)
    for partial in (False, True):
        with pytest.raises(WeightSyncError, match=r"rope_theta=10000.0 where the engine's has 1000000.0"):
            engine.update_weights(wrap(tiny_model(seed=2, rope_theta=1e4)), partial=partial)
    assert (engine.weight_version, engine.score(PROMPTS)) == (version, before)


def test_what_the_tensors_decide_and_what_a_trainer_attaches_pass(engine):
    new = tiny_model(seed=1)
    new.config.tie_word_embeddings, new.config.vocab_size, new.config.lock = False, 300, threading.Lock()
    engine.update_weights(new)
    assert_matches_oracle(new, engine.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"vocab_size": 330}, "but the model needs .* vocab_size=330 where the engine's has 320.*loader='empty'"),
        ({"num_hidden_layers": 1}, "missing .* num_hidden_layers=1 where the engine's has 2"),
    ],
)
def test_other_shapes_are_explained_by_their_field(engine, changed, message):
    with pytest.raises(WeightSyncError, match=message):
        engine.update_weights(tiny_model(**changed))


class OwnModel(LlamaForCausalLM):
    pass


def test_an_undeclared_field_counts_for_a_model_with_code_of_its_own(tmp_path):
    (model := tiny_model("llama", gain=1.0)).save_pretrained(tmp_path)
    model.config.gain = 2.0
    with Engine(tmp_path, max_num_seqs=4, kv_cache_bytes=1 << 22) as engine:
        engine.update_weights(model)
        with pytest.raises(WeightSyncError, match=r"gain=2.0 where the engine's has 1.0"):
            engine.update_weights(OwnModel(model.config))
