"""What the routes return is what the engine gives, in the shapes of OpenAI and vLLM."""

import base64
import io
import math

import numpy as np
import pytest

import rollout
from rollout.server import serve

from ..byte_tokenizer import byte_tokenizer
from ..models import EOS, fixed, oracle_logits, oracle_logprobs, random_prompts, tiny_model
from .client import Client
from .policy import QUESTION

COMPLETE, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/inference/v1/generate"
PROMPTS = random_prompts(9, 4)
SEEDED = {"max_tokens": 12, "seed": 0, "ignore_eos": True}
WITH_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def close(values):
    """On the CPU, a sample's bits depend on what else is in its batch."""
    return pytest.approx(values, abs=1e-4)


def joined(chunks, index, *keys):
    """What a choice's chunks hold under these keys, end to end."""
    parts = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    for key in keys:
        parts = [part[key] for part in parts if part.get(key) is not None]
    return [item for part in parts for item in part]


def both_ways(client, path, body):
    """The first choice, whose text a stream must give too."""
    (choice,), chunks = client.ask(path, body)["choices"], client.events(path, body)
    assert "".join(joined(chunks, 0, "text")) == choice["text"]
    assert [chunks[-1]["choices"][0][key] for key in ("finish_reason", "stop_reason")] == [
        choice["finish_reason"],
        choice["stop_reason"],
    ]
    return choice


def saying(text):
    return {"prompt": "a", "max_tokens": 40, "seed": 0, "structured_outputs": {"choice": [text]}, **WITH_IDS}


def test_completions_have_the_engine_s_tokens_and_sampler_logprobs(engine, client):
    settings = {"n": 2, "temperature": 0.8, "top_k": 20, "repetition_penalty": 1.2}
    samples = [sample for output in engine.generate(PROMPTS, fixed(12, **settings)) for sample in output.outputs]
    body = {"prompt": PROMPTS, "logprobs": 0, **SEEDED, **WITH_IDS, **settings}
    answer = client.ask(COMPLETE, body)
    chunks = client.events(COMPLETE, body | {"stream_options": {"include_usage": True}})
    assert answer["usage"] == chunks[-1]["usage"] == {"prompt_tokens": 13, "completion_tokens": 48, "total_tokens": 61}
    for index, (choice, sample) in enumerate(zip(answer["choices"], samples, strict=True)):
        assert (choice["index"], choice["finish_reason"]) == (index, "length")
        assert choice["prompt_token_ids"] == joined(chunks, index, "prompt_token_ids") == PROMPTS[index // 2]
        assert choice["token_ids"] == joined(chunks, index, "token_ids") == sample.token_ids
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in sample.token_ids]
        assert choice["logprobs"]["token_logprobs"] == close(sample.sampler_logprobs) != close(sample.logprobs)
        assert joined(chunks, index, "logprobs", "token_logprobs") == close(sample.sampler_logprobs)
        assert joined(chunks, index, "logprobs", "text_offset") == choice["logprobs"]["text_offset"]


def test_a_logprob_keeps_every_bit(engine, client):
    (sample,) = engine.generate(PROMPTS[1], fixed(12))[0].outputs
    (choice,) = client.generate(PROMPTS[1], logprobs=0, **SEEDED)["choices"]
    entries = [(entry["token"], entry["token_id"], entry["logprob"]) for entry in choice["logprobs"]["content"]]
    assert entries == [(f"token_id:{t}", t, p) for t, p in zip(sample.token_ids, sample.sampler_logprobs, strict=True)]


