"""The token sequences that `bad_words` bans."""

from collections.abc import Iterable
from typing import Any

from ..errors import InvalidRequestError
from ..kernels.slots import BAD_WORD_TOKENS

_ANCHOR = "\ue000"
"""A character for private use, which no vocabulary merges with what follows it."""


def bad_word_ids(tokenizer: Any, vocab_size: int, words: Iterable[str]) -> list[tuple[int, ...]]:
    """Each word as the tokenizer spells it, both with and without a space before it."""
    spellings: dict[tuple[int, ...], None] = {}
    for word in words:
        bare = word.lstrip(" ")
        for text in (bare, f" {bare}") if bare else (word,):
            ids = _spell(tokenizer, text)
            if len(ids) > BAD_WORD_TOKENS:
                raise InvalidRequestError(
                    f"the bad word {text!r:.60} has {len(ids)} tokens, and the limit is {BAD_WORD_TOKENS}"
                )
            if ids and max(ids) < vocab_size:
                spellings[ids] = None
    return list(spellings)


def _spell(tokenizer: Any, text: str) -> tuple[int, ...]:
    """As in the middle of a text. Some tokenizers, such as SentencePiece's, put a space before all that they encode."""
    anchor = tokenizer.encode(_ANCHOR, add_special_tokens=False)
    if "".join(tokenizer.convert_ids_to_tokens(anchor)).startswith(("▁", "Ġ")):
        return tuple(tokenizer.encode(_ANCHOR + text, add_special_tokens=False)[len(anchor) :])
    return tuple(tokenizer.encode(text, add_special_tokens=False))
