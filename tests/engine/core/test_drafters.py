"""What each drafter drafts, where its weights come from, and when drafting is left out."""

import gc
import weakref

import pytest
import torch
from safetensors.torch import save_file

from rollout import ConfigError, Engine, LoadError, WeightSyncError
from rollout.engine.core.draft_policy import DraftPolicy, StepCost, Verdicts
from rollout.engine.core.drafters.neural import MtpDrafter
from rollout.engine.core.drafters.ngram import NgramDrafter
from rollout.engine.core.scheduler import SchedulerConfig, Step
from rollout.engine.core.shapes import graph_shapes, shape_of

from ...byte_tokenizer import byte_tokenizer
from ...drafters import Head, save_with_a_head
from ...models import assert_matches_oracle, cache_bytes, fixed, random_prompts, tiny_model

LIMITS = {"max_num_seqs": 8, "kv_cache_bytes": 1 << 24}
PROMPTS = random_prompts(40, 7)
DENSE_8B = StepCost(balance=205, page=1.5e-4)


def drafter_of(engine):
    return engine._parts[0].core.runner._drafter


def counted(engine, prompts, params):
    """The outputs, and how many drafts were tried and accepted for them."""
    before, outputs, after = engine.stats(), engine.generate(prompts, params), engine.stats()
    return outputs, *(after[name] - before[name] for name in ("draft_tokens", "accepted_draft_tokens"))


def test_ngrams_come_from_the_groups_finished_samples_and_not_from_other_groups(folder, device, always_drafting):
    with Engine(folder, device=device, speculation="ngram", **LIMITS) as engine:
        (first,), _, accepted = counted(engine, PROMPTS[:1], fixed(100))
        assert accepted < 10
        assert counted(engine, PROMPTS[:1], fixed(100))[2] > 55
        assert counted(engine, [PROMPTS[0] + first.outputs[0].token_ids[:1]], fixed(99))[2] < 10


def test_ngrams_come_from_the_last_prompt_again_after_a_sleep(folder, device, always_drafting):
    with Engine(folder, device=device, speculation="ngram", **LIMITS) as engine:
        for _ in range(2):
            assert counted(engine, [list(range(3, 320))], fixed(12))[1] > 10
            engine.sleep()
            engine.wake_up()


def test_requests_for_one_token_do_not_stop_the_drafting_of_later_ones(folder):
    with Engine(folder, device="cpu", speculation="ngram", **LIMITS) as engine:
        for _ in range(20):
            engine.generate(PROMPTS[:1], fixed(1, n=2))
        assert engine._parts[0].core.scheduler.drafts.widths(sequences=4, pages=0)[0] > 1


@pytest.mark.parametrize("family", ["qwen2_window", "qwen3_moe", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, device, always_drafting, several_steps, family):
    """So it has the target's noise and settings, and its cache stays whole through steps without drafts."""
    folder, params = checkpoint(family)[1], fixed(70, n=2, temperature=0.8, top_k=20, frequency_penalty=0.5)
    with Engine(folder, device=device, speculation=folder, max_prefill_tokens=16, **LIMITS) as engine:
        for _ in range(2):
            _, drafted, accepted = counted(engine, PROMPTS, params)
            assert drafted == accepted > 80
            engine.sleep(keep_weights=False)
            engine.update_weights(checkpoint(family)[0])
            engine.wake_up()


@pytest.mark.parametrize(
    ("target", "family", "settings"),
    [
        ("qwen3_5", "qwen3_5_moe", {"linear_value_head_dim": 40, "linear_num_value_heads": 2}),
        ("qwen3_moe", "qwen3_5", {}),
        ("qwen3_5", "mistral", {"vocab_size": 300}),
        ("mistral", "mixtral", {"vocab_size": 400}),
    ],
)
def test_any_native_model_can_draft_for_any_other(
    checkpoint, device, always_drafting, tmp_path, target, family, settings
):
    model, folder = checkpoint(target)
    tiny_model(family, seed=1, **settings).save_pretrained(tmp_path)
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path)
    with Engine(folder, device=device, speculation=tmp_path, tokenizer=tokenizer, **LIMITS) as engine:
        outputs, _, accepted = counted(engine, PROMPTS, fixed(40, n=2, temperature=8.0))
    assert accepted > 30
    assert_matches_oracle(model, outputs)


