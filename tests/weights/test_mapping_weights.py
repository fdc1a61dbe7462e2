import pytest
import torch
from safetensors.torch import load_file

from rollout import Engine, LoadError, Shard, WeightSyncError
from rollout.engine.models.family import find_family
from rollout.engine.models.sharding import layout
from rollout.engine.models.spec import ModelSpec
from rollout.weights.store import Weights

from ..models import assert_matches_oracle, fixed, random_prompts

PROMPTS = random_prompts(30)
EXPERT = "model.layers.1.block_sparse_moe.experts.2.w3.weight"


def stored_by(rank, size, config, items):
    spec = ModelSpec.of(config, find_family(config.model_type)(config))
    weights = Weights(layout(spec, rank, size), torch.float32, torch.device("cpu"))
    writer = weights.writer()
    for item in items:
        writer.write(*weights.manifest.identify(item))
    writer.finish()
    return weights.stored


@pytest.mark.parametrize("rank", range(4))
def test_a_rank_keeps_its_own_heads(model, rank):
    stored, attention = stored_by(rank, 4, model.config, model.named_parameters()), model.model.layers[0].self_attn
    shared = (x.weight.chunk(2)[rank // 2] for x in (attention.k_proj, attention.v_proj))
    assert torch.equal(stored["0.qkv"], torch.cat([attention.q_proj.weight.chunk(4)[rank], *shared]))
    assert torch.equal(stored["0.output"], attention.o_proj.weight.chunk(4, dim=1)[rank])


@pytest.mark.parametrize("rank", range(2))
def test_a_rank_keeps_its_part_of_every_expert_however_they_come(checkpoint, rank):
    model, folder = checkpoint("mixtral")
    on_disk, live = load_file(folder / "model.safetensors"), model.model.layers[1].mlp.experts
    assert EXPERT in on_disk
    in_slices = [
        (name, Shard(part, [0] * (tensor.ndim - 1) + [i * 25]))
        for name, tensor in on_disk.items()
        for i, part in enumerate(tensor.split(25, dim=-1))
    ]
    for items in (model.named_parameters(), on_disk.items(), in_slices):
        stored = stored_by(rank, 2, model.config, items)
        for half, whole in enumerate(live.gate_up_proj.chunk(2, dim=1)):
            assert torch.equal(stored["1.experts.gate_up"][:, half::2], whole.chunk(2, dim=1)[rank])
        assert torch.equal(stored["1.experts.down"], live.down_proj.chunk(2, dim=2)[rank])


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_an_update_takes_experts_one_by_one(checkpoint, family, device):
    model, folder = checkpoint(family)
    with Engine(folder, device=device, loader="dummy", max_num_seqs=4, kv_cache_bytes=1 << 22) as engine:
        engine.update_weights(iter(load_file(folder / "model.safetensors").items()))
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({EXPERT: None}, r"missing model.layers.1.mlp.experts.gate_up_proj .* not that at \(2, 64, 0\)"),
        ({EXPERT: torch.ones(96, 64)}, rf"{EXPERT} has shape \(96, 64\), but the model needs \(64, 96\)"),
        ({EXPERT.replace(".2.", ".4."): torch.ones(64, 96)}, "no weight .*experts.4.w3"),
        ({"model.layers.1.mlp.experts.gate_up_proj": torch.ones(4, 128, 96)}, "gate_up_proj was given twice"),
    ],
)
def test_an_expert_that_is_wrong_is_named(checkpoint, changes, message):
    _, folder = checkpoint("mixtral")
    items = [item for item in (load_file(folder / "model.safetensors") | changes).items() if item[1] is not None]
    with pytest.raises(LoadError, match=message):
        Engine(folder, device="cpu", loader=lambda context: items)
    with Engine(folder, device="cpu") as engine, pytest.raises(WeightSyncError, match=message):
        engine.update_weights(items)


def test_a_tied_model_may_come_without_its_head_and_prefix(model, folder):
    with Engine(folder, device="cpu", loader=lambda context: model.model.state_dict()) as engine:
        assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))
