import collections
import itertools
import json
import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from rollout import (
    ConfigError,
    Engine,
    InvalidRequestError,
    NotReadyError,
    PlacementError,
    RolloutError,
    SamplingParams,
)

from ...models import VOCAB, assert_matches_oracle, cache_bytes, fixed, random_prompts, tiny_model, tokens_of

BAD_PROMPTS = [
    ([], "empty"),
    ("", "empty"),
    ([1, VOCAB], f"0 to {VOCAB - 1}, but position 1 holds {VOCAB}"),
    ([-1], "position 0 holds -1"),
    ([2**40], "position 0"),
    ([1, 2.5], "position 1 holds 2.5"),
    (np.ones(3), "position 0 holds 1.0"),
    (torch.ones(3, dtype=torch.bool), "position 0 holds True"),
    ([[1, 2]], r"position 0 holds \[1, 2\]"),
    ([1] * 1024, "1024 tokens .* max_model_len=1024"),
    (range(10**12), "1000000000000 tokens, and the limit is 1024"),
    (itertools.repeat(5), "1025 tokens or more"),
    ({5, 6}, "not a set"),
    (None, "not a NoneType"),
    (b"ab", "not a bytes"),
    ({"prompt_token_ids": [1]}, "not a dict"),
    ("text", "no tokenizer"),
    ([{"role": "user", "content": "hi"}], "no tokenizer"),
]
BAD_PARAMS = [
    ({"temperature": math.nan}, "temperature .* nan"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": 1e-30}, "temperature"),
    ({"top_p": 0}, "top_p .* above 0"),
    ({"top_k": -2}, "top_k"),
    ({"min_p": "0.1"}, "min_p"),
    ({"n": 0}, "n must"),
    ({"n": 10**9}, "n must .* 16384"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 2.5}, "max_tokens"),
    ({"max_tokens": 3, "min_tokens": 4}, "min_tokens .* to 3"),
    ({"presence_penalty": math.inf}, "presence_penalty"),
    ({"logit_bias": {1: math.nan}}, r"logit_bias\[1\]"),
    ({"logit_bias": {VOCAB: 1}}, f"logit_bias holds {VOCAB}"),
    ({"stop_token_ids": [VOCAB]}, f"stop_token_ids holds {VOCAB}"),
    ({"stop_token_ids": 5}, "stop_token_ids must be a list"),
    ({"stop": "\ud83d"}, "not valid Unicode"),
    ({"stop": [""]}, "stop must hold strings"),
    ({"stop": ["a"] * 257}, "limit is 256"),
    ({"stop": "a"}, "need a tokenizer"),
    ({"top_logprobs": VOCAB + 1}, "top_logprobs"),
    ({"return_kept_ids": True}, "needs top_k"),
    ({"ignore_eos": "no"}, "ignore_eos"),
    ({"temprature": 1}, "'temprature'; did you mean 'temperature'"),
    ({"allowed_token_ids": []}, "allowed_token_ids is empty"),
    ({"allowed_token_ids": [5, -1]}, "an entry of allowed_token_ids"),
    ({"allowed_token_ids": [VOCAB]}, f"allowed_token_ids holds {VOCAB}"),
    ({"bad_words": [""]}, "bad_words must hold strings"),
    ({"bad_words": ["a"] * 257}, "limit is 256"),
    ({"bad_words": ["a"]}, "bad_words needs a tokenizer"),
    ({"structured_outputs": {"regex": "a"}}, "structured_outputs needs a tokenizer"),
    ({"guided_json": {}}, "'guided_json'; structured_outputs takes"),
    ({"prompt_logprobs": 0}, r"'prompt_logprobs'; score\(sequences\)"),
    ({"logprobs": 5}, "'logprobs'; a completion always has them"),
    ({"pad_token_id": 0}, "'pad_token_id'; known are n, "),
    (0.7, "not a float"),
]


