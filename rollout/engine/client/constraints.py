"""Checks `allowed_token_ids`, `bad_words` and `structured_outputs` against the model, before a worker sees them."""

import functools
import subprocess
import sys
from collections.abc import Set
from pathlib import Path
from typing import Any

from ...errors import InvalidRequestError
from ..bad_words import bad_word_ids
from ..grammar import Grammars, import_llguidance, to_lark
from ..params import SamplingParams, banned_by_bias
from ..protocol import ModelInfo

COMPILE_SECONDS = 5
_SMALL_LENGTH = {"json": 1 << 14, "choice": 1 << 14, "regex": 1 << 10, "grammar": 1 << 10}
_SMALL_OBJECTS = 256
"""Within these two, a grammar is too small to nest deeply or to compile for long."""
_TRIAL = """
import resource, sys, threading
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path.append(sys.argv[1])
from llguidance import LLMatcher, grammar_from
text = sys.stdin.buffer.read().decode()
threading.stack_size(1792 << 10)
threading.Thread(target=lambda: LLMatcher.validate_grammar(grammar_from("grammar", text))).start()
"""
"""It only has to survive. Its stack is a little smaller than the 2 MiB that a worker's thread has at the least."""


class ConstraintChecker:
    def __init__(self, model: ModelInfo) -> None:
        self._model, self._grammars = model, Grammars(model.tokenizer, model.vocab_size, model.eos_ids)
        self._check_bad_words = functools.lru_cache(64)(self._banned_tokens)
        self._check_grammar = functools.lru_cache(1024)(self._compile)

    def check(self, params: SamplingParams) -> None:
        allowed, stops = params.allowed_token_ids, set(params.stop_token_ids)
        bans: dict[str, Set[int]] = {
            "bad_words": self._check_bad_words(params.bad_words) if params.bad_words else frozenset(),
            "logit_bias": banned_by_bias(params),
        }
        if params.min_tokens and not params.structured_outputs:  # it yields to a grammar that has ended
            bans["min_tokens"] = stops.union(() if params.ignore_eos else self._model.eos_ids)
        banned = set[int]().union(*bans.values())
        if allowed and banned.issuperset(allowed):
            names = [name for name, ids in bans.items() if not ids.isdisjoint(allowed)]
            raise InvalidRequestError(f"every token of allowed_token_ids is excluded by {' and '.join(names)}")
        if params.structured_outputs:
            self._check_grammar(*next(iter(params.structured_outputs.items())))
            ends = stops.union(() if params.ignore_eos and stops else self._model.eos_ids)
            if not any(not allowed or token in allowed for token in ends - banned):
                raise InvalidRequestError(
                    "structured_outputs needs a token to end the text with: an EOS id or one of stop_token_ids, "
                    "which allowed_token_ids, bad_words and logit_bias must allow"
                )

    def _banned_tokens(self, words: tuple[str, ...]) -> frozenset[int]:
        """Those that are a bad word by themselves."""
        if self._model.tokenizer is None:
            raise InvalidRequestError("bad_words needs a tokenizer, and the model has none")
        spellings = bad_word_ids(self._model.tokenizer, self._model.vocab_size, words)
        return frozenset(ids[0] for ids in spellings if len(ids) == 1)

    def _compile(self, kind: str, source: Any) -> None:
        text = source if kind == "grammar" else to_lark(kind, source)  # translating GBNF can take long too
        if len(text) > _SMALL_LENGTH[kind] or text.count("{") > _SMALL_OBJECTS:
            _try_in_another_process(f"structured_outputs[{kind!r}]", text)
        self._grammars.check({kind: source})


def _try_in_another_process(name: str, grammar: str) -> None:
    """llguidance follows references by recursion, so a long chain of them overflows the stack and kills the process.

    Nor can its compiler be interrupted.
    """
    packages = Path(import_llguidance().__path__[0]).parent
    command = [sys.executable, "-I", "-c", _TRIAL, str(packages)]
    try:
        trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=COMPILE_SECONDS)
    except subprocess.TimeoutExpired:
        raise InvalidRequestError(f"{name} is too complex: it did not compile within {COMPILE_SECONDS} s") from None
    if trial.returncode < 0:
        raise InvalidRequestError(f"{name} is too complex: its rules or references nest too deeply")
    if trial.returncode:
        raise InvalidRequestError(f"{name} could not be checked: {trial.stderr.decode(errors='replace')[-300:]}")
