"""A channel that is given up while it forms leaves a thread inside torch, which must not bring the process down."""

import pytest

from ..processes import run_python

GIVING_UP = """
import gc, psutil, threading, time, torch
from rollout.distributed.process_group import Channel, GroupInitInfo
from rollout.common.deadline import Deadline, in_thread
from rollout.distributed.network import ONE_NODE, open_store

store, rank = open_store(ONE_NODE), {rank}

def new_channel(name, rank):
    invitation = GroupInitInfo(name, "gloo", ONE_NODE, store.port, rank, 2)
    return Channel(invitation, torch.device("cpu"), None if rank else store)

def give_up(name, seconds, rank=rank, watch=lambda: None):
    channel = new_channel(name, rank)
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

gc.disable()
give_up("only", 300, watch=lost)
await_threads()
del store
assert not psutil.Process().net_connections()
"""
CLOSING_AS_IT_FORMS = """
channel, peer = new_channel("only", rank), new_channel("only", 1 - rank)

def fail_once_formed():
    global greeting
    greeting = in_thread(peer.connect, Deadline(300), lambda: None)
    Deadline(60).poll(lambda: peer.group, "the group")
    raise OSError

try:
    channel.connect(Deadline(300), fail_once_formed)
except OSError:
    channel.close()
    print(type(greeting.exception(timeout=60)).__name__)  # while the error still holds its traceback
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
def test_no_thread_or_socket_goes_on_waiting_for_a_peer_that_never_came(rank):
    assert "gave up" in run_python("-c", GIVING_UP.format(rank=rank) + LOSING_THE_PEER)


@pytest.mark.parametrize("rank", [0, 1])
def test_the_peer_hears_when_a_channel_closes_just_as_its_group_forms(rank):
    assert "RuntimeError" in run_python("-c", GIVING_UP.format(rank=rank) + CLOSING_AS_IT_FORMS)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_process_that_gave_up_on_a_channel_exits_cleanly(rank):
    assert "gave up" in run_python("-c", GIVING_UP.format(rank=rank) + EXITING_SLOWLY)
