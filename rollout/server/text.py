"""The text of samples and of single tokens, by vLLM's conventions."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..engine.detokenizer import REPLACEMENT, DeltaText, Detokenizer, TextStream
from ..engine.protocol import Sample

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


class SampleText:
    """The text of one sample, part by part. It leaves out the string or the token that stopped the sample."""

    def __init__(
        self,
        detokenizer: Detokenizer | None,
        prompt: Sequence[int],
        stops: Sequence[str],
        include_stop: bool,
        markers: Collection[int] = (),
    ) -> None:
        """`markers` are tokens that a parser must see, even if they stop the sample."""
        self._detokenizer, self._prompt, self._stops = detokenizer, prompt, stops
        self._include_stop, self._markers = include_stop, markers
        self._text: DeltaText | None = None

    def add(self, part: Sample) -> str:
        if self._detokenizer is None:
            return ""
        tokens, stop, last = part.tokens, part.stop_reason, bool(part.finish_reason)
        if isinstance(stop, int) and not self._include_stop and stop not in self._markers:
            tokens = tokens[:-1]
        if last and self._text is None and not isinstance(stop, str):
            return self._detokenizer.text(self._prompt, tokens)
        self._text = self._text or DeltaText(TextStream(self._detokenizer, self._prompt), (), self._stops)
        if not isinstance(stop, str):
            return self._text.add(tokens, last)
        # The text may have the string earlier too, where `min_tokens` let it pass.
        settled = self._text.add(tokens[:-1], last=False)
        before, found, _ = self._text.add(tokens[-1:], last=True).partition(stop)
        return settled + before + (found if self._include_stop else "")
