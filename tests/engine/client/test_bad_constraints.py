"""What the caller refuses of `bad_words` and `structured_outputs`, and the forms that it takes."""

import dataclasses
import json
import math
import select
import socket
import sys
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from rollout import Engine, InvalidRequestError, SamplingParams

from ...byte_tokenizer import byte_tokenizer
from ...models import EOS


@pytest.fixture(scope="module")
def engine(checkpoint):
    with Engine(checkpoint()[1], device="cpu", tokenizer=byte_tokenizer(), max_num_seqs=4) as engine:
        yield engine


def assert_refused(engine, message, structured_outputs=None, **settings):
    with pytest.raises(InvalidRequestError, match=f"(?s)prompt 1: .*{message}"):
        engine.generate([[5], [6]], [None, {"structured_outputs": structured_outputs, **settings}])


def chain_of_references(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"const": 7}}}


def doubled(times):
    schema = {}
    for _ in range(times):
        schema = {"anyOf": [schema, schema]}
    return schema


def test_every_form_is_stored_alike():
    schema = {"type": "object"}
    theirs = SimpleNamespace(json=schema, regex=None, choice=None, grammar=None, disable_any_whitespace=False)
    for form in ({"json": schema}, {"json": json.dumps(schema), "regex": None}, {"json_object": True}, theirs):
        params = SamplingParams(structured_outputs=form)
        assert params.structured_outputs == {"json": '{"type": "object"}'}
        assert dataclasses.replace(params) == params


def test_a_bad_grammar_is_named_before_anything_runs(engine):
    before = engine.stats()["finished_requests"]
    for given, message in [
        ("a+", "must be a mapping"),
        ({}, "exactly one of"),
        ({"regex": "a", "choice": ["a"]}, "exactly one of"),
        ({"type": "object"}, "unknown key of structured_outputs 'type'"),
        (SimpleNamespace(json={}, disable_any_whitespace=True), "x-guidance"),
        ({"choice": []}, "at least one string"),
        ({"choice": "yes"}, "at least one string"),
        ({"choice": [1]}, "must be a string"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a\\"}, "ends in a backslash"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a" * 300_000}, "the limit is 262144"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[" * 100_000}, "not valid JSON"),
        ({"json": {"const": {1}}}, "not valid JSON"),
        ({"json": [1]}, "must be a JSON schema"),
        ({"json": doubled(60)}, "limit of 262144"),
        ({"json": {"type": "text"}}, "text"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#"}}, "no token can continue"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: <unknown>"}, "unknown"),
        ({"grammar": "root = 1"}, "not valid GBNF"),
    ]:
        assert_refused(engine, message, given)
    assert engine.stats()["finished_requests"] == before


def test_settings_that_leave_no_token_are_refused(engine):
    assert_refused(engine, "has 17 tokens, and the limit is 16", bad_words=["z" * 17])
    assert_refused(engine, "allowed_token_ids is excluded by bad_words$", bad_words=["<eos>"], allowed_token_ids=[EOS])
    assert_refused(engine, "excluded by min_tokens$", allowed_token_ids=[EOS], min_tokens=1, bad_words=["a"])
    assert_refused(engine, "excluded by logit_bias$", allowed_token_ids=[5], logit_bias={5: -1e38}, temperature=0.1)
    both = {"logit_bias": {5: -math.inf}, "stop_token_ids": [6], "min_tokens": 1}
    assert_refused(engine, "excluded by logit_bias and min_tokens$", allowed_token_ids=[5, 6], **both)
    assert_refused(engine, "a token to end the text.*logit_bias", {"regex": "a"}, logit_bias={EOS: -math.inf})
    assert_refused(engine, "a token to end the text", {"regex": "a"}, allowed_token_ids=[5, 6])
    assert_refused(engine, "a token to end the text", {"regex": "a"}, bad_words=["<eos>"])


def test_a_grammar_that_would_overflow_the_stack_is_refused_and_a_large_one_is_served(engine):
    assert_refused(engine, "nest too deeply", {"json": chain_of_references(5000)})
    rules = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(9000))
    assert_refused(engine, "nest too deeply", {"grammar": f'start: r0\n{rules}r9000: "a"'})
    (output,) = engine.generate([[5]], {"structured_outputs": {"json": chain_of_references(300)}})
    assert output.outputs[0].text == "7"


def test_a_grammar_that_compiles_for_too_long_is_refused(engine, monkeypatch):
    monkeypatch.setattr("rollout.engine.client.constraints.COMPILE_SECONDS", 0.2)
    assert_refused(engine, "did not compile within 0.2 s", {"regex": "a?" * 100_000})
    rules = "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(9000))
    assert_refused(engine, "did not compile within 0.2 s", {"grammar": f'root ::= r0\n{rules}r9000 ::= "a"'})


def test_a_schema_reads_no_file_and_fetches_no_url(engine, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "integer"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        for place in (file.as_uri(), str(file), f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"):
            assert_refused(engine, "cannot be served", {"json": {"$ref": place}})
        assert not select.select([server], [], [], 0)[0]


def test_a_tokenizer_whose_bytes_are_unknown_is_refused(folder):
    words = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a")))
    with Engine(folder, device="cpu", tokenizer=words, max_num_seqs=4) as engine:
        assert_refused(engine, "byte-level tokenizer", {"regex": "a"})


def test_only_structured_outputs_needs_the_extra(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert_refused(engine, r"rollout-actor\[grammar\]", {"regex": "never compiled"})
    (output,) = engine.generate([[5]], {"allowed_token_ids": [9], "bad_words": ["no"], "max_tokens": 2})
    assert output.outputs[0].token_ids == [9, 9]