def test_a_bad_request_is_named_before_anything_runs_and_the_engine_goes_on(model, engine):
    for prompt, message in BAD_PROMPTS:
        with pytest.raises(InvalidRequestError, match=f"prompt 1: .*{message}"):
            engine.generate([[5, 6], prompt])
    for params, message in BAD_PARAMS:
        with pytest.raises(InvalidRequestError, match=f"prompt 1: .*{message}"):
            engine.generate([[5, 6], [7]], [None, params])
    with pytest.raises(InvalidRequestError, match="2 prompts, but 1"):
        engine.generate([[5], [6]], [None])
    with pytest.raises(InvalidRequestError, match="limit is 1048576"):
        engine.generate([[5]] * 65, {"n": 16_384})
    assert engine.stats()["prefill_tokens"] == 0
    assert_matches_oracle(model, engine.generate([[5, 6]], fixed(4)))


def test_sampling_params_refuse_an_unknown_field():
    with pytest.raises(InvalidRequestError, match="'max_new_tokens'; did you mean 'max_tokens'"):
        SamplingParams(max_new_tokens=5)


def test_ids_may_come_in_any_container(engine):
    ids = [[5, 6, 7], [8, 9, 10]]
    expected = tokens_of(engine.generate(ids, fixed(4)))
    forms = [
        np.array(ids),
        torch.tensor(ids),
        tuple(map(tuple, ids)),
        map(np.array, ids),
        map(iter, ids),
        tqdm((x for x in ids), disable=True),
        torch.utils.data.Subset(ids, [0, 1]),
        [collections.deque(x) for x in ids],
        [list(torch.tensor(x)) for x in ids],
    ]
    for prompts in forms:
        assert tokens_of(engine.generate(prompts, fixed(np.int64(4), temperature=torch.tensor(1.0)))) == expected
    for single in (ids[0], np.array(ids[0]), torch.tensor(ids[0]), iter(ids[0]), iter(DataLoader(ids[0], None))):
        assert tokens_of(engine.generate(single, fixed(4))) == expected[:1]
    assert engine.generate([]) == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "cuda:99"}, PlacementError, "cuda:99.* does not exist"),
        ({"device": "gpu"}, PlacementError, "'gpu'"),
        ({"dtype": "int8"}, ConfigError, "dtype 'int8'"),
        ({"dtype": "fp8"}, ConfigError, "dtype 'fp8'; use quantization='fp8'"),
        ({"max_model_length": 5}, ConfigError, "did you mean 'max_model_len'"),
        ({"kv_cache_dtype": "int8"}, ConfigError, "unknown kv_cache_dtype 'int8'; known are auto, fp8"),
        ({"quantization": "awq"}, ConfigError, "unknown quantization 'awq'; known are fp8"),
        ({"max_model_len": 2048}, ConfigError, "context of 1024 tokens.* max_position_embeddings"),
        ({"max_model_len": 512, "kv_cache_bytes": 20_000}, ConfigError, "holds 16 tokens.* 512"),
        ({"max_num_seqs": 0}, ConfigError, "max_num_seqs"),
        ({"gpu_memory_utilization": 90}, ConfigError, "gpu_memory_utilization"),
        ({"loader": "magic"}, ConfigError, "unknown loader 'magic'"),
        ({"tokenizer": "/absent"}, ConfigError, "/absent"),
        ({"config": {"model_type": "bert"}}, ConfigError, "'bert' is not supported: .*bidirectional"),
        ({"config": {"hidden_act": "gelu"}}, ConfigError, "hidden_act='gelu'"),
        ({"config": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}}, ConfigError, "rope_type='dynamic'"),
        ({"config": {"quantization_config": {"quant_method": "awq"}}}, ConfigError, "quantization_config"),
        ({"loader": "empty", "loader_options": {"path": "x"}}, ConfigError, "'empty' takes no options, but got 'path'"),
        ({"config": {"rope_scaling": {"factor": 4.0}}}, ConfigError, "needs a rope_type"),
        ({"config": {"model_type": "llama", "is_causal": False}}, ConfigError, "is_causal=False"),
        ({"family": "qwen"}, ConfigError, "unknown family 'qwen'"),
        ({"family": 3}, ConfigError, "family must be a name or a callable"),
        ({"family": "absent.module:family"}, ConfigError, "cannot import family 'absent.module:family'"),
        ({"family": "mixtral"}, ConfigError, "'mixtral' cannot describe this 'qwen2' model: .*num_local_experts"),
        ({"family": lambda config: {}}, ConfigError, "gave a dict, not a Family"),
    ],
)
def test_a_bad_option_is_named(folder, options, error, message):
    with pytest.raises(error, match=message):
        Engine(folder, **options)


