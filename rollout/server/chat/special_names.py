"""Keeps the names of special tokens in a client's text from becoming those tokens.

A tokenizer finds its special tokens before it normalises the text. So a gap inside a name hides it, and a normaliser
that removes the gap leaves the name to be encoded like the text around it.
"""

import copy
import re
from typing import Any

from tokenizers import AddedToken, normalizers

from ...errors import InvalidRequestError
from .formats import MARKERS
from .messages import template_source

_GAP = "\ufdd0\ufdef"
"""Unicode keeps these two for a program's internal use."""
_MARKUP = re.compile(r"[^\w\s]")
"""Some tokenizers add words and runs of white space, which a template holds by chance."""


class SpecialNames:
    """An added token that the chat template names counts as special, since some models' role tokens are not marked."""

    def __init__(self, tokenizer: Any) -> None:
        added, template = {} if tokenizer is None else tokenizer.added_tokens_decoder, template_source(tokenizer)
        self.ids = frozenset(number for number, token in added.items() if _is_special(token, template))
        self._tokenizer, self._tokens = tokenizer, [added[number] for number in sorted(self.ids)]
        self._names = [token.content for token in self._tokens if len(token.content) > 1]
        self._initials = {name[0] for name in self._names}
        self._beginnings = {name[:length] for name in self._names for length in range(1, len(name))}

    def hide(self, value: Any) -> Any:
        """A copy of JSON data, with a gap in each name."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.hide, value))
        if not isinstance(value, str) or not any(initial in value for initial in self._initials):
            return value
        for name in self._names:
            value = value.replace(name, name[0] + _GAP + name[1:])
        for at in sorted(map(value.rfind, self._initials), reverse=True):
            if at >= 0 and value[at:].rstrip() in self._beginnings:  # the template may append the rest of the name
                value = value[: at + 1] + _GAP + value[at + 1 :]
        return value

    def closing_tokenizer(self) -> Any:
        """A copy of the tokenizer that removes the gaps."""
        tokenizer = copy.deepcopy(self._tokenizer)
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
            raise InvalidRequestError("the messages name a special token, which only a tokenizer.json can keep as text")
        steps = [normalizers.Replace(_GAP, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        late = [token for token in self._tokens if token.normalized]  # it would find these after the gaps are gone
        backend.add_special_tokens(
            [AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False) for token in late]
        )
        return tokenizer


def _is_special(token: AddedToken, template: str) -> bool:
    name = token.content
    return name not in MARKERS and (token.special or (name in template and bool(_MARKUP.search(name))))
