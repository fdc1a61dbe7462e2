"""One `LLMRayActor`, driven as trainers drive the actor that they have taken from OpenRLHF."""

import dataclasses
import os
import pickle

import pytest
import ray
import torch
from ray.util.placement_group import placement_group, remove_placement_group
from transformers import AutoTokenizer

import rollout
from rollout import ConfigError, InvalidRequestError, NotReadyError, WeightSyncError
from rollout.integrations.openrlhf import LLMRayActor, SamplingParams, batch_vllm_engine_call, create_vllm_engines

from ..fp8 import BOTH
from ..models import SMOL, assert_matches_oracle, random_prompts, tiny_model, tokens_of
from ..processes import LOOPBACK, addresses, family, free_port, wait_until_gone
from ..waiting import wait_for
from .openrlhf_trainer import HOST, ON_GPU, Trainer

pytestmark = pytest.mark.any_device
PROMPTS = random_prompts(12, 5)
PARAMS = SamplingParams(
    top_k=-1, max_tokens=6, min_tokens=1, skip_special_tokens=False, include_stop_str_in_output=True
)


def new_actor(folder, **options):
    starter = LLMRayActor.options(num_gpus=0.1 * ON_GPU, runtime_env={"env_vars": {"NCCL_CUMEM_ENABLE": "0"}})
    return starter.remote(model=str(folder), **{"max_num_seqs": 16, "kv_cache_bytes": 1 << 24} | options)


def weights_of(model):
    return [(name, parameter.detach()) for name, parameter in model.named_parameters()]


def generate(actor):
    return ray.get(actor.generate.remote(sampling_params=PARAMS, prompt_token_ids=PROMPTS))


def update(trainer, weights):
    assert ray.get(trainer.send.remote(weights)) == [None] * len(weights)


def version(actor):
    return ray.get(actor.stats.remote())["weight_version"]


@pytest.fixture(scope="module")
def actor(local_ray, checkpoint):
    unused = {"enforce_eager": True, "distributed_executor_backend": "uni", "worker_extension_cls": "a.B"}
    return new_actor(checkpoint()[1], seed=3, **unused)


@pytest.fixture(scope="module")
def joined(actor):
    trainer = Trainer.remote()
    ray.get(trainer.join.remote([actor]))
    return trainer


@pytest.fixture
def trainer(joined, actor, model):
    """It has just sent `model`."""
    ray.get(joined.join.remote([actor]))
    update(joined, weights_of(model))
    return joined


def test_an_update_is_committed_by_its_last_weight(actor, trainer):
    for seed in (1, 2):
        new, before = tiny_model(seed=seed), version(actor)
        *most, last = weights_of(new)
        ray.get(actor.reset_prefix_cache.remote())
        update(trainer, most)
        assert version(actor) == before
        for call in (actor.generate.remote(PROMPTS), actor.sleep.remote(), actor.wake_up.remote()):
            with pytest.raises(NotReadyError, match=f"under way, and is missing {last[0]}"):
                ray.get(call)
        update(trainer, [last])
        assert version(actor) == before + 1
        assert_matches_oracle(new, generate(actor))
    assert addresses(family(ray.get(actor.workers.remote())[0].pid)) <= LOOPBACK


def test_calls_may_run_ahead_of_their_broadcasts(actor, trainer):
    new = tiny_model(seed=1)
    ray.get(trainer.send_without_waiting.remote(weights_of(new)))
    assert_matches_oracle(new, generate(actor))


@pytest.mark.parametrize("order", [list, reversed])
def test_a_state_dict_names_a_tied_weight_twice(actor, trainer, order):
    ray.get(trainer.join.remote([actor]))
    for seed in (1, 2):
        new, before = tiny_model(seed=seed), version(actor)
        update(trainer, list(order([*new.state_dict().items(), ("model.rotary_emb.inv_freq", torch.ones(4))])))
        assert version(actor) == before + 1
        assert_matches_oracle(new, generate(actor))


def test_a_head_that_should_be_tied_and_is_not_is_reported(trainer, model):
    (error,) = ray.get(trainer.send.remote([("lm_head.weight", model.lm_head.weight.detach() + 1)]))
    assert isinstance(error, WeightSyncError) and "lm_head.weight differs" in str(error)


