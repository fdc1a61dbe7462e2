"""How a model writes tool calls and reasoning, as a response template for transformers' parser."""

import contextlib
import importlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import transformers

from ...common import validate
from ...errors import ConfigError, InvalidRequestError
from .messages import template_source

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
MARKERS = (THINK, END_THINK, CALL, END_CALL, "<tool_response>", "</tool_response>")
"""They mark the parts of a turn, so earlier answers rightly hold them."""
_CALL = {"type": "function", "function": "{content}"}
TOOL_FIELDS: dict[str, dict[str, Any]] = {
    "hermes": {
        "open_pattern": r"\n{0,2}<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": _CALL,
    },
    "qwen3_xml": {
        "open_pattern": r"\n{0,2}<tool_call>\s*<function=(?P<name>[^<>\s]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    },
    "llama3_json": {"open_pattern": r"\A\s*(?:<\|python_tag\|>\s*)?(?=\{)", "content": "json", "transform": _CALL},
}
"""By the names of vLLM's tool parsers."""
XML_TAGS = r"<parameter=|</parameter>|</function>\s*</tool_call>"
"""A value in `qwen3_xml` cannot hold these, as the format has no escapes."""
_REASONING_FIELD = {"open_pattern": rf"\A\s*{THINK}\n?", "close_pattern": rf"\n?{END_THINK}\n{{0,2}}"}
_ANSWER_START = rf"\A(?>.*?(?={THINK}\s*\Z|\Z))"
"""The answer begins at the prompt's end, or at a <think> that the chat template has put there."""


@dataclass(frozen=True)
class ChatFormat:
    tool_style: str | None = None
    """A key of `TOOL_FIELDS`."""
    thinks: bool = False
    """Whether its reasoning stands between <think> and </think>."""
    custom: dict[str, Any] | None = None
    """The checkpoint's or the operator's template, which replaces the two above."""
    added_tokens: Mapping[str, int] = field(default_factory=dict)
    marker_ids: frozenset[int] = frozenset()
    """The added tokens that the parser looks for. They stay in its text even if they are special."""

    @property
    def parses_tools(self) -> bool:
        return bool(self.tool_style or (self.custom and "tool_calls" in self.custom["fields"]))


def chat_parsing() -> ModuleType:
    """transformers' response parser. A trainer may have pinned a release in which it is absent or lacks `join`."""
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):
        raise InvalidRequestError(
            "reading tool calls and reasoning needs transformers 5.17 or later; "
            "upgrade it, or give the server response_template=None"
        )
    return importlib.import_module("transformers.utils.chat_parsing")


def builtin_template(tool_style: str | None, thinks: bool) -> dict[str, Any] | None:
    """It is None if there is nothing to look for."""
    fields: dict[str, Any] = {"reasoning_content": _REASONING_FIELD} if thinks else {}
    if tool_style:
        fields["tool_calls"] = TOOL_FIELDS[tool_style] | {"repeats": True}
    return {"start_anchor_pattern": _ANSWER_START, "fields": fields | {"content": {}}} if fields else None


def choose_format(tokenizer: Any, option: str | Mapping[str, Any] | None, thinks: bool = False) -> ChatFormat:
    """With `thinks`, reasoning is read even if the chat template does not show it."""
    if not isinstance(option, Mapping | None):
        validate.known(ConfigError, "response_template", [option], ["auto", *TOOL_FIELDS])
    if (option is None and not thinks) or tokenizer is None:
        return ChatFormat()
    source, added = template_source(tokenizer), tokenizer.get_added_vocab()
    style = _tool_style(source) if option == "auto" else option if isinstance(option, str) else None
    own = None if style or thinks else getattr(tokenizer, "response_template", None)
    custom = option if isinstance(option, Mapping) else own
    if custom is None:
        markers = {added[text] for text in (THINK, END_THINK, CALL, END_CALL) if text in added}
        return ChatFormat(style, thinks or THINK in source or END_THINK in source, None, added, frozenset(markers))
    try:
        with contextlib.suppress(InvalidRequestError):  # only chat needs the parser
            chat_parsing().ResponseParser(dict(custom), prefix="")
        spelled = json.dumps(dict(custom), ensure_ascii=False).replace("\\", "")
    except (ValueError, TypeError) as error:
        raise ConfigError(f"the response template is not valid: {error}; response_template=None turns it off") from None
    return ChatFormat(None, False, dict(custom), added, frozenset(added[text] for text in added if text in spelled))


def _tool_style(chat_template: str) -> str | None:
    """A chat template shows the model how to call a tool."""
    if "<tool_call>" in chat_template and "<arg_key>" not in chat_template:
        return "qwen3_xml" if "<function=" in chat_template else "hermes"
    if "<|start_header_id|>" in chat_template and "parameters" in chat_template:
        return "llama3_json"
    return None
