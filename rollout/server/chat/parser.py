"""Splits a sample's text into reasoning, content and tool calls, with transformers' response parser."""

import json
import re
import uuid
from collections.abc import Collection
from typing import Any, NamedTuple

from .formats import TOOL_FIELDS, chat_parsing
from .schemas import properties_of

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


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
        self._template, self._functions = template, functions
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
        return Parsed(reasoning, content + rest, calls)

    def _parse_calls(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        """The content among the calls, and the calls."""
        assert self._template
        fields = self._template["fields"]
        all_content = {"content": fields["content"] | {"repeats": True, "join": "\n"}} if "content" in fields else {}
        typed = [{"name": name, "parameters": {"properties": properties_of(s)}} for name, s in self._functions.items()]
        template = self._template | {"fields": fields | all_content}
        try:
            message = chat_parsing().parse_response(text, template, prefix="", tools=typed)
            calls = [_on_the_wire(call["function"], self._functions) for call in _flat(message["tool_calls"])]
        except (ValueError, KeyError, TypeError, RecursionError):
            return text, []
        if _is_cut_off(text, len(calls), fields["tool_calls"]):
            return text, []
        return (message.get("content") or "").strip(), calls


def _is_cut_off(text: str, calls: int, field: dict[str, Any]) -> bool:
    """Half of a call in JSON does not parse, but half of one in Qwen's XML does."""
    end = TOOL_FIELDS["qwen3_xml"]["close_pattern"]
    return field.get("close_pattern") == end and len(re.findall(end, text)) < calls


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
    arguments = function.get("arguments", function.get("parameters", {} if name in known else None))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise TypeError("a call has a name and an object of arguments")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # JSON can spell half of a surrogate pair
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": {"name": name, "arguments": text}}
