"""A process that holds a copy of a pool dies, or only seems to."""

import os
import pickle
import signal
import time

import pytest
import ray

import rollout
from rollout import RolloutPool

from ..models import assert_matches_oracle, fixed
from ..processes import free_port, python
from ..waiting import wait_for

CLIENT = """
import os, pickle, sys, time

pool = pickle.loads(bytes.fromhex(sys.argv[1]))
future = pool.submit([5], {"n": int(sys.argv[2]), "max_tokens": 500, "ignore_eos": True})
if not (child := os.fork()):  # as a data loader's worker would, it outlives its parent for a while
    time.sleep(600)
print("child", child)
pool.sleep()
print("tokens", len(future.result(timeout=60).outputs[0].token_ids))
os.kill(child, 9)
"""


@pytest.fixture(scope="module")
def pool(local_ray, checkpoint):
    with RolloutPool(checkpoint()[1], devices=["cpu"], max_num_seqs=4) as pool:
        yield pool


def in_worker(pool, look):
    return ray.get(pool._actors[0].__ray_call__.remote(lambda actor: look(actor._worker.result())))


def word_after(label, process):
    return int(next(line for line in process.stdout if line.startswith(label)).split()[1])


def test_a_dead_client_s_requests_results_and_claim_are_dropped(pool, model):
    with python("-c", CLIENT, pickle.dumps(pool).hex(), 4096) as client:
        child = word_after("child", client)
        try:
            wait_for(lambda: in_worker(pool, lambda worker: worker.core._pause is not None))
            client.kill()
            pool.update_weights(model, timeout=15)
        finally:
            os.kill(child, signal.SIGKILL)
    assert pool.stats()["running_sequences"] == pool.stats()["waiting_sequences"] == 0
    assert in_worker(pool, lambda worker: len(worker._outputs._queues)) == 1
    assert_matches_oracle(model, pool.generate([[5, 6]], fixed(4)))


def test_a_client_that_the_workers_cannot_reach_is_dropped_once_it_has_been_silent(pool):
    def connect_nowhere(worker):
        rollout.engine.worker.worker._SILENCE_SECONDS = 1
        worker.handshake("unreachable/client")
        worker.watch_client("unreachable/client", ("127.0.0.1", port))
        return len(worker._outputs._queues)

    port = free_port()
    assert in_worker(pool, connect_nowhere) == 2
    wait_for(lambda: in_worker(pool, lambda worker: len(worker._outputs._queues)) == 1)


@pytest.mark.slow
def test_a_client_that_runs_no_python_for_a_while_loses_nothing(pool):
    with python("-c", CLIENT, pickle.dumps(pool).hex(), 8) as client:
        word_after("child", client)
        wait_for(lambda: in_worker(pool, lambda worker: worker.core._pause is not None))
        client.send_signal(signal.SIGSTOP)
        time.sleep(16)
        client.send_signal(signal.SIGCONT)
        assert word_after("tokens", client) == 500
    pool.wake_up()