@pytest.mark.parametrize("at", [0, 5])
@pytest.mark.parametrize(
    ("spoil", "cause"), [(lambda w: w[1:], "has shape"), (lambda w: w * torch.nan, "not finite")], ids=["shape", "nan"]
)
def test_a_bad_weight_fails_the_update_and_never_mixes_two_versions(actor, trainer, model, spoil, cause, at):
    weights, before = list(tiny_model(seed=1).state_dict().items()), version(actor)
    weights[at] = (weights[at][0], spoil(weights[at][1]))
    errors = [error for error in ray.get(trainer.send.remote(weights)) if error]  # no broadcast was left waiting
    assert errors and all(isinstance(error, WeightSyncError) and cause in str(error) for error in errors)
    assert_matches_oracle(model, generate(actor))  # nothing was written: the model fits in one bucket

    new = tiny_model(seed=2)
    update(trainer, list(new.state_dict().items()))
    assert version(actor) == before + 1
    assert_matches_oracle(new, generate(actor))


def test_an_unknown_name_ends_the_update(actor, trainer, model):
    weights = weights_of(tiny_model(seed=1))
    *_, unknown, later = ray.get(trainer.send.remote([*weights[:3], ("value_head.weight", torch.ones(3)), weights[3]]))
    assert "no weight 'value_head.weight'" in str(unknown) and f"from {weights[0][0]} on" in str(later)
    assert_matches_oracle(model, generate(actor))


def test_a_trainer_may_start_over(actor, trainer):
    new = tiny_model(seed=2)
    update(trainer, weights_of(tiny_model(seed=1))[:7] + weights_of(new))
    assert_matches_oracle(new, generate(actor))


def test_a_new_trainer_takes_over_from_one_that_died_before_its_broadcast(actor, model):
    dying, new, weights = Trainer.remote(), tiny_model(seed=2), weights_of(tiny_model(seed=1))
    ray.get(dying.join.remote([actor], backend="gloo"))
    update(dying, weights[:4])
    name, value = weights[4]
    waiting = actor.update_weight.remote(name, value.dtype, value.shape)
    ray.kill(dying)
    with pytest.raises(WeightSyncError):
        ray.get(waiting)
    with pytest.raises(WeightSyncError, match="call init_process_group"):
        ray.get(actor.update_weight.remote(name, value.dtype, value.shape))

    successor = Trainer.remote()
    ray.get(successor.join.remote([actor]))
    update(successor, weights_of(new)[::-1])
    assert_matches_oracle(new, generate(actor))


@pytest.mark.slow
def test_every_wait_for_the_trainer_ends(joined, folder, model):
    actor, weights = new_actor(folder, timeout=8), weights_of(tiny_model(seed=1))
    ray.get(actor.ready.remote())
    ray.get(joined.join.remote([actor]))
    update(joined, weights[:2])

    def serves():
        try:
            return generate(actor)
        except NotReadyError:
            return False

    wait_for(serves)
    assert_matches_oracle(model, generate(actor))
    (error,) = ray.get(joined.send.remote(weights[2:3]))
    assert "timed out after 8 s" in str(error)
    with pytest.raises(WeightSyncError, match="timed out after 8 s"):
        ray.get(actor.update_weight.remote(weights[0][0], torch.float32, weights[0][1].shape))
    port = free_port()
    with pytest.raises(WeightSyncError, match=f"timed out .* 'absent' at {HOST}:{port}"):
        ray.get(actor.init_process_group.remote(HOST, port, 1, 2, "absent", "gloo", False))
    assert_matches_oracle(model, generate(actor))


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_ray_s_collectives_carry_weights_too_and_can_be_joined_again(local_ray, folder, backend):
    if backend == "nccl":
        pytest.importorskip("cupy")
    actor, trainer = new_actor(folder), Trainer.remote()
    for new in (tiny_model(seed=1), tiny_model(seed=2)):
        ray.get(trainer.join.remote([actor], backend=backend, use_ray=True))
        update(trainer, weights_of(new))
        assert_matches_oracle(new, generate(actor))


def test_a_new_trainer_follows_a_dead_one_in_ray_s_gloo_group(local_ray, folder):
    actor = new_actor(folder, timeout=60)
    for new in (tiny_model(seed=1), tiny_model(seed=2)):
        trainer = Trainer.remote()
        ray.get(trainer.join.remote([actor], backend="gloo", use_ray=True), timeout=120)
        update(trainer, weights_of(new))
        assert_matches_oracle(new, generate(actor))
        pid = ray.get(trainer.__ray_call__.remote(lambda _: os.getpid()))
        ray.kill(trainer)
        wait_until_gone(pid)