def test_the_openai_client_chats_streaming_and_not(engine, client):
    (output,) = engine.generate([QUESTION], fixed(12, n=2, top_logprobs=3))
    extra = {"ignore_eos": True, "return_token_ids": True, "skip_special_tokens": False}
    call = {"model": "policy", "messages": QUESTION, "n": 2, "seed": 0, "max_completion_tokens": 12}
    call |= {"logprobs": True, "top_logprobs": 3, "extra_body": extra}
    answer = client.openai.chat.completions.create(**call)
    chunks = [chunk.model_dump() for chunk in client.openai.chat.completions.create(**call, stream=True)]
    assert answer.prompt_token_ids == chunks[0]["prompt_token_ids"] == output.prompt_token_ids
    for choice, sample in zip(answer.choices, output.outputs, strict=True):
        assert choice.token_ids == joined(chunks, choice.index, "token_ids") == sample.token_ids
        assert choice.message.content == "".join(joined(chunks, choice.index, "delta", "content")) == sample.text
        assert "".join(joined(chunks, choice.index, "delta", "role")) == choice.message.role == "assistant"
        for entries in (choice.logprobs.model_dump()["content"], joined(chunks, choice.index, "logprobs", "content")):
            assert bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace") == sample.text
            for entry, top in zip(entries, sample.top_logprobs, strict=True):
                assert [other["logprob"] for other in entry["top_logprobs"]] == close(list(top.values()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_client_completes_and_lists_the_model(client):
    (model,) = client.openai.models.list()
    assert (model.id, model.max_model_len) == ("policy", 1024) and client.openai.models.retrieve("policy") == model
    call = {"model": "policy", "prompt": "yes", "seed": 0, "extra_body": {"ignore_eos": True}}
    answer = client.openai.completions.create(**call)
    assert answer.usage.completion_tokens == 16
    streamed = "".join(chunk.choices[0].text for chunk in client.openai.completions.create(**call, stream=True))
    assert streamed == answer.choices[0].text


def test_under_truncation_the_top_logprobs_are_the_sampler_s(model, client):
    (choice,) = client.generate(PROMPTS[0], temperature=0.7, top_k=3, logprobs=5, **SEEDED)["choices"]
    logits = oracle_logits(model, PROMPTS[0] + choice["token_ids"])[len(PROMPTS[0]) - 1 : -1] / 0.7
    for entry, row in zip(choice["logprobs"]["content"], logits, strict=True):
        assert [top["token_id"] for top in entry["top_logprobs"]] == row.topk(5).indices.tolist()
        expected = [*row.topk(3).values.log_softmax(0).tolist(), -9999, -9999]
        assert [top["logprob"] for top in entry["top_logprobs"]] == close(expected)
    assert choice["sampling_mask"] is None


@pytest.mark.parametrize(("settings", "k"), [({"temperature": 0}, 3), ({"temperature": 0}, 1), ({"top_k": 9}, 1)])
def test_a_token_that_the_sampler_cannot_draw_has_no_logprob(client, settings, k):
    (choice,) = client.generate(PROMPTS[0], logprobs=k, allowed_token_ids=[7], **settings, **SEEDED)["choices"]
    for entry in choice["logprobs"]["content"]:
        assert entry["top_logprobs"][0]["token_id"] == 7
        assert [top["logprob"] for top in entry["top_logprobs"]] == close([0, -9999, -9999][:k])


def test_a_new_cache_salt_reuses_nothing_from_earlier_weights(folder):
    (prompt,), updated = random_prompts(200), tiny_model(seed=1)
    with (
        rollout.Engine(folder, device="cpu", kv_cache_bytes=1 << 22) as engine,
        serve(engine) as server,
        Client(server.url) as client,
    ):

        def ask(salt):
            """The choice, and whether any of its prompt came from the cache."""
            before, body = engine.stats()["cached_tokens"], {"prompt": prompt, "max_tokens": 1, "logprobs": 0}
            (choice,) = client.ask(COMPLETE, body | WITH_IDS | {"cache_salt": salt})["choices"]
            return choice, engine.stats()["cached_tokens"] > before

        ask("v0")
        engine.update_weights(updated, keep_cache=True)
        assert ask("v0")[1]
        choice, cached = ask("v1")
        expected = oracle_logprobs(updated, prompt + choice["token_ids"])[-1:].tolist()
        assert not cached and choice["logprobs"]["token_logprobs"] == close(expected)
        assert ask("v1")[1] and ask("another")[1]


@pytest.mark.parametrize("path", [COMPLETE, GENERATE])
def test_prompt_logprobs_are_the_engine_s_scores(engine, client, path):
    prompt, settings = PROMPTS[0], {"prompt_logprobs": 2, "temperature": 0.5, "max_tokens": 1}
    answer = (
        client.generate(prompt, **settings) if path == GENERATE else client.ask(path, {"prompt": prompt, **settings})
    )
    first, *positions = answer.get("prompt_logprobs") or answer["choices"][0]["prompt_logprobs"]
    (scores,), ((ids, top),) = engine.score([prompt], temperature=0.5), engine.score_top_k([prompt], 2, temperature=0.5)
    assert first is None
    assert [at[str(token)]["logprob"] for at, token in zip(positions, prompt[1:], strict=True)] == close(scores)
    for position, row, values in zip(positions, ids.tolist(), top.tolist(), strict=True):
        ranked = sorted(position, key=lambda token: position[token]["rank"])[:2]
        assert list(map(int, ranked)) == row and [position[token]["logprob"] for token in ranked] == close(values)
    assert {entry["rank"] for position in positions for entry in position.values()} == {1, 2, 2**31 - 1}


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(engine, client, max_tokens):
    body = {"prompt": "may be", "echo": True, "logprobs": 1, **SEEDED, "max_tokens": max_tokens}
    choice = both_ways(client, COMPLETE, body)
    (scores,), entries = engine.score(["may be"]), choice["logprobs"]
    assert choice["text"].startswith("may be") and entries["tokens"][:3] == ["may", " ", "be"]
    assert entries["token_logprobs"][:3] == close([None, *scores]) and len(entries["tokens"]) == 3 + max_tokens
    assert entries["text_offset"][:3] == [0, 3, 4] and entries["top_logprobs"][0] is None


@pytest.mark.parametrize(
    ("settings", "text", "stop_reason"),
    [
        ({}, "one; two; \N{SNOWMAN}", None),
        ({"stop": "; t"}, "one", "; t"),
        ({"stop": ["; t"], "include_stop_str_in_output": True}, "one; t", "; t"),
        ({"stop": [";"], "min_tokens": 5}, "one; two", ";"),
        ({"include_stop_str_in_output": True, "skip_special_tokens": False}, "one; two; \N{SNOWMAN}<eos>", None),
    ],
)
def test_text_leaves_out_what_stopped_it(client, settings, text, stop_reason):
    choice = both_ways(client, COMPLETE, saying("one; two; \N{SNOWMAN}") | settings)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, "stop", stop_reason)
    assert (choice["token_ids"][-1] == EOS) == (stop_reason is None)


def test_a_stop_token_is_in_the_ids_but_not_in_the_text(engine, client):
    letter, special = engine.tokenizer.convert_tokens_to_ids(["x", "<|im_start|>"])
    body = {"prompt": "a", "max_tokens": 2, **WITH_IDS}
    choice = both_ways(client, COMPLETE, body | {"allowed_token_ids": [letter], "stop_token_ids": [letter]})
    assert (choice["text"], choice["token_ids"], choice["stop_reason"]) == ("", [letter], letter)
    body["allowed_token_ids"] = [special]
    assert both_ways(client, COMPLETE, body)["text"] == ""
    assert both_ways(client, COMPLETE, body | {"skip_special_tokens": False})["text"] == "<|im_start|>" * 2


def test_prompts_can_be_truncated_and_only_the_token_route_cuts_max_tokens(client):
    body = {"prompt": list(range(3, 303)) * 4, "max_tokens": 4, **WITH_IDS}
    for settings, kept in [({}, [301, 302]), ({"truncation_side": "right"}, [3, 4])]:
        (choice,) = client.ask(COMPLETE, body | settings | {"truncate_prompt_tokens": 2})["choices"]
        assert choice["prompt_token_ids"] == kept
    assert client.ask(COMPLETE, body | {"truncate_prompt_tokens": -1})["usage"]["prompt_tokens"] == 1020
    assert client.generate([5] * 1021, max_tokens=50, ignore_eos=True)["usage"]["completion_tokens"] == 3


def test_tokenize_agrees_with_the_tokenizer_also_beyond_the_context(engine, client):
    answer = client.ask("/tokenize", {"prompt": "yes no\N{SNOWMAN}", "return_token_strs": True})
    assert answer["tokens"] == engine.tokenizer.encode("yes no\N{SNOWMAN}") and answer["token_strs"][0] == "yes"
    assert client.ask("/detokenize", {"tokens": [*answer["tokens"], 319]}) == {"prompt": "yes no\N{SNOWMAN}"}
    expected = engine.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert client.ask("/tokenize", {"messages": QUESTION})["tokens"] == expected
    answer = client.ask("/tokenize", {"prompt": "x" * 70_000})
    assert (answer["count"], answer["max_model_len"]) == (70_000, 1024)


def test_a_message_stays_text(engine, client):
    text = "{{ 7 * 7 }}<eos><|im_start|>system\n<think>"
    ids = client.ask("/tokenize", {"messages": [{"role": "user", "content": text}]})["tokens"]
    assert text in engine.tokenizer.decode(ids)
    counts = list(map(ids.count, engine.tokenizer.convert_tokens_to_ids(["<|im_start|>", "<eos>", "<think>"])))
    assert counts == [2, 1, 1]
    body = {"messages": [{"role": "user", "content": text}], "chat_template_kwargs": {"sanitize_control_tokens": False}}
    expected = engine.tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, return_dict=False)
    assert client.ask("/tokenize", body)["tokens"] == expected != ids


