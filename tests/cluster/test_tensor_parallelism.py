import math
import os
import re

import pytest
import torch

from rollout import ConfigError, Engine, RolloutError, RolloutPool, SamplingParams, WeightSyncError
from rollout.engine.models.family import find_family
from rollout.engine.models.sharding import layout
from rollout.engine.models.spec import ModelSpec

from ..byte_tokenizer import byte_tokenizer
from ..models import (
    assert_matches_oracle,
    assert_routes_match,
    assert_top_k_matches_oracle,
    cache_bytes,
    fixed,
    oracle_logprobs,
    random_prompts,
    tiny_model,
    tokens_of,
)
from ..processes import LOOPBACK, addresses, family
from ..streams import assert_add_up

pytestmark = pytest.mark.any_device
ON_GPU = torch.cuda.is_available()
PROMPTS = random_prompts(40, 7, 300, 33)
# Neither the vocabulary nor the MLP splits evenly. The first has biases and a tied head, and the second head norms.
SIZES = {"vocab_size": 323, "intermediate_size": 168}
MODELS = {2: ("llama_biased", SIZES), 4: ("qwen3", SIZES | {"num_attention_heads": 8, "head_dim": 16})}


def variant(size, seed):
    name, sizes = MODELS[size]
    return tiny_model(name, seed, **sizes)


def start(folder, size, **options):
    """On a GPU the ranks share it, and talk through NCCL."""
    devices = [0 if ON_GPU else "cpu"] * size
    return RolloutPool(folder, devices=devices, tensor_parallel_size=size, share_gpus_for_tests=True, **options)


@pytest.fixture(scope="module", params=[2] if ON_GPU else [2, pytest.param(4, marks=pytest.mark.slow)])
def tp_group(request, local_ray, tmp_path_factory):
    """A pool of one replica with a cache so small that it must preempt, its model, and the model's folder."""
    model, folder = variant(request.param, 0), tmp_path_factory.mktemp("sharded")
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    room = cache_bytes(model.config, 400) // model.config.num_key_value_heads
    with start(folder, request.param, max_num_seqs=8, max_prefill_tokens=100, kv_cache_bytes=room) as pool:
        yield pool, model, folder


def test_it_matches_the_oracle_through_chunking_preemption_and_cache_hits(tp_group):
    pool, model, _ = tp_group
    assert_matches_oracle(model, pool.generate(PROMPTS, fixed(40, n=3)))
    stats = pool.stats()
    assert stats["preemptions"] and stats["cached_tokens"] and bool(stats["cuda_graphs"]) == ON_GPU
    for prompt, scores in zip(PROMPTS, pool.score(PROMPTS, temperature=0.7), strict=True):
        assert (torch.tensor(scores) - oracle_logprobs(model, prompt, 0.7)).abs().max() <= 1e-4


def test_it_streams_and_scores_the_likeliest_tokens(tp_group):
    pool, model, _ = tp_group
    deltas = list(stream := pool.stream(PROMPTS[0], fixed(12, n=2)))
    assert_add_up(deltas, stream.result())
    assert_matches_oracle(model, [stream.result()])
    assert_top_k_matches_oracle(model, PROMPTS[:2], pool.score_top_k(PROMPTS[:2], 20))


def test_it_samples_what_one_device_does(tp_group):
    pool, _, folder = tp_group
    params = SamplingParams(
        n=2, max_tokens=12, seed=3, top_k=20, repetition_penalty=1.2, top_logprobs=3, stop_token_ids=range(290, 323)
    )
    with Engine(folder, max_num_seqs=8) as engine:
        expected = engine.generate(PROMPTS, params)
    outputs = pool.generate(PROMPTS, params)
    assert tokens_of(outputs) == tokens_of(expected)
    assert {sample.finish_reason for output in outputs for sample in output.outputs} == {"stop", "length"}
    assert list(outputs[0].outputs[0].top_logprobs[0]) == list(expected[0].outputs[0].top_logprobs[0])


def test_every_rank_follows_the_same_constraints(tp_group):
    pool, _, folder = tp_group
    pattern = "([a-f]=[0-9];){5}"
    params = [
        SamplingParams(n=2, seed=1, structured_outputs={"regex": pattern}, return_kept_ids=True),
        fixed(20, allowed_token_ids=[70, 71, 322], bad_words=["de"]),
        fixed(20),
    ]
    failing = pool.submit(PROMPTS[3], {"structured_outputs": {"grammar": 'start: "x" loop\nloop: loop "a"'}})
    outputs = pool.generate(PROMPTS[:3], params)
    with Engine(folder, max_num_seqs=8) as engine:
        assert tokens_of(outputs) == tokens_of(engine.generate(PROMPTS[:3], params))
    assert all(re.fullmatch(pattern, sample.text) for sample in outputs[0].outputs)
    with pytest.raises(RolloutError, match="structured_outputs failed after 1 tokens"):
        failing.result()


