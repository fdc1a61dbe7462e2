import gc
import subprocess
import sys
import weakref

import pytest
import torch

from rollout import Engine, WorkerDiedError
from rollout.common.garbage import no_garbage_collection

from ..models import assert_matches_oracle, fixed
from ..processes import ROOT

pytestmark = pytest.mark.any_device
UNTOUCHED = """
import os, random, sys
import rollout
assert "torch" not in sys.modules and "ray" not in sys.modules
import numpy, psutil, torch

def state():
    generators = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    flags = torch.is_grad_enabled(), torch.get_num_threads(), torch.get_default_dtype()
    return dict(os.environ), generators, flags, torch.distributed.is_initialized()

Engine = rollout.Engine
assert not torch.cuda.is_initialized()
before = state()
with Engine(sys.argv[1], loader="dummy", max_num_seqs=4) as engine:
    engine.generate([[5, 6]], {"max_tokens": 4})
    assert not psutil.Process().children() and not psutil.Process().net_connections()
    if not (child := os.fork()):
        try:
            engine.generate([[5]])
        except rollout.NotReadyError:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
assert state() == before
assert "ray" not in sys.modules
unclosed = Engine(sys.argv[1], max_num_seqs=4)
unclosed.submit([5], {"n": 500})
"""


TAKING_TURNS = """
import sys, threading, time
import psutil, torch
from rollout import Engine

def native_threads():
    return {thread.id for thread in psutil.Process().threads()} - {t.native_id for t in threading.enumerate()}

torch.set_num_threads(5)
with Engine(sys.argv[1], device="cpu", max_num_seqs=4) as engine:
    before = native_threads()
    for _ in range(3):
        known = native_threads()
        torch.ones(1 << 20).sum()
        assert len(native_threads() - known) == 4
        engine.generate([[5, 6]], {"max_tokens": 4})
        while native_threads() - before:
            time.sleep(0.01)
assert torch.get_num_threads() == 5
"""


def test_neither_the_caller_nor_a_cpu_engine_keeps_idle_openmp_threads(folder):
    command = [sys.executable, "-c", TAKING_TURNS, str(folder)]
    subprocess.run(command, cwd=ROOT, check=True, timeout=120)


def assert_leaves_the_process_as_found(folder):
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c", UNTOUCHED, str(folder)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_the_process_is_left_as_it_was_found_and_exits_quietly(folder):
    assert_leaves_the_process_as_found(folder)


def test_the_caller_s_torch_modes_do_not_leak_in(model, folder, device):
    with (
        torch.inference_mode(),
        torch.autocast(device, torch.bfloat16),
        Engine(folder, device=device, max_num_seqs=4) as engine,
    ):
        engine.update_weights(model)
        outputs = engine.generate([[5, 6]], fixed(4))
    assert_matches_oracle(model, outputs)


def test_a_dropped_engine_finishes_its_requests_and_then_stops(folder):
    engine = Engine(folder, device="cpu")
    thread, future = engine._parts[0].core._thread, engine.submit([5], fixed(50))
    del engine
    gc.collect()
    assert len(future.result().outputs[0].token_ids) == 50
    thread.join(timeout=60)
    assert not thread.is_alive()


def test_the_garbage_collector_is_held_off_and_then_left_as_it_was():
    class Cycle:
        def __init__(self):
            self.itself = self

    with no_garbage_collection():
        garbage = weakref.ref(Cycle())
        with no_garbage_collection():
            pass
        assert len([[] for _ in range(100_000)]) and garbage() is not None
    assert gc.isenabled()


@pytest.mark.gpu
def test_closing_frees_the_gpu_s_memory(folder):
    with Engine(folder, max_num_seqs=4, kv_cache_bytes=2 << 30) as engine:
        worker = engine._parts[0]
        arenas = (worker.weights.arena, worker.core.runner.kv_arena, worker.core.runner.scratch_arena)
    assert not any(arena._memory._mapped for arena in arenas)


@pytest.mark.gpu
def test_closing_after_a_step_ran_out_of_memory_leaves_the_gpu_usable(folder, monkeypatch):
    def launch_half_a_step(runner, *_):
        torch.cuda._sleep(10**9)
        runner.kv_arena.bytes.zero_()
        raise torch.OutOfMemoryError("the trainer has taken it all")

    with Engine(folder, device="cuda", max_num_seqs=16, kv_cache_bytes=1 << 24) as engine:
        monkeypatch.setattr("rollout.engine.core.model_runner.ModelRunner.launch", launch_half_a_step)
        with pytest.raises(WorkerDiedError, match="the trainer has taken it all"):
            engine.generate([[1, 2, 3]])
    torch.cuda.synchronize()
    assert torch.ones(3, device="cuda").sum() == 3
