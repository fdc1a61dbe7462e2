"""Drafts change no result. A native model's every bit is compared on a GPU, and other logprobs within 1e-4."""

import numpy as np
import pytest

from rollout import Engine, RolloutError, SamplingParams
from rollout.engine.core.batch_planner import BatchPlanner
from rollout.engine.core.memory_plan import MIXED_ROWS
from rollout.engine.core.model_runner import ModelRunner
from rollout.engine.core.shapes import graph_shapes, shape_of

from ...byte_tokenizer import byte_tokenizer
from ...drafters import save_a_likeness, save_with_a_head
from ...fp8 import BOTH
from ...marks import slow_except
from ...models import FAMILIES, cache_bytes, fixed, oracle_logprobs, random_prompts, tiny_model, tokens_of
from ...waiting import under_way, wait_for

pytestmark = pytest.mark.usefixtures("always_drafting", "several_steps")

LIMITS = {"max_num_seqs": 16, "kv_cache_bytes": 1 << 24}
PROMPTS = random_prompts(40, 1, 250, 15)
FEW = [3, 4, 5, 6, 7]
"""With only these tokens allowed, which spell `!"#$%`, even n-grams and a random head are often right."""


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    """Gives a family's model, its folder, which has a head if it can, and the `speculation` for a kind of drafter."""

    def make(family, kind):
        model, folder = tiny_model(family), tmp_path_factory.mktemp(family)
        save_with_a_head(model, folder) if "qwen3_5" in family else model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        return model, folder, save_a_likeness(model, folder / "likeness") if kind == "model" else kind

    return make


def assert_same(actual, expected, exact):
    assert tokens_of(actual) == tokens_of(expected)
    for ours, theirs in zip(
        *([x for output in outputs for x in output.outputs] for outputs in (actual, expected)), strict=True
    ):
        for name, value in vars(theirs).items():
            own = getattr(ours, name)
            if exact or "logprob" not in name or value is None:
                np.testing.assert_equal(own, value, err_msg=name)
            elif name == "top_logprobs":
                assert own == [pytest.approx(top, abs=1e-4) for top in value]
            else:
                assert own == pytest.approx(value, abs=1e-4), name


def compare(folder, speculation, device, prompts, params, least=0.1, **options):
    """Gives the engine's statistics with speculation."""
    with Engine(folder, device=device, speculation=None, **LIMITS | options) as engine:
        expected = engine.generate(prompts, params)
        assert engine.stats()["draft_tokens"] == 0
    with Engine(folder, device=device, speculation=speculation, **LIMITS | options) as engine:
        assert_same(
            engine.generate(prompts, params), expected, device == "cuda" and options.get("family") != "transformers"
        )
        stats = engine.stats()
    assert least * stats["draft_tokens"] < stats["accepted_draft_tokens"] < stats["draft_tokens"]
    return stats


@pytest.mark.parametrize("family", slow_except(FAMILIES, "qwen2_window", "mixtral", "qwen3_5"))
def test_every_family(drafted, device, family):
    _, folder, likeness = drafted(family, "model")
    compare(folder, likeness, device, PROMPTS, [fixed(tokens, n=2) for tokens in (50, 37, 30, 2)])


SETTINGS = [
    {"temperature": 0.0},
    {"temperature": 0.7, "top_k": 3, "top_p": 0.9, "min_p": 0.05, "return_kept_ids": True},
    {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2, "logit_bias": {5: 2.0}},
    {"top_logprobs": 3, "return_routed_experts": True, "n": 3},
    {"stop_token_ids": [3, 4], "min_tokens": 13},
    {"stop": ["#$"], "temperature": 5.0, "max_tokens": 200},
    {"bad_words": ["$%", "##!"], "temperature": 3.0},
    {"structured_outputs": {"regex": r"(\$%+&'{2}\(){4,6}"}, "allowed_token_ids": None, "ignore_eos": False, "n": 2},
]


@pytest.mark.parametrize("kind", ["ngram", "mtp", "model"])
@pytest.mark.parametrize("with_grammar", [False, True])
def test_every_setting(drafted, device, kind, with_grammar):
    _, folder, speculation = drafted("qwen3_5_moe", kind)
    params = [fixed(45, **{"allowed_token_ids": FEW} | each) for each in SETTINGS[: 7 + with_grammar]]
    compare(folder, speculation, device, random_prompts(*range(9, 9 + len(params))), params)


