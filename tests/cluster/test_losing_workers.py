import concurrent.futures
import contextlib
import dataclasses
import math
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
import torch

from rollout import NotReadyError, RolloutActor, RolloutError, RolloutPool, WorkerDiedError
from rollout.common import deadline

from ..models import VOCAB, assert_matches_oracle, fixed, random_prompts, tiny_model, tokens_of
from ..multimodal import tiny_wrapper, write_checkpoint
from ..processes import family, python, wait_until_gone
from ..streams import assert_add_up
from ..waiting import wait_for

pytestmark = pytest.mark.any_device
ON_GPU = torch.cuda.is_available()
DEVICE = 0 if ON_GPU else "cpu"
PROMPTS = random_prompts(40, 7, 20, 33, 12, 25)
LONG = fixed(900 if ON_GPU else 200, n=4)
OPTIONS = {"max_num_seqs": 4, "kv_cache_bytes": 1 << 24, "share_gpus_for_tests": True}


@pytest.fixture(scope="module")
def pool(local_ray, checkpoint):
    """Two replicas. Each test leaves both serving."""
    with RolloutPool(checkpoint()[1], devices=[DEVICE] * 2, **OPTIONS) as pool:
        yield pool


def pids(pool):
    try:
        return [worker.pid for worker in pool.workers()]
    except WorkerDiedError:
        return []


def wait_for_restart(pool, lost, workers):
    wait_for(lambda: len(now := pids(pool)) == workers and lost not in now)


def disturb(pool, pid, how):
    """The outputs of a batch in the middle of which a worker gets a signal."""
    before = pool.stats()["generated_tokens"]
    futures = [pool.submit(prompt, LONG) for prompt in PROMPTS]
    wait_for(lambda: (stats := pool.stats())["generated_tokens"] > before and stats["running_sequences"] == 8)
    os.kill(pid, how)
    assert not any(future.done() for future in futures[-2:])
    return [future.result() for future in futures]


def assert_same_samples(outputs, expected):
    assert tokens_of(outputs) == tokens_of(expected)
    assert not ON_GPU or outputs == expected


def test_a_killed_replica_loses_no_sample_and_is_back_at_once_if_there_has_been_no_update(pool, model):
    expected, before = pool.generate(PROMPTS, LONG), pool.workers()[0]
    assert_same_samples(disturb(pool, before.pid, signal.SIGKILL), expected)
    wait_for_restart(pool, before.pid, 2)
    assert (pool.workers()[0].node, pool.workers()[0].uuid) == (before.node, before.uuid)
    assert pool.stats()["serving_replicas"] == 2
    with RolloutPool.from_actors(pool._actors[:1]) as restarted:
        assert_matches_oracle(model, restarted.generate(PROMPTS, fixed(4)))


@pytest.mark.slow
def test_a_replica_restarts_with_a_loader_that_holds_its_tensors(local_ray, folder):
    weights = (model := tiny_model(seed=1)).state_dict()
    with RolloutPool(folder, devices=[DEVICE], loader=lambda _: weights, **OPTIONS) as pool:
        os.kill(pid := pool.workers()[0].pid, signal.SIGKILL)
        wait_for_restart(pool, pid, 1)
        assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))


