"""`allowed_token_ids`, `bad_words` and `structured_outputs`, while samples are drawn."""

import json
import math
import pickle
import re
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from rollout import DeadEndError, Engine, InvalidRequestError, RolloutError, SamplingParams, to_tensors
from rollout.engine.bad_words import bad_word_ids
from rollout.engine.grammar import Grammars

from ...byte_tokenizer import byte_tokenizer
from ...marks import slow_except
from ...models import (
    EOS,
    FAMILIES,
    SMOL,
    VOCAB,
    assert_matches_oracle,
    assert_routes_match,
    cache_bytes,
    fixed,
    oracle_logits,
    random_model,
    random_prompts,
    tiny_model,
    tokens_of,
)
from ...streams import assert_add_up
from ...waiting import under_way

pytestmark = pytest.mark.usefixtures("several_steps")
TOKENIZER = byte_tokenizer()
(PROMPT,) = random_prompts(12)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "scores": {"$ref": "#/$defs/scores"}},
    "required": ["name", "scores"],
    "additionalProperties": False,
    "$defs": {"scores": {"type": "array", "items": {"enum": [1, 12, None]}, "maxItems": 3}},
    "x-guidance": {"whitespace_flexible": False},
}
PAIRS = "([a-f]{2}=[0-9]{2};){12}"


def ids_of(*texts):
    return [token for text in texts for token in TOKENIZER.encode(text)]


def structured(kind, source, **settings):
    return SamplingParams(**{"structured_outputs": {kind: source}, "max_tokens": 100, "seed": 0} | settings)


def start(folder, device, **options):
    defaults = {"tokenizer": TOKENIZER, "max_num_seqs": 16, "kv_cache_bytes": 1 << 24}
    return Engine(folder, device=device, **defaults | options)


@pytest.fixture
def engine(folder, device):
    with start(folder, device) as engine:
        yield engine


def samples_of(engine, params):
    return engine.generate([PROMPT], params)[0].outputs


def assert_drawn_from(model, output, allowed_after):
    """`allowed_after` gives the ids that may follow a sample's first tokens."""
    assert_matches_oracle(model, [output])
    for sample in output.outputs:
        logits = oracle_logits(model, PROMPT + sample.token_ids)[len(PROMPT) - 1 : -1] / output.params.temperature
        for at, (row, token) in enumerate(zip(logits, sample.token_ids, strict=True)):
            allowed = sorted(allowed_after(sample.token_ids[:at]))
            assert token in allowed and (sample.kept_ids is None or sample.kept_ids[at] == allowed)
            assert sample.sampler_logprobs[at] == pytest.approx(float(row[token] - row[allowed].logsumexp(0)), abs=1e-4)


def assert_fits_schema(text):
    value = json.loads(text)
    assert list(value) == ["name", "scores"] and len(value["name"]) <= 6 and len(value["scores"]) <= 3
    assert set(value["scores"]) <= {1, 12, None}


def test_allowed_ids_shape_the_sampler_s_logprobs_and_leave_the_model_s(engine, model):
    allowed = [0, 31, 32, 63, 200, VOCAB - 1]
    (output,) = engine.generate([PROMPT], fixed(9, n=3, allowed_token_ids=allowed, return_kept_ids=True))
    assert_drawn_from(model, output, lambda _: allowed)


def test_a_bad_word_is_never_completed_with_or_without_a_space(engine, model):
    allowed, words = ids_of("a", "b", "c", " ", "no", " no"), ["ab", "cca", " no"]
    spellings = [ids_of(space + word.strip()) for word in words for space in ("", " ")]

    def allowed_after(tokens):
        return set(allowed) - {ids[-1] for ids in spellings if [*tokens, ids[-1]][-len(ids) :] == ids}

    params = fixed(40, n=4, temperature=5.0, allowed_token_ids=allowed, bad_words=words, return_kept_ids=True)
    (output,) = engine.generate([PROMPT], params)
    assert_drawn_from(model, output, allowed_after)
    assert all("cc" in sample.text and not re.search("ab|cca|no", sample.text) for sample in output.outputs)
    # Only the sample's own tokens count.
    (output,) = engine.generate([ids_of("cca")], fixed(1, bad_words=["ab"], logit_bias={ids_of("b")[0]: 99}))
    assert output.outputs[0].text == "b"