def test_a_bad_model_folder_is_named(tmp_path):
    with pytest.raises(ConfigError, match="absent.* is not a folder"):
        Engine(tmp_path / "absent")
    with pytest.raises(ConfigError, match="no config.json"):
        Engine(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ConfigError, match="config.json is not valid JSON"):
        Engine(tmp_path)


def test_a_config_saved_by_a_windows_editor_is_read(folder, tmp_path):
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
    with Engine(tmp_path, loader="dummy", device="cpu") as engine:
        assert engine.max_model_len == 1024


def test_a_small_cache_says_so_and_cuts_no_request_short(model, folder, caplog):
    with Engine(folder, device="cpu", kv_cache_bytes=cache_bytes(model.config, 64)) as engine:
        assert engine.max_model_len == 64
        assert "lowers max_model_len from the model's 1024 tokens to 64" in caplog.text
        for name, tokens in (("max_tokens", 55), ("max_tokens", 10**6), ("min_tokens", 55)):
            with pytest.raises(InvalidRequestError, match=f"10 tokens and {name}={tokens} do not fit .* KV cache"):
                engine.generate(random_prompts(10), {name: tokens})
        outputs = engine.generate(random_prompts(10, 63), [fixed(54), fixed(None)])
        assert [len(tokens) for (tokens,) in tokens_of(outputs)] == [54, 1]
        outputs[0].params, outputs[0].outputs[0].finish_reason = fixed(400), "abort"
        with pytest.raises(InvalidRequestError, match="KV cache"):
            engine.resume(outputs[0])


@pytest.mark.parametrize("options", [{"max_model_len": 64}, {"config": {"max_position_embeddings": 64}}])
def test_the_user_s_or_the_model_s_own_context_clips_max_tokens(model, folder, caplog, options):
    with Engine(folder, device="cpu", kv_cache_bytes=cache_bytes(model.config, 64), **options) as engine:
        outputs = engine.generate(random_prompts(10, 63), fixed(10**6, n=2))
    assert [len(tokens) for group in tokens_of(outputs) for tokens in group] == [54, 54, 1, 1]
    assert {completion.finish_reason for output in outputs for completion in output.outputs} == {"length"}
    assert "KV cache" not in caplog.text


def test_nan_logits_fail_that_request_alone(checkpoint, device, several_steps):
    model, folder = checkpoint("llama")
    with Engine(folder, device=device, max_num_seqs=4, kv_cache_bytes=1 << 17) as engine:
        engine._parts[0].weights.stored["embedding"][7] = math.nan  # no loader or update would let this through
        if device == "cuda":
            torch.cuda.synchronize()
        params = fixed(20, logit_bias={7: -math.inf})
        bad, good = engine.submit([5, 7, *range(10, 40)], params), engine.submit([5, 6], params)
        with pytest.raises(RolloutError, match="^the model gave NaN or infinite logits at position 31$"):
            bad.result()
        with pytest.raises(RolloutError, match="sequence 0: .*NaN or infinite logits"):
            engine.score([[5, 7, 9]])
        # These get the pages that the failed request left full of NaN.
        assert_matches_oracle(model, [good.result(), *engine.generate([[8], [9]], params)])


