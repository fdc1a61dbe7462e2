"""A channel that is given up while it forms leaves a thread inside torch, which must not bring the process down."""

import pytest

from ..processes import run_python

GIVING_UP = """
import threading, time, torch
from rollout.weight_sync.channels import Channel, Invitation
from rollout.weight_sync.deadline import Deadline
from rollout.weight_sync.network import ONE_NODE, open_store

store, rank = open_store(ONE_NODE), {rank}

def give_up(name, seconds, rank=rank, watch=lambda: None):
    invitation = Invitation(name, "gloo", ONE_NODE, store.port, rank, 2)
    channel = Channel(invitation, torch.device("cpu"), None if rank else store)
    try:
        channel.connect(Deadline(seconds), watch)
    except TimeoutError:
        channel.close()
        print("gave up")
    return channel

def await_threads():
    Deadline(60).poll(lambda: threading.active_count() == 1, "the threads to end")
"""
CLOSING_AT_ONCE = """
channels = [give_up(str(number), 0) for number in range(20)]
await_threads()
assert not any(channel.store or channel.group for channel in channels)
"""
LOSING_THE_PEER = """
def lost():
    time.sleep(0.5)
    raise TimeoutError

give_up("only", 300, watch=lost)
await_threads()
"""
EXITING_SLOWLY = """
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(3)

time.slow = Slow()  # Python is still shutting down when gloo's own wait ends
give_up("only", 0.5, 1 - rank)  # the peer comes and goes, so this rank waits inside gloo
await_threads()
give_up("only", 0.1)
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_a_channel_may_be_closed_while_it_forms(rank):
    assert run_python("-c", GIVING_UP.format(rank=rank) + CLOSING_AT_ONCE).count("gave up") == 20


@pytest.mark.parametrize("rank", [0, 1])
def test_no_thread_goes_on_waiting_for_a_peer_that_never_came(rank):
    assert "gave up" in run_python("-c", GIVING_UP.format(rank=rank) + LOSING_THE_PEER)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_process_that_gave_up_on_a_channel_exits_cleanly(rank):
    assert "gave up" in run_python("-c", GIVING_UP.format(rank=rank) + EXITING_SLOWLY)
