"""vLLM 0.26's own trainer-side code sends updates over NCCL, from another process on the same GPU."""

import contextlib
import faulthandler
import importlib.util
import logging
import sys
import time

import pytest
import torch

import rollout
from rollout.server import serve

from ...models import fixed
from ...processes import free_port
from .policies import assert_serves, saved, weights_of
from .trainers import Refused, VllmTrainer, call, trainer_process

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM 0.26")]
OPTIONS = {"max_model_len": 64, "max_num_seqs": 4, "kv_cache_bytes": 1 << 24}
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}


@pytest.fixture
def step(monkeypatch, caplog):
    """Prints what the test has come to. A failure shows that, NCCL's log, and the stacks of a step that hung."""
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("NCCL_DEBUG_SUBSYS", "INIT")
    caplog.set_level(logging.INFO, "rollout")
    start = time.monotonic()

    def begin(name):
        print(f"=== {time.monotonic() - start:.1f} s: {name}", flush=True)
        faulthandler.dump_traceback_later(45, file=sys.__stderr__)

    yield begin
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(params=["engine", "two_ranks"])
def start_engine(request, folder, step):
    if request.param == "engine":
        return lambda: rollout.Engine(folder, device="cuda", **OPTIONS)
    request.getfixturevalue("local_ray")
    placement = {"devices": [0, 0], "tensor_parallel_size": 2, "share_gpus_for_tests": True}
    return lambda: rollout.RolloutPool(folder, **placement, **OPTIONS)


def test_updates_arrive_packed_and_not_and_after_a_killed_trainer(start_engine, step, tmp_path):
    # It is no weight, and is there because NCCL takes another path for a large broadcast.
    large = {"model.rotary_emb.inv_freq": torch.ones(1 << 22, dtype=torch.bfloat16)}
    files = {seed: saved(large | weights_of(seed), tmp_path) for seed in (1, 2, 3)}
    with contextlib.ExitStack() as stack:
        step("starting")
        first, second = (  # NCCL accepts a GPU twice if the hosts seem to differ
            stack.enter_context(trainer_process(VllmTrainer, NCCL_HOSTID=name, **QUIET)) for name in ("first", "second")
        )
        engine = stack.enter_context(start_engine())
        url = stack.enter_context(serve(engine, control=True, trainer_vllm_version="0.26.0", control_timeout=50)).url
        assert_serves(engine, 0, version=0)

        step("connecting")
        first("connect", url, port=(port := free_port()))
        ways = {1: {}, 2: {"packed": True}, 3: {"packed": True, "packed_buffer_size_bytes": 200_000}}
        for seed, fields in ways.items():
            step(f"sending with {fields}")
            call(url, "/pause?mode=keep&clear_cache=false")
            assert first("update", files[seed], **fields) == seed
            call(url, "/resume")
            assert_serves(engine, seed, version=seed)

        step("sending a weight that is refused")
        with pytest.raises(Refused, match="400 .*has no weight"):
            first("update", saved(weights_of(1) | {"unknown": torch.ones(4)}, tmp_path), packed=True)
        assert_serves(engine, 3, version=3)

        step("killing the trainer halfway")
        first("stall_halfway", files[1])
        first.process.kill()
        with pytest.raises(rollout.NotReadyError):
            engine.submit([5, 6], fixed(1)).result(30)

        step("connecting a new trainer")
        first.process.wait()
        second("connect", url, port=port)
        assert second("update", files[2], packed=True) == 4
        assert_serves(engine, 2, version=4)
        step("closing")
