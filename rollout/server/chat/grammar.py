"""A Lark grammar for an answer: its reasoning, and then text, JSON or tool calls in the model's own format."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

from ...engine.grammar import import_llguidance
from .formats import CALL, END_CALL, END_THINK, THINK, ChatFormat
from .schemas import properties_of

_AS_TEMPLATES_WRITE_IT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_VALUE_END = "\n</parameter>\n"
_PYTHON_TAG = "<|python_tag|>"
_ANY = "/(?s:.*)/"


def answer_grammar(
    model: ChatFormat,
    *,
    thought: Literal["none", "optional", "begun"],
    schema: dict[str, Any] | None,
    functions: dict[str, dict[str, Any]],
    free_text: bool,
    parallel: bool,
) -> str:
    """The answer is JSON that fits `schema`, or calls of `functions`. Either may be absent.

    With `free_text`, it is any text in which the parser finds no call, and then calls if the model so chooses.
    """
    opening = {"none": "", "optional": f'({_marker(model, THINK)} thought "\\n\\n")?', "begun": 'thought "\\n\\n"'}
    answers, rules = [], [*_text_up_to(model, END_THINK, "thought")]
    if schema is not None:
        answers.append(f"%json {json.dumps(schema)}")
    if functions and model.tool_style in ("hermes", "qwen3_xml"):
        first, more = "before_call" if free_text else _marker(model, CALL), f'("\\n" {_marker(model, CALL)} call)*'
        answers.append(f"{first} call {more if parallel else ''}")
        rules += [*_text_up_to(model, CALL, "before_call"), "TEXT: BEFORE_CALL"]
    elif functions:
        answers.append(f"{_marker(model, _PYTHON_TAG)}? call" if free_text else "call")
        rules.append(rf"TEXT: {_ANY} & ~/\s*(<\|python_tag\|>\s*)?\{{(?s:.*)/")
    if free_text:
        answers.append("TEXT")
    if functions:
        calls = [_call(model, name, parameters, rules) for name, parameters in functions.items()]
        rules.append(f"call: {' | '.join(calls)}")
    return "\n".join([f"start: {opening[thought]} answer", f"answer: {' | '.join(answers)}", *rules])


def _text_up_to(model: ChatFormat, marker: str, rule: str) -> Iterator[str]:
    """A rule that ends with the marker, and a terminal for the text before it. That may not spell the marker out."""
    yield f"{rule.upper()}: {_without(marker)}"
    if marker in model.added_tokens:
        yield f"{rule}: {rule.upper()} {_marker(model, marker)}"
    else:
        yield f"{rule}[lazy]: {_ANY} {json.dumps(marker)}"


def _call(model: ChatFormat, name: str, schema: dict[str, Any], rules: list[str]) -> str:
    """What follows the marker that opens a call. The terminals that it needs are added to `rules`."""
    if model.tool_style == "qwen3_xml":
        inside = [json.dumps(f"\n<function={name}>\n"), *_parameters(schema, rules), json.dumps("</function>\n")]
    elif model.tool_style == "hermes":
        inside = [json.dumps(f'\n{{"name": "{name}", "arguments": '), _json({"type": "object"} | schema), '"}\\n"']
    else:
        return " ".join([json.dumps(f'{{"name": "{name}", "parameters": '), _json({"type": "object"} | schema), '"}"'])
    return " ".join([*inside, _marker(model, END_CALL)])


def _parameters(schema: dict[str, Any], rules: list[str]) -> Iterator[str]:
    """In this format a string stands as it is, and any other value as JSON."""
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    for name, wanted in properties_of(schema).items():
        values = []
        for option in wanted.get("anyOf") or [wanted]:
            choices = [option["const"]] if "const" in option else option.get("enum")
            if isinstance(choices, list) and choices:
                texts = [choice if isinstance(choice, str) else json.dumps(choice) for choice in choices]
                values += [json.dumps(text + _VALUE_END) for text in texts]
            elif "string" in str(option.get("type", "string")):
                values.append(terminal := f"STRING_{len(rules)}")
                rules.append(f"{terminal}: ({' & '.join(_string_bounds(option))}) {json.dumps(_VALUE_END)}")
            else:
                values.append(f"{_json(option | definitions)} {json.dumps(_VALUE_END)}")
        opening = json.dumps(f"<parameter={name}>\n")
        yield f"({opening} ({' | '.join(values)})){'' if name in required else '?'}"


def _string_bounds(schema: dict[str, Any]) -> Iterator[str]:
    yield _without("</parameter>", "</function>")
    least, most = (schema[key] if type(schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
    if least or most != "":
        yield f"/(?s:.{{{least or 0},{most}}})/"
    if isinstance(pattern := schema.get("pattern"), str):  # without its anchors it may match anywhere
        begins, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
        inner = import_llguidance().regex_to_lark(pattern[begins : len(pattern) - ends], "dw")
        yield f"({'' if begins else _ANY} /(?:{inner})/ {'' if ends else _ANY})"


def _without(*texts: str) -> str:
    """Any text that holds none of these."""
    either = "|".join(re.escape(text).replace("/", r"\/") for text in texts)
    return f"{_ANY} & ~/(?s:.*)({either})(?s:.*)/"


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({'x-guidance': _AS_TEMPLATES_WRITE_IT} | schema)}"


def _marker(model: ChatFormat, text: str) -> str:
    """llguidance lets an added token be drawn only where the grammar names it."""
    return f"<[{model.added_tokens[text]}]>" if text in model.added_tokens else json.dumps(text)
