import threading
from collections import UserDict

import pytest
import torch

from rollout import ConfigError, Engine, NotReadyError, Shard, WeightSyncError
from rollout.engine.client.replica_client import ReplicaClient
from rollout.engine.worker.weight_receiver import WeightReceiver
from rollout.weight_sync.transfer import Transfer

from ..models import assert_matches_oracle, fixed, random_prompts, repeatable, tiny_model

NORM = "model.norm.weight"
PROMPTS = random_prompts(40, 7)


def in_halves(model):
    for name, tensor in model.state_dict().items():
        half = len(tensor) // 2
        yield name, Shard(tensor[half:], (half, 0)[: tensor.ndim])
        yield name, Shard(tensor[:half], (0, 0)[: tensor.ndim])


class InOneBuffer(UserDict):
    """A mapping that makes each value as it is asked for."""

    buffer = torch.empty(100_000)

    def __getitem__(self, name):
        return self.buffer[: self.data[name].numel()].view_as(self.data[name]).copy_(self.data[name])


FORMS = [lambda m: m, lambda m: m.state_dict(), lambda m: InOneBuffer(m.state_dict()), lambda m: m.named_parameters()]


@pytest.fixture
def steady_engine(folder, device):
    with Engine(folder, device=device, max_num_seqs=16, kv_cache_bytes=1 << 24, **repeatable(device)) as engine:
        yield engine


@pytest.mark.parametrize("form", [*FORMS, in_halves])
def test_an_update_gives_what_a_fresh_engine_gives_and_moves_nothing(steady_engine, form, device, tmp_path):
    engine, worker = steady_engine, steady_engine._parts[0]
    pointers = [tensor.data_ptr() for tensor in worker.weights.stored.values()]
    graphs = dict(worker.core.runner.graphs)
    engine.generate(PROMPTS, fixed(8))  # fills the prefix cache under the old weights

    new = tiny_model(seed=1).to(device)
    report = engine.update_weights(form(new))
    assert (report.version, report.transport, engine.weight_version) == (1, "direct", 1)
    assert report.num_bytes >= sum(p.nbytes for p in new.parameters())
    outputs = engine.generate(PROMPTS, fixed(8))
    assert_matches_oracle(new, outputs)
    assert outputs[0].outputs[0].weight_versions == [1] * 8
    assert pointers == [tensor.data_ptr() for tensor in worker.weights.stored.values()]
    assert graphs == worker.core.runner.graphs

    new.save_pretrained(tmp_path)
    with Engine(tmp_path, device=device, max_num_seqs=16, **repeatable(device)) as fresh:
        for ours, theirs in zip(outputs, fresh.generate(PROMPTS, fixed(8)), strict=True):
            assert (ours.outputs[0].token_ids, ours.outputs[0].logprobs) == (
                theirs.outputs[0].token_ids,
                theirs.outputs[0].logprobs,
            )


def test_a_bucket_is_packed_while_the_one_before_is_written(engine, model, monkeypatch):
    packed, overlapped, send, write = threading.Event(), [], Transfer.send, WeightReceiver._write

    def noting(transfer, bucket):
        if bucket.number == 1:
            packed.set()
        send(transfer, bucket)

    def waiting(weight_receiver, progress, bucket):
        if bucket.number == 0:
            overlapped.append(packed.wait(30))
        write(weight_receiver, progress, bucket)

    monkeypatch.setattr(Transfer, "send", noting)
    monkeypatch.setattr(WeightReceiver, "_write", waiting)
    engine.update_weights(model)
    assert overlapped == [True]


def test_more_tensors_or_buckets_take_no_more_calls_to_the_worker(engine, model, monkeypatch):
    call, calls = ReplicaClient.send, []

    def noting(client, method, args):
        if threading.current_thread() is threading.main_thread():  # another one polls for results
            calls.append(method)
        return call(client, method, args)

    monkeypatch.setattr(ReplicaClient, "send", noting)
    engine.update_weights(model)
    for_all = calls.copy()
    calls.clear()
    engine.update_weights({NORM: torch.ones(96)}, partial=True)
    assert calls == for_all and "TransactionApi.receive" in calls


def test_a_version_is_only_a_label(engine):
    for seed in (1, 2):
        new = tiny_model(seed=seed)
        assert engine.update_weights(new, version=7).version == 7
        assert_matches_oracle(new, engine.generate(PROMPTS, fixed(3)))
    assert engine.update_weights(new).version == 8