def proposals(engine, monkeypatch, prompts):
    """The tokens before each of the head's greedy proposals, and its drafts."""
    seen, propose, state = [], MtpDrafter.propose, drafter_of(engine).state

    def recording(drafter, shape, slots, positions):
        drafts = propose(drafter, shape, slots, positions)
        for slot, first, own in zip(slots.tolist(), positions[:, 0].tolist(), drafts.tolist(), strict=True):
            if first >= 0 and own[0] >= 0:
                seen.append((state.tokens[slot, : first + 1].tolist(), [draft for draft in own if draft >= 0]))
        return drafts

    with monkeypatch.context() as patch:
        patch.setattr(MtpDrafter, "propose", recording)
        # A penalty makes the engine upload the whole prompt.
        engine.generate(prompts, fixed(24, temperature=0.0, allowed_token_ids=[3, 4, 5], repetition_penalty=1 + 1e-6))
    return seen


def assert_drafts_like(head, engine, monkeypatch):
    seen = proposals(engine, monkeypatch, PROMPTS)
    assert len(seen) > 10 and engine.stats()["accepted_draft_tokens"]
    assert [drafts for _, drafts in seen] == [head.greedy_drafts(ids, len(drafts), [3, 4, 5]) for ids, drafts in seen]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_head_drafts_what_transformers_modules_make_of_its_weights(tmp_path, monkeypatch, always_drafting, family):
    head = save_with_a_head(tiny_model(family), tmp_path)
    with Engine(tmp_path, device="cpu", speculation="auto", max_prefill_tokens=16, **LIMITS) as engine:
        assert_drafts_like(head, engine, monkeypatch)


@pytest.mark.parametrize("staged", [False, True])
def test_the_head_stays_until_an_update_brings_another(tmp_path, monkeypatch, always_drafting, staged):
    save_with_a_head(tiny_model("qwen3_5"), tmp_path)
    model = tiny_model("qwen3_5", seed=1)
    with Engine(tmp_path, device="cpu", speculation="mtp", stage_updates=staged, **LIMITS) as engine:
        engine.update_weights(model)
        assert_drafts_like(Head(model), engine, monkeypatch)
        for seed, asleep in ((6, False), (7, True)):
            if asleep:
                engine.sleep(keep_weights=False)
            engine.update_weights(dict(model.named_parameters()) | (head := Head(model, seed)).named())
            engine.sleep(keep_weights=False)
            engine.wake_up()
            engine.update_weights(model)
            assert_drafts_like(head, engine, monkeypatch)


@pytest.mark.parametrize("asleep", [False, True], ids=["staged", "asleep"])
def test_an_update_that_fails_leaves_the_head(tmp_path, monkeypatch, always_drafting, small_buckets, asleep):
    head = save_with_a_head(model := tiny_model("qwen3_5"), tmp_path)
    with Engine(tmp_path, device="cpu", speculation="mtp", stage_updates=not asleep, **LIMITS) as engine:
        if asleep:
            engine.sleep()
        with pytest.raises(WeightSyncError, match="missing"):
            engine.update_weights(iter(Head(model, seed=6).named().items()))
        engine.wake_up()
        engine.update_weights(model)
        assert_drafts_like(head, engine, monkeypatch)


def test_auto_takes_ngrams_if_no_head_is_loaded_or_fits_and_keeps_no_room_for_one(checkpoint, tmp_path):
    (model, headless), capacities = checkpoint("qwen3_5"), set()
    head = save_with_a_head(model, tmp_path)
    for folder, options in ((headless, {}), (tmp_path, {"loader": "empty"}), (tmp_path, {"loader": "dummy"})):
        with Engine(folder, speculation="auto", **options, **LIMITS) as engine:
            assert isinstance(drafter_of(engine), NgramDrafter)
            engine.update_weights(dict(model.named_parameters()) | head.named())
            capacities.add(engine.stats()["kv_capacity_tokens"])
    with Engine(tmp_path, speculation=None, **LIMITS) as engine:
        assert capacities == {engine.stats()["kv_capacity_tokens"]}
    with Engine(
        tmp_path, speculation="auto", max_model_len=64, kv_cache_bytes=cache_bytes(model.config, 64, states=3)
    ) as engine:
        assert isinstance(drafter_of(engine), NgramDrafter)


