"""The sender, a second trainer rank or the worker is killed, is stopped or raises, in each phase of an update."""

import os
import pickle
import signal

import pytest
import ray

from rollout import NotReadyError, RolloutPool, UpdateReport, WeightSyncError, WorkerDiedError

from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model
from ..waiting import wait_for
from . import senders

pytestmark = pytest.mark.any_device
PROMPTS = random_prompts(20, 7)
TIMEOUT, GRACE = 3, 10
OLD, NEW = tiny_model(seed=1), tiny_model(seed=2)
FAULTS = {
    ("sender", "check"): ("weight_sync.sender._Update.check", 1),
    ("sender", "connect"): ("weight_sync.control_socket.ControlSocket.receive", 1),
    ("sender", "stream"): ("weight_sync.transfer.Transfer.send", 5),
    ("sender", "commit"): ("weight_sync.sender._Update.commit", 1),
    ("second", "check"): ("weight_sync.sender._Update.check", 1),
    ("second", "connect"): ("weight_sync.shard_merge.ShardSender.__init__", 1),
    ("second", "stream"): ("weight_sync.shard_merge.ShardSender.add", 11),
    ("second", "commit"): ("weight_sync.sender._Update.commit", 1),
    ("receiver", "check"): ("engine.worker.rank_transaction.RankTransaction.begin", 1),
    ("receiver", "connect"): ("engine.worker.weight_receiver.WeightReceiver.receive", 1),
    ("receiver", "stream"): ("engine.worker.weight_receiver.WeightReceiver._write", 5),
    ("receiver", "commit"): ("engine.worker.offload.WeightOffloader.commit", 1),
}
QUICK = {(False, "stream", "raise"), (False, "stream", "kill"), (False, "commit", "raise"), (True, "commit", "raise")}
CASES = [
    pytest.param(
        staged,
        *place,
        how,
        id="-".join([("inplace", "staged")[staged], *place, how]),
        marks=() if (staged, place[1], how) in QUICK else pytest.mark.slow,
    )
    for staged in (False, True)
    for place in FAULTS
    for how in ("raise", "stop", "kill")
    if not staged or place[1] == "stream" or (place[1] == "commit" and how == "raise")  # the rest is no different
]


@pytest.fixture(scope="module")
def pools(local_ray, checkpoint):
    """By whether it stages. Each is started when it is first asked for."""
    options, started = {"max_num_seqs": 4, "kv_cache_bytes": 1 << 24}, {}

    def get(staged):
        if staged not in started:
            devices = [0 if senders.ON_GPU else "cpu"]
            started[staged] = RolloutPool(checkpoint()[1], devices=devices, stage_updates=staged, **options)
        return started[staged]

    yield get
    for pool in started.values():
        pool.close()


def start_update(trainer, sealed, model, **arguments):
    """The second rank has the second layer."""
    items = [(name, tensor.detach()) for name, tensor in model.named_parameters()]
    stages = [[item for item in items if (".layers.1." in item[0]) == rank] for rank in range(2)]
    return trainer.start(senders.update, [(sealed, stage) for stage in stages], **arguments)


def update(trainer, sealed, model, version):
    first, second = ray.get(start_update(trainer, sealed, model, version=version, timeout=100))
    assert isinstance(first, UpdateReport), first
    assert (first, first.transport) == (second, trainer.transport)


def served_version(pool):
    """None if the pool refuses."""
    try:
        outputs = [pool.submit(prompt, fixed(4)).result(timeout=60) for prompt in PROMPTS]
    except NotReadyError:
        return None
    (version,) = {version for output in outputs for version in output.outputs[0].weight_versions}
    assert_matches_oracle({1: OLD, 2: NEW}[version], outputs)
    return version


def allowed_versions(staged, who, phase, how):
    if (who, how) == ("receiver", "kill"):
        return {None}
    if (who, phase) == ("second", "commit"):
        return {2}
    if (who, phase) == ("receiver", "commit"):
        return {2} if how == "stop" else {None}
    return {1} if staged or phase in ("check", "connect") else {None}


@pytest.mark.parametrize(("staged", "who", "phase", "how"), CASES)
def test_the_survivors_get_an_error_and_no_mixed_weights_are_served(pools, trainer, tmp_path, staged, who, phase, how):
    pool, victim, trace = pools(staged), {"sender": 0, "second": 1}.get(who), tmp_path / "struck"
    sealed, fault = pickle.dumps(pool), (*FAULTS[who, phase], how, trace)
    update(trainer, sealed, OLD, 1)
    if victim is None:
        pid = pool.workers()[0].pid
        ray.get(pool._actors[0].__ray_call__.remote(lambda _: senders.plant(*fault)))
    else:
        pid = trainer.pids[victim]
        ray.get(trainer.ranks[victim].run.remote(senders.plant, *fault))
    if phase == "connect":
        ray.get(trainer.ranks[0].run.remote(senders.forget_channels, sealed))

    calls = start_update(trainer, sealed, NEW, version=2, timeout=TIMEOUT)
    try:
        survivors = [call for rank, call in enumerate(calls) if rank != victim or how == "raise"]
        errors = ray.get(survivors, timeout=TIMEOUT + GRACE)
        assert trace.exists()
        assert all(isinstance(error, WeightSyncError | WorkerDiedError) for error in errors), errors
        assert len({(type(error), str(error)) for error in errors}) == 1
        assert how != "raise" or "a planted fault" in str(errors[0])
        if victim is not None:  # while it is still stopped, another trainer gets its turn
            assert served_version(pool) in allowed_versions(staged, who, phase, how)
            pool.update_weights(OLD, version=1, timeout=30)
    finally:
        if how == "stop":
            os.kill(pid, signal.SIGCONT)

    if victim is None:
        if how == "kill":
            wait_for(lambda: senders.worker_pid(pool) not in (None, pid))
            wait_for(lambda: not {None, pid} & set(trainer.each(senders.worker_pid, [(sealed,)] * 2)))
        assert served_version(pool) in allowed_versions(staged, who, phase, how)
    elif how == "kill":
        trainer.replace(victim)
    elif how == "stop":
        assert isinstance(ray.get(calls[victim], timeout=60), WeightSyncError)
        assert served_version(pool) == 1
    update(trainer, sealed, NEW, 2)
    assert served_version(pool) == 2
