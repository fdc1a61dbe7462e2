"""Ctrl-C, and the end of the caller's process."""

import signal
import subprocess
import sys
import threading

import pytest

from rollout.engine.client.dispatcher import Dispatcher

from ..models import assert_matches_oracle, fixed
from ..processes import ROOT
from ..waiting import wait_for

IN_A_LONG_STEP = """
import os, signal, sys, threading, time, torch, rollout

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell makes its background jobs ignore it

def layer(steps, x):
    while len(x) > 20:
        stepping.set()
        square @ square
    return x

def family(config):
    return rollout.Family(qkv_bias=True, layer=layer)

def press_ctrl_c():
    stepping.wait()
    for _ in range(3):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.3)

square, stepping = torch.ones(1024, 1024), threading.Event()
engines = [rollout.Engine(sys.argv[1], device="cpu", family=family, max_num_seqs=1) for _ in range(2)]
engines[0].submit([5] * 40)
if sys.argv[2] == "ctrl-c":
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    engines[1].generate([5] * 40)
stepping.wait()
"""


@pytest.mark.parametrize(("how", "statuses"), [("exit", {0}), ("ctrl-c", {1, -signal.SIGINT})])
def test_a_process_ends_cleanly_in_the_middle_of_a_step(folder, how, statuses):
    command = [sys.executable, "-c", IN_A_LONG_STEP, str(folder), how]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert result.returncode in statuses, result.stderr
    assert "KeyboardInterrupt" in result.stderr if how == "ctrl-c" else not result.stderr


def test_a_second_ctrl_c_leaves_no_request_behind(model, engine, monkeypatch):
    def interrupt_when_running():
        wait_for(lambda: engine.stats()["generated_tokens"])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def abort(dispatcher, number):
        if number == 100:
            signal.raise_signal(signal.SIGINT)
        original(dispatcher, number)

    original, handler = Dispatcher._abort, signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(Dispatcher, "_abort", abort)
    threading.Thread(target=interrupt_when_running).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            engine.generate([[5]] * 200, fixed(1000))
    finally:
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    wait_for(lambda: engine.stats()["finished_requests"] == 200)
    assert engine.stats()["generated_tokens"] < 16 * 1000
    assert_matches_oracle(model, engine.generate([[5, 6]], fixed(4)))