@pytest.mark.gpu
@pytest.mark.parametrize("use_ray", [False, True], ids=["torch", "ray"])
def test_an_nccl_broadcast_that_never_comes_leaves_the_gpu_usable(local_ray, folder, use_ray):
    if use_ray:
        pytest.importorskip("cupy")
    actor, trainer, new = new_actor(folder, timeout=20), Trainer.remote(), tiny_model(seed=1)
    ray.get(actor.ready.remote())
    ray.get(trainer.join.remote([actor], use_ray=use_ray))
    update(trainer, weights := weights_of(new))
    with pytest.raises(WeightSyncError, match="timed out after 20 s"):
        ray.get(actor.update_weight.remote(weights[0][0], torch.float32, weights[0][1].shape))
    ray.get([actor.sleep.remote(), actor.wake_up.remote()])  # these wait for all work on the GPU
    assert_matches_oracle(new, generate(actor))


def test_a_trainer_may_share_every_weight_through_one_buffer(actor, trainer):
    new, (worker,) = tiny_model(seed=1), ray.get(actor.workers.remote())
    ray.get(trainer.share_one_buffer.remote(actor, weights_of(new), worker.uuid or "cpu"))
    assert_matches_oracle(new, generate(actor))


@pytest.mark.gpu
def test_a_trainer_on_the_same_gpu_shares_its_memory_and_gets_it_back(actor, trainer):
    new, (worker,) = tiny_model(seed=1), ray.get(actor.workers.remote())
    assert ray.get(trainer.share.remote([actor], weights_of(new), [worker.uuid])) == 0
    assert_matches_oracle(new, generate(actor))


@pytest.mark.gpu
def test_a_default_group_must_not_be_bound_to_a_device_while_the_trainer_joins(local_ray, folder):
    actor, trainer, new = new_actor(folder, timeout=15), Trainer.remote(), tiny_model(seed=1)
    ray.get([actor.ready.remote(), trainer.bind_default_group.remote()])
    ray.get(trainer.join.remote([actor]))
    (error,) = ray.get(trainer.send.remote(weights_of(new)[:1]))
    assert isinstance(error, WeightSyncError) and "timed out after 15 s waiting for the broadcast" in str(error)

    ray.get(trainer.join_unbound.remote([actor]))
    update(trainer, weights_of(new))
    assert_matches_oracle(new, generate(actor))


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["nccl", "ipc"])
def test_two_ranks_on_one_gpu(local_ray, folder, way):
    group = placement_group([{"GPU": 0.2}] * 2)
    options = {"share_gpus_for_tests": True, "dtype": "float32", "max_num_seqs": 16, "kv_cache_bytes": 1 << 24}
    (actor,), trainer = create_vllm_engines(1, 2, str(folder), 0, shared_pg=group, **options), Trainer.remote()
    new, (worker, _) = tiny_model(seed=1), ray.get(actor.workers.remote())
    if way == "nccl":
        ray.get(trainer.join.remote([actor], ranks=2))
        update(trainer, weights_of(new))
    else:
        ray.get(trainer.share.remote([actor], weights_of(new), [worker.uuid]))
    assert_matches_oracle(new, generate(actor))
    remove_placement_group(group)


def test_sleep_levels(actor, trainer, model):
    assert batch_vllm_engine_call([actor], "sleep") == [None]
    with pytest.raises(NotReadyError, match="asleep"):
        generate(actor)
    batch_vllm_engine_call([actor], "wake_up")
    assert_matches_oracle(model, generate(actor))

    batch_vllm_engine_call([actor], "sleep", level=2)
    batch_vllm_engine_call([actor], "wake_up")
    with pytest.raises(NotReadyError, match="full update"):
        generate(actor)
    update(trainer, weights_of(model))
    assert_matches_oracle(model, generate(actor))


