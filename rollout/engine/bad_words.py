"""The token sequences that `bad_words` bans."""

from collections.abc import Iterable
from typing import Any

from ..errors import InvalidRequestError
from ..kernels.slots import BAD_WORD_TOKENS


def bad_word_ids(tokenizer: Any, vocab_size: int, words: Iterable[str]) -> list[tuple[int, ...]]:
    """Each word as the tokenizer spells it, both with and without a space before it."""
    spellings: dict[tuple[int, ...], None] = {}
    for word in words:
        bare = word.lstrip(" ")
        for text in (bare, f" {bare}") if bare else (word,):
            ids = tuple(tokenizer.encode(text, add_special_tokens=False))
            if len(ids) > BAD_WORD_TOKENS:
                raise InvalidRequestError(
                    f"the bad word {text!r:.60} has {len(ids)} tokens, and the limit is {BAD_WORD_TOKENS}"
                )
            if ids and max(ids) < vocab_size:
                spellings[ids] = None
    return list(spellings)
