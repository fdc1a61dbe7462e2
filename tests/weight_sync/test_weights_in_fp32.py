"""Weights that transformers holds in fp32 keep every bit in a half-precision engine, however they arrive."""

import pickle

import pytest
import ray
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import Engine, RolloutActor, RolloutPool, Shard, WeightSyncError
from rollout.weight_sync.buckets import Packer, capacity
from rollout.weights.manifest import Manifest

from ..models import fixed, oracle_errors, random_model, random_prompts
from ..multimodal import TEXT
from . import senders

SMALL = {"max_num_seqs": 4, "kv_cache_bytes": 1 << 21}
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def routed(seed):
    """Its router's bias is far from 0, as in real checkpoints, where bf16 cannot tell the experts' values apart."""
    model = random_model(AutoConfig.for_model("glm4_moe", **TEXT | EXPERTS), seed)
    model.state_dict()[BIAS] += 300
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    (model := routed(0)).save_pretrained(folder := tmp_path_factory.mktemp("glm4_moe"))
    return model, folder


def held_by(owner):
    """Of an `Engine`, or of a replica's actor."""
    worker = owner._parts[0] if isinstance(owner, Engine) else owner._worker.result()
    state = worker.core.runner._model._meta_model.module.state_dict()
    return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}


def assert_holds(held, model, dtypes):
    assert dtypes[BIAS] == torch.float32 != dtypes["lm_head.weight"]
    expected = {name: tensor.to("cpu", dtypes[name]) for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(held, expected, rtol=0, atol=0)


def dtypes_in_transformers(folder, dtype):
    return {name: x.dtype for name, x in AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).state_dict().items()}


@pytest.mark.parametrize(("dtype", "staged"), [(torch.bfloat16, False), (torch.float16, True)])
def test_they_are_exact_from_disk_after_updates_and_after_sleep(saved, device, dtype, staged):
    (old, folder), new = saved, routed(1).to(device)
    dtypes = dtypes_in_transformers(folder, dtype)
    with Engine(folder, device=device, dtype=dtype, stage_updates=staged, **SMALL) as engine:
        assert_holds(held_by(engine), old, dtypes)
        for model, source in ((new, new), (old, iter(old.state_dict().items())), (new, new.state_dict())):
            engine.update_weights(source)
            assert_holds(held_by(engine), model, dtypes)
        new.state_dict()[BIAS] += 1e5  # beyond fp16
        engine.update_weights({BIAS: new.state_dict()[BIAS]}, partial=True)
        engine.sleep()
        engine.wake_up()
        assert_holds(held_by(engine), new, dtypes)
        assert oracle_errors(new, engine.generate(random_prompts(20), fixed(32))).median() < 0.05
        with pytest.raises(WeightSyncError, match=f"{BIAS} holds inf, which is not finite in torch.float32"):
            engine.update_weights(iter([(BIAS, torch.full([6], torch.inf))]), partial=True)


@pytest.mark.slow
@pytest.mark.any_device
def test_they_are_exact_when_two_ranks_each_send_a_part_to_a_pool(saved, trainer):
    folder, new = saved[1], routed(1)
    state = new.state_dict()
    bias = state.pop(BIAS)
    parts = [[*state.items(), (BIAS, Shard(bias[:1], [0]))], [(BIAS, Shard(bias[1:], [1]))]]
    actor = RolloutActor.remote(folder, devices=[0 if senders.ON_GPU else "cpu"], dtype="bfloat16", **SMALL)
    with RolloutPool.from_actors([actor]) as pool:
        reports = trainer.each(senders.update, [(pickle.dumps(pool), part) for part in parts])
        assert [report.transport for report in reports] == [trainer.transport] * 2
        assert_holds(ray.get(actor.__ray_call__.remote(held_by)), new, dtypes_in_transformers(folder, torch.bfloat16))
    ray.kill(actor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_buckets_carry_any_bits_of_fp32_at_any_offset(dtype):
    shapes = {"odd": (3,), "wide": (5, 71), "single": (1,), "long": (333,), "last": (2, 3)}
    manifest, arrived = Manifest(shapes, {}, dtype, in_fp32=frozenset({"wide", "long"})), {name: [] for name in shapes}
    state = {name: torch.randn(shape).to(manifest.dtype_of(name)) for name, shape in shapes.items()}
    state["long"].view(torch.int32)[::2] |= 0x7FFF  # their low halves are NaN in half precision

    def receive(bucket):
        for piece, tensor in bucket.tensors(manifest):
            arrived[piece.name].append(tensor.clone())

    packer = Packer(torch.zeros(2, capacity(manifest, 64), dtype=dtype), manifest, receive, known_finite=False)
    for item in state.items():
        packer.add(*manifest.identify(item))
    packer.flush()
    assert len(arrived["wide"]) == 5
    torch.testing.assert_close({name: torch.cat(parts) for name, parts in arrived.items()}, state, rtol=0, atol=0)
