import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollout import Engine, SamplingParams

from ...models import FAMILIES, SMOL, assert_matches_oracle, cache_bytes, fixed, random_prompts, tiny_model, tokens_of


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_through_chunking_preemption_and_cache_hits(checkpoint, family, device, several_steps):
    model, folder = checkpoint(family)
    prompts = random_prompts(1, 16, 17, 40, 290)
    params = [fixed(45, n=3, temperature=temperature) for temperature in (1.0, 0.0, 0.7, 1.0, 1.3)]
    size = cache_bytes(model.config, 480, states=4)
    with Engine(folder, device=device, max_prefill_tokens=37, kv_cache_bytes=size) as engine:
        first = engine.generate(prompts, params)
        assert engine.stats()["preemptions"] > 0
        before = engine.stats()["cached_tokens"]
        again = engine.generate([prompts[-1]], params[-1])
        assert engine.stats()["cached_tokens"] - before >= 3 * 288
        assert engine.stats()["kv_used_tokens"] == 0
    assert_matches_oracle(model, first + again)
    assert tokens_of(again) == tokens_of(first[-1:])
    assert {len(tokens) for group in tokens_of(first) for tokens in group} == {45}


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_those_of_a_live_trainer(checkpoint, family, device):
    model, prompts = tiny_model(family, seed=1).to(device), random_prompts(50, 9)
    optimiser, ids = torch.optim.SGD(model.parameters(), lr=0.01), torch.tensor(prompts[:1], device=device)
    with Engine(checkpoint(family)[1], device=device, max_num_seqs=4, kv_cache_bytes=1 << 22) as engine:
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            optimiser.step()
            engine.update_weights(model)
            assert_matches_oracle(model, engine.generate(prompts, fixed(6)))


@pytest.mark.parametrize(
    ("family", "length"),
    [
        pytest.param("qwen3", 260, marks=pytest.mark.slow),
        pytest.param("mixtral", 10, marks=pytest.mark.slow),
        ("qwen3_5_moe", 20),
    ],
)
def test_the_engine_runs_on_the_triton_kernels(checkpoint, triton_device, several_steps, family, length):
    model, folder = checkpoint(family)
    prompts = random_prompts(3, length)
    options = {"max_num_seqs": 4, "max_prefill_tokens": max(length - 12, 8), "kv_cache_bytes": 1 << 22}
    with Engine(folder, device=triton_device, **options) as engine:  # the first decodes beside the second's prefill
        outputs = engine.generate(prompts, [fixed(2, top_k=5, top_logprobs=2), fixed(5, n=2)])
    assert_matches_oracle(model, outputs)


def test_a_mistral_config_that_lists_its_layers_is_read_as_transformers_reads_it(checkpoint, tmp_path):
    shutil.copytree(checkpoint("mistral")[1], tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text()) | {"head_dim": 24}
    (tmp_path / "config.json").write_text(json.dumps(config | {"layer_types": ["full_attention", "sliding_attention"]}))
    with Engine(tmp_path, device="cpu") as engine:
        outputs = engine.generate(random_prompts(60), fixed(4))
    assert_matches_oracle(AutoModelForCausalLM.from_pretrained(tmp_path), outputs)


def test_samples_of_one_prompt_share_its_prefill_and_its_pages(model, folder, device):
    (prompt,) = random_prompts(321)
    # Without sharing, this cache would hold one sample.
    with Engine(folder, device=device, kv_cache_bytes=cache_bytes(model.config, 640)) as engine:
        outputs = engine.generate([prompt, prompt], fixed(10, n=4))
        stats = engine.stats()
    assert (stats["prefill_tokens"], stats["preemptions"]) == (320, 0)
    assert_matches_oracle(model, outputs)


def test_greedy_output_of_a_real_checkpoint_equals_that_of_transformers(device):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    chats = [[{"role": "user", "content": text}] for text in ("What is 2 + 3?", "Write a haiku about rain.")]
    with Engine(SMOL, device=device, dtype="float32", max_num_seqs=4) as engine:
        outputs = engine.generate([*chats, "The capital of France is"], SamplingParams(temperature=0, max_tokens=32))
    for output in outputs:
        prompt = torch.tensor([output.prompt_token_ids])
        expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=32)
        assert output.outputs[0].token_ids == expected[0, prompt.shape[1] :].tolist()
    assert "Paris" in outputs[-1].outputs[0].text
