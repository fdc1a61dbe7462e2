"""The text of prompts and of single tokens, by vLLM's conventions."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..engine.detokenizer import REPLACEMENT, Detokenizer

_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """Without a tokenizer there are no detokenizers, and tokens have no text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.detokenizer = functools.cache(self._detokenizer)
        self.spelling = functools.cache(self._spelling)
        self._letter = [] if tokenizer is None else tokenizer.convert_tokens_to_ids(["a"])

    def _detokenizer(self, skip_special_tokens: bool, keep: frozenset[int] = frozenset()) -> Detokenizer | None:
        return None if self._tokenizer is None else Detokenizer(self._tokenizer, skip_special_tokens, keep)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        detokenizer = self.detokenizer(skip_special_tokens)
        return detokenizer.decode(list(filter(detokenizer.has_text, ids))) if detokenizer else ""

    def _spelling(self, token: int) -> tuple[str, tuple[int, ...]]:
        """A token's text, with its leading space, and its bytes, which may be a part of a character."""
        if (detokenizer := self.detokenizer(False)) is None:
            return "", ()
        text = detokenizer.text([letter for letter in self._letter if letter is not None], [token])
        name = (detokenizer.backend.id_to_token(token) or "") if REPLACEMENT in text else ""
        if byte := _BYTE_TOKEN.fullmatch(name):
            return text, (int(byte[1], 16),)
        if name and _BYTE_OF_LETTER.keys() >= set(name):
            return text, tuple(_BYTE_OF_LETTER[letter] for letter in name)
        return text, tuple(text.encode())
