"""From a sample's tokens to its text, which is decoded in the context of the prompt."""

import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_TOKENS = 4
"""The most that one character can be spread over."""
_CONTEXT_TOKENS = 4 * _CHARACTER_TOKENS
_MOST_WITHHELD = 64
"""`DecodeStream` decodes all that it withholds again at every step, so a run of broken characters is cut off here."""


class Detokenizer:
    """Ids that the tokenizer lacks decode to nothing."""

    def __init__(self, tokenizer: Any, skip_special_tokens: bool = False, keep: Collection[int] = ()) -> None:
        """The special tokens in `keep` are never skipped."""
        self.backend: Tokenizer = getattr(tokenizer, "backend_tokenizer", None) or _as_backend(tokenizer)
        added = tokenizer.added_tokens_decoder.items() if skip_special_tokens else ()
        self._skipped = frozenset(token for token, entry in added if entry.special and token not in keep)

    def has_text(self, token: int) -> bool:
        return token not in self._skipped and self.backend.id_to_token(token) is not None

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def text(self, prompt: Sequence[int], completion: Sequence[int]) -> str:
        """What the completion adds to the prompt's text."""
        shown = [token for token in completion if token not in self._skipped]
        # Without a broken character, one call gives what a call per token would.
        if REPLACEMENT not in (text := TextStream(self, prompt).preview(shown)):
            return text
        stream = TextStream(self, prompt)
        return "".join(map(stream.step, shown)) + stream.preview()


class TextStream:
    """The text of one sample, token by token.

    `DecodeStream` withholds text for as long as it ends in U+FFFD, which may be a character's first bytes. It would
    also withhold such an end of the prompt, and then give the whole prompt as new text. So it is primed only up to the
    last whole character, and the rest of the prompt is taken off what it gives next.
    """

    _stream: decoders.DecodeStream
    _context: list[int]
    """The last tokens whose text is settled."""
    _withheld: list[int]
    _known: str
    """The start of the withheld text that is the prompt's, or has been given already."""

    def __init__(self, detokenizer: Detokenizer, prompt: Sequence[int]) -> None:
        self._detokenizer = detokenizer
        self._prime(prompt)
        self._from_prompt = len(self._withheld)

    def step(self, token: int) -> str:
        """The text that this token settles."""
        if not self._detokenizer.has_text(token):
            return ""
        self._withheld.append(token)
        try:
            text = self._stream.step(self._detokenizer.backend, token)
        except Exception:  # tokenizers has no class for it: a bad byte has changed the text of the bytes before it
            return self._start_over()
        if text is None:
            return self._start_over() if len(self._withheld) >= _MOST_WITHHELD else ""
        text = self._new_part(text, self._withheld)
        self._context, self._withheld, self._known, self._from_prompt = self._withheld, [], "", 0
        return text

    def preview(self, ids: Sequence[int] = ()) -> str:
        """The text that is not settled, if the sample ended after these further tokens."""
        return self._new_part(self._in_context(ids := [*self._withheld, *ids]), ids)

    def _prime(self, ids: Sequence[int]) -> None:
        decode = self._detokenizer.decode
        last = [*itertools.islice(filter(self._detokenizer.has_text, reversed(ids)), _CONTEXT_TOKENS)][::-1]
        # With byte fallback, one cut character at either end garbles all the bytes between.
        edges = range(min(_CHARACTER_TOKENS, len(last)))
        spans = [(start, len(last) - cut) for cut in edges for start in edges if start < len(last) - cut]
        if whole := next((span for span in spans if not decode(last[slice(*span)]).endswith(REPLACEMENT)), None):
            start, stop = whole
        else:
            start = stop = min(spans, key=lambda span: decode(last[slice(*span)]).count(REPLACEMENT), default=[0])[0]
        self._context, self._withheld = last[start:stop], last[stop:]
        self._stream = decoders.DecodeStream(self._context, skip_special_tokens=False)
        if self._withheld:
            self._stream.step(self._detokenizer.backend, self._withheld)
        self._known = self._in_context(self._withheld)

    def _start_over(self) -> str:
        """Give the withheld text, but for a last character that may yet be completed."""
        text = self.preview()
        self._prime(self._context + self._withheld)
        self._from_prompt = 0
        if not (text.endswith(REPLACEMENT) and self._known.endswith(REPLACEMENT)):
            return text
        self._known = self._known[:-1]
        return text[:-1]

    def _in_context(self, ids: list[int]) -> str:
        if not ids:
            return ""
        decode = self._detokenizer.decode
        before, after = decode(self._context), decode(self._context + ids)
        return after.removeprefix(before) if after.startswith(before) else decode(ids)

    def _new_part(self, text: str, ids: list[int]) -> str:
        """Of the text of `ids`, which start with the withheld ones."""
        if not self._known:
            return text
        text = text[sum(itertools.takewhile(bool, map(operator.eq, self._known, text))) :]
        if self._from_prompt and text.startswith(REPLACEMENT):  # with byte fallback, each side garbles the other
            return self._detokenizer.decode(ids[self._from_prompt :])
        return text


class DeltaText:
    """The text of a streamed sample, in parts that add up to the text of its `Completion`.

    Besides a cut character, it holds back an EOS token, which has text only if another token follows, and text that
    may be the start of a stop string. So the stop string that ends a sample lies wholly in the last part.
    """

    def __init__(self, stream: TextStream, eos_ids: Collection[int], stops: Sequence[str]) -> None:
        self._stream, self._eos_ids, self._stops = stream, eos_ids, stops
        self._longest = max(map(len, stops), default=0)
        self._held_eos: list[int] = []
        self._held_text = ""

    def add(self, tokens: Iterable[int], last: bool) -> str:
        ids = [*self._held_eos, *tokens]
        self._held_eos = [ids.pop()] if ids and ids[-1] in self._eos_ids else []
        text = self._held_text + "".join(map(self._stream.step, ids))
        if last:
            return text + self._stream.preview()
        starts = range(max(len(text) - self._longest, 0), len(text))
        cut = next((at for at in starts if self._may_become_a_stop(text[at:])), len(text))
        self._held_text = text[cut:]
        return text[:cut]

    def _may_become_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


class SampleText:
    """The text of one sample, part by part, as vLLM gives it: it ends at the string or token that stopped it."""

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

    def add(self, tokens: Sequence[int], stop: int | str | None, last: bool) -> str:
        if self._detokenizer is None:
            return ""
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


def _as_backend(tokenizer: Any) -> Tokenizer:
    """A tokenizer that is written in Python, in the form that `DecodeStream` takes. A token's name is its id."""

    # Some strip the white space around a text, so it is decoded between two letters.
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    letter = tokenizer.encode("a", add_special_tokens=False)[-1:]
    first, last = decode(letter), decode(letter * 2).removeprefix(decode(letter))

    class Decoder:
        def decode_chain(self, names: list[str]) -> list[str]:
            text = decode([*letter, *map(int, names), *letter]).removeprefix(first)
            return [text.removesuffix(last if text.endswith(last) else last.strip())]

    backend = Tokenizer(models.WordLevel({str(token): token for token in tokenizer.get_vocab().values()}))
    backend.decoder = decoders.Decoder.custom(Decoder())
    return backend