def test_a_partial_update_changes_only_what_it_names(engine):
    new = tiny_model()
    new.model.norm.weight.data *= 0.5
    engine.update_weights({NORM: new.model.norm.weight}, partial=True)
    assert_matches_oracle(new, engine.generate(PROMPTS, fixed(3)))


def test_a_partial_update_from_a_spent_generator_is_refused(engine):
    with pytest.raises(WeightSyncError, match="gave no weights"):
        engine.update_weights(iter(()), partial=True)
    assert engine.weight_version == 0


def test_a_bad_source_is_named_before_any_byte_moves(model, engine):
    good = tiny_model(seed=1).state_dict()
    for source, message in [
        ({name: tensor for name, tensor in good.items() if name != NORM}, f"missing {NORM}"),
        (InOneBuffer({name: tensor for name, tensor in good.items() if name != NORM}), f"missing {NORM}"),
        (good | {"value_head.weight": torch.ones(1, 96)}, "no weight 'value_head.weight'"),
        (good | {NORM: torch.ones(95)}, rf"{NORM} has shape \(95,\)"),
        (good | {NORM: torch.full((96,), torch.inf)}, f"{NORM} holds inf"),
        (good | {NORM: torch.full((96,), 1e300, dtype=torch.float64)}, f"{NORM} holds 1e.300"),
        (good | {NORM: torch.ones(96, device="meta")}, f"{NORM} is on the meta device"),
        (good | {NORM: [1.0]}, f"{NORM} is a list"),
        (good | {"lm_head.weight": torch.ones(320, 96)}, "lm_head.weight differs"),
        ([*good.items(), (NORM, good[NORM])], f"{NORM} was given twice"),
        (model.parameters(), r"expected \(name, tensor\) pairs"),
        (tiny_model("llama"), "has shape"),
        (iter(()), "missing"),
        ("path/to/checkpoint", "a str is no source"),
    ]:
        with pytest.raises(WeightSyncError, match=message):
            engine.update_weights(source)
    for argument in ({"running": "later"}, {"version": 1.5}, {"timeout": 0}, {"group": 3}):
        with pytest.raises(ConfigError, match=next(iter(argument))):
            engine.update_weights(good, **argument)
    assert engine.weight_version == 0
    assert_matches_oracle(model, engine.generate(PROMPTS, fixed(3)))


@pytest.mark.parametrize("fault", [lambda: torch.full((96,), torch.nan), lambda: 1 / 0])
def test_a_stream_that_fails_halfway_leaves_the_engine_refusing_until_a_full_update(engine, fault):
    new = tiny_model(seed=1)
    with pytest.raises(WeightSyncError, match=f"{NORM} holds nan|ZeroDivisionError"):
        engine.update_weights((name, fault() if name == NORM else tensor) for name, tensor in new.named_parameters())
    with pytest.raises(NotReadyError, match="full update"):
        engine.generate(PROMPTS)
    with pytest.raises(WeightSyncError, match="no whole set"):
        engine.update_weights({NORM: new.model.norm.weight}, partial=True)
    engine.update_weights(new)
    assert_matches_oracle(new, engine.generate(PROMPTS, fixed(3)))


def test_the_engine_frees_itself_from_a_trainer_that_stalls(model, engine):
    stalled, release, errors = threading.Event(), threading.Event(), []

    def stalling():
        stalled.set()
        release.wait(60)
        yield from tiny_model(seed=1).named_parameters()

    def update():
        with pytest.raises(WeightSyncError, match="timed out|timeout") as caught:
            engine.update_weights(stalling(), timeout=1)
        errors.append(caught)

    trainer = threading.Thread(target=update)
    trainer.start()
    assert stalled.wait(60)
    assert_matches_oracle(model, [engine.submit(PROMPTS[0], fixed(3)).result(timeout=30)])
    release.set()
    trainer.join()
    assert errors
    assert_matches_oracle(model, engine.generate(PROMPTS, fixed(3)))


def test_a_bucket_that_changes_on_its_way_is_refused(engine, monkeypatch):
    send = Transfer.send

    def flip_a_bit(self, bucket):
        bucket.data.view(torch.uint8)[1000] ^= bucket.number == 3
        torch.equal(bucket.data, bucket.data)  # waits for the device
        send(self, bucket)

    monkeypatch.setattr(Transfer, "send", flip_a_bit)
    with pytest.raises(WeightSyncError, match="wrong checksum"):
        engine.update_weights(tiny_model(seed=1))
    with pytest.raises(NotReadyError, match="full update"):
        engine.generate(PROMPTS)
