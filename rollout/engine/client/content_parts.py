"""Chat messages whose content is a list of parts. Text is taken, and images, video and audio are refused."""

import re
from array import array
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np

from ...errors import InvalidRequestError

_MEDIA = re.compile(r"(input_)?(image|video|audio)(_\w+)?")
_TEXT_ONLY = "the engine takes text only, also with a multimodal model; leave it out, or generate with transformers"
_MARK = "zqxj"
_MOST_IN_A_ROW = 3


def refuse_multi_modal_data(prompt: Any) -> None:
    """That is how vLLM's prompts and the outputs of transformers' processors carry media."""
    if isinstance(prompt, Mapping):
        for name in ("multi_modal_data", "pixel_values", "pixel_values_videos", "input_features"):
            if (media := prompt.get(name)) is not None and (not isinstance(media, Sized) or len(media)):
                raise InvalidRequestError(f"{name} holds images, video or audio, but {_TEXT_ONLY}")


def refuse_placeholders(tokens: array, placeholder_ids: tuple[int, ...]) -> None:
    """A processor puts a long run of them where an image is. A few may have been sampled, and are read as text."""
    if placeholder_ids:
        at = np.flatnonzero(np.isin(np.frombuffer(tokens, np.int32), placeholder_ids))
        if len(starts := at[:-_MOST_IN_A_ROW][at[_MOST_IN_A_ROW:] - at[:-_MOST_IN_A_ROW] == _MOST_IN_A_ROW]):
            raise InvalidRequestError(
                f"its tokens from position {starts[0]} on stand for an image, a video or audio, but {_TEXT_ONLY}"
            )


def refuse_media(messages: Iterable[Any]) -> None:
    """A template would put a placeholder token in their place, which the model would read as text."""
    for at, message in enumerate(messages):
        if not isinstance(message, Mapping):
            continue
        if _listed(message.get("images")):  # as in Ollama's messages
            raise InvalidRequestError(f"chat message {at} has images, but {_TEXT_ONLY}")
        for part in _listed(message.get("content")):
            if kind := next(filter(_MEDIA.fullmatch, _kinds(part)), None):
                raise InvalidRequestError(f"chat message {at} has a part of type {kind!r}, but {_TEXT_ONLY}")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [] if value is None else [value]


def _kinds(part: Any) -> list[str]:
    """What a part may be: its type, or without one the names of its fields."""
    if not isinstance(part, Mapping):
        return ["image"] if type(part).__module__.startswith("PIL.") else []
    return [str(part["type"])] if part.get("type") else [str(key) for key, value in part.items() if value is not None]


def for_template(messages: list[dict[str, Any]], tokenizer: Any, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A template that knows only strings would drop text parts, or print the list. It gets them as lines."""
    if not any(map(_has_text_parts, messages)) or _reads_parts(tokenizer, settings):
        return messages
    return [
        message | {"content": "\n".join(part["text"] for part in message["content"])}
        if _has_text_parts(message)
        else message
        for message in messages
    ]


def _has_text_parts(message: Mapping[str, Any]) -> bool:
    content = message.get("content")
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] == "text" for part in content
    )


def _reads_parts(tokenizer: Any, settings: Mapping[str, Any]) -> bool:
    """Whether the template renders a part's text, and nothing else of it."""
    trial = [{"role": "user", "content": [{"type": "text", "text": _MARK}]}]
    try:
        text = tokenizer.apply_chat_template(trial, **{**settings, "tokenize": False, "continue_final_message": False})
    except Exception:
        return False
    return _MARK in text and not re.search(rf"""["']text["']: ?["']{_MARK}""", text)