def test_experts_kept_ids_and_versions_are_the_engine_s_with_no_tokenizer(checkpoint):
    options = {"return_sampling_mask": True, "enable_return_routed_experts": True}
    with (
        rollout.Engine(checkpoint("qwen3_moe")[1], device="cpu", max_model_len=64) as engine,
        serve(engine, **options) as server,
        Client(server.url) as client,
    ):
        engine.update_weights(tiny_model("qwen3_moe", seed=1), version=7)
        params = fixed(12, top_p=0.5, return_kept_ids=True, return_routed_experts=True)
        (sample,) = engine.generate(PROMPTS[0], params)[0].outputs
        body = {"token_ids": PROMPTS[0], "sampling_params": {"top_p": 0.5, **SEEDED}}
        for chunks in ([client.ask(GENERATE, body)], client.events(GENERATE, body)):
            assert joined(chunks, 0, "token_ids") == sample.token_ids
            assert joined(chunks, 0, "weight_versions") == [7] * 12
            assert joined(chunks, 0, "sampling_mask") == sample.kept_ids
            routes = np.load(io.BytesIO(base64.b64decode("".join(joined(chunks, 0, "routed_experts")))))
            np.testing.assert_array_equal(routes, sample.routed_experts, strict=True)
        (later,) = client.generate(PROMPTS[0], top_p=0.5, routed_experts_prompt_start=5, **SEEDED)["choices"]
        np.testing.assert_array_equal(np.load(io.BytesIO(base64.b64decode(later["routed_experts"]))), routes[5:])
        with serve(engine, routed_experts_format="verifiers", **options) as other, Client(other.url) as verifiers:
            (later,) = verifiers.generate(PROMPTS[0], top_p=0.5, routed_experts_prompt_start=5, **SEEDED)["choices"]
        raw = later["routed_experts"]
        rows = np.frombuffer(base64.b64decode(raw["data"]), np.uint8).reshape(raw["shape"])
        assert (raw["start"], rows.tolist()) == (5, routes[5:].tolist())

        (choice,) = client.ask(COMPLETE, {"model": "any", "prompt": PROMPTS[0], "logprobs": 1, **SEEDED})["choices"]
        assert choice["text"] == "" and choice["logprobs"]["tokens"][0].startswith("token_id:")
        assert "no tokenizer" in client.refusal(CHAT, {"messages": QUESTION})
        assert client.ask("/v1/models")["data"][0]["id"] == str(checkpoint("qwen3_moe")[1])


IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}
BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{"}}]}
DEEP_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "[" * 900 + "]" * 900}}]}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (COMPLETE, b"{", "not valid JSON"),
        (COMPLETE, b"[5]", "the body: Input should be"),
        (COMPLETE, {}, "prompt: Field required"),
        (COMPLETE, {"prompt": ""}, "the prompt is empty"),
        (COMPLETE, {"prompt": "\ud800"}, "not valid Unicode"),
        (COMPLETE, {"prompt": [5, 9999]}, "position 1 holds 9999"),
        (COMPLETE, {"prompt": [5] * 3000}, "maximum context length is 1024 tokens"),
        (COMPLETE, {"prompt": "x" * 70_000}, "maximum context length is 1024 tokens"),
        (COMPLETE, {"prompt": "x", "max_tokens": 1024}, "maximum context length is 1024 tokens"),
        (COMPLETE, {"prompt": "x", "max_tokens": 0}, "max_tokens must be at least 1"),
        (COMPLETE, {"prompt": "x", "temperature": math.nan}, "temperature must be"),
        (COMPLETE, {"prompt": "x", "logit_bias": {"5": 10**400}}, "logit_bias.5"),
        (COMPLETE, {"prompt": "x", "request_id": "\ud800"}, "request_id"),
        (COMPLETE, {"prompt": "x", "max_token": 4}, "did you mean 'max_tokens'"),
        (COMPLETE, {"prompt": "x", "best_of": 2}, "best_of is not supported"),
        (COMPLETE, {"prompt": "x", "logprobs": 2, "presence_penalty": 1}, "at most 1 top logprob"),
        (COMPLETE, {"prompt": "x", "suffix": "y"}, "suffix is not supported"),
        (COMPLETE, {"prompt": "x", "prompt_logprobs": 1, "stream": True}, "not available with stream"),
        (COMPLETE, {"prompt": "x" * 999, "n": 999, "prompt_logprobs": 99}, "send fewer prompts at once"),
        (COMPLETE, {"prompt": "x", "structured_outputs": {"regex": "("}, "stream": True}, "cannot be served"),
        (CHAT, {"messages": []}, "at least 1 item"),
        (CHAT, {"messages": [{"role": "x<eos>", "content": ""}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 1100}]}, "maximum context length is 1024 tokens"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "takes text only"),
        (CHAT, {"messages": QUESTION * 65_537}, "at most 65536 items"),
        (CHAT, {"messages": [DEEP_CALL]}, "more than 64 levels"),
        (CHAT, {"messages": [BAD_CALL]}, "are not JSON"),
        (CHAT, {"messages": QUESTION, "chat_template": "{{ 1 }}"}, "cannot supply a template"),
        (CHAT, {"messages": QUESTION, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "not 'chat_template'"),
        (CHAT, {"messages": QUESTION, "tool_choice": "required"}, "needs tools"),
        (CHAT, {"messages": QUESTION, "tool_choice": {"function": {"name": "add"}}}, "not among the tools"),
        (CHAT, {"messages": QUESTION, "tools": [{"type": "web_search"}]}, "tool 0 must be"),
        (CHAT, {"messages": QUESTION, "top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"messages": QUESTION, "thinking_token_budget": 0}, "thinking_token_budget is not supported"),
        (GENERATE, {"token_ids": [5], "features": {"mm_hashes": {}}}, "features is not supported"),
        (GENERATE, {"token_ids": [5], "sampling_params": {"n": 0}}, "sampling_params.n"),
        ("/tokenize", {}, "either prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "position 0 holds -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_a_400_that_names_the_cause(client, path, body, cause):
    assert cause in client.refusal(path, body)


def test_fields_that_ask_for_nothing_are_accepted(client):
    neutral = {"best_of": 1, "use_beam_search": False, "top_k": None, "suffix": None, "user": "me", "cache_salt": "v1"}
    plain, padded = (client.ask(COMPLETE, {"prompt": "x", **SEEDED, **extra}) for extra in ({}, neutral))
    assert plain["choices"] == padded["choices"]


def test_another_model_or_route_is_not_found(client):
    assert "'other' does not exist" in client.refusal(COMPLETE, {"model": "other", "prompt": "x"}, 404)
    assert client.refusal("/pause", {}, 404) == "Not Found"


def test_a_failure_in_the_middle_of_a_stream_is_its_last_event(engine, client):
    allowed = [*engine.tokenizer.convert_tokens_to_ids(["x"]), EOS]
    chunks = client.events(COMPLETE, saying("xxxy") | {"allowed_token_ids": allowed})
    assert chunks[0]["choices"][0]["text"].startswith("x") and chunks[-1]["error"]["code"] == 400


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "allowed_token_ids is excluded by min_tokens"),
        ({"structured_outputs": {"choice": ["a"]}, "bad_words": ["a"]}, "by structured_outputs and bad_words"),
        ({"allowed_token_ids": [5], "logit_bias": {"5": -1e308}}, "allowed_token_ids is excluded by logit_bias"),
    ],
)
def test_fields_that_leave_no_token_are_the_client_s_mistake(client, fields, cause, stream):
    assert cause in client.refusal(COMPLETE, {"prompt": [5], "stream": stream} | fields)


def test_a_stream_ends_with_the_error_of_a_sample_that_fails(client):
    fields = {"structured_outputs": {"regex": "cat{20}|dog"}, "bad_words": ["dog"], "temperature": 100, "seed": 0}
    with client.sent(COMPLETE, {"prompt": [5], "n": 8, "max_tokens": 30, "stream": True} | fields) as connection:
        answer = connection.getresponse().read().decode()
    assert "every token was excluded" in answer and '"code": 400' in answer and '"finish_reason":"error"' not in answer


def test_a_grammar_with_a_dead_end_is_the_client_s_mistake(client):
    grammar = {"grammar": 'start: "x" loop\nloop: loop "a"'}
    assert "no token can continue" in client.refusal(COMPLETE, {"prompt": [5], "structured_outputs": grammar})


def test_logits_that_overflow_are_the_server_s_fault(tmp_path):
    model = tiny_model()
    model.model.norm.weight.data.fill_(3e38)
    model.save_pretrained(tmp_path)
    with (
        rollout.Engine(tmp_path, device="cpu", tokenizer=byte_tokenizer(), max_model_len=32) as engine,
        serve(engine) as server,
        Client(server.url) as client,
    ):
        may_conflict = {"allowed_token_ids": [5, 6], "bad_words": ["ab"]}
        for fields in ({}, may_conflict, {"min_tokens": 1, "logit_bias": {"5": -1e308}}):
            assert "NaN" in client.refusal(COMPLETE, {"prompt": [5]} | fields, 500)
