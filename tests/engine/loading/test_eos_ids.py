"""Which ids end a sample."""

import json

import pytest
from tokenizers import Tokenizer, models
from transformers import AutoConfig, LlamaConfig, PreTrainedTokenizerFast

from rollout import ConfigError, Engine, SamplingParams

SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = SIZES | {"model_type": "llama", "max_position_embeddings": 32}
TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 32, "layer_types": ["full_attention"]}


def eos(value):
    return {"eos_token_id": value}


def write(folder, config, generation=None):
    (folder / "config.json").write_text(json.dumps(config))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))


def stopping_ids(folder, **options):
    with Engine(folder, device="cpu", loader="dummy", max_model_len=8, **options) as engine:
        outputs = engine.generate([[1]] * 16, [SamplingParams(max_tokens=2, logit_bias={i: 99}) for i in range(16)])
    return {i for i, output in enumerate(outputs) if output.outputs[0].finish_reason == "stop"}


@pytest.mark.parametrize(
    ("stored", "generation", "given", "expected"),
    [
        ({}, None, None, set()),
        ({}, eos(7), None, {7}),
        (eos(2), eos([7, 8]), None, {7, 8}),
        (eos([2, 5]), None, None, {2, 5}),
        (eos(5), {"top_k": 1}, None, {5}),
        (eos(5), eos(None), None, {5}),
        (eos(5), eos([]), None, {5}),
        (eos(5), eos(0), None, {0}),
        ({}, None, {"rms_norm_eps": 0.1}, set()),
        (eos(5), eos(7), {"rms_norm_eps": 0.1}, {7}),
        (eos(5), eos(7), eos(2), {2, 7}),
        (eos(5), eos(7), eos(5), {5, 7}),
        (eos(5), None, eos([3, 4]), {3, 4}),
        (eos(5), None, eos(None), set()),
        (eos(5), eos(7), LLAMA, {7}),
        (eos(5), None, LLAMA, {5}),
        (eos(5), eos(7), LLAMA | eos(2), {2, 7}),
        ({}, None, LlamaConfig(**SIZES), set()),
        (eos(2), None, LlamaConfig(**SIZES), {2}),
        (eos(2), eos(7), LlamaConfig(**SIZES), {7}),
        (eos(5), eos(7), LlamaConfig(**SIZES, eos_token_id=3), {3, 7}),
    ],
)
def test_the_files_and_the_option_decide(tmp_path, stored, generation, given, expected):
    write(tmp_path, LLAMA | stored, generation)
    assert stopping_ids(tmp_path, config=given) == expected


@pytest.mark.parametrize(("stated", "expected"), [({}, {7}), (eos(2), {2, 7})])
def test_a_config_that_is_given_by_its_place_counts(tmp_path, stated, expected):
    write(tmp_path, LLAMA | eos(5), eos(7))
    (other := tmp_path / "other").mkdir()
    write(other, LLAMA | stated)
    assert stopping_ids(tmp_path, config=other) == stopping_ids(tmp_path, config=other / "config.json") == expected
    assert stopping_ids(tmp_path, config=AutoConfig.from_pretrained(other)) == expected
    assert stopping_ids(tmp_path, config=AutoConfig.from_pretrained(tmp_path, eos_token_id=2)) == {2, 7}


def test_a_tokenizer_s_eos_counts_wherever_it_comes_from(tmp_path):
    words = Tokenizer(models.WordLevel({str(i): i for i in range(16)}, unk_token="0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="9")
    write(tmp_path, LLAMA)
    assert stopping_ids(tmp_path, tokenizer=tokenizer) == {9}
    tokenizer.save_pretrained(tmp_path)
    write(tmp_path, LLAMA | eos(5))
    assert stopping_ids(tmp_path) == {5, 9}


def test_a_nested_text_config_follows_the_same_rules(tmp_path):
    nested = {"model_type": "qwen3_5", "text_config": TEXT | eos(5)}
    write(tmp_path, nested, eos(7))
    assert stopping_ids(tmp_path) == {7}
    for given in ({"text_config": TEXT | eos(5)}, AutoConfig.for_model(**nested)):
        assert stopping_ids(tmp_path, config=given) == {5, 7}


def test_an_adapter_borrows_its_base_s_files(tmp_path):
    write(tmp_path, LLAMA | eos(5), eos(7))
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_model.safetensors").touch()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path)}))
    assert stopping_ids(adapter) == {7}
    (tmp_path / "generation_config.json").unlink()
    assert stopping_ids(adapter) == {5}


@pytest.mark.parametrize("value", ["2", ["2"], 2.0, True, [[2]], [2, None], {"id": 2}])
def test_an_id_that_is_no_integer_is_named_with_its_place(tmp_path, value):
    for config, generation, given, place in (
        (LLAMA | eos(value), eos(7), None, "config.json of"),
        ({"model_type": "qwen3_5", "text_config": TEXT | eos(value)}, {}, None, "config.json of"),
        (LLAMA, eos(value), None, "generation_config.json of"),
        (LLAMA, {}, eos(value), "the config option"),
    ):
        write(tmp_path, config, generation)
        with pytest.raises(ConfigError, match=f"eos_token_id in {place}.* must be an integer .* plain number"):
            stopping_ids(tmp_path, config=given)
