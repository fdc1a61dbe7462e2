"""Compiles `structured_outputs` with llguidance. The caller does so to check a request, and each rank to serve it."""

import functools
import itertools
import json
import re
import time
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer, pre_tokenizers

from ..errors import InvalidRequestError
from .schema_numbers import mend_schemas

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 256
_LEAST_COPIES = 32
_COMPILE_SECONDS_PER_COPY = 2e-4
_END = "<|end of the grammar|>"
_OPTIONS = '%llguidance {"no_forcing": true}\n'
"""Where the text is fixed, llguidance would allow only its usual tokens, which another setting may have banned."""


def import_llguidance() -> ModuleType:
    try:
        import llguidance
        import llguidance.numpy
    except ImportError as error:
        raise InvalidRequestError(
            "structured_outputs needs llguidance; install the extra with pip install 'rollout-actor[grammar]'"
        ) from error
    return llguidance


def to_lark(kind: str, source: Any) -> str:
    """An entry of `structured_outputs` as a grammar in llguidance's dialect of Lark."""
    llguidance = import_llguidance()
    if kind == "json":
        return mend_schemas(f"{_OPTIONS}start: %json {source}")
    if kind == "regex":
        if (len(source) - len(source.rstrip("\\"))) % 2:  # llguidance would drop it
            raise InvalidRequestError("structured_outputs['regex'] ends in a backslash that escapes nothing")
        return f"{_OPTIONS}start: /{llguidance.regex_to_lark(source, '')}/" if source else f'{_OPTIONS}start: ""'
    if kind == "choice":
        return f"{_OPTIONS}start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, source))}"
    try:
        lark = llguidance.gbnf_to_lark.any_to_lark(source)
    except Exception as error:  # its parser raises plain exceptions
        raise InvalidRequestError(
            f"structured_outputs['grammar'] has no Lark rule 'start', and is not valid GBNF: {error!s:.300}"
        ) from None
    return f"{mend_schemas(lark)}\n{_OPTIONS}"


def error_of(matcher: "LLMatcher") -> str:
    error = matcher.get_error().partition("<state>")[0].strip()[:600]
    return "no token can continue the text" if error.startswith("NoExtension") else error


class Grammars:
    """The grammars of one model. Nothing is imported or built before the first is asked for."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int] = ()) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._matchers = functools.lru_cache(_CACHED_GRAMMARS)(self._new_matchers)
        self._vocabulary = functools.cache(self._new_vocabulary)

    @functools.cached_property
    def end(self) -> int:
        """A token of our own, which a mask allows when the text is complete. It is never sampled.

        The tokens that end a sample differ between requests, and a model may have none.
        """
        return max(self._backend.get_vocab().values()) + 1

    @property
    def width(self) -> int:
        """The number of bits in a mask."""
        return max(self._vocab_size, self.end + 1)

    def matcher(self, structured_outputs: Mapping[str, Any]) -> "LLMatcher":
        """A new one, at the start of the text."""
        ((kind, source),) = structured_outputs.items()
        return next(self._matchers(kind, source))

    def check(self, structured_outputs: Mapping[str, Any]) -> None:
        ((kind, source),) = structured_outputs.items()
        self._matchers(kind, source)

    @property
    def _backend(self) -> Tokenizer:
        if (backend := getattr(self._tokenizer, "backend_tokenizer", None)) is None:
            has = "none" if self._tokenizer is None else f"a {type(self._tokenizer).__name__}"
            raise InvalidRequestError(
                f"structured_outputs needs a tokenizer with a tokenizer.json; the model has {has}"
            )
        return backend

    @functools.cached_property
    def _markers(self) -> frozenset[int]:
        """The added tokens that are text, but that llguidance takes for special because they look like `<think>`."""
        added = self._backend.get_added_tokens_decoder().items()
        tags = (token for token, entry in added if not entry.special and re.fullmatch("<.*>", entry.content))
        return frozenset(tags).difference(self._eos_ids)

    def _new_vocabulary(self, as_text: frozenset[int]) -> "LLTokenizer":
        """The added tokens in `as_text` become ordinary ones. It needs no merges, since no tokens are forced."""
        described, ids = json.loads(self._backend.to_str()), self._backend.get_vocab() | {_END: self.end}
        if "ByteLevel" in json.dumps(described["decoder"]):
            spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
            ids = {spell(text)[0][0] if token in as_text else text: token for text, token in ids.items()}
        described["model"] = {"type": "BPE", "vocab": ids, "merges": []}
        described["added_tokens"] = [entry for entry in described["added_tokens"] if entry["id"] not in as_text]
        extended = Tokenizer.from_str(json.dumps(described))
        extended.add_special_tokens([_END])
        try:
            return import_llguidance().LLTokenizer(extended.to_str(), n_vocab=self.width, eos_token=self.end)
        except ValueError as error:
            raise InvalidRequestError(
                f"structured_outputs needs a byte-level tokenizer, or one with byte fallback: {error!s:.300}"
            ) from None

    def _new_matchers(self, kind: str, source: Any) -> Iterator["LLMatcher"]:
        """Copies of a matcher share one lexer and its lock, so only those of different ones work in parallel.

        Hence the grammar is compiled again after some copies: the longer that takes, the more.
        """
        names_markers = kind == "grammar" and import_llguidance().gbnf_to_lark.is_lark_syntax(source)
        vocabulary = self._vocabulary(frozenset() if names_markers else self._markers)
        start = time.perf_counter()
        first = _compile(vocabulary, kind, source)
        copies = max(_LEAST_COPIES, int((time.perf_counter() - start) / _COMPILE_SECONDS_PER_COPY))
        compiled = itertools.chain([first], (_compile(vocabulary, kind, source) for _ in itertools.count()))
        return (original.deep_copy() for original in compiled for _ in range(copies))


def _compile(vocabulary: "LLTokenizer", kind: str, source: Any) -> "LLMatcher":
    matcher = import_llguidance().LLMatcher(vocabulary, to_lark(kind, source), log_level=0)
    matcher.compute_bitmask()  # some faults show only here
    if matcher.is_error():
        raise InvalidRequestError(f"structured_outputs[{kind!r}] cannot be served: {error_of(matcher)}")
    return matcher