@pytest.mark.parametrize("fault", [torch.zeros(3), torch.nan])
def test_auto_passes_over_a_faulty_head_and_mtp_refuses_it(checkpoint, tmp_path, caplog, fault):
    model, _ = checkpoint("qwen3_5")
    weights = dict(model.named_parameters()) | save_with_a_head(model, tmp_path).named()
    weights["mtp.norm.weight"] = fault if torch.is_tensor(fault) else weights["mtp.norm.weight"] * fault
    once = iter(weights.items())
    with Engine(tmp_path, loader=lambda _: once, **LIMITS) as engine:
        assert isinstance(drafter_of(engine), NgramDrafter) and "mtp.norm.weight" in caplog.text
        assert_matches_oracle(model, engine.generate(random_prompts(20), fixed(8)))
    save_file({name: each.detach().clone() for name, each in weights.items()}, tmp_path / "model.safetensors")
    with Engine(tmp_path, **LIMITS) as engine:
        assert isinstance(drafter_of(engine), NgramDrafter)
    with pytest.raises(ConfigError, match=r"mtp\.norm\.weight"):
        Engine(tmp_path, speculation="mtp", **LIMITS)


@pytest.mark.parametrize("fault", ["twice", "meta"])
def test_auto_passes_over_a_head_that_cannot_be_written(checkpoint, tmp_path, caplog, fault):
    model, _ = checkpoint("qwen3_5")
    weights = dict(model.named_parameters()) | save_with_a_head(model, tmp_path).named()
    norm = weights["mtp.norm.weight"] if fault == "twice" else weights.pop("mtp.norm.weight").to("meta")
    with Engine(tmp_path, loader=lambda _: [("mtp.norm.weight", norm), *weights.items()], **LIMITS) as engine:
        assert isinstance(drafter_of(engine), NgramDrafter) and "mtp.norm.weight" in caplog.text
        assert_matches_oracle(model, engine.generate(random_prompts(20), fixed(8)))


def test_auto_does_not_lower_the_longest_sequence(checkpoint, tmp_path):
    save_with_a_head(model := checkpoint("qwen3_5")[0], tmp_path)
    found = {}
    for speculation in (None, "auto", "mtp"):
        with Engine(
            tmp_path, speculation=speculation, kv_cache_bytes=cache_bytes(model.config, 160, states=3)
        ) as engine:
            found[speculation] = engine.max_model_len
    assert found[None] == found["auto"] > found["mtp"]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen3_5", {"speculation": "mtp"}, "speculation='mtp' needs the model's MTP head, but the loader gave no mtp"),
        ("qwen3_5", {"speculation": "mtp", "loader": "empty"}, "MTP head, but loader='empty' loads none"),
        ("qwen2", {"speculation": "mtp"}, "MTP head, but only Qwen3.5's are known"),
        ("qwen2", {"speculation": True}, "speculation must be None, 'auto', 'ngram', 'mtp', or .* but is True"),
        ("qwen2", {"speculation": "/no/such"}, "speculation='/no/such' is taken for a draft model, not being None or"),
        ("qwen2", {"speculation": "ngram", "config": {"num_attention_heads": 96, "head_dim": 8}}, "but there are 48"),
        ("qwen2", {"speculative_config": {}}, "use 'speculation' here"),
    ],
)
def test_what_cannot_draft_is_refused_by_name(checkpoint, family, options, message):
    with pytest.raises(ConfigError, match=message):
        Engine(checkpoint(family)[1], **options, **LIMITS)


def test_a_draft_model_must_be_native_and_have_the_same_vocabulary(folder, tmp_path):
    tiny_model(vocab_size=300).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="its vocabulary has 300 tokens, and the model's 320"):
        Engine(folder, speculation=tmp_path)
    ours, theirs = byte_tokenizer(), byte_tokenizer()
    ours.add_tokens(["<a>"]), theirs.add_tokens(["<b>"]), theirs.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="its tokenizer has another vocabulary"):
        Engine(folder, speculation=tmp_path, tokenizer=ours)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ConfigError, match="its model_type is 'gpt2', and not one of llama"):
        Engine(folder, speculation=tmp_path)