def test_a_grammar_allows_exactly_the_tokens_that_can_lead_to_a_match(engine, model):
    choices = ["yes", "yes, maybe", "no", ' "12"\n']

    def allowed_after(tokens):
        text = TOKENIZER.decode(tokens)
        longer = {token: text + TOKENIZER.decode([token]) for token in range(3, len(TOKENIZER))}
        going_on = [token for token, start in longer.items() if any(choice.startswith(start) for choice in choices)]
        return going_on + [EOS] * (text in choices)

    (output,) = engine.generate([PROMPT], structured("choice", choices, n=40, temperature=4.0, return_kept_ids=True))
    assert_drawn_from(model, output, allowed_after)
    assert {(sample.text, sample.stop_reason) for sample in output.outputs} == {(choice, EOS) for choice in choices}


def test_every_kind_of_grammar_is_followed(engine):
    cases = [
        ("regex", "(é|你好/){2}\n", "(é|你好/){2}\n"),
        ("regex", "", ""),
        ("choice", ["😀", ""], "😀|"),
        ("grammar", 'start: "(" start ")" | NUMBER\nNUMBER: /[0-9]{2}/  // a comment', r"\(*\d\d\)*"),
        ("grammar", 'root ::= word "," word\nword ::= "yes" | "no"', "(yes|no),(yes|no)"),
        ("grammar", 'start: <end> "a"', "<end>a"),
        ("json", json.dumps({"type": "boolean"}, indent=2), "true|false"),
    ]
    outputs = engine.generate([PROMPT] * len(cases), [structured(kind, source, n=3) for kind, source, _ in cases])
    for output, (_, _, pattern) in zip(outputs, cases, strict=True):
        assert all(re.fullmatch(pattern, sample.text) and sample.stop_reason == EOS for sample in output.outputs)
    for sample in samples_of(engine, structured("json", SCHEMA, n=8)):
        assert_fits_schema(sample.text)


def test_a_grammar_works_with_the_other_settings(engine):
    def texts(pattern, **settings):
        return {(s.text, s.finish_reason) for s in samples_of(engine, structured("regex", pattern, n=3, **settings))}

    eager, (semicolon, end) = {"logit_bias": {EOS: 99}}, ids_of(";", "<end>")
    assert texts("a+", **eager) == {("a", "stop")}
    assert texts("a+", min_tokens=5, **eager) == {("aaaaa", "stop")}
    assert texts("a{1,3}", min_tokens=5, **eager) == {("aaa", "stop")}
    assert texts("a+", ignore_eos=True, max_tokens=4, **eager) == {("aaaa", "length")}
    assert texts("aa", ignore_eos=True, max_tokens=5) == {("aa<eos><eos>", "length")}
    assert texts("aa", ignore_eos=True, stop_token_ids=[end], **eager) == {("aa<end>", "stop")}
    assert texts("a;a", stop_token_ids=[semicolon]) == {("a;", "stop")}
    assert texts("[a;]+", stop_token_ids=[semicolon], min_tokens=2, logit_bias={semicolon: 99}) == {("aa;", "stop")}
    assert texts("abcdef", stop="cd") == {("abcd", "stop")}
    assert texts("abcdef", max_tokens=3) == {("abc", "length")}
    assert texts("yes|no", allowed_token_ids=[EOS, *ids_of("y", "e", "s")]) == {("yes", "stop")}
    assert texts("a[bc]", bad_words=["ab"], logit_bias={ids_of("b")[0]: 99}) == {("ac", "stop")}
    greedy = texts(PAIRS, temperature=0)
    assert len(greedy) == 1 and greedy == texts(PAIRS, top_k=1) == texts(PAIRS, top_p=1e-6) == texts(PAIRS, min_p=1)
    assert all(sorted(text) == list("abcd") for text, _ in texts("[a-d]{4}", presence_penalty=99))


