"""Text in and text out, with a real tokenizer on a tiny model whose head has more rows than it has tokens."""

import collections

import pytest
from transformers import AutoTokenizer

from rollout import Engine, InvalidRequestError, SamplingParams
from rollout.engine.client.prompts import Encoder

from ...models import SMOL, fixed, tiny_model
from ...streams import assert_add_up

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for message in messages %}[{{ message.role }}] {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo {{ 1 + 1 }} 你好"}]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL, chat_template=TEMPLATE, add_bos_token=True)


@pytest.fixture(scope="module")
def engine(tokenizer, tmp_path_factory):
    from rollout.engine.core.memory_plan import DECODE_STEPS

    folder = tmp_path_factory.mktemp("text")
    tiny_model(vocab_size=2 * len(tokenizer), hidden_size=32).save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(DECODE_STEPS, "cpu", 4)
        engine = Engine(folder, tokenizer=tokenizer, max_num_seqs=8)
    with engine:
        yield engine


def test_a_string_is_encoded_with_one_bos(engine, tokenizer):
    expected = tokenizer.encode("Hello")
    assert expected[0] == tokenizer.bos_token_id
    for prompts in ("Hello", ["Hello"], [tokenizer.bos_token + "Hello"]):
        assert [output.prompt_token_ids for output in engine.generate(prompts, fixed(1))] == [expected]
    with pytest.raises(InvalidRequestError, match="prompt 0: .*Unicode"):
        engine.generate("\ud800")


def test_a_chat_gives_exactly_the_template_s_ids(engine, tokenizer):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    for arguments in ({}, {"tools": tools, "enable_thinking": True}, {"add_generation_prompt": False}):
        expected = tokenizer.apply_chat_template(CHAT, **{"add_generation_prompt": True} | arguments)["input_ids"]
        for prompts in (CHAT, [CHAT]):
            (output,) = engine.generate(prompts, fixed(1), chat_template_kwargs=arguments)
            assert output.prompt_token_ids == expected
        assert engine.submit(CHAT, fixed(1), chat_template_kwargs=arguments).result().prompt_token_ids == expected
    with pytest.raises(InvalidRequestError, match="prompt 1: chat message 0 .*'role'"):
        engine.generate([CHAT, [{"content": "no role"}]])


def test_ids_beyond_the_tokenizer_are_sampled_like_any_other_and_decode_to_nothing(engine, tokenizer):
    added = len(tokenizer)
    (forced,) = engine.generate([*tokenizer.encode("Hello"), added], fixed(3, logit_bias={added: 99}, stop="x"))[
        0
    ].outputs
    assert (forced.token_ids, forced.text) == ([added] * 3, "")
    for sample in engine.generate("Hello", fixed(20, n=4, temperature=5.0))[0].outputs:
        known = [token for token in sample.token_ids if token < added]
        assert 0 < len(known) < 20
        assert sample.text == tokenizer.decode(known)
        assert sample.sampler_logprobs == pytest.approx(sample.logprobs, abs=1e-5)


def test_text_leaves_out_a_final_eos(engine, tokenizer):
    params = SamplingParams(min_tokens=3, logit_bias={tokenizer.eos_token_id: 99})
    (sample,) = engine.generate("Hello", params)[0].outputs
    assert sample.token_ids[3:] == [tokenizer.eos_token_id]
    assert sample.text == tokenizer.decode(sample.token_ids[:3])


def test_a_stop_string_may_span_tokens_and_end_inside_one(engine, tokenizer):
    (free,) = engine.generate("Hello", fixed(30))[0].outputs
    pieces = [tokenizer.decode([token]) for token in free.token_ids]
    for last in [at for at in range(5, 14) if len(pieces[at]) > 2]:
        stop = pieces[last - 2][-1:] + pieces[last - 1] + pieces[last][:2]
        (sample,) = engine.generate("Hello", fixed(30, stop=["never there", stop]))[0].outputs
        assert (sample.finish_reason, sample.stop_reason) == ("stop", stop)
        assert (sample.token_ids, sample.text) == (free.token_ids[: last + 1], "".join(pieces[: last + 1]))
        assert len(sample.logprobs) == len(sample.weight_versions) == last + 1
    assert engine.generate("Hello", fixed(30, stop=stop, min_tokens=20))[0].outputs[0].finish_reason == "length"
    assert engine.generate("Hello", fixed(30, stop="Hello"))[0].outputs[0].token_ids == free.token_ids


def test_a_stream_gives_the_text_of_its_completion_and_a_stop_string_only_at_the_end(engine, tokenizer):
    (free,) = engine.generate("Hello", fixed(30))[0].outputs
    stop = tokenizer.decode(free.token_ids[10:25])
    deltas = list(stream := engine.stream("Hello", fixed(30, stop=stop)))
    assert_add_up(deltas, stream.result())
    assert deltas[-1].text.endswith(stop) and free.text.startswith(stream.result().outputs[0].text)

    some_eos = fixed(12, n=8, logit_bias={tokenizer.eos_token_id: 12})
    deltas = list(stream := engine.stream(CHAT, some_eos, chat_template_kwargs={"enable_thinking": True}))
    assert_add_up(deltas, stream.result())
    assert any(tokenizer.eos_token in delta.text for delta in deltas)
    assert tokenizer.decode(stream.result().prompt_token_ids).endswith("<think>")


def test_a_stop_string_is_found_across_a_resume(engine, tokenizer):
    (output,) = engine.generate("Hello", fixed(4))
    stop = tokenizer.decode(output.outputs[0].token_ids[1:])
    (cut,) = engine.generate("Hello", fixed(2))
    cut.params, cut.outputs[0].finish_reason = fixed(30, stop=stop), "abort"
    (sample,) = engine.resume(cut).result().outputs
    assert (sample.token_ids, sample.stop_reason) == (output.outputs[0].token_ids, stop)


@pytest.mark.parametrize("chat", [False, True], ids=["text", "chat"])
@pytest.mark.parametrize("megabytes", [10, 40])
def test_text_that_cannot_fit_is_refused_without_being_tokenised(engine, monkeypatch, megabytes, chat):
    def counting(tokenizer, text, **options):
        lengths.append(len(text))
        return original(tokenizer, text, **options)

    kind, lengths, text = type(engine.tokenizer), [], "many words " * (megabytes * 10**6 // 11)
    original = kind._encode_plus
    monkeypatch.setattr(kind, "_encode_plus", counting)
    for call in (engine.generate, engine.score):
        with pytest.raises(InvalidRequestError, match=r"0: .* \d{7,} characters.* the limit is 1024"):
            call([[{"role": "user", "content": text}] if chat else text])
    assert sum(lengths) <= 1 << 17


def test_a_long_text_that_fits_is_encoded_whole(engine, tokenizer):
    text = "a" + " " * 300 * 80
    text += "-" * (70_000 - len(text))
    assert Encoder(tokenizer, len(tokenizer), 16_000).encode(text).tolist() == tokenizer.encode(text)
    unused = [{"role": "user", "content": "Hi", "notes": "many words " * 100_000}]
    expected = tokenizer.apply_chat_template(unused, add_generation_prompt=True)["input_ids"]
    assert engine.generate(unused, fixed(1))[0].prompt_token_ids == expected


def test_prompts_come_from_whatever_a_data_set_yields(engine, tokenizer):
    datasets = pytest.importorskip("datasets")
    columns = {"text": ["Hello", "你好"], "ids": [[5, 6, 7], [8, 9]], "chat": [CHAT, CHAT[1:]]}
    data = datasets.Dataset.from_dict(columns)
    for name, prompts in columns.items():
        expected = [output.prompt_token_ids for output in engine.generate(prompts, fixed(1))]
        formatted = [data.with_format(kind)[:][name] for kind in ("numpy", "torch", "pandas", "arrow")]
        for batch in (data[name], *formatted, data.to_iterable_dataset()[name], collections.deque(prompts)):
            assert [output.prompt_token_ids for output in engine.generate(batch, fixed(1))] == expected
            assert engine.submit(next(iter(batch)), fixed(1)).result().prompt_token_ids == expected[0]
    for table in (data, data.to_pandas(), data.data.table):
        with pytest.raises(InvalidRequestError, match="a whole table; pass its column"):
            engine.generate(table)


def test_the_keys_that_arrow_adds_to_messages_change_nothing(engine):
    arrow = pytest.importorskip("pyarrow")
    template = "{% for m in messages %}{{ m.content }}{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}"
    arguments = {"chat_template_kwargs": {"chat_template": template + "{% endfor %}"}}
    chat = [{"role": "user", "content": "Add"}, {"role": "assistant", "content": "", "tool_calls": [{"a": [1, None]}]}]
    expected, column = engine.generate(chat, fixed(1), **arguments), arrow.array([chat])
    assert engine.generate(column, fixed(1), **arguments) == expected
    chat[1]["tool_calls"] = [{"a": [1, 2]}]
    column = arrow.array([chat]).to_pandas()
    assert engine.generate(column, fixed(1), **arguments) == engine.generate(chat, fixed(1), **arguments)