def test_a_stream_goes_on_from_its_tokens_when_its_replica_is_killed(pool):
    def generated():
        return [ray.get(actor.stats.remote())["generated_tokens"] for actor in pool._actors]

    params = dataclasses.replace(LONG, n=6, max_tokens=LONG.max_tokens // 2, top_logprobs=1, frequency_penalty=0.1)
    expected, before, workers = pool.generate(PROMPTS[:1], params), generated(), pids(pool)
    stream, deltas = pool.stream(PROMPTS[0], params), []
    while not deltas or deltas[-1].index < 4:  # there are four slots, so by then four samples have finished
        deltas.append(next(stream))
    other = [now == earlier for now, earlier in zip(generated(), before, strict=True)].index(True)
    os.kill(workers[1 - other], signal.SIGKILL)
    delivered = sum(len(delta.token_ids) for delta in deltas)
    assert_add_up([*deltas, *stream], stream.result())
    assert_same_samples([stream.result()], expected)
    assert {len(sample.top_logprobs) for sample in stream.result().outputs} == {params.max_tokens}
    wait_for_restart(pool, workers[1 - other], 2)
    assert 0 < generated()[other] - before[other] <= 6 * params.max_tokens - delivered


@pytest.mark.slow
def test_a_silent_replica_loses_no_sample_and_never_serves_old_weights(pool, monkeypatch):
    new, sealed = tiny_model(seed=1), pickle.dumps(pool)
    with pickle.loads(sealed) as copy:
        copy.update_weights(new, version=7)
    expected, lost = pool.generate(PROMPTS, LONG), pids(pool)[1]
    with monkeypatch.context() as patch:
        patch.setattr(deadline, "ANSWER_SECONDS", 5)
        assert_same_samples(disturb(pool, lost, signal.SIGSTOP), expected)
        wait_until_gone(lost)
    wait_for_restart(pool, lost, 2)

    assert (pool.stats()["serving_replicas"], pool.weight_version) == (1, 7)
    with RolloutPool.from_actors(pool._actors[1:]) as restarted, pytest.raises(NotReadyError, match="restarted"):
        restarted.generate(PROMPTS)
    with pickle.loads(sealed) as copy:
        assert_matches_oracle(new, copy.generate(PROMPTS, fixed(4)))
    assert pool.update_weights({"model.norm.weight": new.model.norm.weight}, partial=True).version == 8
    assert pool.stats()["serving_replicas"] == 1

    assert pool.update_weights(new).version == 9
    assert pool.stats()["serving_replicas"] == 2
    with RolloutPool.from_actors(pool._actors[1:]) as restarted:
        assert_matches_oracle(new, restarted.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)], ids=["killed", "silent"]
)
def test_an_update_goes_on_without_a_replica_that_is_lost_in_the_middle_of_it(pool, small_buckets, monkeypatch, how):
    new, lost = tiny_model(seed=2).to("cuda" if ON_GPU else "cpu"), pids(pool)[0]

    def source():
        for number, item in enumerate(new.named_parameters()):
            if number == 12:
                patch.setattr(deadline, "ANSWER_SECONDS", 5)
                time.sleep(2.5)  # until the waits that began with the usual limit have ended
                os.kill(lost, how)
            yield item

    futures = [pool.submit(prompt, LONG) for prompt in PROMPTS]
    with monkeypatch.context() as patch:
        version = pool.update_weights(source(), running="keep", timeout=100).version
        wait_until_gone(lost)
    assert {future.result().outputs[0].weight_versions[-1] for future in futures} == {version}
    assert_matches_oracle(new, pool.generate(PROMPTS, fixed(4)))
    wait_for_restart(pool, lost, 2)
    assert pool.stats()["serving_replicas"] == 1
    pool.update_weights(new)


def test_replicas_may_be_lost_in_turn_but_not_come_back_with_other_weights(local_ray, model, tmp_path):
    model.save_pretrained(tmp_path)
    with RolloutPool(tmp_path, devices=[DEVICE] * 2, **OPTIONS) as pool:
        futures, (first, second) = [pool.submit([token], fixed(1000, n=4096)) for token in (5, 6)], pids(pool)
        os.kill(first, signal.SIGKILL)
        wait_for_restart(pool, first, 2)
        tiny_model(seed=1).save_pretrained(tmp_path)
        os.kill(second, signal.SIGKILL)
        wait_for_restart(pool, second, 2)
        assert pool.stats()["serving_replicas"] == 1
        for future in futures:
            future.abort()
            assert future.result().outputs[0].token_ids
        assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))