def test_an_added_token_is_text_except_in_lark_which_names_it(folder, device):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "<é é>", "<stop>"])
    think, accented, stop = tokenizer.convert_tokens_to_ids(["<think>", "<é é>", "<stop>"])
    cases = [
        ("regex", "<think>a<é é>", [think, *ids_of("a"), accented]),
        ("json", {"const": "<think>"}, [*ids_of('"'), think, *ids_of('"')]),
        ("grammar", 'root ::= "<think>"', [think]),
        ("grammar", 'start: "<think>" <think>', [*ids_of("<think>"), think]),
        ("choice", ["<stop>"], ids_of("<stop>")),  # an EOS id would end the text early
    ]
    eager = {"logit_bias": dict.fromkeys((think, accented, stop), 99)}
    with start(folder, device, tokenizer=tokenizer, config={"eos_token_id": stop}) as engine:
        outputs = engine.generate([PROMPT] * len(cases), [structured(*case[:2], **eager) for case in cases])
    assert tokens_of(outputs) == [[[*ids, stop]] for _, _, ids in cases]


def test_any_eos_id_ends_a_complete_text(folder, device):
    with start(folder, device, config={"eos_token_id": [1, VOCAB - 1]}) as engine:
        samples = samples_of(engine, structured("regex", "a", n=16, temperature=100.0))
    assert {(sample.text, sample.stop_reason) for sample in samples} == {("a", 1), ("a", EOS), ("a", VOCAB - 1)}


MIXED = [
    fixed(70, seed=1),
    fixed(70, seed=2, top_p=0.8, top_logprobs=2),
    fixed(70, seed=3, allowed_token_ids=range(100, 140), top_k=9),
    fixed(70, seed=4, allowed_token_ids=ids_of(*"abc"), bad_words=["ab", "ccc"]),
    structured("regex", PAIRS, seed=5, n=2),
    structured("json", SCHEMA, seed=6, n=2),
    structured("regex", "[a-z]{9}", seed=7, ignore_eos=True, max_tokens=70),
]


def assert_same(outputs, expected, device):
    assert tokens_of(outputs) == tokens_of(expected)
    for output, other in zip(outputs, expected, strict=True):
        for sample, alone in zip(output.outputs, other.outputs, strict=True):
            assert sample.sampler_logprobs == pytest.approx(alone.sampler_logprobs, abs=1e-4)
            if device == "cuda":
                assert (sample.logprobs, sample.sampler_logprobs) == (alone.logprobs, alone.sampler_logprobs)


@pytest.mark.parametrize("family", slow_except(["qwen2", "mistral", "qwen3_moe", "qwen3_5"], "qwen2"))
def test_neighbours_and_preemption_change_no_sample(checkpoint, family, device):
    model, folder = checkpoint(family)
    prompts = random_prompts(*range(20, 20 + len(MIXED)))
    with start(folder, device) as engine:
        alone = [engine.generate([prompt], params)[0] for prompt, params in zip(prompts, MIXED, strict=True)]
    room = cache_bytes(model.config, 256, states=6 if family == "qwen3_5" else 0)
    with start(folder, device, kv_cache_bytes=room, max_model_len=128, max_prefill_tokens=32) as engine:
        assert_same(engine.generate(prompts, MIXED), alone, device)
        assert engine.stats()["preemptions"]


def test_a_sample_resumes_from_any_token(engine, device):
    whole = engine.generate([PROMPT] * len(MIXED), MIXED)
    for length in (1, 15):
        cut = pickle.loads(pickle.dumps(whole))
        for sample in (sample for output in cut for sample in output.outputs):
            sample.finish_reason = "abort"
            for values in (sample.token_ids, sample.logprobs, sample.sampler_logprobs, sample.weight_versions):
                del values[length:]
        assert_same([future.result() for future in list(map(engine.resume, cut))], whole, device)


