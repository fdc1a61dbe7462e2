"""Tiny multimodal wrappers, with real towers, and the ways in which their checkpoints are laid out."""

import copy
import json
import re

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

from .models import SIZES, VOCAB

TEXT = SIZES | {"head_dim": 16}
WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = TOWER | {"image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
GEMMA4_TOWER = TOWER | {
    "head_dim": 8,
    "num_key_value_heads": 2,
    "position_embedding_size": 8,
    "use_clipped_linears": True,
}
GEMMA4 = WINDOWS | {
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCAB,
    "final_logit_softcapping": 5.0,
}
QWEN3_5 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": MROPE["rope_parameters"] | {"partial_rotary_factor": 0.5, "mrope_interleaved": True},
}
TIED = {"tie_word_embeddings": True}
WRAPPERS = {
    "mistral3": ({"model_type": "mistral"}, PATCHES | {"head_dim": 8}, {"tie_word_embeddings": False}),
    "llava": ({"model_type": "qwen2"} | TIED, PATCHES, {}),
    "idefics3": ({"model_type": "llama"}, PATCHES, {}),
    "gemma3": (WINDOWS, PATCHES, {"mm_tokens_per_image": 4}),
    "gemma4": (GEMMA4 | {"use_bidirectional_attention": "vision"}, GEMMA4_TOWER, {}),
    "qwen3_5": (QWEN3_5 | TIED, QWEN_TOWER, TIED),
    "qwen3_5_moe": (QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 32}, QWEN_TOWER, {}),
    # Their text models have no class of their own, and their positions have three axes.
    "qwen2_5_vl": (MROPE, QWEN_TOWER, {}),
    "qwen3_vl_moe": (MROPE | EXPERTS | {"tie_word_embeddings": False}, QWEN_TOWER, {}),
}


def wrapper_config(kind, **text_overrides):
    text, tower, outer = copy.deepcopy(WRAPPERS[kind])
    return AutoConfig.for_model(kind, text_config=TEXT | text | text_overrides, vision_config=tower, **outer)


def random_wrapper(config, seed=0):
    """Its text model's weights are large, and its norms and biases are not neutral."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = AutoModelForMultimodalLM.from_config(config, attn_implementation="eager")
        for weight in model.state_dict().values():
            if weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
        if model.lm_head.weight is not model.get_input_embeddings().weight:
            torch.nn.init.normal_(model.lm_head.weight, std=0.2)
    return model.eval()


def tiny_wrapper(kind, seed=0, **text_overrides):
    return random_wrapper(wrapper_config(kind, **text_overrides), seed)


def text_model_of(wrapper):
    """The text-only causal model, with the wrapper's weights."""
    model = AutoModelForCausalLM.from_config(copy.deepcopy(wrapper.config.text_config), attn_implementation="eager")
    model.model.load_state_dict(wrapper.get_decoder().state_dict())
    model.lm_head.load_state_dict(wrapper.lm_head.state_dict())
    return model.eval()


def with_old_names(state):
    """As transformers 4 named the weights of Llava, Gemma 3 and Mistral 3, and as their real checkpoints do."""
    rules = {r"^model\.language_model": "language_model.model", "^lm_head": "language_model.lm_head", r"^model\.": ""}
    for pattern, replacement in rules.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def write_checkpoint(folder, config, state):
    """`config` may be a mapping, which is written as it is."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config) if isinstance(config, dict) else config.to_json_string())
    save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, folder / "model.safetensors")
    return folder
