"""Models that run through transformers' own modules."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from rollout import ConfigError, Engine, LoadError, SamplingParams, WeightSyncError
from rollout.distributed.tensor_parallel import TPGroup
from rollout.engine.models.registry import choose_model

from ...models import (
    EOS,
    SIZES,
    assert_matches_oracle,
    fixed,
    oracle_errors,
    oracle_logprobs,
    random_model,
    random_prompts,
    saving,
    tiny_model,
    tokens_of,
)
from ..test_being_a_guest import assert_leaves_the_process_as_found

GEMMA = {"head_dim": 16, "sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
MODELS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 24},
    "phi3": {"sliding_window": 30, "original_max_position_embeddings": 384, "rope_parameters": LONGROPE},
    "olmo2": {},
    "gemma2": GEMMA | {"query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "llama": {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    # Its window is in the mask alone, and its checkpoints have other names.
    "phimoe": {"sliding_window": 21, "num_local_experts": 4},
    # Its router's bias is a buffer.
    "glm4_moe": {"head_dim": 16, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
DENSE = ["gpt2", "gemma3_text", "phi3", "olmo2", "gemma2", "llama"]
SMALL = {"family": "transformers", "max_num_seqs": 4, "kv_cache_bytes": 1 << 21}


def tiny(kind, seed=0):
    """With eager attention, since transformers' default leaves out Gemma 2's cap."""
    return random_model(AutoConfig.for_model(kind, **SIZES | MODELS[kind]), seed, attn_implementation="eager")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return saving(tiny, tmp_path_factory)


@pytest.mark.parametrize("kind", MODELS)
def test_logprobs_match_through_chunking_preemption_and_cache_hits(saved, kind, device, several_steps):
    model, folder = saved(kind)
    prompts = random_prompts(1, 16, 17, 40, 290)
    params = [fixed(45, n=3, temperature=temperature) for temperature in (1.0, 0.0, 0.7, 1.0, 1.3)]
    token_bytes = 2 * 2 * (4 if kind == "gpt2" else 2) * 16 * 4
    options = {"max_num_seqs": 16, "max_prefill_tokens": 37, "kv_cache_bytes": 480 * token_bytes}
    with Engine(folder, device=device, **SMALL | options) as engine:
        first = engine.generate(prompts, params)
        assert engine.stats()["preemptions"] > 0
        before = engine.stats()["cached_tokens"]
        again = engine.generate(prompts[-1:], params[-1])
        assert engine.stats()["cached_tokens"] - before >= 3 * 288
        scores = engine.score(prompts[1:], temperature=0.8)
        runner = engine._parts[0].core.runner
        assert runner._model.capturable == (kind in DENSE)
        assert bool(runner.graphs) == (kind in DENSE and device == "cuda")
    assert_matches_oracle(model, first + again)
    for ids, score in zip(prompts[1:], scores, strict=True):
        assert (torch.tensor(score) - oracle_logprobs(model, ids, 0.8)).abs().max() <= 1e-4


@pytest.mark.parametrize("kind", MODELS)
def test_a_live_module_s_weights_arrive_and_outlast_sleep(saved, kind, device):
    (old, folder), new, prompts = saved(kind), tiny(kind, seed=1), random_prompts(5, 40)
    with Engine(folder, device=device, **SMALL) as engine:
        before = engine.generate(prompts, fixed(6))
        engine.update_weights(torch.nn.ModuleDict({"policy": new}))
        updated = engine.generate(prompts, fixed(6))
        engine.sleep()
        engine.wake_up()
        woken = engine.generate(prompts, fixed(6))
        engine.sleep(keep_weights=False)
        engine.update_weights(old.state_dict())
        engine.wake_up()
        restored = engine.generate(prompts, fixed(6))
    assert_matches_oracle(old, before + restored)
    assert_matches_oracle(new, updated + woken)


def test_the_text_model_of_a_nested_config_runs_and_stops_at_its_eos(tmp_path):
    text = SIZES | {"head_dim": 32, "layer_types": ["full_attention"] * 2}
    config = AutoConfig.for_model("qwen3_5", text_config=text)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    config.save_pretrained(tmp_path)
    with Engine(tmp_path, device="cpu", loader=lambda context: model.state_dict()) as engine:
        outputs = engine.generate(random_prompts(20), [SamplingParams(min_tokens=4, logit_bias={EOS: 100})])
    assert_matches_oracle(model, outputs)
    assert outputs[0].outputs[0].token_ids[4:] == [EOS]


def test_it_runs_on_the_triton_kernels(saved, triton_device, several_steps):
    model, folder = saved("gemma2")
    with Engine(folder, device=triton_device, **SMALL) as engine:
        outputs = engine.generate(random_prompts(3, 30), [fixed(2), fixed(4)])
    assert_matches_oracle(model, outputs)


@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text", "phi3", "olmo2"])
def test_half_precision_is_about_as_close_to_fp32_as_transformers_own(saved, kind, device):
    model, folder = saved(kind)
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    with Engine(folder, device=device, dtype="bfloat16", **SMALL) as engine:
        outputs = engine.generate(random_prompts(5, 200), fixed(32, n=4))
    ours = oracle_errors(model, outputs)
    for output in outputs:
        for completion in output.outputs:
            completion.logprobs = oracle_logprobs(stock, output.prompt_token_ids + completion.token_ids)[-32:].tolist()
    assert ours.mean() <= 1.5 * oracle_errors(model, outputs).mean()


def test_the_real_distilgpt2_matches_transformers(device):
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with Engine(name, device=device, dtype="float32", max_num_seqs=4, kv_cache_bytes=1 << 25) as engine:
        prompts = ["The capital of France is", "Once upon a time, in a land far away,"]
        outputs = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=24))
    for output in outputs:
        prompt = torch.tensor([output.prompt_token_ids])
        expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=24)
        assert tokens_of([output]) == [[expected[0, prompt.shape[1] :].tolist()]]
    assert_matches_oracle(model, outputs)


def test_an_update_that_lacks_only_buffers_names_the_cause_and_the_remedy(saved):
    (_, folder), new = saved("glm4_moe"), tiny("glm4_moe", seed=1)
    with Engine(folder, device="cpu", **SMALL) as engine:
        for source in (dict(new.named_parameters()), new.named_parameters()):
            with pytest.raises(WeightSyncError, match=r"missing .*correction_bias; .*buffers.*add named_buffers\(\)"):
                engine.update_weights(source)
        with pytest.raises(WeightSyncError, match=r"missing [^;]*lm_head\.weight(?!.*buffers)"):
            engine.update_weights(list(new.named_parameters())[:-1])
        engine.update_weights([*new.named_parameters(), *new.named_buffers()])
        assert_matches_oracle(new, engine.generate([[5, 6, 7]], fixed(4)))


def test_scalar_weights_load_and_are_updated(tmp_path, device):
    old, new = (random_model(AutoConfig.for_model("apertus", **SIZES), seed) for seed in range(2))
    new.model.layers[0].mlp.act_fn.beta.fill_(0.25)
    old.save_pretrained(tmp_path)
    with Engine(tmp_path, device=device, **SMALL) as engine:
        assert_matches_oracle(old, engine.generate([[5, 6, 7]], fixed(4)))
        for model, source in ((new, new), (old, old.state_dict())):
            engine.update_weights(source)
            assert_matches_oracle(model, engine.generate([[5, 6, 7]], fixed(4)))


def test_a_checkpoint_may_lack_the_prefix_and_hold_old_masks(saved, tmp_path):
    model, _ = saved("gpt2")
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    save_file(model.transformer.state_dict() | masks, tmp_path / "model.safetensors")
    model.config.save_pretrained(tmp_path)
    with Engine(tmp_path, device="cpu", **SMALL) as engine:
        assert_matches_oracle(model, engine.generate([[5, 6, 7]], fixed(4)))


def test_longrope_is_used_up_to_the_length_at_which_it_changes(saved):
    model, folder = saved("phi3")
    with Engine(folder, device="cpu", **SMALL) as engine:
        outputs = engine.generate(random_prompts(380, 3), fixed(10))
    assert [len(tokens) for (tokens,) in tokens_of(outputs)] == [4, 10]
    assert_matches_oracle(model, outputs)
    with pytest.raises(ConfigError, match="max_model_len=385 .*384"):
        Engine(folder, device="cpu", max_model_len=385, **SMALL)


def test_the_trainer_s_model_and_config_are_left_alone(saved, device):
    model, folder = saved("gemma3_text")
    (ids,), settings = random_prompts(40), repr(vars(model.config))
    expected = oracle_logprobs(model, ids)
    with Engine(folder, device=device, config=model.config, **SMALL) as engine:
        future, meanwhile = engine.submit(ids, fixed(100)), []
        while not (meanwhile and future.done()):
            meanwhile.append(oracle_logprobs(model, ids))
    assert all(torch.equal(logprobs, expected) for logprobs in meanwhile)
    assert repr(vars(model.config)) == settings
    assert_matches_oracle(model, [future.result()])


def test_the_process_is_left_as_it_was_found(saved, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # this process has it from importing models
    assert_leaves_the_process_as_found(saved("gpt2")[1])


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("qwen3_next", {}, "recurrent layers .linear_attention."),
        ("nemotron_h", {}, r"recurrent layers \(\w+\)"),
        ("mamba", {}, "recurrent layers"),
        ("rwkv", {}, "recurrent layers"),
        ("deepseek_v32", {}, "sparse attention"),
        ("bloom", {}, "does not use transformers' attention interface"),
        ("llama4_text", {}, "chunked"),
        ("llama4_text", {"no_rope_layers": [0, 0]}, "position_ids"),
        ("doge", {}, "a mask or a bias of its own"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("roberta", {"is_decoder": True}, "position_ids"),
        ("distilbert", {}, "no causal language model"),
        ("bart", {}, "encoder-decoder"),
        ("phi4_multimodal", {}, "images or audio are part of the text model"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, kind, settings, cause):
    if kind not in CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the model")
    AutoConfig.for_model(kind, **SIZES | settings).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=f"'{kind}' is not supported: .*{cause}.*; generate with"):
        Engine(tmp_path, device="cpu")


class ShiftingConfig(LlamaConfig):
    model_type = "shifting"


class Shifting(LlamaForCausalLM):
    """Its last MLP sees a little of the token before, and its config gives no sign of that."""

    config_class = ShiftingConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[-1].mlp.register_forward_pre_hook(
            lambda _, inputs: inputs[0] + 0.1 * torch.nn.functional.pad(inputs[0], (0, 0, 1, -1))
        )


def test_a_model_that_mixes_tokens_outside_attention_is_found_out(tmp_path):
    AutoConfig.register("shifting", ShiftingConfig)
    AutoModelForCausalLM.register(ShiftingConfig, Shifting)
    with pytest.raises(ConfigError, match="'shifting' is not supported: it mixes tokens outside attention"):
        Engine(tmp_path, device="cpu", config=ShiftingConfig(**SIZES))


def test_a_native_family_s_recurrent_layers_are_refused_only_in_transformers_modules(tmp_path):
    with pytest.raises(ConfigError, match="recurrent layers .*; leave out family='transformers'"):
        Engine(tmp_path, device="cpu", config={"model_type": "qwen3_5"}, family="transformers")
    config = tiny_model("qwen3_5", hidden_act="gelu").config
    with pytest.raises(ConfigError, match=r"hidden_act='gelu'.* change the setting"):
        Engine(tmp_path, device="cpu", config=config)


@pytest.mark.slow
def test_tensors_that_transformers_splits_as_it_loads_are_named_with_a_way_out(tmp_path):
    model = random_model(AutoConfig.for_model("hrm_text", **SIZES, head_dim=16), 0)
    model.save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="which transformers splits or rearranges .* save_original_format=False"):
        Engine(tmp_path, device="cpu", **SMALL)
    model.save_pretrained(tmp_path, save_original_format=False)
    with Engine(tmp_path, device="cpu", **SMALL) as engine:
        assert_matches_oracle(model, engine.generate([[5, 6, 7]], fixed(4)))


def test_tensor_parallelism_is_refused_by_name(saved):
    tp_group = TPGroup()
    tp_group.size = 2
    with pytest.raises(ConfigError, match="tensor_parallel_size=2 needs a native family.*'gpt2'"):
        choose_model(saved("gpt2")[0].config, "auto", torch.float32, torch.device("cpu"), tp_group)
