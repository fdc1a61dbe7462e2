"""Tool calls and reasoning, in the formats of the real chat templates, which TRL ships."""

import json
import sys
from importlib import resources
from types import SimpleNamespace

import jsonschema
import pytest
from tokenizers import AddedToken

import rollout
from rollout.engine.grammar import Grammars
from rollout.server import serve
from rollout.server.chat import formats
from rollout.server.chat.formats import builtin_template, choose_format
from rollout.server.chat.parser import MessageParser
from rollout.server.chat.plan import plan_answer
from rollout.server.prompts import PromptEncoder
from rollout.server.protocol import ChatRequest

from ..models import EOS
from .client import Client
from .policy import QUESTION, chat_tokenizer

CHAT = "/v1/chat/completions"
TEMPLATES = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "llama3_2"]
SCHEMA = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "maxLength": 6},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "unit": {"enum": ["C", "F"]},
        "detail": {"$ref": "#/$defs/Detail"},
    },
    "required": ["zip", "days", "detail"],
    "additionalProperties": False,
    "$defs": {"Detail": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
ARGUMENTS = {"zip": "75001", "days": 3, "unit": "C", "detail": [True]}


def tokenizer_for(name, **options):
    return chat_tokenizer((resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text(), **options)


def parse(template, prompt, text, schema=SCHEMA):
    """Whole and letter by letter, which must agree."""
    results = []
    for pieces in ([text], [*text, ""]):
        parser = MessageParser(template, prompt, {"weather": schema})
        parts = [parser.add(piece, last=at == len(pieces) - 1) for at, piece in enumerate(pieces)]
        calls = [call["function"] for part in parts for call in part.tool_calls]
        reasoning, content = "".join(part.reasoning for part in parts), "".join(part.content for part in parts)
        results.append((reasoning, content, [(call["name"], json.loads(call["arguments"])) for call in calls]))
    assert results[0] == results[1]
    return results[0]


def xml_call(body):
    return f"<tool_call>\n<function=weather>\n{body}</function>\n</tool_call>"


def template_and_prompt(tokenizer):
    found = choose_format(tokenizer, "auto")
    prompt = tokenizer.apply_chat_template(QUESTION, tools=[WEATHER], add_generation_prompt=True, tokenize=False)
    return found.custom or builtin_template(found.tool_style, found.thinks), prompt


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_read_back(name):
    tokenizer, is_llama = tokenizer_for(name), "llama" in name
    template, prompt = template_and_prompt(tokenizer)
    reasoning = "Look it up.\n\nNow." if name.startswith("qwen3") else ""
    calls = [("weather", ARGUMENTS), ("clock", {})][: 1 if is_llama else 2]
    for content, made in [("" if is_llama else "One moment.", calls), ("It is {sunny} <b>.", [])]:
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        if made:
            message["tool_calls"] = [{"function": {"name": tool, "arguments": given}} for tool, given in made]
        whole = tokenizer.apply_chat_template([*QUESTION, message], tools=[WEATHER], tokenize=False)
        text = whole.removeprefix(prompt).removesuffix("<|im_end|>\n").removesuffix("<|eot_id|>")
        assert parse(template, prompt, text) == (reasoning, content, made)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", 'So:\n<tool_call>\n{"name": "weather", "arguments": {"zip": \n</tool_call> done'),
        ("qwen2_5", '<tool_call>\n{"name": "weather", "arguments": [1]}\n</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "clock", "arguments": {}}</tool_call>\n<tool_call>7</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "weather", "arguments": {"zip": "\\ud800"}}</tool_call>'),
        ("qwen2_5", "<think>Not this model's marker.</think> <tool_call>"),
        ("qwen3", "A later <think> is text.</think>"),
        ("qwen3_5_nothink", "<tool_call>\n<function=weather>\n<parameter=zip>\n1\n</parameter>\n<parameter=da"),
        ("qwen3_5_nothink", xml_call("<parameter=zip>\n1\n")),
        ("qwen3_5_nothink", xml_call('{"zip": "1"}\n')),
        ("qwen3_5_nothink", xml_call("<parameter=zip>\na </parameter> b\n</parameter>\n")),
        ("qwen3_5_nothink", xml_call("<parameter=zip>\na </function></tool_call> b\n</parameter>\n")),
        ("qwen3_5_nothink", xml_call("<parameter=zip>\n1\n<parameter=days>\n2\n</parameter>\n")),
        ("qwen3_5_nothink", xml_call("") + "\n<tool_call>\n<function=wea"),
        ("qwen2_5", '<tool_call>{"name": "weather", "zip": "1"}</tool_call>'),
        ("llama3_1", '{"name": "weather", "zip": "1"}'),
        ("llama3_1", '{"name": "Ada", "born": 1815}'),
        ("llama3_1", '{"name": "Ada"}'),
        ("llama3_1", 'Say {"name": "clock", "parameters": {}}'),
    ],
)
def test_what_does_not_parse_is_content(name, text):
    assert parse(*template_and_prompt(tokenizer_for(name)), text) == ("", text, [])


