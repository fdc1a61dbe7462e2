"""torchrun keeps its store when it restarts a trainer, with whatever dead ranks and interrupted calls left there."""

import contextlib
import signal

import pytest

from rollout.distributed.network import ONE_NODE, open_store

from ..processes import python
from ..waiting import wait_for

RANK = """
import contextlib, signal, sys
from torch import distributed as dist
from rollout.common.deadline import Deadline
from rollout.distributed.rank_sync import RankSync

host, port, rank, size, *words = sys.argv[1:]
group = dist.ProcessGroup(dist.TCPStore(host, int(port)), int(rank), int(size))
signal.signal(signal.SIGINT, signal.default_int_handler)
for word in words:
    with contextlib.suppress(KeyboardInterrupt):
        print(*RankSync(group, "update_weights", Deadline(60)).hold(lambda: word))
"""
HEARD = ["first0 first1 first2", "second0 second1 second2"]


def has_said(store, word):
    """Keys come and go meanwhile, and `get` would wait for one that has gone."""
    return any(word.encode() in store.compare_set(key, "-", "-") for key in store.list_keys())


@contextlib.contextmanager
def ranks(store, words):
    """Starts each rank once the one before has come to its first meeting."""
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, own in words.items():
            processes.append(stack.enter_context(python("-c", RANK, store.host, store.port, rank, 3, *own)))
            if len(processes) < len(words):
                wait_for(lambda own=own: has_said(store, own[0]))
        yield processes


@contextlib.contextmanager
def retrying_ranks(store, words):
    """Ranks that wait in a retry after Ctrl-C."""
    with ranks(store, {rank: [f"interrupted{rank}", *own] for rank, own in words.items()}) as processes:
        wait_for(lambda: all(has_said(store, f"interrupted{rank}") for rank in words))
        for process in processes:
            process.send_signal(signal.SIGINT)
        wait_for(lambda: all(has_said(store, own[0]) for own in words.values()))
        yield processes


def assert_all_meet(store, order):
    with ranks(store, {rank: [f"first{rank}", f"second{rank}"] for rank in order}) as processes:
        for process in processes:
            assert process.stdout.read().splitlines() == HEARD


@pytest.mark.parametrize("earlier", [0, 1], ids=["in-the-first-meeting", "in-a-later-one"])
@pytest.mark.parametrize("order", [(2, 1, 0), (0, 2, 1)], ids=["the-absent-rank-first", "a-waiting-rank-first"])
def test_ranks_do_not_meet_those_that_died_waiting(earlier, order):
    store, met = open_store(ONE_NODE), ["met"] * earlier
    words = {0: [*met, "dead0"], 1: [*met, "dead1"]} | ({2: met} if earlier else {})
    with ranks(store, words):
        wait_for(lambda: has_said(store, "dead0") and has_said(store, "dead1"))
    assert_all_meet(store, order)


def test_ranks_do_not_meet_the_retries_of_those_that_died():
    store = open_store(ONE_NODE)
    with retrying_ranks(store, {0: ["dead0"], 1: ["dead1"]}):
        pass
    assert_all_meet(store, (2, 1, 0))


def test_an_interrupted_call_does_not_follow_its_retry_to_later_meetings():
    store = open_store(ONE_NODE)
    with retrying_ranks(store, {0: ["first0", "second0"]}) as (process,):
        assert_all_meet(store, (1, 2))
        assert process.stdout.read().splitlines() == HEARD
