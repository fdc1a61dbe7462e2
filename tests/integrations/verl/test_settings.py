"""Each of verl's settings takes effect, is refused by name, or is listed as ignored."""

import json
import re
import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollout.integrations.verl.settings import VLLM_SPEED_OPTIONS

from ...fp8 import BOTH, with_fp8
from ...manual.pages import code_of, text_of
from ...models import oracle_logits, oracle_routes, tiny_model
from .runs import MODEL, ROLLOUT, SITE, Verl, save_policy

pytestmark = pytest.mark.install
REFUSED = [
    "pipeline_model_parallel_size=2",
    "quantization=torchao",
    "quantization_config_file=scales.json",
    "over_sample_rate=0.1",
    "do_sample=False",
    "load_format=gguf",
    "logprobs_mode=raw_logits",
    "prometheus.enable=True",
    "engine_kwargs.vllm.kv_cache_dtype=fp8_e5m2",
    "engine_kwargs.vllm.cpu_offload_gb=4",
    "engine_kwargs.rollout.devices=[0]",
]
IN_FP8 = ["quantization=fp8", "engine_kwargs.vllm.kv_cache_dtype=fp8"]
PROFILING = ["global_profiler.tool=torch", "actor_rollout_ref.actor.profiler.enable=True"]
APPLIED_BY_VERL = re.compile(
    r"_target_|name|mode|nnodes|n_gpus_per_node|log_prob_.*|standalone_gpu_memory_utilization|trace|custom"
    r"|checkpoint_manager_class|layered_summon|moe_load_balance_metrics_interval|router_config_path"
)
PROMPT, TOKENS = [3, 4, 5], 16


def probe(installation, home, function, cases):
    output = Verl(*installation, home, forks=False).python(SITE / "probes.py", function, json.dumps(cases))
    return json.loads(re.search(r"^result: (.*)", output, re.MULTILINE)[1])


def overrides(*settings):
    return [f"++{ROLLOUT}.{setting}" for setting in settings]


@pytest.fixture(scope="module")
def refusals(installation, tmp_path_factory):
    (recipe,) = code_of("verl", "sh")
    cases = {setting: overrides(setting) for setting in REFUSED} | {
        "recipe": shlex.split(recipe.replace("\\\n", ""))[3:],
        "speed": overrides("enforce_eager=True", "expert_parallel_size=2", "engine_kwargs.vllm.swap_space=8"),
        "fp8": overrides(*IN_FP8),
        "trainer's profiler": PROFILING,
        "profiler.enable": [*PROFILING, "actor_rollout_ref.actor.profiler.tool_config.torch.discrete=True"],
        "qat.enable": ["actor_rollout_ref.actor.fsdp_config.qat.enable=True"],
        "logprobs_mode": overrides("logprobs_mode=raw_logprobs", "temperature=0.7"),
    }
    return probe(installation, tmp_path_factory.mktemp("refusals"), "refusals", cases)


@pytest.mark.parametrize("setting", [*REFUSED, "profiler.enable", "qat.enable", "logprobs_mode"])
def test_a_setting_that_cannot_take_effect_is_named(refusals, setting):
    assert refusals[setting].startswith(
        f"ConfigError: rollout.name=rollout cannot run with rollout.{setting.split('=')[0]}"
    )


def test_the_recipe_fp8_and_what_only_tunes_speed_are_accepted(refusals):
    assert [refusals[case] for case in ("recipe", "fp8", "speed", "trainer's profiler")] == [None] * 4


def test_a_reward_model_and_unmerged_lora_on_separate_gpus_are_refused(refusals):
    assert "reward_model.rollout.name" in refusals["reward model"]
    assert "lora.merge=True" in refusals["separate LoRA"]


def test_an_unknown_release_is_refused_when_the_engine_is_asked_for(refusals):
    assert refusals["0.9.1"] == [None, None]
    for release in ("0.9.0", "0.9.2.dev0", "0.10.0"):
        assert all(f"does not support verl {release}" in error for error in refusals[release])


def test_the_manual_accounts_for_every_setting(refusals):
    named = set(re.findall(r"`(\w+)[`.=]", text_of("verl#settings")))
    assert {field for field in refusals["fields"] if not APPLIED_BY_VERL.fullmatch(field)} <= named
    assert set(VLLM_SPEED_OPTIONS) <= named


@pytest.fixture(scope="module")
def policies(tmp_path_factory):
    """By name, with heads that have more rows than the tokenizer has tokens, or with experts."""
    home = tmp_path_factory.mktemp("policies")
    found = {
        name: save_policy(home / name, spare_rows=rows) for name, rows in (("few", 16), ("many", 5000), ("moe", 0))
    }
    tiny_model("mixtral", vocab_size=TOKENS).save_pretrained(found["moe"])
    return found