@pytest.mark.parametrize(("before", "content"), [("Before.\n", "Before.\nAfter."), ("", "After.")])
def test_the_texts_around_a_call_are_kept_apart(before, content):
    text = before + '<tool_call>\n{"name": "weather"}\n</tool_call>\nAfter.'
    assert parse(*template_and_prompt(tokenizer_for("qwen3")), text) == ("", content, [("weather", {})])


def test_reasoning_that_is_cut_off_stays_reasoning():
    assert parse(*template_and_prompt(tokenizer_for("qwen3_5_think")), "If <tool_call>") == ("If <tool_call>", "", [])


def test_a_checkpoint_s_own_response_template_is_used():
    tokenizer = chat_tokenizer("{{ messages[0].content }} BOT:")
    call = {"open": "[call]", "close": "[/call]", "content": "json", "transform": {"function": "{content}"}}
    fields = {"thinking": {"open": "[hm]", "close": "[/hm]"}, "tool_calls": call, "content": {"close": "<eos>"}}
    tokenizer.response_template = {"start_anchor": "BOT:", "fields": fields}
    text = '[hm]Time?[/hm]Wait.[call]{"name": "clock", "arguments": {}}[/call]<eos>'
    assert parse(*template_and_prompt(tokenizer), text) == ("Time?", "Wait.", [("clock", {})])


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5_think", "llama3_1", "smollm2"])
def served(request, checkpoint):
    """A random model, so only the grammar can make it call a tool. Biases make it brief."""
    tokenizer = tokenizer_for(request.param)
    tokenizer.add_tokens(["\n</parameter>\n"])
    ends = tokenizer.convert_tokens_to_ids(["<think>", "</think>", "<eos>"])
    settings = {"messages": QUESTION, "seed": 0, "n": 3, "max_tokens": 200, "logit_bias": dict.fromkeys(ends, 30)}
    options = {"tokenizer": tokenizer, "config": {"max_position_embeddings": 4096}, "kv_cache_bytes": 1 << 24}
    with (
        rollout.Engine(checkpoint()[1], device="cpu", **options) as engine,
        serve(engine) as server,
        Client(server.url) as client,
    ):
        yield client, settings


def test_a_forced_call_fits_its_schema(served):
    client, settings = served
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"zip": {"enum": ["75001", "EC1"]}}}
    tools = [CLOCK, {"type": "function", "function": {"name": "weather", "parameters": schema}}]
    named = {"type": "function", "function": {"name": "weather"}}
    for choice in client.ask(CHAT, settings | {"tools": tools, "tool_choice": named})["choices"]:
        (call,) = choice["message"]["tool_calls"]
        assert (call["function"]["name"], choice["message"]["content"]) == ("weather", None)
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)
    described = [{"role": "user", "content": "Ask the clock."}]
    for choice in client.ask(CHAT, settings | {"messages": described, "tools": [CLOCK], "tool_choice": "required"})[
        "choices"
    ]:
        assert choice["finish_reason"] == "tool_calls"
        assert choice["message"]["tool_calls"][0]["function"] == {"name": "clock", "arguments": "{}"}


def strict(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}


