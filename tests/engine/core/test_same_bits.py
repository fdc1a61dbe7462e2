"""On a GPU a seeded request gives the same bits whatever else happens. Every comparison here is `==`."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from rollout import Engine

from ...fp8 import BOTH
from ...models import cache_bytes, fixed, random_prompts, tiny_model

pytestmark = pytest.mark.gpu

VOCAB = 151_936
# Two layers of real width, so that every tiling of the real shapes takes part.
SHAPES = {
    "qwen2": {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2},
    "llama": {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen3": {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8},
    "mistral": {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 300},
    "qwen3_moe": {"hidden_size": 2048, "head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768},
    "mixtral": {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "num_local_experts": 8},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_moe_text": {"layer_types": ["full_attention", "linear_attention"]},
}
(PROMPT,) = random_prompts(700, vocab=VOCAB)
REQUESTS = [
    fixed(150, temperature=0.7, top_logprobs=3),
    fixed(150, seed=1, temperature=0.7, top_k=50, top_p=0.95, repetition_penalty=1.2),
    fixed(150, seed=2, temperature=0.7, top_p=0.9),
]


@pytest.fixture(scope="module", params=[*SHAPES, "qwen3 in fp8", "qwen3_moe in fp8", "qwen3_5_text in fp8"])
def start(request, tmp_path_factory):
    (family, _, fp8), folder = request.param.partition(" in "), tmp_path_factory.mktemp("shape")
    dtype = "float16" if family == "llama" else "bfloat16"
    config = {"model_type": family, "num_hidden_layers": 2, "vocab_size": VOCAB, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config | SHAPES[family]))

    def start(cache_tokens=20_000, states=70, **options):
        size = cache_bytes(
            AutoConfig.from_pretrained(folder), cache_tokens, element_size=2, states=states, fp8=bool(fp8)
        )
        options = {"speculation": None} | options | (BOTH if fp8 else {})
        return Engine(folder, loader="dummy", dtype=dtype, max_model_len=1024, kv_cache_bytes=size, **options)

    start.family, start.folder = family, folder
    return start


@pytest.fixture(scope="module")
def alone(start):
    """Each request by itself, on an engine that has cached nothing."""
    samples = []
    for params in REQUESTS:
        with start(max_num_seqs=1) as engine:
            samples.append(engine.generate([PROMPT], params)[0].outputs[0])
    return samples


def among(engine, prompts, params):
    """The samples of `REQUESTS` when they come after these others."""
    return [output.outputs[0] for output in engine.generate(prompts + [PROMPT] * 3, params + REQUESTS)[-3:]]


def test_among_511_others_that_end_one_by_one(start, alone):
    others = random_prompts(*range(20, 531), seed=1, vocab=VOCAB)
    params = [fixed(1 + i * 140 // 511, seed=i, top_k=i % 3) for i in range(511)]
    for request, expected in zip(REQUESTS, alone, strict=True):
        with start(cache_tokens=200_000, states=600) as engine:
            assert engine.generate([*others, PROMPT], [*params, request])[-1].outputs[0] == expected


@pytest.mark.parametrize("chunk", [7, 100, 333])
def test_with_any_prefill_chunk(start, alone, chunk):
    with start(max_num_seqs=4, max_prefill_tokens=chunk) as engine:
        assert among(engine, [], []) == alone


@pytest.mark.parametrize("wide_launch_cost", [0, 10**9], ids=["wide", "narrow"])
def test_with_its_prompt_shared_or_cached(start, alone, monkeypatch, wide_launch_cost):
    monkeypatch.setattr("rollout.kernels.attention_plan.WIDE_LAUNCH_COST", wide_launch_cost)
    with start(max_num_seqs=64) as engine:
        assert among(engine, [PROMPT, PROMPT[:400]], [fixed(120, n=30, seed=9), fixed(90, n=20)]) == alone
        before = engine.stats()["cached_tokens"]
        assert among(engine, [], []) == alone
        assert engine.stats()["cached_tokens"] - before == 3 * 688


@pytest.mark.parametrize("running", [3, 70])
def test_prefilled_in_small_steps_beside_others_that_decode(start, alone, running):
    """They then decode beside the prefills of others, each of which gets a slot when an earlier one ends."""
    others = random_prompts(*[20] * running, *[600] * 4, seed=1, vocab=VOCAB)
    params = [fixed(5), *(fixed(10 + 5 * i) for i in range(len(others) - 1))]
    with start(max_num_seqs=running + 1, states=160, cache_tokens=50_000) as engine:
        prompts = [[5, 6], *others[:running], PROMPT, *others[running:]]
        outputs = engine.generate(prompts, [fixed(200), *params[:running], REQUESTS[0], *params[running:]])
        assert outputs[running + 1].outputs[0] == alone[0]


def test_when_preempted(start, alone):
    with start(cache_tokens=3000, states=64, max_num_seqs=64) as engine:
        assert among(engine, [[5 + i] for i in range(60)], [fixed(300)] * 60) == alone
        assert engine.stats()["preemptions"] >= 3


def test_a_later_turn_goes_on_from_what_sampling_left(start, alone):
    with start(max_num_seqs=4) as engine:
        (first,) = engine.generate([PROMPT], replace(REQUESTS[0], max_tokens=100))
        before = engine.stats()["prefill_tokens"]
        first.params, first.outputs[0].finish_reason = REQUESTS[0], "abort"
        assert engine.resume(first).result().outputs[0] == alone[0]
        assert engine.stats()["prefill_tokens"] - before < 16


def test_prefill_gives_a_token_the_logprob_that_decode_gave(start, alone):
    with start(max_num_seqs=4) as engine:
        scores = engine.score([PROMPT + sample.token_ids for sample in alone], temperature=0.7)
    assert [own[-150:] for own in scores] == [sample.logprobs for sample in alone]


def test_the_likeliest_tokens_have_the_same_bits_in_any_batch_and_those_of_decode(start, alone):
    sequences = [PROMPT + sample.token_ids for sample in alone]
    with start(max_num_seqs=4) as engine:
        together = engine.score_top_k(sequences, 20, temperature=0.7)
        ((ids, logprobs),) = engine.score_top_k(sequences[-1:], 50, temperature=0.7)
    assert (ids[:, :20] == together[-1][0]).all() and (logprobs[:, :20] == together[-1][1]).all()
    rows, columns = (ids[-150:] == np.array(alone[-1].token_ids)[:, None]).nonzero()
    assert len(rows) and logprobs[-150:][rows, columns].tolist() == [alone[-1].logprobs[row] for row in rows]


@pytest.mark.parametrize("kind", ["ngram", "mtp", "model"])
def test_with_every_drafter(start, alone, always_drafting, kind):
    """N-grams are right in the second run, and the model is right as its own drafter. A random head never is."""
    if kind == "mtp" and not start.family.startswith("qwen3_5"):
        pytest.skip("the family has no head")
    with start(
        speculation=start.folder if kind == "model" else kind, max_num_seqs=64, cache_tokens=60_000, states=160
    ) as engine:
        assert among(engine, [], []) == alone
        assert among(engine, [PROMPT, PROMPT[:400]], [fixed(120, n=30, seed=9), fixed(90, n=20)]) == alone
        assert engine.stats()["draft_tokens" if kind == "mtp" else "accepted_draft_tokens"] > 100


@pytest.mark.parametrize("speculation", [None, "ngram", "mtp"])
def test_nothing_is_compiled_after_the_start(start, monkeypatch, speculation):
    import triton

    if speculation == "mtp" and not start.family.startswith("qwen3_5"):
        pytest.skip("the family has no head")
    for module in [module for name, module in sys.modules.items() if name.startswith("rollout.kernels.")]:
        for kernel in vars(module).values():
            getattr(kernel, "device_caches", {}).clear()
    with start(speculation=speculation) as engine:
        compiled = []
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        for lengths in ([2], [17], [34], [66], [130], [300], [900], [1000] * 9):
            prompts = random_prompts(*lengths, seed=lengths[0], vocab=VOCAB)
            engine.generate(prompts, fixed(5, n=lengths[0] // 16 + 1, top_logprobs=1, top_k=5, return_kept_ids=True))
            engine.generate(prompts, fixed(5, n=3, allowed_token_ids=[5, 6]))
            engine.score(prompts)
            engine.score_top_k(prompts, 20)
    assert not compiled


def test_a_prompt_of_30_000_tokens(tmp_path):
    model = tiny_model("qwen2", max_position_embeddings=32_768, num_key_value_heads=4)
    model.save_pretrained(tmp_path)
    with Engine(tmp_path, kv_cache_bytes=1 << 28) as engine:
        prompts = random_prompts(30_000)
        outputs = engine.generate(prompts, fixed(8, n=2))
        # So many long sequences that they do not all fit in one decode step.
        assert engine.generate(prompts, fixed(8, n=200))[0].outputs[:2] == outputs[0].outputs

    # The oracle goes in parts, to bound its memory, and in fp64, since it sums so many terms.
    sample, state = outputs[0].outputs[0], {}
    with torch.no_grad():
        for part in torch.tensor([prompts[0] + sample.token_ids[:-1]], device="cuda").split(1024, dim=1):
            result = model.cuda().double()(part, **state)
            torch.cuda.empty_cache()  # each part needs larger blocks than the last
            state = {"past_key_values": result.past_key_values}
    expected = result.logits[0, -8:].log_softmax(dim=1)[range(8), sample.token_ids]
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