def test_drafts_are_accepted_under_a_grammar(drafted, device):
    _, folder, _ = drafted("qwen2", "ngram")
    params = SamplingParams(
        n=2, seed=0, max_tokens=90, structured_outputs={"regex": r'(\{"n": [0-9]\}, ){5}'}, min_tokens=7
    )
    compare(folder, "ngram", device, PROMPTS[:2], params, least=0.4)


@pytest.mark.parametrize(("family", "kind"), [("qwen2_window", "ngram"), ("qwen3_5", "mtp"), ("qwen3_moe", "model")])
def test_when_sequences_are_preempted(drafted, device, family, kind):
    model, folder, speculation = drafted(family, kind)
    size = cache_bytes(model.config, 400 if kind == "ngram" else 1100, states=8)
    params = fixed(150, n=2, allowed_token_ids=FEW, return_routed_experts="moe" in family)
    assert compare(folder, speculation, device, random_prompts(*[9] * 6), params, kv_cache_bytes=size)["preemptions"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["ngram", "mtp", "model"])
def test_in_fp8(drafted, kind):
    _, folder, speculation = drafted("qwen3_5_moe", kind)
    compare(folder, speculation, "cuda", PROMPTS, fixed(60, n=2, allowed_token_ids=FEW), dtype="bfloat16", **BOTH)


@pytest.mark.parametrize("kind", ["mtp", "model"])
def test_in_fp8_on_the_cpu_where_a_batch_can_tip_a_rounding(drafted, kind):
    (_, folder, speculation), params, found = drafted("qwen3_5_moe", kind), fixed(12, n=4, allowed_token_ids=FEW), []
    for each in (None, speculation):
        with Engine(folder, device="cpu", speculation=each, **BOTH, **LIMITS) as engine:
            found.append(
                [x.logprobs for output in engine.generate(random_prompts(5, 9, 14), params) for x in output.outputs]
            )
            assert bool(engine.stats()["accepted_draft_tokens"]) == bool(each)
    assert np.median(np.abs(np.subtract(*found)).max(axis=1)) <= 1e-4


def test_with_transformers_modules(drafted):
    _, folder, _ = drafted("qwen2_window", "ngram")
    compare(folder, "auto", "cpu", PROMPTS, fixed(40, allowed_token_ids=FEW), family="transformers")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kind"), [("qwen2_window", "ngram"), ("qwen3_5_moe", "mtp"), ("qwen3_5", "model")])
def test_with_the_triton_kernels(drafted, triton_device, family, kind):
    _, folder, speculation = drafted(family, kind)
    params = [
        fixed(14, allowed_token_ids=FEW[:2], repetition_penalty=1.1),
        fixed(9, structured_outputs={"regex": "(ab?)+"}),
    ]
    compare(folder, speculation, triton_device.type, random_prompts(10, 3), params, least=0)


@pytest.fixture
def padded(monkeypatch):
    """Pads steps as for graphs, also on the CPU. Gives the shapes that are planned for decoding."""
    shapes, planned, start, plan = [], set(), ModelRunner.__init__, BatchPlanner.plan_decode

    def starting(runner, model, layout, limits, *others):
        shapes[:] = graph_shapes(limits)
        start(runner, model, layout, limits, *others)

    def planning(*args):
        seqs, shape = plan(*args)
        planned.add(shape)
        assert shape.width == 1 or shape in shapes
        return seqs, shape

    monkeypatch.setattr(ModelRunner, "__init__", starting)
    monkeypatch.setattr(BatchPlanner, "plan_decode", planning)
    monkeypatch.setattr("rollout.engine.core.model_runner.shape_of", lambda step, _: shape_of(step, shapes))
    monkeypatch.setitem(MIXED_ROWS, "cpu", (24,))
    return planned