def test_a_constrained_sample_can_be_streamed(engine):
    pattern = "(好é[0-9]){3}"
    deltas = list(stream := engine.stream(PROMPT, structured("regex", pattern, max_tokens=100)))
    assert_add_up(deltas, stream.result())
    assert re.fullmatch(pattern, "".join(delta.text for delta in deltas))


@pytest.mark.slow
def test_a_sample_goes_on_through_an_abort_an_update_and_a_sleep(engine, model):
    pattern = "([a-f]{2}=[0-9]{2};){150}"
    future = under_way(engine, PROMPT, structured("regex", pattern, max_tokens=1000))
    future.abort()
    assert future.result().outputs[0].finish_reason == "abort"
    future = engine.resume(future.result())
    engine.update_weights(model, running="keep")
    engine.sleep(running="keep")
    engine.update_weights(model)
    engine.wake_up()
    (sample,) = future.result().outputs
    assert re.fullmatch(pattern, sample.text) and (sample.weight_versions[0], sample.weight_versions[-1]) == (0, 2)


def test_a_grammar_that_fails_takes_only_its_own_request(engine, device):
    expected = engine.generate([PROMPT], MIXED[4])
    (stray,) = engine.generate([PROMPT], fixed(3))
    stray.params, stray.outputs[0].finish_reason = MIXED[4], "abort"
    failing = {
        "failed after 2 tokens: lexer error": engine.submit(PROMPT, structured("regex", "xx" + "a?" * 700)),
        "no token can continue": engine.submit(PROMPT, structured("grammar", 'start: "x" loop\nloop: loop "a"')),
        "failed after 3 tokens": engine.resume(stray),
        "every token was excluded": engine.submit(PROMPT, structured("regex", "ab", bad_words=["ab"])),
    }
    assert_same(engine.generate([PROMPT], MIXED[4]), expected, device)
    for message, future in failing.items():
        with pytest.raises(DeadEndError, match=message):
            future.result()
    assert engine.stats()["running_sequences"] == 0


DEAD_END = structured("regex", "cat{20}|dog", bad_words=["dog"], n=8, temperature=100.0)
ENDINGS = {("ca" + "t" * 20, "stop"), ("do", "error")}


def test_a_dead_end_leaves_all_other_samples_in_its_error(engine):
    with pytest.raises(RolloutError, match="prompt 1: .* excluded by structured_outputs and bad_words") as caught:
        engine.generate([PROMPT] * 4, [fixed(20), DEAD_END, fixed(2), DEAD_END], progress=True)
    outputs = pickle.loads(pickle.dumps(caught.value)).outputs
    assert [len(output.outputs[0].token_ids) for output in outputs[::2]] == [20, 2]
    for output in outputs[1::2]:
        assert {(sample.text, sample.finish_reason) for sample in output.outputs} == ENDINGS
        assert engine.resume(output).result() == output
    assert len(to_tensors(outputs)["input_ids"]) == 18


def test_a_dead_end_changes_no_sibling_with_a_state_and_routes(checkpoint, device):
    model, folder = checkpoint("qwen3_5_moe")
    with start(folder, device) as engine, pytest.raises(DeadEndError) as caught:
        engine.generate([PROMPT], replace(DEAD_END, return_routed_experts=True))
    assert {(sample.text, sample.finish_reason) for sample in caught.value.outputs[0].outputs} == ENDINGS
    assert_matches_oracle(model, caught.value.outputs)
    assert_routes_match(model, caught.value.outputs)


def test_a_stream_gives_all_samples_before_the_error_of_one(engine):
    deltas = []
    with pytest.raises(RolloutError, match="every token was excluded") as caught:
        for delta in engine.stream(PROMPT, DEAD_END):
            deltas.append(delta)
    (output,) = caught.value.outputs
    assert {(sample.text, sample.finish_reason) for sample in output.outputs} == ENDINGS
    assert_add_up(deltas, output)