def test_a_lost_rank_takes_its_replica_down_and_it_comes_back_whole(local_ray, model, folder):
    with RolloutPool(folder, devices=[DEVICE] * 2, tensor_parallel_size=2, **OPTIONS) as pool:
        pool.update_weights(model, version=3)
        first, second = pids(pool)
        future = pool.submit([5], fixed(1000, n=64))
        wait_for(lambda: pool.stats()["generated_tokens"])
        os.kill(second, signal.SIGKILL)
        for call in (future.result, lambda: pool.generate(PROMPTS), pool.stats):
            with pytest.raises(WorkerDiedError):
                call()
        wait_until_gone(first)
        wait_for_restart(pool, first, 2)
        with pytest.raises(NotReadyError, match="full update"):
            pool.generate(PROMPTS)
        assert pool.update_weights(model).version == 4
        assert_matches_oracle(model, pool.generate(PROMPTS, fixed(4)))


@pytest.mark.slow
def test_a_replica_whose_checkpoint_decided_on_tying_comes_back_tied(local_ray, tmp_path):
    model = tiny_wrapper("mistral3")
    state, config = model.state_dict(), model.config.to_dict()
    del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"], state["lm_head.weight"]
    write_checkpoint(tmp_path, config, state)
    with RolloutPool(tmp_path, devices=[DEVICE], **OPTIONS) as pool:
        pool.update_weights(state)
        before = tokens_of(pool.generate(PROMPTS, fixed(4, seed=0)))
        os.kill(pid := pids(pool)[0], signal.SIGKILL)
        wait_for_restart(pool, pid, 1)
        pool.update_weights(state)
        assert tokens_of(pool.generate(PROMPTS, fixed(4, seed=0))) == before


def test_a_replica_that_was_left_out_of_an_update_stops_serving(local_ray, model, folder, monkeypatch):
    actors = [RolloutActor.remote(folder, max_num_seqs=4) for _ in range(2)]
    with RolloutPool.from_actors(actors) as pool:
        new, silent = tiny_model(seed=1), pids(pool)[0]
        with monkeypatch.context() as patch:
            patch.setattr(deadline, "ANSWER_SECONDS", 3)
            time.sleep(1.5)  # until the wait that began with the usual limit has ended
            os.kill(silent, signal.SIGSTOP)
            try:
                pool.update_weights(new)
            finally:
                os.kill(silent, signal.SIGCONT)
        wait_for(lambda: silent in pids(pool))
        assert_matches_oracle(new, pool.generate(PROMPTS, fixed(4)))
        assert pool.stats()["serving_replicas"] == 1
        pool.update_weights(model)
        assert pool.stats()["serving_replicas"] == 2


@pytest.mark.parametrize("running", ["wait", pytest.param("keep", marks=pytest.mark.slow)])
def test_the_requests_of_a_replica_that_dies_during_a_sleep_move_to_another(pool, model, running):
    pool.update_weights(model)
    expected, lost = pool.generate(PROMPTS, LONG), pids(pool)[0]
    with pickle.loads(pickle.dumps(pool)) as copy, ThreadPoolExecutor() as threads:
        futures = [(pool, copy)[i % 2].submit(prompt, LONG) for i, prompt in enumerate(PROMPTS)]
        wait_for(lambda: pool.stats()["running_sequences"] == 8)
        sleep = threads.submit(pool.sleep, running=running)
        wait_for(lambda: sleep.done() or all(map(is_pausing, pool._actors)))
        with copy._connection().dispatcher._lock:  # the copy is too busy to notice
            os.kill(lost, signal.SIGKILL)
            time.sleep(5)
        sleep.result()
        if running == "wait":
            assert not concurrent.futures.wait(futures, timeout=30).not_done
        wait_for_restart(pool, lost, 2)
        wait_for(lambda: pool.stats()["sleeping_replicas"] == 2)
        if running == "keep":
            pool.wake_up()
        assert_same_samples([future.result(timeout=120) for future in futures], expected)
    pool.wake_up()
    pool.update_weights(model)


