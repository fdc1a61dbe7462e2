"""A completion's text is what it adds to the prompt's, with every kind of tokenizer."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from rollout import Engine
from rollout.engine.core.stop_checker import StopChecker
from rollout.engine.detokenizer import DeltaText, Detokenizer, TextStream

from ..models import SMOL, VOCAB, fixed

WORDS = ["▁The", "▁sky", "▁is", "▁blue", "▁today", "▁Observation:", "▁", "a", "b"]
LETTERS = "ab 好🙂\n"


def sentencepiece():
    """As Llama 2's: a leading space is dropped, and what has no token falls back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


KINDS = {"sentencepiece": sentencepiece, "bytes": lambda: AutoTokenizer.from_pretrained(SMOL)}


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    return KINDS[request.param]()


def split(tokenizer, prompt, completion):
    """The ids of both, if the text has a boundary between two tokens there."""
    first, both = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, prompt + completion))
    return (first, both[len(first) :]) if both[: len(first)] == first else None


def streamed(detokenizer, prompt, completion):
    stream = TextStream(detokenizer, prompt)
    return "".join(map(stream.step, completion)) + stream.preview()


@settings(deadline=None, derandomize=True, max_examples=300)
@given(*[st.text(LETTERS + "\ufffd", min_size=1, max_size=30)] * 2)
def test_the_text_is_what_was_added_to_the_prompt(tokenizer, prompt, completion):
    if ids := split(tokenizer, prompt, completion):
        assert Detokenizer(tokenizer).text(*ids) == streamed(Detokenizer(tokenizer), *ids) == completion


@settings(deadline=None, derandomize=True, max_examples=200)
@given(st.text(LETTERS, min_size=1, max_size=20), st.data())
def test_a_cut_character_spoils_nothing_before_it_and_belongs_to_the_sample_that_completes_it(tokenizer, text, data):
    ids, detokenizer = tokenizer.encode("a" + text, add_special_tokens=False), Detokenizer(tokenizer)
    cut = data.draw(st.integers(1, len(ids)))
    start = tokenizer.decode(ids[:1]) + detokenizer.text(ids[:1], ids[1:cut])
    assert start.rstrip("\ufffd") + detokenizer.text(ids[:cut], ids[cut:]) == "a" + text


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.text(LETTERS + "\ufffd", min_size=1), st.text(LETTERS, min_size=1), st.text(LETTERS, min_size=1, max_size=3))
def test_a_stop_string_is_found_at_the_token_that_completes_it(tokenizer, prompt, completion, stop):
    if ids := split(tokenizer, prompt, completion):
        detokenizer, (first, new) = Detokenizer(tokenizer), ids
        expected = [stop in detokenizer.text(first, new[: at + 1]) for at in range(len(new))]
        checker = StopChecker(TextStream(detokenizer, first), [stop])
        found = itertools.accumulate((checker.step(token) == stop for token in new), max)
        assert list(found) == expected and any(expected) == (stop in completion)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.data())
def test_deltas_add_up_to_the_text_of_any_tokens_however_they_are_split(tokenizer, data):
    detokenizer, eos = Detokenizer(tokenizer), tokenizer.eos_token_id
    tokens = st.sampled_from([*tokenizer.encode(LETTERS + " blue\ufffd", add_special_tokens=False), eos, 99_999])
    prompt, parts = data.draw(st.lists(tokens, min_size=1)), data.draw(st.lists(st.lists(tokens), min_size=1))
    text = DeltaText(TextStream(detokenizer, prompt), {eos}, data.draw(st.lists(st.text(LETTERS, min_size=1))))
    deltas, ids = [text.add(part, at == len(parts)) for at, part in enumerate(parts, 1)], [*itertools.chain(*parts)]
    assert "".join(deltas) == detokenizer.text(prompt, ids[:-1] if ids[-1:] == [eos] else ids)


