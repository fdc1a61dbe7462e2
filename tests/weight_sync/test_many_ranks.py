"""What a meeting costs a rank must not grow with the number of ranks. Threads stand for the ranks."""

from collections import Counter

import pytest
import torch
from torch import distributed as dist

from rollout import ConfigError
from rollout.common.deadline import Deadline, in_thread
from rollout.distributed import rank_sync
from rollout.distributed.network import ONE_NODE, open_store
from rollout.distributed.process_group import GroupInitInfo
from rollout.distributed.tensor_parallel import DistributedTPGroup

SIZE = 48


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls that read a store, by the key that they name first."""
    counts = Counter()

    class Counting:
        def __init__(self, *args, prefixed=dist.PrefixStore):
            self._store = prefixed(*args)

        def __getattr__(self, method):
            def call(key, *args):
                counts[key if isinstance(key, str) else key[0]] += method in ("get", "multi_get", "check")
                return getattr(self._store, method)(key, *args)

            return call

    monkeypatch.setattr(dist, "PrefixStore", Counting)
    return counts


@pytest.fixture(params=["tcp", "file", "hash"])
def store(request, tmp_path):
    stores = {"tcp": lambda: open_store(ONE_NODE), "file": lambda: dist.FileStore(str(tmp_path / "store"))}
    store = stores.get(request.param, dist.HashStore)()
    rank_sync.RankSync(dist.ProcessGroup(store, 0, 1), "", Deadline(9))._exchange(dist.ProcessGroup(store, 0, 1), {})
    return store  # it knows this process by now, so no thread calls the others' meeting off


def meet(store, rank, size, seconds=60, call="sleep", step=None):
    meetings = rank_sync.RankSync(dist.ProcessGroup(store, rank, size), call, Deadline(seconds))
    return in_thread(meetings.hold, step or (lambda: rank))


def test_no_rank_reads_the_others_reports_one_by_one(store, calls):
    sizes = []
    for _ in range(3):
        meetings = [meet(store, rank, SIZE) for rank in range(SIZE)]
        assert [meeting.result() for meeting in meetings] == [list(range(SIZE))] * SIZE
        sizes.append(len(store.list_keys()))
    assert calls["3/7"] == 1
    assert sizes[1] == sizes[2], "keys pile up"


def test_the_absent_are_found_without_asking_for_each(calls):
    store = dist.HashStore()
    for meeting in [meet(store, rank, 512, seconds=0) for rank in (0, 2)]:
        with pytest.raises(TimeoutError, match=r"trainer ranks \[1, 3, 4, .* 511\]"):
            meeting.result()
    assert len(calls) < 20


def test_a_rank_s_error_wins_over_a_difference_in_the_calls(store):
    def refuse():
        raise ConfigError("version must be an integer")

    for meeting in [meet(store, 0, 2), meet(store, 1, 2, call="another", step=refuse)]:
        with pytest.raises(ConfigError, match=r"must be an integer \(on trainer rank 1\)"):
            meeting.result()


def test_the_ranks_of_a_replica_read_each_other_s_values_at_once(calls):
    store, init_info = dist.HashStore(), GroupInitInfo("team", "gloo", ONE_NODE, 0, 0, 8)
    teams = [
        DistributedTPGroup(init_info._replace(rank=rank), torch.device("cpu"), Deadline(60), store) for rank in range(8)
    ]
    shares = [in_thread(tp_group.share, "topic", tp_group.rank) for tp_group in teams]
    assert [share.result() for share in shares] == [list(range(8))] * 8
    assert not calls["topic/7"]