def is_pausing(actor):
    return ray.get(actor.__ray_call__.remote(lambda own: own._worker.result().core._pause is not None))


def test_an_actor_that_ray_restarts_during_the_first_update_refuses_until_it_has_the_weights(
    local_ray, folder, small_buckets
):
    def dying(victim):
        for number, item in enumerate(new.named_parameters()):
            if number == 12:
                os.kill(victim, signal.SIGKILL)
            yield item

    def assert_refuses(actor):
        with RolloutPool.from_actors([actor]) as alone, pytest.raises(NotReadyError, match="full update"):
            alone.generate(PROMPTS)
        with pytest.raises(NotReadyError, match="full update"):
            ray.get(actor.generate.remote(PROMPTS))

    new = tiny_model(seed=1)
    first, second, third = actors = [RolloutActor.options(max_restarts=1).remote(folder, max_num_seqs=4) for _ in "abc"]
    with RolloutPool.from_actors(actors[:1]) as pool, pytest.raises(WorkerDiedError):
        pool.update_weights(dying(pids(pool)[0]))
    assert_refuses(first)
    with RolloutPool.from_actors(actors[1:]) as pool:  # it is down from before the update until after the close
        os.kill(pids(pool)[0], signal.SIGKILL)
        pool.update_weights(new)
        pool.sleep()
    with RolloutPool.from_actors([second]) as pool:
        assert pool.stats()["sleeping_replicas"] == 1
        pool.wake_up()
    assert_refuses(second)
    with RolloutPool.from_actors(actors) as pool:
        pool.wake_up()
        assert (pool.weight_version, pool.stats()["serving_replicas"]) == (1, 1)
        pool.update_weights(new)
    assert_matches_oracle(new, ray.get(first.generate.remote(PROMPTS, fixed(4))))
    for actor in (first, second, third):
        ray.kill(actor)


def test_a_request_that_fails_by_itself_is_not_tried_again_elsewhere(pool):
    before = pool.stats()["finished_requests"]
    with pytest.raises(RolloutError, match="every token was excluded"):
        pool.generate([[5]], fixed(2, logit_bias=dict.fromkeys(range(VOCAB), -math.inf)))
    assert pool.stats()["finished_requests"] == before + 1


OWNER = """
import sys, time, rollout

device = int(sys.argv[2]) if sys.argv[2].isdigit() else sys.argv[2]
options = {"tensor_parallel_size": 2, "share_gpus_for_tests": True, "max_num_seqs": 4, "kv_cache_bytes": 1 << 24}
pool = rollout.RolloutPool(sys.argv[1], devices=[device] * 2, **options)
pool.submit([5], {"n": 4096, "max_tokens": 1000})
print("workers", *(worker.pid for worker in pool.workers()))
time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize("own_ray", [True, False])
def test_killing_the_owner_leaves_no_process_and_no_gpu_memory(local_ray, folder, own_ray):
    free = torch.cuda.mem_get_info()[0] if ON_GPU else None
    address = "local" if own_ray else local_ray.get_runtime_context().gcs_address
    with python("-c", OWNER, folder, DEVICE, RAY_ADDRESS=address) as owner:
        workers = next(line for line in owner.stdout if line.startswith("workers")).split()[1:]
        others, agents = family(owner.pid), []
        for process in others:
            with contextlib.suppress(psutil.NoSuchProcess):  # Ray's idle workers come and go
                agents += [process] if "Agent" in "".join(process.cmdline()[:1]) else []
        owner.kill()
        wait_until_gone(*map(int, workers), *(process.pid for process in others if process not in agents))
    for agent in agents:  # Ray's own, which would take another minute to give up on their head
        with contextlib.suppress(psutil.NoSuchProcess):
            agent.kill()
    wait_for(lambda: not ON_GPU or torch.cuda.mem_get_info()[0] > free - (64 << 20))
