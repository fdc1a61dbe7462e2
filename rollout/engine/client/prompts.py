"""From prompts as users bring them to checked token ids."""

import copy
import functools
import itertools
import math
import numbers
import operator
import threading
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ...common import validate
from ...errors import InvalidRequestError
from ..limits import MAX_QUEUED_SAMPLES, require_queue_room
from .content_parts import for_template, refuse_media, refuse_multi_modal_data

MAX_TEXT_LENGTH = 1 << 24
"""In characters. Tokenising takes about 200 bytes of memory for each."""
_PIECE_LENGTH = 1 << 16


class TooLongError(InvalidRequestError):
    """A prompt has more tokens than the context. The message has their number, as far as it is known."""


def as_batch(prompts: Any) -> list[Any]:
    """A list of prompts. A bare string, one flat run of ids, or one conversation counts as a batch of one."""
    if isinstance(prompts := _scalar(prompts), str):
        return [prompts]
    if hasattr(prompts, "columns") or hasattr(prompts, "column_names"):
        raise InvalidRequestError(f"prompts is a {type(prompts).__name__}, a whole table; pass its column of prompts")
    if not is_sequence(prompts):
        refuse_multi_modal_data(prompts)
        raise InvalidRequestError(f"prompts must be a list of prompts, but is a {type(prompts).__name__}")
    rest = iterate(prompts)
    batch = list(itertools.islice(rest, 1))
    if batch and (_is_message(first := _scalar(batch[0])) or isinstance(first, numbers.Number)):
        return [prompts if _is_indexed(prompts) else itertools.chain(batch, rest)]
    require_queue_room(operator.length_hint(prompts))
    batch += itertools.islice(rest, MAX_QUEUED_SAMPLES)  # an iterator may have no end
    require_queue_room(len(batch))
    return batch


def is_sequence(value: Any) -> bool:
    """Whether it yields items in an order that means something, as the columns of NumPy, Arrow or pandas do."""
    other = str | bytes | bytearray | Mapping | set | frozenset
    iterable = isinstance(value, Iterable) or _is_indexed(value)
    return iterable and not isinstance(value, other) and getattr(value, "ndim", 1) != 0


def _is_indexed(value: Any) -> bool:
    """Then it can be read more than once."""
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def iterate(values: Any) -> Iterator[Any]:
    """A map-style data set of torch may not raise `IndexError` at its end."""
    return iter(values) if isinstance(values, Iterable) else map(values.__getitem__, range(len(values)))


def _scalar(value: Any) -> Any:
    """What is inside a scalar of Arrow, NumPy or torch."""
    if hasattr(value, "as_py"):
        return value.as_py()
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _plain(value: Any) -> Any:
    """With dicts and lists all the way down, which is what templates test for."""
    if isinstance(value := _scalar(value), Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) or hasattr(value, "tolist") else value


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _without_filler(entry: Any) -> Any:
    """Arrow gives each message, and each part of its content, the keys of all the others, with None."""
    if not isinstance(entry, dict):
        return entry
    entry = {key: value for key, value in entry.items() if value is not None or key == "content"}
    if isinstance(entry.get("content"), list):
        entry["content"] = list(map(_without_filler, entry["content"]))
    return entry