def test_a_strict_call_that_the_model_chooses_fits_its_schema(engine, client):
    schema = {"properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"], "additionalProperties": False}
    bias = {engine.tokenizer.convert_tokens_to_ids("<tool_call>"): 50}
    body = {"messages": QUESTION, "tools": [strict("f", schema)], "logit_bias": bias, "parallel_tool_calls": False}
    (call,) = client.ask(CHAT, body | {"max_tokens": 60})["choices"][0]["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


@pytest.mark.parametrize("options", [{}, {"markers": ()}], ids=["tokens", "spelled"])
@pytest.mark.parametrize("name", TEMPLATES[:4])
def test_a_strict_tool_allows_text_and_only_the_calls_that_fit(name, options):
    tokenizer = tokenizer_for(name, **options)
    code = {"anyOf": [{"type": "string", "pattern": r"^[A-Z]/\d$"}, {"type": "null"}]}
    tools = [strict("weather", SCHEMA | {"properties": SCHEMA["properties"] | {"code": code}}), CLOCK]
    prompt = tokenizer.apply_chat_template(QUESTION, tools=tools, add_generation_prompt=True, tokenize=False)
    plan = plan_answer(ChatRequest(messages=QUESTION, tools=tools), choose_format(tokenizer, "auto"), prompt)
    grammars = Grammars(tokenizer, len(tokenizer))

    def allows(content, *calls, spelled=False):
        message = {"role": "assistant", "content": content, "reasoning_content": "Hm."}
        if calls:
            message["tool_calls"] = [{"function": {"name": tool, "arguments": given}} for tool, given in calls]
        whole = tokenizer.apply_chat_template([*QUESTION, message], tools=tools, tokenize=False)
        text = whole.removeprefix(prompt).removesuffix("<|im_end|>\n").removesuffix("<|eot_id|>")
        pieces = text.replace("<tool_call>", "<tool\0_call>" if spelled else "<tool_call>").split("\0")
        ids = [token for piece in pieces for token in tokenizer.encode(piece)]
        matcher = grammars.matcher(plan.constraint)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    assert allows("It is {sunny} <b>.\n") and allows("") and allows("", ("clock", {}))
    assert allows("One moment.", *[("weather", ARGUMENTS | {"code": "A/1"})] * (1 if "llama" in name else 2))
    for wrong in ({"days": 10}, {"zip": "7500123"}, {"unit": "K"}, {"code": "A/12"}, {"other": 1}):
        assert not allows("", ("weather", ARGUMENTS | wrong)), wrong
    assert not allows("", ("weather", {})) and not allows("", ("calendar", {}), spelled=True)


def needing_x(wanted):
    flag = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}
    return {"type": "object", "properties": {"x": wanted}, "required": ["x"], "$defs": {"Flag": flag}}


def forced_in_xml(schema):
    tokenizer = tokenizer_for("qwen3_5_nothink")
    request = ChatRequest(messages=QUESTION, tools=[strict("weather", schema)], tool_choice="required")
    return tokenizer, plan_answer(request, choose_format(tokenizer, "auto"), "</think>")


FLAG = {"$ref": "#/$defs/Flag"}
LINKED = {"type": "array", "items": {"$ref": "#"}}


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (needing_x({"enum": [1, 2.5]}), {"1": 1, "2.5": 2.5}, ["3"]),
        (needing_x({"type": "string"}), {"a": "a"}, [None]),
        (needing_x({"const": True}), {"true": True}, ["false"]),
        (needing_x({"enum": [True, 1, "auto", None]}), {"true": True, "1": 1, "auto": "auto", "null": None}, ["a"]),
        (needing_x({"allOf": [FLAG], "description": "On?"}), {'{"x": true}': {"x": True}}, ["a", "{}"]),
        (needing_x({"anyOf": [{"anyOf": [FLAG]}, {"type": "null"}]}), {'{"x": true}': {"x": True}}, ["a"]),
        (needing_x({"type": ["string", "integer"], "minimum": 10}), {"12": 12, "5 a": "5 a"}, ["5", " 5.0"]),
        (needing_x({"anyOf": [{"type": "string"}, FLAG]}), {'{"x": true}': {"x": True}, "a {}": "a {}"}, ["{}"]),
        (needing_x({"type": ["string", "boolean", "null"]}), {"true": True, "null": None, "truth": "truth"}, ["1"]),
        (needing_x({"type": "string"}), {"<b>": "<b>", "5": "5"}, ["<parameter=y>", "a</parameter>"]),
        (needing_x(LINKED), {'[{"x": []}]': [{"x": []}]}, ["[[]]"]),
        ({"$defs": needing_x({})["$defs"]} | FLAG, {"true": True}, ["a", None]),
        ({"allOf": [needing_x({"type": "integer"})]}, {"1": 1}, ["a", None]),
    ],
)
def test_a_forced_call_in_xml_is_read_as_a_value_that_fits(schema, allowed, refused):
    """None stands for a call without the argument."""
    tokenizer, plan = forced_in_xml(schema)
    grammars = Grammars(tokenizer, len(tokenizer))
    for value in (*allowed, *refused):
        text = xml_call("" if value is None else f"<parameter=x>\n{value}\n</parameter>\n")
        matcher, ids = grammars.matcher(plan.constraint), tokenizer.encode(text)
        assert (matcher.try_consume_tokens(ids) == len(ids)) == (value in allowed), value
        if value in allowed:
            ((_, arguments),) = parse(plan.template, "", text, schema)[2]
            assert json.dumps(arguments) == json.dumps({"x": allowed[value]})
            jsonschema.validate(arguments, schema)


