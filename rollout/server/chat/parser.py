"""Splits a sample's text into reasoning, content and tool calls, with transformers' response parser."""

import json
import re
import uuid
from collections.abc import Collection
from typing import Any, NamedTuple

from .formats import CALL, TOOL_FIELDS, XML_TAGS, chat_parsing
from .schemas import TYPES, properties_of

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_XML = TOOL_FIELDS["qwen3_xml"]
_WHOLE_XML_CALL = re.compile(
    rf"{_XML['open_pattern']}(?:\s*<parameter=[^<>\n]+>(?:(?!{XML_TAGS}).)*</parameter>)*\s*{_XML['close_pattern']}",
    re.DOTALL,
)


class Parsed(NamedTuple):
    reasoning: str
    content: str
    tool_calls: list[dict[str, Any]]


class MessageParser:
    """Reasoning and content are given as they come.

    From the first tool call on, the text is held until the sample ends. So if the calls do not parse, they can still be
    given as content, and a stream says the same as a whole answer.
    """

    def __init__(self, template: dict[str, Any] | None, prefix: str, functions: dict[str, dict[str, Any]]) -> None:
        self._template, self._functions, self._has_content = template, functions, False
        regions = template and _splitting(template, bool(functions))
        self._splitter = chat_parsing().ResponseParser(regions, prefix=prefix) if regions else None

    def add(self, text: str, last: bool) -> Parsed:
        if self._splitter is None:
            return Parsed("", text, [])
        events, held = self._splitter.feed(text), None
        if last:
            message, final_events = self._splitter.finalize()
            events, held = events + final_events, message.get("tool_calls")
        chunks = [event for event in events if event["type"] == "region_chunk"]
        reasoning = "".join(chunk["text"] for chunk in chunks if chunk["field"] in _REASONING_FIELDS)
        content = "".join(chunk["text"] for chunk in chunks if chunk["field"] == "content")
        rest, calls = self._parse_calls("".join(held)) if held else ("", [])
        self._has_content |= bool(content)
        return Parsed(reasoning, content + ("\n" if self._has_content and rest and calls else "") + rest, calls)

    def _parse_calls(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        """The content among the calls, and the calls."""
        assert self._template
        fields = self._template["fields"]
        all_content = {"content": fields["content"] | {"repeats": True, "join": "\n"}} if "content" in fields else {}
        typed = [{"name": name, "parameters": _types(schema)} for name, schema in self._functions.items()]
        template = self._template | {"fields": fields | all_content}
        try:
            message = chat_parsing().parse_response(text, template, prefix="", tools=typed)
            calls = [_on_the_wire(call["function"], self._functions) for call in _flat(message["tool_calls"])]
        except (ValueError, KeyError, TypeError, RecursionError):
            return text, []
        if _is_malformed(text, len(calls), fields["tool_calls"]):
            return text, []
        return (message.get("content") or "").strip(), calls


def _types(schema: dict[str, Any]) -> dict[str, Any]:
    """The part of a function's schema by which the parser turns text into values."""
    properties = {}
    for name, options in properties_of(schema).items():
        kinds = {option["type"] for option in options} | {"null" for option in options if option.get("nullable")}
        properties[name] = {"type": [kind for kind in TYPES if kind in kinds]}
    return {"properties": properties}


def _is_malformed(text: str, calls: int, field: dict[str, Any]) -> bool:
    """Bad JSON does not parse, but in Qwen's XML the parser skips whatever is not a whole parameter."""
    if field.get("close_pattern") != _XML["close_pattern"]:
        return False
    rest, whole = _WHOLE_XML_CALL.subn("", text)
    return whole != calls or CALL in rest


def _splitting(template: dict[str, Any], with_tools: bool) -> dict[str, Any]:
    """A template that only finds the regions, and so cannot fail. That of the tool calls runs to the end."""
    fields: dict[str, Any] = {
        name: {key: value for key, value in field.items() if key.startswith(("open", "close"))} | {"transform": []}
        for name, field in template["fields"].items()
        if name in (*_REASONING_FIELDS, "content")
    }
    if calls := with_tools and template["fields"].get("tool_calls"):
        literals = [calls["open"]] if isinstance(calls.get("open"), str) else calls.get("open", [])
        pattern = calls.get("open_pattern") or "|".join(map(re.escape, literals))
        fields["tool_calls"] = {
            "open_pattern": f"(?P<opening>{pattern})",
            "content_args": {"strip": False},
            "transform": ["{opening}", "{content}"],
        }
    return template | {"defaults": {}, "fields": fields}


def _flat(calls: Any) -> list[Any]:
    return [call for entry in calls for call in _flat(entry)] if isinstance(calls, list) else [calls]


def _on_the_wire(function: Any, known: Collection[str]) -> dict[str, Any]:
    """A call of an unknown function is passed on. Without arguments it is not, as Llama's JSON answers look alike."""
    if not isinstance(function, dict):
        raise TypeError("a call is an object")
    name = function["name"]
    is_bare = name in known and len(function) == 1
    arguments = function.get("arguments", function.get("parameters", {} if is_bare else None))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise TypeError("a call has a name and an object of arguments")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # JSON can spell half of a surrogate pair
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": {"name": name, "arguments": text}}