@pytest.mark.parametrize("triton", [False, True])
def test_nan_does_not_reach_the_tokens_before_it_or_their_cached_pages(checkpoint, request, triton):
    model, folder = checkpoint("llama")
    device = request.getfixturevalue("triton_device").type if triton else "cpu"
    clean = list(range(10, 44))
    with Engine(folder, device=device, max_num_seqs=4, kv_cache_bytes=1 << 18) as engine:
        engine._parts[0].weights.stored["embedding"][7] = math.nan
        if device == "cuda":
            torch.cuda.synchronize()
        params = fixed(2, logit_bias={7: -math.inf})
        with pytest.raises(RolloutError, match="NaN"):
            engine.generate([[*clean, 7, 8]], params)
        assert_matches_oracle(model, engine.generate([clean], params))
        assert engine.stats()["cached_tokens"] == 32


def test_too_many_samples_are_refused_at_once(engine):
    with pytest.raises(InvalidRequestError, match="1064960 samples, and the limit is 1048576"):
        engine.generate([[5]] * 65, fixed(1, n=16_384))
    for call in (engine.generate, engine.score):  # none of these prompts is looked at
        with pytest.raises(InvalidRequestError, match="2000000 samples, and the limit is 1048576"):
            call([None] * 2_000_000)
        with pytest.raises(InvalidRequestError, match="the limit is 1048576"):
            call(itertools.repeat(None))
    with pytest.raises(InvalidRequestError, match="1200000 samples"):
        engine.generate([None] * 600_000, {"n": 2})
    assert engine.stats()["waiting_sequences"] == 0


def test_results_that_would_be_too_large_are_refused_at_once(engine):
    for params in ({"top_logprobs": 300}, {"top_k": 300, "return_kept_ids": True, "ignore_eos": True}):
        with pytest.raises(InvalidRequestError, match="top_logprobs and kept_ids of this call .* 4 GiB"):
            engine.generate([[5], [6]], {"n": 4096, "max_tokens": 1000} | params)
    assert engine.stats()["generated_tokens"] == 0


def test_results_that_turn_out_too_large_fail_alone(model, engine, monkeypatch):
    monkeypatch.setattr("rollout.engine.limits.MAX_CANDIDATE_BYTES", 100_000)
    wide = {"top_p": 0.999, "temperature": 100.0, "return_kept_ids": True}  # about 2,500 bytes a token
    large, small = engine.submit([5], fixed(900, n=2, **wide)), engine.submit([6], fixed(5, **wide))
    with pytest.raises(InvalidRequestError, match="of which this is the largest"):
        large.result()
    assert_matches_oracle(model, [small.result()])
    assert engine.stats()["generated_tokens"] < 100
    monkeypatch.setattr("rollout.engine.limits.MAX_CANDIDATE_BYTES", 200_000)
    with pytest.raises(InvalidRequestError, match="kept_ids of this call"):
        engine.generate([[5]] * 200, fixed(1, **wide))


def test_a_closed_engine_refuses_and_fails_what_was_under_way(engine):
    future = engine.submit([5], fixed(1000, n=64))
    engine.close()
    engine.close()
    for call in (future.result, lambda: engine.generate([[5]]), engine.stats):
        with pytest.raises(NotReadyError, match="closed"):
            call()


@pytest.mark.gpu
def test_too_little_gpu_memory_is_refused_with_the_figures(folder):
    with pytest.raises(PlacementError, match="needs .* GiB in all, but cuda:0 has .* free"):
        Engine(folder, kv_cache_bytes=1 << 40)


def test_config_overrides_keep_the_rope_base_and_refuse_typos(model, folder):
    scaling = {"rope_type": "linear", "factor": 1.0}
    with Engine(folder, device="cpu", config={"rope_scaling": scaling}) as engine:
        assert_matches_oracle(model, engine.generate(random_prompts(50), fixed(4)))
    assert scaling == {"rope_type": "linear", "factor": 1.0}
    with Engine(folder, device="cpu", config={"rope_theta": 100.0}) as engine:
        assert_matches_oracle(tiny_model(rope_theta=100.0), engine.generate(random_prompts(50), fixed(4)))
    with pytest.raises(ConfigError, match="did you mean 'max_position_embeddings'"):
        Engine(folder, config={"max_position_embedding": 9})