@pytest.fixture(scope="module")
def samples(installation, policies, tmp_path_factory):
    def case(policy, settings, *requests):
        common = overrides("dtype=float32", "ignore_eos=True", "prompt_length=8", "response_length=12", *settings)
        return [f"{MODEL}.path={policies[policy]}", *common], requests

    cut, plain = {"logprobs": True, "top_k": 3}, (PROMPT, {}, "a")
    cases = {
        "few": case("few", [], (PROMPT, {"logprobs": True, "temperature": 0.7}, "a")),
        "many": case("many", [], (PROMPT, {"logprobs": True, "temperature": 0.7}, "a")),
        "fp8": case("few", IN_FP8, (PROMPT, {"logprobs": True}, "a")),
        "lengths": case("few", [], plain, (PROMPT * 5, {}, "b"), (PROMPT, {"max_new_tokens": 2}, "c")),
        "bad": case("few", [], (PROMPT, {"n": 2}, "a"), (PROMPT, {"prompt_logprobs": 1}, "b")),
        "processed": case("moe", ["enable_rollout_routing_replay=True"], (PROMPT, cut, "a")),
        "raw": case("moe", ["logprobs_mode=raw_logprobs"], (PROMPT, cut, "a"), (PROMPT, cut | {"temperature": 2}, "b")),
        "twice": case("few", [], (PROMPT, {}, "x"), (PROMPT, {}, "y")),
        "reseeded": case("few", ["seed=1"], plain),
        "a then b": case("few", ["full_determinism=True"], plain, (PROMPT, {}, "b")),
        "b then a": case("few", ["full_determinism=True"], (PROMPT, {}, "b"), plain),
    }
    return probe(installation, tmp_path_factory.mktemp("samples"), "samples", cases)


def test_null_turns_speculation_off_and_leaves_other_options_alone(installation, policies, tmp_path):
    nulls = overrides("engine_kwargs.rollout.speculation=null", "engine_kwargs.rollout.max_num_seqs=null")
    options = probe(installation, tmp_path, "options", [f"{MODEL}.path={policies['few']}", *nulls])
    assert options["speculation"] is None and options["max_num_seqs"]


def logits_for(folder, sample):
    return oracle_logits(AutoModelForCausalLM.from_pretrained(folder), PROMPT + sample["token_ids"])[
        len(PROMPT) - 1 : -1
    ]


def assert_drawn_from(logits, sample):
    expected = logits.log_softmax(1).gather(1, torch.tensor(sample["token_ids"])[:, None])[:, 0]
    assert sample["log_probs"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("spare_rows", ["few", "many"])
def test_no_id_beyond_the_tokenizer_is_sampled(samples, policies, spare_rows):
    (sample,) = samples[spare_rows]
    assert_drawn_from(logits_for(policies[spare_rows], sample)[:, :TOKENS] / 0.7, sample)


def test_the_settings_for_fp8_reach_the_engine(samples, policies):
    (sample,), model = samples["fp8"], with_fp8(AutoModelForCausalLM.from_pretrained(policies["few"]), **BOTH)
    assert_drawn_from(oracle_logits(model, PROMPT + sample["token_ids"])[len(PROMPT) - 1 : -1, :TOKENS], sample)


def test_logprobs_mode_says_whether_truncation_counts(samples, policies):
    (processed,), (raw, refusal) = samples["processed"], samples["raw"]
    logits = logits_for(policies["moe"], processed)
    assert_drawn_from(logits.masked_fill(logits < logits.topk(3).values[:, -1:], -torch.inf), processed)
    assert_drawn_from(logits_for(policies["moe"], raw), raw)
    assert "logprobs_mode=raw_logprobs needs a temperature" in refusal


def test_routing_replay_gets_each_token_s_experts(samples, policies):
    (sample,), model = samples["processed"], AutoModelForCausalLM.from_pretrained(policies["moe"])
    assert sample["routed_experts"] == oracle_routes(model, PROMPT + sample["token_ids"][:-1]).tolist()


def test_a_sample_fits_the_response_and_the_whole_sequence(samples):
    assert [len(sample["token_ids"]) for sample in samples["lengths"]] == [12, 8 + 12 - 15, 2]


def test_a_request_that_cannot_be_served_is_named(samples):
    assert "n=2" in samples["bad"][0] and "prompt_logprobs" in samples["bad"][1]


def test_seeds_repeat_between_runs_and_differ_within_a_group(samples):
    first, second = samples["twice"]
    assert first == samples["lengths"][0] and second != first != samples["reseeded"][0]
    assert samples["a then b"] == samples["b then a"][::-1] != samples["b then a"]