class Encoder:
    """What is far longer than `max_length` tokens raises `TooLongError` before it has been read to its end."""

    def __init__(self, tokenizer: Any, vocab_size: int, max_length: int) -> None:
        self._shared_tokenizer, self._vocab_size, self._max_length = tokenizer, vocab_size, max_length
        self._lock = threading.Lock()  # encoding changes the settings of a fast tokenizer

    def with_limit(self, max_length: int) -> "Encoder":
        """It shares this one's copy of the tokenizer, which is made now."""
        other = copy.copy(self)
        other._max_length = max_length
        if self._shared_tokenizer is not None:
            other._tokenizer = self._tokenizer
        return other

    def encode(self, prompt: Any, template_kwargs: Mapping[str, Any] | None = None) -> array:
        if isinstance(prompt := _scalar(prompt), str):
            ids = self.encode_text(prompt) if prompt else []
        elif not is_sequence(prompt):
            refuse_multi_modal_data(prompt)
            raise InvalidRequestError(f"expected a string, token ids or chat messages, not a {type(prompt).__name__}")
        elif (ids := self._items(prompt)) and isinstance(ids[0], Mapping):
            ids = self._encode_chat(ids, template_kwargs)
        if not ids:
            raise InvalidRequestError("it is empty; at least 1 token is needed")
        return self.check_ids(ids)

    def check_ids(self, ids: Any) -> array:
        with suppress(TypeError, OverflowError):
            highest = np.frombuffer(tokens := array("i", ids), np.uint32).max(initial=0)
            if highest < self._vocab_size and not (tokens and isinstance(ids[0], bool)):
                return tokens
        at, bad = next((at, token) for at, token in enumerate(ids) if not self._is_id(token))
        raise InvalidRequestError(
            f"token ids must be integers from 0 to {self._vocab_size - 1}, but position {at} holds {bad!r:.60}"
        )

    def _is_id(self, token: Any) -> bool:
        try:
            return not isinstance(token, bool) and 0 <= array("i", [token])[0] < self._vocab_size
        except (TypeError, OverflowError):
            return False

    def _items(self, prompt: Any) -> list[Any]:
        """Its token ids or its messages, each of which is a token at least."""
        more = ""
        if not _is_indexed(prompt):
            prompt, more = list(itertools.islice(prompt, self._max_length + 1)), " or more"
        if len(prompt) > self._max_length:
            raise TooLongError(f"it has {len(prompt)} tokens{more}")
        items = prompt.tolist() if hasattr(prompt, "tolist") else list(iterate(prompt))
        return items if items and type(items[0]) is int else list(map(_scalar, items))

    @property
    def _short_text(self) -> int:
        """Up to this length, text costs no more to tokenise than a prompt that fits."""
        return max(4 * self._max_length, _PIECE_LENGTH)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """A private copy: truncation that the trainer asks of its own would otherwise cut our prompts too."""
        if self._shared_tokenizer is None:
            raise InvalidRequestError("the model has no tokenizer; pass token ids, or give the tokenizer= option")
        return copy.deepcopy(self._shared_tokenizer)

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokenizer = self._tokenizer
        self._check_text(text)
        # Text that came out of a chat template already has its BOS.
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        return self._tokenise(text, add_special_tokens and not has_bos)

    def _tokenise(self, text: str, add_special_tokens: bool) -> list[int]:
        with self._lock:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _check_text(self, text: str) -> None:
        """A long text is counted piece by piece, until that gives far more tokens than the cuts can have added."""
        _require_tokenisable(len(text))
        validate.text(InvalidRequestError, "the text", text)
        tokens = 0
        for start in range(0, len(text), _PIECE_LENGTH) if len(text) > self._short_text else ():
            tokens += len(self._tokenise(text[start : start + _PIECE_LENGTH], add_special_tokens=False))
            if tokens > 2 * self._max_length:
                raise TooLongError(f"its {len(text)} characters make more than {self._max_length} tokens")

    def _encode_chat(self, messages: list[Any], template_kwargs: Mapping[str, Any] | None) -> list[int]:
        refuse_media(messages)
        tokenizer = self._tokenizer
        if not isinstance(template_kwargs, Mapping | None):
            raise InvalidRequestError(f"chat_template_kwargs must be a mapping, not a {type(template_kwargs).__name__}")
        for at, message in enumerate(messages):
            if not _is_message(message):
                raise InvalidRequestError(f"chat message {at} is not a mapping with a 'role'")
        try:
            messages, given = list(map(_without_filler, _plain(messages))), _plain(template_kwargs or {})
            arguments = {"add_generation_prompt": not given.get("continue_final_message"), **given}
            arguments |= {"tokenize": True, "return_dict": False, "return_tensors": None}
            _require_tokenisable(length := len(repr((messages, given))))
            messages = for_template(messages, tokenizer, given)
            truncated = given.get("truncation") and (given.get("max_length") or math.inf) <= self._max_length
            if length > self._short_text and not truncated:  # the template may leave much of it out
                self._check_text(tokenizer.apply_chat_template(messages, **arguments | {"tokenize": False}))
            with self._lock:
                return tokenizer.apply_chat_template(messages, **arguments)
        except InvalidRequestError:
            raise
        except Exception as error:
            raise InvalidRequestError(f"the chat template failed: {type(error).__name__}: {error}") from error


def _require_tokenisable(length: int) -> None:
    if length > MAX_TEXT_LENGTH:
        raise TooLongError(f"it has {length} characters, of which at most {MAX_TEXT_LENGTH} can be tokenised")
