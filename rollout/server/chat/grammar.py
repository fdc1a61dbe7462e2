"""A Lark grammar for an answer: its reasoning, and then text, JSON or tool calls in the model's own format."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NoReturn

from ...engine.grammar import import_llguidance
from ...errors import InvalidRequestError
from .formats import CALL, END_CALL, END_THINK, THINK, XML_TAGS, ChatFormat
from .schemas import COMBINERS, properties_of, resolved

_AS_TEMPLATES_WRITE_IT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_VALUE_END = "\n</parameter>\n"
_PYTHON_TAG = "<|python_tag|>"
_ANY = "/(?s:.*)/"
_NOT_IN_XML = {
    *(*COMBINERS, "not", "if", "$dynamicRef", "minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
"""Only a value that is written as JSON can be held to these."""
_READ_AS = {
    **dict.fromkeys(("integer", "number"), r"[-+]?\.?\d[\d_.]*([eE][-+]?[\d_]+)?"),
    "boolean": "(?i:true|false|0|1)",
    "array": r"\[.*",
    "object": r"\{.*",
}
"""The first lines by which the parser takes a text for each type, if the argument may have it.

A string may not begin so, since llguidance's lexer would stay with the string and never try the other type.
"""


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
    yield f"{rule.upper()}: {_any_but(f'(?s:.*){re.escape(marker)}(?s:.*)')}"
    if marker in model.added_tokens:
        yield f"{rule}: {rule.upper()} {_marker(model, marker)}"
    else:
        yield f"{rule}[lazy]: {_ANY} {json.dumps(marker)}"


def _call(model: ChatFormat, name: str, schema: dict[str, Any], rules: list[str]) -> str:
    """What follows the marker that opens a call. The terminals that it needs are added to `rules`."""
    if model.tool_style == "qwen3_xml":
        parameters = _parameters(name, schema, rules)
        inside = [json.dumps(f"\n<function={name}>\n"), *parameters, json.dumps("</function>\n")]
    elif model.tool_style == "hermes":
        inside = [json.dumps(f'\n{{"name": "{name}", "arguments": '), _json({"type": "object"} | schema), '"}\\n"']
    else:
        return " ".join([json.dumps(f'{{"name": "{name}", "parameters": '), _json({"type": "object"} | schema), '"}"'])
    return " ".join([*inside, _marker(model, END_CALL)])


def _parameters(function: str, schema: dict[str, Any], rules: list[str]) -> Iterator[str]:
    """In this format a string stands as it is, and any other value as JSON."""

    def refuse(what: str) -> NoReturn:
        raise InvalidRequestError(
            f"a call of {function!r} cannot be held to its schema in this model's format, because of {what:.200}; "
            "simplify the schema, or leave the call to tool_choice 'auto' without strict"
        )

    root, properties = resolved(schema), properties_of(schema)
    required = root["required"] if isinstance(root.get("required"), list) else []
    if keys := root.keys() & {*_NOT_IN_XML, "enum", "const"}:
        refuse(f"{min(keys)!r} at its root")
    if unknown := [name for name in required if not isinstance(name, str) or name not in properties]:
        refuse(f"{unknown[0]!r}, which is required and not among its properties")
    for name, options in properties.items():
        if not options or not re.fullmatch(r"[^<>\n]+", name):
            refuse(f"the name or the type of {name!r}")
        others = sorted({_READ_AS[option["type"]] for option in options if option["type"] in _READ_AS})
        misread = "|".join([f"(?s:.*)({XML_TAGS})(?s:.*)", *(rf"\s*({other})[^\S\n]*(\n(?s:.*))?" for other in others)])
        values = []
        for option in options:
            if option["type"] != "string":
                values.append(f"{_json_within(schema, option)} {json.dumps(_VALUE_END)}")
                continue
            if keys := option.keys() & _NOT_IN_XML:
                refuse(f"{min(keys)!r} in {name!r}")
            if texts := [text for text in option.get("enum", ()) if re.fullmatch(misread, text)]:
                refuse(f"the value {texts[0]!r} of {name!r}, which would be read as another")
            bounds = [*_string_bounds(option), *([] if "enum" in option else [_any_but(misread)])]
            values.append(terminal := f"STRING_{len(rules)}")
            rules.append(f"{terminal}: ({' & '.join(bounds)}) {json.dumps(_VALUE_END)}")
        opening = json.dumps(f"<parameter={name}>\n")
        yield f"({opening} ({' | '.join(values)})){'' if name in required else '?'}"


def _string_bounds(schema: dict[str, Any]) -> Iterator[str]:
    if "enum" in schema:
        yield f"({' | '.join(map(json.dumps, schema['enum']))})"
    least, most = (schema[key] if type(schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
    if least or most != "":
        yield f"/(?s:.{{{least or 0},{most}}})/"
    if isinstance(pattern := schema.get("pattern"), str):  # without its anchors it may match anywhere
        begins, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
        inner = import_llguidance().regex_to_lark(pattern[begins : len(pattern) - ends], "dw")
        yield f"({'' if begins else _ANY} /(?:{inner})/ {'' if ends else _ANY})"


def _any_but(pattern: str) -> str:
    return _ANY + " & ~/" + pattern.replace("/", r"\/") + "/"


def _json_within(root: dict[str, Any], part: dict[str, Any]) -> str:
    """The part becomes a schema of its own, so it takes along the root that its references point into."""
    if '"$ref": "#' not in (alone := _json(part)):
        return alone
    moved = _json(part | {"$defs": {"root": {key: value for key, value in root.items() if key != "$id"}}})
    return moved.replace('"$ref": "#', '"$ref": "#/$defs/root')


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({'x-guidance': _AS_TEMPLATES_WRITE_IT} | schema)}"


def _marker(model: ChatFormat, text: str) -> str:
    """A Lark grammar lets such an added token be drawn only where it names it."""
    return f"<[{model.added_tokens[text]}]>" if text in model.added_tokens else json.dumps(text)
