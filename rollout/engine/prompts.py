"""From prompts as users bring them to checked token ids."""

import copy
import functools
import numbers
import threading
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..errors import InvalidRequestError
from . import checks


def as_batch(prompts: Any) -> list[Any]:
    """A list of prompts. A bare string, one flat run of ids, or one conversation counts as a batch of one."""
    if isinstance(prompts, str):
        return [prompts]
    if (
        not isinstance(prompts, Iterable)
        or isinstance(prompts, Mapping | bytes | set)
        or getattr(prompts, "ndim", 1) == 0
    ):
        raise InvalidRequestError(f"prompts must be a list of prompts, but is a {type(prompts).__name__}")
    batch = list(prompts)
    if batch and (_is_message(batch[0]) or isinstance(batch[0], numbers.Number) or getattr(batch[0], "ndim", 1) == 0):
        return [prompts if hasattr(prompts, "ndim") else batch]
    return batch


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value


class Encoder:
    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._shared_tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lock = threading.Lock()  # encoding changes the settings of a fast tokenizer

    def encode(self, prompt: Any, template_kwargs: Mapping[str, Any] | None = None) -> array:
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if isinstance(prompt, str) and prompt:
            prompt = self._encode_text(prompt)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            prompt = self._encode_chat(list(prompt), template_kwargs)
        if not isinstance(prompt, list | tuple | range | str):
            raise InvalidRequestError(f"expected a string, token ids or chat messages, not a {type(prompt).__name__}")
        if not prompt:
            raise InvalidRequestError("it is empty; at least 1 token is needed")
        return self.check_ids(prompt)

    def check_ids(self, ids: Any) -> array:
        try:
            tokens = array("i", ids)
        except (TypeError, OverflowError):
            pass
        else:
            if not tokens or (
                np.frombuffer(tokens, np.uint32).max() < self._vocab_size and not isinstance(ids[0], bool)
            ):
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

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """A private copy: truncation that the trainer asks of its own would otherwise cut our prompts too."""
        if self._shared_tokenizer is None:
            raise InvalidRequestError("the model has no tokenizer; pass token ids, or give the tokenizer= option")
        return copy.deepcopy(self._shared_tokenizer)

    def _encode_text(self, text: str) -> list[int]:
        tokenizer = self._tokenizer
        # Text that came out of a chat template already has its BOS.
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        checks.text(InvalidRequestError, "the text", text)
        with self._lock:
            return tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False)

    def _encode_chat(self, messages: list[Any], template_kwargs: Mapping[str, Any] | None) -> list[int]:
        tokenizer = self._tokenizer
        if not isinstance(template_kwargs, Mapping | None):
            raise InvalidRequestError(f"chat_template_kwargs must be a mapping, not a {type(template_kwargs).__name__}")
        for at, message in enumerate(messages):
            if not _is_message(message):
                raise InvalidRequestError(f"chat message {at} is not a mapping with a 'role'")
        given = dict(template_kwargs or {})
        arguments = {"add_generation_prompt": not given.get("continue_final_message"), **given}
        arguments |= {"tokenize": True, "return_dict": False, "return_tensors": None}
        try:
            with self._lock:
                return tokenizer.apply_chat_template(messages, **arguments)
        except Exception as error:
            raise InvalidRequestError(f"the chat template failed: {type(error).__name__}: {error}") from error