def test_every_rank_is_a_process_of_its_own_that_keeps_to_loopback(tp_group):
    workers = tp_group[0].workers()
    assert [(worker.replica, worker.rank) for worker in workers] == [(0, rank) for rank in range(len(workers))]
    assert len({os.getpid(), *(worker.pid for worker in workers)}) == len(workers) + 1
    assert addresses(family()) <= LOOPBACK


def test_an_update_reaches_every_rank_and_one_that_fails_stops_them_all(tp_group, small_buckets):
    pool, model, _ = tp_group
    new, graphs = variant(len(pool.workers()), 1).to("cuda" if ON_GPU else "cpu"), pool.stats()["cuda_graphs"]
    under_way = pool.submit(PROMPTS[0], fixed(300))
    assert pool.update_weights(new, running="keep").transport == ("nccl" if ON_GPU else "gloo")
    under_way.abort()
    assert_matches_oracle(new, pool.generate(PROMPTS, fixed(8)))

    new.model.layers[1].mlp.down_proj.weight.data *= 2
    pool.update_weights(
        [("model.layers.1.mlp.down_proj.weight", new.model.layers[1].mlp.down_proj.weight)], partial=True
    )
    assert_matches_oracle(new, pool.generate(PROMPTS, fixed(8)))

    with pytest.raises(WeightSyncError, match="missing model.norm.weight"):
        pool.update_weights(item for item in model.named_parameters() if item[0] != "model.norm.weight")
    assert pool.stats()["serving_replicas"] == 0
    pool.update_weights(model)
    assert_matches_oracle(model, pool.generate(PROMPTS, fixed(8)))
    assert pool.stats()["cuda_graphs"] == graphs


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("qwen3_moe", {}, marks=pytest.mark.slow),
        ("mixtral", {"sliding_window": 30}),
        ("qwen3_5_moe", {}),
        pytest.param("qwen3_5_moe", {"linear_num_key_heads": 1, "num_key_value_heads": 1}, marks=pytest.mark.slow),
    ],
)
def test_experts_windows_and_states_match_the_oracle_from_disk_and_from_a_trainer(local_ray, tmp_path, name, settings):
    model, new = (tiny_model(name, seed, **settings) for seed in (0, 1))
    model.save_pretrained(tmp_path)
    params = fixed(8, n=2, return_routed_experts=True)
    with start(tmp_path, 2, max_num_seqs=8, kv_cache_bytes=1 << 22) as pool:
        outputs = pool.generate(PROMPTS, params)
        assert_matches_oracle(model, outputs)
        assert_routes_match(model, outputs)
        pool.update_weights(new.to("cuda" if ON_GPU else "cpu"))
        assert_matches_oracle(new, pool.generate(PROMPTS, params))


@pytest.mark.parametrize("size", [2, 4])
def test_a_rank_keeps_only_its_part_of_the_weights(size):
    config = variant(4, 0).config
    spec = ModelSpec.of(config, find_family(config.model_type)(config))
    ranks = [[part for parts in layout(spec, rank, size).stored.values() for part in parts] for rank in range(size)]
    for parts in zip(*ranks, strict=True):
        name, shape, _ = parts[0]
        copies = size if len(shape) == 1 else size // spec.kv_heads if "k_proj" in name or "v_proj" in name else 1
        assert sum(part.region.size for part in parts) == copies * math.prod(shape), name
        assert len(shape) == 1 or max(part.region.size for part in parts) < math.prod(shape), name


def test_heads_that_do_not_divide_are_refused_with_the_sizes_that_do(local_ray, folder):
    with pytest.raises(ConfigError, match="size=3 does not divide .* 4 attention heads, 2 KV heads .* do: 1, 2, 4"):
        start(folder, 3)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "recurrent"), [(2, False), (2, True), (4, False)])
def test_the_ranks_give_the_same_bits_whatever_the_batch(local_ray, tmp_path, size, recurrent):
    (tiny_model("qwen3_5") if recurrent else variant(size, 0)).save_pretrained(tmp_path)
    with start(tmp_path, size, dtype="bfloat16", max_num_seqs=64, kv_cache_bytes=1 << 24) as pool:
        (alone,) = pool.generate(PROMPTS[2:3], fixed(16))
        among_others = pool.generate([*random_prompts(*range(20, 80), seed=1), PROMPTS[2]], fixed(16))[-1]
        assert among_others.outputs == alone.outputs
        assert pool.score([PROMPTS[2] + alone.outputs[0].token_ids])[0][-16:] == alone.outputs[0].logprobs
