"""Finds stop strings, which may span tokens or end inside one."""

from array import array
from collections.abc import Sequence
from typing import Any

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def find_stop(tokenizer: Any, stops: Sequence[str], tokens: array, first: int, new: int) -> tuple[int, str] | None:
    """The length at which a stop string is first completed by one of `tokens[new:]`, and that string.

    The completion starts at `first`. Only its end is decoded, so the cost does not grow with its length.
    """
    if new >= len(tokens):
        return None
    # A token has at least one byte. One more keeps a decoder from trimming a space that matters.
    start = max(new - max(len(stop.encode()) for stop in stops) - 1, first)
    text = decode(tokenizer, tokens[start:])
    for _ in range(3):  # a window that opens inside a character can garble the characters after it
        if start > first and text.startswith(_REPLACEMENT):
            start -= 1
            text = decode(tokenizer, tokens[start:])
    # So can an end inside a character, and then only the shorter texts tell.
    if not text.endswith(_REPLACEMENT) and not any(stop in text for stop in stops):
        return None

    before = decode(tokenizer, tokens[start:new]).rstrip(_REPLACEMENT)
    for length in range(new + 1, len(tokens) + 1):
        text = decode(tokenizer, tokens[start:length])
        found = [(text.find(stop, max(len(before) - len(stop) + 1, 0)), stop) for stop in stops]
        if ends := [(at + len(stop), at, stop) for at, stop in found if at >= 0]:
            return length, min(ends)[2]
    return None
