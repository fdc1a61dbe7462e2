"""Tiny checkpoints, and transformers' forward pass as the oracle."""

import functools

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import SamplingParams
from rollout.engine.core.cache_layout import CacheLayout
from rollout.engine.models.family import find_family
from rollout.engine.models.spec import ModelSpec
from rollout.kernels.kv_layout import PAGE

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, EOS = 320, 2
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
"""For the models that no native family runs."""
_QWEN3_5 = {
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 24,
}
FAMILIES = {
    "llama": {"model_type": "llama", "num_key_value_heads": 4},
    "llama_biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama3": {
        "model_type": "llama",
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "rope_theta": 1e6},
    "qwen3": {"model_type": "qwen3", "head_dim": 48, "num_attention_heads": 6},
    "qwen3_yarn": {
        "model_type": "qwen3",
        "head_dim": 32,
        "max_position_embeddings": 128,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 8.0,
            "original_max_position_embeddings": 128,
        },
    },
    "qwen2_window": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    "mistral": {"model_type": "mistral", "sliding_window": 30},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 64},
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "tie_word_embeddings": True,
        **_QWEN3_5,
    },
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe_text",
        "layer_types": ["full_attention", "linear_attention"],
        "attention_bias": True,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "shared_expert_intermediate_size": 48,
        **_QWEN3_5,
    },
}


def random_model(config, seed, **options):
    """Its norms and biases are not neutral, so that one that is left out shows. Some recurrent heads forget slowly."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, **options)
        for name, weight in model.state_dict().items():
            if name.endswith("A_log"):
                weight.copy_(torch.linspace(-7, 1, len(weight)))
            if weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
    return model.eval()


def tiny_model(family="qwen2", seed=0, **overrides):
    """Its weights are large: flat logits would hide faults."""
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,
        "eos_token_id": EOS,
    }
    return random_model(AutoConfig.for_model(**sizes | FAMILIES[family] | overrides), seed)


def saving(build, tmp_path_factory):
    """A function from a name to the model that `build` makes of it, and the folder that it is saved in."""

    @functools.cache
    def make(name):
        model, folder = build(name), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        return model, folder

    return make


def random_prompts(*lengths, seed=0, vocab=VOCAB):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, vocab, (length,), generator=generator).tolist() for length in lengths]


def repeatable(device):
    """Options under which equal calls give equal bits. On the CPU, drafts from earlier calls would change roundings."""
    return {"speculation": None} if torch.device(device).type == "cpu" else {}


def fixed(tokens, **settings):
    """Parameters for exactly this many seeded tokens."""
    return SamplingParams(**{"max_tokens": tokens, "ignore_eos": True, "seed": 0} | settings)


def cache_bytes(config, tokens, element_size=4, states=0, fp8=False):
    """What a native model's cache takes for so many tokens, with none behind a window freed, and recurrent states."""
    dimensions = ModelSpec.of(config, find_family(config.model_type)(config)).dimensions(1)
    layout = CacheLayout(dimensions, {4: torch.float32, 2: torch.bfloat16}[element_size], fp8)
    return layout.page_bytes * (tokens * len(layout.needs.windows) + states * layout.needs.state_pages * PAGE) // PAGE


@torch.no_grad()
def oracle_logits(model, ids):
    return model(torch.tensor([ids], device=model.device), use_cache=False).logits[0].float().cpu()


def oracle_logprobs(model, ids, temperature=1.0):
    """The logprob of every token but the first."""
    logprobs = (oracle_logits(model, ids)[:-1] / (temperature or 1.0)).log_softmax(dim=1)
    return logprobs.gather(1, torch.tensor(ids)[1:, None])[:, 0]


def oracle_errors(model, outputs):
    errors = []
    for output in outputs:
        prompt = output.prompt_token_ids
        for completion in output.outputs:
            expected = oracle_logprobs(model, prompt + completion.token_ids, output.params.temperature)
            errors.append((torch.tensor(completion.logprobs) - expected[len(prompt) - 1 :]).abs())
    return torch.cat(errors)


def assert_matches_oracle(model, outputs):
    assert oracle_errors(model, outputs).max() <= 1e-4


def assert_top_k_matches_oracle(model, sequences, results, temperature=1.0):
    """Rounding may swap tokens that nearly tie, so the ids are judged by their logprobs."""
    for sequence, (ids, logprobs) in zip(sequences, results, strict=True):
        ids, logprobs = torch.tensor(ids), torch.tensor(logprobs)
        expected = (oracle_logits(model, sequence)[:-1] / temperature).log_softmax(dim=1)
        torch.testing.assert_close(logprobs, expected.topk(ids.shape[1]).values, rtol=0, atol=1e-4)
        torch.testing.assert_close(logprobs, expected.gather(1, ids), rtol=0, atol=1e-4)
        assert (logprobs.diff() <= 0).all() and ids.sort().values.diff().all()


@torch.no_grad()
def oracle_routes(model, ids):
    """`[tokens, layers with experts, experts per token]`, the likeliest first."""
    logits = model(torch.tensor([ids]), output_router_logits=True).router_logits
    return torch.stack(logits, dim=1).topk(model.config.num_experts_per_tok).indices.numpy()


def assert_routes_match(model, outputs):
    for output in outputs:
        for sample in output.outputs:
            expected = oracle_routes(model, output.prompt_token_ids + sample.token_ids[:-1])
            np.testing.assert_array_equal(sample.routed_experts, expected.astype(np.int16), strict=True)


def tokens_of(outputs):
    return [[completion.token_ids for completion in output.outputs] for output in outputs]