def test_a_draft_model_that_does_not_load_is_named(folder, tmp_path):
    model = tiny_model()
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(LoadError, match=rf"the draft model '{tmp_path}' did not load: .*model\.norm\.weight"):
        Engine(folder, speculation=tmp_path, **LIMITS)


@pytest.mark.parametrize(("loader", "name"), [("auto", "the MTP head"), ("empty", "n-grams")])
def test_the_log_says_what_auto_chose(tmp_path, caplog, loader, name):
    save_with_a_head(tiny_model("qwen3_5"), tmp_path)
    with caplog.at_level("INFO", "rollout"), Engine(tmp_path, loader=loader, **LIMITS):
        assert f"drafting with {name}" in caplog.text


@pytest.mark.parametrize("speculation", [None, "ngram", "mtp"])
def test_closing_frees_the_devices_state_without_waiting_for_the_garbage_collector(tmp_path, speculation):
    save_with_a_head(tiny_model("qwen3_5"), tmp_path)
    gc.disable()
    try:
        with Engine(tmp_path, speculation=speculation, **LIMITS) as engine:
            engine.generate(PROMPTS, fixed(9))
            tokens = weakref.ref(drafter_of(engine).state.tokens)
        assert tokens() is None
    finally:
        gc.enable()


WIDTHS = (2, 3, 4)


def simulate(policy, cost, sequences, rate, rounds):
    """The speed over plain decoding by `cost`, if each draft is right at this `rate`, and the last width."""
    tokens = time = 0.0
    for _ in range(rounds):
        width = policy.widths(sequences, 30 * sequences)[0]
        reached = [round(4 * sequences * rate**nth) for nth in range(width)]
        if width > 1:
            policy.record(Verdicts(0, reached))
        tokens, time = tokens + sum(reached) / reached[0], time + cost.time(sequences, 30 * sequences, width)
    return tokens / time * cost.time(sequences, 30 * sequences, 1), width


@pytest.mark.parametrize(
    "cost", [DENSE_8B, StepCost(12), StepCost(205, 0.95, 1 / 16, 4e-5), DENSE_8B._replace(drafter=0.1)]
)
@pytest.mark.parametrize("sequences", [1, 4, 32, 256, 512])
def test_drafts_that_are_never_accepted_are_hardly_tried(cost, sequences):
    assert simulate(DraftPolicy(cost, WIDTHS), cost, sequences, rate=0, rounds=500)[0] > 0.985


def test_the_drafts_get_fewer_as_the_batch_grows_and_come_back_when_the_text_changes():
    widths = [simulate(DraftPolicy(DENSE_8B, WIDTHS), DENSE_8B, size, 0.35, 50)[1] for size in (4, 100, 512)]
    assert widths == [4, 2, 1]
    simulate(policy := DraftPolicy(DENSE_8B, WIDTHS), DENSE_8B, 16, rate=0, rounds=500)
    assert simulate(policy, DENSE_8B, 16, rate=0.8, rounds=500)[0] > 1.5


def with_drafts(slots):
    return SchedulerConfig(1, slots, 1, 1, 1, 1, draft_widths=WIDTHS, draft_rows=min(4 * slots, 1024))


def test_it_counts_the_padding_of_a_step_with_drafts_and_of_one_without():
    def width(graphs, sequences, rate):
        return simulate(DraftPolicy(DENSE_8B, WIDTHS, graphs), DENSE_8B, sequences, rate, 50)[1]

    graphs = {(shape.decoding, shape.width) for shape in graph_shapes(with_drafts(512))}
    assert [width(graphs, sequences, 0.6) for sequences in (64, 65, 128, 129)] == [4, 3, 2, 3]
    assert (width(graphs, 129, 0.5), width({graph for graph in graphs if graph[1] > 1}, 129, 0.5)) == (2, 1)


@pytest.mark.parametrize("slots", [1, 3, 20, 341, 512, 2000])
def test_every_step_with_drafts_has_a_graph_that_fits_the_buffers(slots):
    shapes = graph_shapes(limits := with_drafts(slots))
    assert all(shape.rows <= limits.decode_rows and 0 < shape.decoding <= slots for shape in shapes)
    for width in WIDTHS:
        for size in range(1, min(slots, limits.draft_rows // width) + 1):
            assert shape_of(Step([], [None] * size, 1, [], width), shapes) in shapes