@pytest.mark.parametrize(("family", "kind"), [("qwen3_5", "mtp"), ("qwen3_moe", "model")])
def test_in_padded_steps(drafted, padded, family, kind):
    _, folder, speculation = drafted(family, kind)
    params = [fixed(tokens, n=2, allowed_token_ids=FEW) for tokens in (90, 2, 11, 20)]
    compare(folder, speculation, "cpu", random_prompts(15, 1, 33, 16), params, max_num_seqs=5, max_prefill_tokens=32)
    assert {shape.width for shape in padded} == {1, 2, 3, 4}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["auto", "transformers"])
def test_in_padded_steps_with_the_triton_kernels(drafted, triton_device, padded, family):
    (_, folder, _), params = drafted("qwen2_window", "ngram"), [fixed(n, allowed_token_ids=FEW[:2]) for n in (30, 9)]
    compare(folder, "ngram", triton_device.type, random_prompts(10, 3), params, max_num_seqs=3, family=family)
    assert {shape.unsplit for shape in padded if shape.width > 1} == {False, True}


@pytest.mark.parametrize("staged", [False, True])
def test_an_update_in_flight_with_the_head(drafted, staged):
    (old, folder, _), new = drafted("qwen3_5", "mtp"), tiny_model("qwen3_5", seed=1)
    with Engine(folder, device="cpu", speculation="mtp", stage_updates=staged, **LIMITS) as engine:
        future = under_way(engine, PROMPTS[0], fixed(900, allowed_token_ids=FEW))
        engine.pause_generation(clear_cache=True)
        engine.update_weights(new, running="keep")
        before = engine.stats()["accepted_draft_tokens"]
        engine.resume_generation()
        wait_for(lambda: engine.stats()["accepted_draft_tokens"] > before + 20)
        future.abort()
        (sample,) = future.result().outputs
    assert set(sample.weight_versions) == {0, 1}
    by_version = [oracle_logprobs(model, PROMPTS[0] + sample.token_ids)[len(PROMPTS[0]) - 1 :] for model in (old, new)]
    expected = [by_version[version][at].item() for at, version in enumerate(sample.weight_versions)]
    assert sample.logprobs == pytest.approx(expected, rel=0, abs=1e-4)


def test_a_stream_adds_up_and_a_later_turn_goes_on_from_the_cache(drafted, device):
    _, folder, _ = drafted("qwen3_5", "mtp")
    params = fixed(60, allowed_token_ids=FEW)
    with Engine(folder, device=device, speculation=None, **LIMITS) as engine:
        (first,) = engine.generate(PROMPTS[:1], params)
        second = engine.generate([turn := PROMPTS[0] + first.outputs[0].token_ids + [9, 9]], params)
    with Engine(folder, device=device, speculation="mtp", **LIMITS) as engine:
        assert [token for delta in engine.stream(PROMPTS[0], params) for token in delta.token_ids] == first.outputs[
            0
        ].token_ids
        assert_same(engine.generate([turn], params), second, device == "cuda")
        assert engine.stats()["cached_tokens"] == 96


def test_a_turn_that_ends_on_a_stop_string_leaves_its_recurrent_state_to_the_next(drafted, device):
    _, folder, _ = drafted("qwen3_5", "ngram")
    params, cached = fixed(150, allowed_token_ids=FEW, stop=["#$"], min_tokens=20, temperature=5.0), []
    for speculation in (None, folder):
        with Engine(folder, device=device, speculation=speculation, **LIMITS) as engine:
            for prompt in random_prompts(*range(5, 21, 2)):
                engine.generate([prompt + engine.generate([prompt], params)[0].outputs[0].token_ids + [9]], fixed(1))
            cached.append(engine.stats()["cached_tokens"])
    assert cached[0] == cached[1] > 200


def test_a_failure_comes_where_plain_decoding_has_it(drafted, device):
    _, folder, _ = drafted("qwen2", "ngram")
    params = fixed(30, structured_outputs={"regex": r"\${6}a"}, allowed_token_ids=[2, *FEW], ignore_eos=False)
    with Engine(folder, device=device, speculation="ngram", **LIMITS) as engine:
        with pytest.raises(RolloutError, match="excluded by structured_outputs and allowed_token_ids at position 45"):
            engine.generate(PROMPTS[:1], params)
        assert engine.stats()["accepted_draft_tokens"]