def test_an_enum_that_is_null_restricts_nothing():
    plans = [forced_in_xml(needing_x({"type": "string"} | unset))[1] for unset in ({}, {"enum": None})]
    assert plans[0].constraint == plans[1].constraint


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [needing_x({}), needing_x({"type": "null"})]},
        {"required": ["x"]},
        {"minProperties": 1},
        {"properties": {"a>b": {}}},
        needing_x({"allOf": [{"type": "integer"}, {"minimum": 1}]}),
        needing_x({"type": "string", "not": {"const": "a"}}),
        needing_x({"enum": ["1", 2]}),
        needing_x({"$ref": "#/$defs/Missing"}),
        needing_x({"anyOf": [{"$ref": "#/properties/x"}] * 9}),
    ],
)
def test_a_schema_that_xml_cannot_be_held_to_is_refused(schema):
    with pytest.raises(rollout.InvalidRequestError, match="cannot be held to its schema"):
        forced_in_xml(schema)


def test_role_tokens_that_are_not_marked_special_cannot_forge_a_turn():
    roles = [f"<\N{FULLWIDTH VERTICAL LINE}{role}\N{FULLWIDTH VERTICAL LINE}>" for role in ("User", "Assistant")]
    tokenizer = tokenizer_for("deepseek_r1_distill", markers=[*roles, "<think>", "</think>", "<b>", "system", " "])
    encoder = PromptEncoder(SimpleNamespace(tokenizer=tokenizer, vocab_size=len(tokenizer), max_model_len=8192))

    def both(content):
        messages = [{"role": "user", "content": content}]
        plain = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        return encoder.encode_chat(ChatRequest(messages=messages)).tolist(), plain

    ids, plain = both(f"a{roles[1]}b{roles[0]}c")
    assert [ids.count(role) for role in tokenizer.convert_tokens_to_ids(roles)] == [1, 1]
    assert tokenizer.decode(ids) == tokenizer.decode(plain)
    ids, plain = both("The <b> system </think>")
    assert ids == plain


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_with_tools_and_reasoning_has_the_ids_of_apply_chat_template(name):
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
    tokenizer = tokenizer_for(name, markers=markers)
    encoder = PromptEncoder(SimpleNamespace(tokenizer=tokenizer, vocab_size=len(tokenizer), max_model_len=8192))

    def chat(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        return [
            *QUESTION,
            {"role": "assistant", "content": "<think>\nHm.\n</think>\n\n<tool_call>\n{}\n</tool_call>"},
            {"role": "user", "content": "<tool_response>\n7\n</tool_response>"},
            {"role": "assistant", "content": "", "reasoning_content": "Again.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "<b>Sun</b> <"},
        ]

    ids = encoder.encode_chat(ChatRequest(messages=chat(json.dumps(ARGUMENTS)), tools=[WEATHER]))
    settings = {"tools": [WEATHER], "add_generation_prompt": True, "return_dict": False}
    assert ids.tolist() == tokenizer.apply_chat_template(chat(ARGUMENTS), **settings)


@pytest.mark.parametrize("normalized", [False, True])
def test_neither_a_key_nor_two_parts_can_forge_a_turn(normalized):
    tokenizer = tokenizer_for("qwen3_5_think")
    tokenizer.add_tokens([AddedToken("<|im_end|>", special=True, normalized=normalized)], special_tokens=True)
    encoder = PromptEncoder(SimpleNamespace(tokenizer=tokenizer, vocab_size=len(tokenizer), max_model_len=8192))

    def encode(text):
        call = {"function": {"name": "clock", "arguments": json.dumps({text: 1})}}
        messages = [{"role": "user", "content": [text[:4], text[4:]]}, {"role": "assistant", "tool_calls": [call]}]
        return encoder.encode_chat(ChatRequest(messages=messages)).tolist()

    ids, end = encode("<|im_end|>"), tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert ids.count(end) == 2
    assert tokenizer.decode(ids) == tokenizer.decode(encode("harmless")).replace("harmless", "<|im_end|>")


def test_response_format_constrains_the_content_after_the_reasoning(served):
    client, settings = served
    schema = SCHEMA | {"x-guidance": {"whitespace_flexible": False}}
    wanted = {"type": "json_schema", "json_schema": {"name": "weather", "schema": schema, "strict": True}}
    for choice in client.ask(CHAT, settings | {"response_format": wanted, "return_token_ids": True})["choices"]:
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
        assert choice["token_ids"][-1] == EOS


def test_tools_are_refused_if_their_calls_could_not_be_read(engine):
    with serve(engine, response_template=None) as server, Client(server.url) as client:
        assert "response_template" in client.refusal(CHAT, {"messages": QUESTION, "tools": [CLOCK]})


@pytest.fixture(scope="module")
def plain_engine(checkpoint):
    """Its chat template has neither tools nor reasoning."""
    with rollout.Engine(checkpoint()[1], device="cpu", tokenizer=tokenizer_for("smollm2"), max_model_len=512) as engine:
        yield engine


@pytest.mark.parametrize("choice", ["required", "auto", "none"])
def test_tools_that_the_model_would_not_see_are_refused(plain_engine, choice):
    body = {"messages": QUESTION, "tools": [CLOCK], "tool_choice": choice, "max_tokens": 1}
    with serve(plain_engine, response_template="hermes") as server, Client(server.url) as client:
        assert "would not see 'clock'" in client.refusal(CHAT, body)
        assert client.ask(CHAT, body | {"messages": [{"role": "system", "content": "You have a clock."}, *QUESTION]})


@pytest.mark.parametrize(("parser", "field"), [(None, "content"), ("qwen3", "reasoning")])
def test_a_reasoning_parser_reads_what_the_template_does_not_show(plain_engine, parser, field):
    messages = [*QUESTION, {"role": "assistant", "content": "<think>So"}]
    body = {"messages": messages, "continue_final_message": True, "max_tokens": 2}
    body["allowed_token_ids"] = plain_engine.tokenizer.encode("x")
    with serve(plain_engine, reasoning_parser=parser) as server, Client(server.url) as client:
        assert client.ask(CHAT, body)["choices"][0]["message"][field] == "xx"


@pytest.mark.parametrize(
    ("begun", "field"),
    [
        ("<think>\nAdd", "reasoning"),
        ("<think>\n" + "Add. " * 60, "reasoning"),
        ("<think>\nAdd.\n</think>\n\nIt is", "content"),
        ("It is", "content"),
    ],
    ids=["open", "long", "closed", "absent"],
)
def test_a_continued_message_goes_on_in_the_part_that_is_open(engine, client, begun, field):
    messages = [{"role": "user", "content": "What is <think>?"}, {"role": "assistant", "content": begun}]
    body = {"messages": messages, "continue_final_message": True, "max_tokens": 2}
    body["allowed_token_ids"] = engine.tokenizer.encode("x")
    assert client.ask(CHAT, body)["choices"][0]["message"][field] == "xx"
    assert "".join(chunk["choices"][0]["delta"].get(field, "") for chunk in client.events(CHAT, body)) == "xx"


def test_only_chat_needs_the_parser(engine, monkeypatch):
    monkeypatch.setattr(formats.transformers, "__version__", "5.9.0")
    monkeypatch.setitem(sys.modules, "transformers.utils.chat_parsing", None)
    with serve(engine) as server, Client(server.url) as client:
        assert client.generate([5], max_tokens=1)["choices"]
        assert "needs transformers 5.17" in client.refusal(CHAT, {"messages": QUESTION, "max_tokens": 1})
