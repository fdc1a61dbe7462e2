"""From OpenAI's messages and tools to what a chat template expects."""

import json
import re
from typing import Any

from ...engine.client.content_parts import refuse_media
from ...errors import InvalidRequestError
from ..guard import check_structure
from ..protocol import Conversation, Message

_RESERVED = {
    *("chat_template", "conversation", "conversations", "messages", "self", "tokenize", "tokenizer_kwargs"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
"""Arguments of `apply_chat_template` itself, which are not variables of the template."""
_TOOL_NAME = re.compile(r'[^\s<>"\\]{1,256}')


def template_source(tokenizer: Any) -> str:
    """The text of all its chat templates."""
    template = getattr(tokenizer, "chat_template", None) or ""
    return "\n".join(template.values()) if isinstance(template, dict) else template


def template_messages(chat: Conversation, template: str) -> list[dict[str, Any]]:
    refuse_media(dict(message) for message in chat.messages)
    functions = [call.get("function") for message in chat.messages for call in message.tool_calls or ()]
    arguments = [function.get("arguments") for function in functions if isinstance(function, dict)]
    check_structure("".join(text for text in arguments if isinstance(text, str)).encode(errors="replace"))
    return [_for_template(message, "developer" in template) for message in chat.messages]


def template_arguments(chat: Conversation) -> dict[str, Any]:
    if reserved := sorted(_RESERVED & chat.chat_template_kwargs.keys()):
        raise InvalidRequestError(f"chat_template_kwargs may hold only the template's variables, not {reserved[0]!r}")
    functions_of(chat.tools)
    arguments: dict[str, Any] = {name: value for name in ("tools", "documents") if (value := getattr(chat, name))}
    if chat.add_generation_prompt is not None:
        arguments["add_generation_prompt"] = chat.add_generation_prompt
    if chat.continue_final_message:
        arguments["continue_final_message"] = True
    if effort := chat.reasoning_effort:
        arguments |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return arguments | chat.chat_template_kwargs


def functions_of(tools: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The schema of each function's arguments, by its name."""
    functions = {}
    for at, tool in enumerate(tools):
        if tool.get("type", "function") != "function" or not isinstance(function := tool.get("function"), dict):
            raise InvalidRequestError(f'tool {at} must be {{"type": "function", "function": {{"name": ...}}}}')
        if not isinstance(name := function.get("name"), str) or not _TOOL_NAME.fullmatch(name):
            raise InvalidRequestError(f"tool {at} needs a name, without spaces, quotes or angle brackets")
        schema = function.get("parameters") or {"type": "object", "properties": {}, "additionalProperties": False}
        if not isinstance(schema, dict) or not isinstance(schema.get("properties", {}), dict):
            raise InvalidRequestError(f"the parameters of tool {at} must be the JSON schema of an object")
        functions[name] = schema
    return functions


def _for_template(message: Message, knows_developer: bool) -> dict[str, Any]:
    fields = {name: value for name, value in message if value is not None}
    content = message.content or ""
    fields["content"] = content if isinstance(content, str) else list(map(_text_part, content))
    if message.role == "developer" and not knows_developer:  # it would leave the message out
        fields["role"] = "system"
    if reasoning := fields.get("reasoning") or fields.get("reasoning_content"):
        fields["reasoning"] = fields["reasoning_content"] = reasoning
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return fields


def _text_part(part: str | dict[str, Any]) -> dict[str, str]:
    text = part if isinstance(part, str) else part.get("refusal" if part.get("type") == "refusal" else "text")
    if not isinstance(text, str):
        raise InvalidRequestError(f'a part of a message must be {{"type": "text", "text": ...}}, not {part!r:.80}')
    return {"type": "text", "text": text}


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """On the wire they are a string of JSON, and templates take an object."""
    if not isinstance(function := call.get("function"), dict):
        raise InvalidRequestError("a tool call in the messages needs a function, with its name and arguments")
    arguments = function.get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise InvalidRequestError(f"the arguments of a tool call in the messages are not JSON: {error}") from None
    return call | {"function": function | {"arguments": parsed}}