@pytest.mark.parametrize("triton", [False, pytest.param(True, marks=pytest.mark.any_device)])
def test_a_dead_end_and_nan_are_told_apart(checkpoint, request, triton):
    device = request.getfixturevalue("triton_device").type if triton else "cpu"
    each = [structured("regex", "ab", bad_words=["ab"], temperature=temperature) for temperature in (0, 1)]
    with start(checkpoint("llama")[1], device) as engine:
        engine._parts[0].weights.stored["embedding"][7] = math.nan
        if device == "cuda":
            torch.cuda.synchronize()
        for params in each:
            with pytest.raises(DeadEndError, match="excluded by structured_outputs and bad_words at position 2$"):
                engine.generate([[5, 6]], params)
            with pytest.raises(RolloutError, match="^prompt 0: the model gave NaN") as caught:
                engine.generate([[5, 7]], params)
            assert type(caught.value) is RolloutError


def test_a_worker_without_llguidance_is_no_dead_end(engine, monkeypatch):
    def refuse(*_):
        raise InvalidRequestError("structured_outputs needs llguidance")

    monkeypatch.setattr(Grammars, "matcher", refuse)
    with pytest.raises(RolloutError, match="in the worker, structured_outputs needs llguidance") as caught:
        engine.generate([PROMPT], structured("regex", "ab"))
    assert type(caught.value) is RolloutError


@pytest.mark.parametrize("family", slow_except(list(FAMILIES), "qwen3_5_moe"))
def test_every_family_follows_a_schema(checkpoint, family, device):
    model, folder = checkpoint(family)
    routed = "moe" in family
    with start(folder, device) as engine:
        outputs = engine.generate([PROMPT], structured("json", SCHEMA, n=4, return_routed_experts=routed))
    assert_matches_oracle(model, outputs)
    if routed:
        assert_routes_match(model, outputs)
    for sample in outputs[0].outputs:
        assert_fits_schema(sample.text)


@pytest.mark.slow
def test_a_model_that_runs_through_transformers_follows_a_schema(tmp_path, device):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = random_model(AutoConfig.for_model("olmo2", vocab_size=VOCAB, initializer_range=0.2, **sizes), seed=0)
    model.save_pretrained(tmp_path)
    with start(tmp_path, device, config={"eos_token_id": EOS}) as engine:
        outputs = engine.generate([PROMPT], structured("json", SCHEMA, n=4))
    assert_matches_oracle(model, outputs)
    for sample in outputs[0].outputs:
        assert_fits_schema(sample.text)


def sentencepiece_like():
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def test_a_bad_word_has_both_spellings_where_the_tokenizer_puts_a_space_first():
    def spellings(tokenizer, *words):
        return [" ".join(tokenizer.convert_ids_to_tokens(ids)) for ids in bad_word_ids(tokenizer, VOCAB, words)]

    by_normalizer, by_metaspace, byte_level = sentencepiece_like(), sentencepiece_like(), byte_tokenizer()
    by_metaspace.backend_tokenizer.normalizer = None
    by_metaspace.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    byte_level.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    for tokenizer in (by_normalizer, by_metaspace):
        assert spellings(tokenizer, "a", "\n", " ") == ["a", "▁a", "<0x0A>", "▁ <0x0A>", "▁"]
    assert spellings(byte_level, "no") == ["no", "Ġno"]


@pytest.mark.parametrize("kind", slow_except(["byte fallback", "real"], "byte fallback"))
def test_other_tokenizers(tmp_path, device, kind):
    tokenizer = AutoTokenizer.from_pretrained(SMOL) if kind == "real" else sentencepiece_like()
    tiny_model(vocab_size=len(tokenizer), hidden_size=32).save_pretrained(tmp_path)
    with start(tmp_path, device, tokenizer=tokenizer) as engine:
        params = structured("regex", "( a| é){3}", n=8)
        texts, objects = engine.generate(["a", "a"], [params, replace(params, structured_outputs={"json": SCHEMA})])
    assert all(re.fullmatch("( a| é){3}", sample.text) for sample in texts.outputs)
    for sample in objects.outputs:
        assert_fits_schema(sample.text)
