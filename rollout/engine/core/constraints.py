"""Works out which tokens a sample may draw next: its bad words, and its mask, which has a bit for each token.

Everything here follows from the request and the sample's tokens. So all ranks decide alike, and a sample that has been
preempted or resumed needs nothing from its earlier run.
"""

import functools
import itertools
import os
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import DeadEndError, InvalidRequestError, RolloutError
from ...kernels.backend import cdiv
from ...kernels.slots import BAD_WORD_TOKENS, MASK_BITS
from ..bad_words import bad_word_ids
from ..grammar import Grammars, error_of, import_llguidance
from .scheduler import RunningSequence

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

_MOST_THREADS = 16
_CACHED = 64


@dataclass(slots=True)
class _Parse:
    """How far a running sequence has come in its grammar."""

    seq: RunningSequence
    matcher: "LLMatcher"
    consumed: int
    """The tokens that the matcher has seen, counting the prompt."""
    allowed: np.ndarray | None
    stops: np.ndarray
    min_length: int
    number: int
    """In the order in which they were started, which keeps those that share a lock together."""
    failure: DeadEndError | None = None

    def after(self, draft: int) -> "_Parse":
        matcher = self.matcher.deep_copy()
        matcher.consume_token(draft)
        return replace(self, matcher=matcher, consumed=self.consumed + 1)


class Constraints:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self.vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._grammars = Grammars(tokenizer, vocab_size, eos_ids)
        self._parses: dict[int, _Parse] = {}
        """By slot."""
        self._numbers = itertools.count()
        self.words = cdiv(vocab_size, MASK_BITS)
        self.mask_of = functools.lru_cache(_CACHED)(self._mask_of)
        self.bad_words = functools.lru_cache(_CACHED)(self._bad_words)

    def _mask_of(self, ids: Iterable[int]) -> np.ndarray:
        bits = np.zeros(self.words * MASK_BITS, dtype=bool)
        bits[list(ids)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def _bad_words(self, words: tuple[str, ...]) -> array:
        """As `SlotState.bad_words` has them."""
        spellings = bad_word_ids(self._tokenizer, self.vocab_size, words)
        return array("i", [token for ids in spellings for token in (-1,) * (BAD_WORD_TOKENS - len(ids)) + ids])

    def start_parses(self, seqs: list[RunningSequence]) -> int:
        """Give a matcher to each that has none. Returns how wide a row must be for `fill_masks`."""
        for seq in seqs:
            if (parse := self._parses.get(seq.slot)) is None or parse.seq is not seq:
                self._start_parse(seq)
        return cdiv(self._grammars.width, MASK_BITS) if self._parses else self.words

    def fill_masks(self, seqs: list[RunningSequence], drafts: np.ndarray, out: np.ndarray) -> None:
        """Write to `out[n]` the masks of the sequences' tokens after `n` drafts.

        A sequence whose grammar fails gets a `failure` and empty masks. So is a mask empty after a draft that the
        grammar forbids or fails on.
        """
        parses = [(row, self._parses[seq.slot]) for row, seq in enumerate(seqs) if not seq.failure]
        parses.sort(key=lambda pair: pair[1].number)  # a thread takes a stretch of them
        self._consume([parse for _, parse in parses])
        self._fill(parses, out[0])
        for _, parse in parses:
            parse.seq.failure = parse.failure
        for earlier, masks, tokens in zip(out, out[1:], drafts.T, strict=False):
            is_allowed = (tokens >= 0) & (
                earlier[np.arange(len(seqs)), tokens // MASK_BITS] >> tokens % MASK_BITS & 1 > 0
            )
            parses = [(row, parse.after(int(tokens[row]))) for row, parse in parses if is_allowed[row]]
            self._fill(parses, masks)

    def _fill(self, parses: list[tuple[int, _Parse]], out: np.ndarray) -> None:
        """Each has a row of `out`. The other rows are emptied."""
        if len(parses) < len(out):
            out[:] = 0
        if parses:
            matchers = [(parse.matcher, row) for row, parse in parses]
            import_llguidance().numpy.fill_next_token_bitmask_par(self._executor, matchers, out)
            word, bit = divmod(self._grammars.end, MASK_BITS)
            complete = (out[:, word] >> bit & 1).tolist()
            out.view(np.uint32)[:, word] &= ~np.uint32(1 << bit)
            for row, parse in parses:
                if complete[row] or parse.allowed is not None or parse.consumed < parse.min_length:
                    self._apply_settings(parse, out[row, : self.words], complete[row])

    @functools.cached_property
    def _executor(self) -> "LLExecutor":
        return import_llguidance().LLExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))

    def _start_parse(self, seq: RunningSequence) -> None:
        request = seq.sequence.request
        params, start = request.params, len(request.prompt)
        assert params.structured_outputs
        try:
            matcher = self._grammars.matcher(params.structured_outputs)
        except InvalidRequestError as error:  # the caller has compiled it, but this node may lack llguidance
            seq.failure = RolloutError(f"in the worker, {error}")  # no fault of the grammar, so no dead end
            return
        allowed = self.mask_of(params.allowed_token_ids) if params.allowed_token_ids else None
        stops = self.mask_of(seq.sequence.stop_ids)
        self._parses[seq.slot] = _Parse(
            seq, matcher, start, allowed, stops, start + params.min_tokens, next(self._numbers)
        )

    def _consume(self, parses: list[_Parse]) -> None:
        """Show each matcher the tokens that are new to it: one, unless its sequence has just been given a slot."""
        single = []
        for parse in parses:
            tokens = parse.seq.sequence.tokens
            if len(tokens) == parse.consumed + 1 and tokens[-1] not in self._eos_ids:
                single.append((parse.matcher, tokens[-1]))
            elif new := tokens[parse.consumed :].tolist():
                rest = new[parse.matcher.try_consume_tokens(new) :]
                if rest and not (parse.matcher.is_accepting() and self._eos_ids.issuperset(rest)):
                    parse.matcher.consume_tokens(rest)  # leaves it with the error
            parse.consumed = len(tokens)
        if single:
            self._executor.consume_token_par(single)

    def _apply_settings(self, parse: _Parse, mask: np.ndarray, complete: bool) -> None:
        """A stop id may follow a complete text. `min_tokens` holds it back only while the grammar can go on."""
        if complete and parse.matcher.is_error():  # a matcher that has failed allows only the end
            generated = parse.consumed - len(parse.seq.sequence.request.prompt)
            cause = error_of(parse.matcher)
            parse.failure = DeadEndError(f"structured_outputs failed after {generated} tokens: {cause}")
            mask[:] = 0
            return
        stops, allowed = parse.stops, parse.allowed
        if allowed is not None:
            mask &= allowed
            stops = stops & allowed
        if parse.consumed < parse.min_length and (without := mask & ~stops).any():
            mask[:] = without
        elif complete and parse.seq.sequence.stop_ids:
            mask |= stops
        elif complete and not mask.any():  # nothing ends the sample, so EOS fills it up to max_tokens
            mask |= self.mask_of(self._eos_ids) if allowed is None else self.mask_of(self._eos_ids) & allowed