def test_any_form_of_vllm_s_prompts_and_parameters(actor, trainer):
    @dataclasses.dataclass
    class Theirs:
        max_tokens: int = 16
        seed: int | None = None
        top_k: int = -1
        allowed_token_ids: list | None = None
        extra_args: dict | None = None
        _derived: int = 0

    fields = {"max_tokens": 5, "seed": 1}
    expected = tokens_of(ray.get(actor.generate.remote(PROMPTS, rollout.SamplingParams(**fields))))
    wrapped = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    for params in (fields, SamplingParams(**fields), Theirs(**fields, _derived=4), [fields, Theirs(**fields)]):
        assert tokens_of(ray.get(actor.generate.remote(wrapped, params, use_tqdm=False))) == expected
    assert tokens_of(ray.get(actor.generate.remote(wrapped[0], fields))) == expected[:1]
    assert tokens_of(ray.get(actor.generate.remote(wrapped[0], Theirs(3, allowed_token_ids=[9])))) == [[[9, 9, 9]]]
    with pytest.raises(InvalidRequestError, match="extra_args"):
        ray.get(actor.generate.remote(PROMPTS, Theirs(extra_args={"a": 1})))
    with pytest.raises(InvalidRequestError, match="one float per token"):
        ray.get(actor.generate.remote(PROMPTS, SamplingParams(logprobs=0)))
    with pytest.raises(InvalidRequestError, match="multi_modal_data"):
        ray.get(actor.generate.remote([wrapped[0] | {"multi_modal_data": {}}]))


def test_text_follows_vllm_s_two_flags(local_ray, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tiny_model(vocab_size=len(tokenizer), hidden_size=32, eos_token_id=None).save_pretrained(tmp_path)
    actor = new_actor(tmp_path, tokenizer=tokenizer)

    def text(token, **fields):
        bias = {tokenizer.convert_tokens_to_ids(token): 1e4}
        params = SamplingParams(max_tokens=2, logit_bias=bias, **fields)
        return ray.get(actor.generate.remote("Hello", params))[0].outputs[0].text

    assert text("<|im_start|>") == ""
    assert text("<|im_start|>", skip_special_tokens=False) == "<|im_start|>" * 2
    assert text("Ġvolunteer", stop="lun") == " vo"
    assert text("Ġvolunteer", stop="lun", include_stop_str_in_output=True) == " volun"
    assert text("ab", stop_token_ids=[ab := tokenizer.convert_tokens_to_ids("ab")]) == ""
    assert text("ab", stop_token_ids=[ab], include_stop_str_in_output=True) == "ab"
    assert text("ab", stop=["ba"]) == "a"
    assert text("ab", stop=["ba"], include_stop_str_in_output=True) == "aba"


def test_the_stand_in_parameters_are_checked_at_once():
    assert pickle.loads(pickle.dumps(PARAMS)).max_tokens == 6
    assert (PARAMS.temperature, PARAMS.logprobs, SamplingParams().max_tokens) == (1.0, None, None)
    for fields, cause in [({"logprobs": 2}, "must be 0 or 1"), ({"best_of": 2}, "best_of"), ({"n": 0}, "n must")]:
        with pytest.raises(InvalidRequestError, match=cause):
            SamplingParams(**fields)


def test_bad_arguments_are_named(actor, folder):
    for arguments, cause in [((2, 2, "g", "gloo"), "rank_offset"), ((1, 2, "g", "mpi"), "backend")]:
        with pytest.raises(ConfigError, match=cause):
            ray.get(actor.init_process_group.remote(HOST, free_port(), *arguments))
    with pytest.raises(ConfigError, match="level"):
        ray.get(actor.sleep.remote(3))
    with pytest.raises(ConfigError, match="unknown quantization 'awq'"):
        generate(new_actor(folder, quantization="awq"))


@pytest.mark.slow
def test_an_actor_in_fp8_rounds_the_weights_that_it_is_sent(local_ray, folder):
    actor, trainer, new = new_actor(folder, seed=0, **BOTH), Trainer.remote(), tiny_model(seed=1)
    ray.get(trainer.join.remote([actor]))
    update(trainer, weights_of(new))
    (output,) = ray.get(actor.generate.remote(sampling_params=PARAMS, prompt_token_ids=PROMPTS[:1]))
    with rollout.Engine(folder, max_model_len=32, **BOTH) as engine:
        engine.update_weights(new)
        (expected,) = engine.score([PROMPTS[0] + output.outputs[0].token_ids])
    assert output.outputs[0].logprobs == pytest.approx(expected[len(PROMPTS[0]) - 1 :], abs=1e-4)