def test_text_is_held_back_only_while_it_may_become_a_stop_string():
    tokenizer = sentencepiece()
    text = DeltaText(TextStream(Detokenizer(tokenizer), tokenizer.encode("The")), (), ["aab", "y is"])
    ids = tokenizer.convert_tokens_to_ids(["▁sky", "▁blue", "a", "a", "a", "b"])
    deltas = [text.add([token], at == len(ids)) for at, token in enumerate(ids, 1)]
    assert deltas == [" sk", "y blue", "", "", "a", "aab"]


def test_a_long_run_of_broken_bytes_is_kept_whole_and_decoded_a_few_at_a_time(tokenizer):
    prompt, (*_, broken) = split(tokenizer, "a", "🙂")
    word = tokenizer.encode("b", add_special_tokens=False)
    stream, text = TextStream(Detokenizer(tokenizer), prompt), ""
    for token in [broken] * 1000 + word:
        text += stream.step(token)
        assert len(stream._withheld) <= 64
    assert text == tokenizer.decode(prompt + [broken] * 1000 + word)[1:]


def test_a_bad_byte_does_not_change_the_text_before_it():
    tokenizer = sentencepiece()
    ids = tokenizer.convert_tokens_to_ids(["<0x0A>", "<0xFF>", "▁blue", "▁sky"])
    assert Detokenizer(tokenizer).text(ids[2:], ids) == "\n\ufffd blue sky"
    assert Detokenizer(tokenizer).text(ids[:1], ids[1:]) == "\ufffd blue sky"


def test_the_prompt_s_last_bytes_and_the_sample_s_first_do_not_garble_each_other():
    tokenizer = sentencepiece()
    cut, newline, blue = tokenizer.convert_tokens_to_ids(["<0xF0>", "<0x0A>", "▁blue"])
    assert Detokenizer(tokenizer).text(tokenizer.encode("a\ufffd"), [cut]) == "\ufffd"
    assert Detokenizer(tokenizer).text([blue, cut], [newline, blue]) == "\n blue"


def test_tokens_without_text_are_no_context():
    tokenizer = sentencepiece()
    sky, blue = tokenizer.convert_tokens_to_ids(["▁sky", "▁blue"])
    assert Detokenizer(tokenizer).text([sky, *[999] * 40], [999, blue]) == " blue"
    assert Detokenizer(tokenizer, skip_special_tokens=True).text([sky, *[2] * 40], [1, blue, 2]) == " blue"


def test_a_tokenizer_that_is_written_in_python_works_too():
    class Stripping(ByT5Tokenizer):  # as transformers' SentencePiece backend is
        def convert_tokens_to_string(self, tokens):
            return super().convert_tokens_to_string(tokens).strip()

    tokenizer = Stripping()
    prompt, completion = split(tokenizer, "The sky\n", " 好 is\n")
    assert Detokenizer(tokenizer).text(prompt, [9999, *completion]) == " 好 is\n"
    assert streamed(Detokenizer(tokenizer), prompt, [9999, *completion]) == " 好 is\n"


def test_the_engine_keeps_a_first_space_and_finds_a_stop_string_there(folder):
    tokenizer = sentencepiece()
    assert len(tokenizer) <= VOCAB

    def forcing(engine, prompt, piece, tokens=2, **settings):
        bias = {tokenizer.convert_tokens_to_ids(piece): 99}
        (sample,) = engine.generate(prompt, fixed(tokens, logit_bias=bias, **settings))[0].outputs
        return sample.text, sample.stop_reason

    with Engine(folder, device="cpu", tokenizer=tokenizer) as engine:
        assert forcing(engine, "The sky is", "▁blue") == (" blue blue", None)
        assert forcing(engine, "The sky", "▁Observation:", stop=" Observation:") == (" Observation:", " Observation:")
        assert forcing(engine, "The sky\ufffd", "▁blue", stop=["sky", "\ufffd", "y\ufffd b"]) == (" blue blue", None)
