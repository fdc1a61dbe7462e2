"""What a trainer rank does in test_placements.py."""

import itertools

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from rollout import WeightSyncError
from rollout.weight_sync.modules.storage import Storage

from ..models import fixed, tiny_model
from ..trainers.adapters import lora
from ..trainers.wrappers import DEVICE, adamw, fsdp2
from .training import PROMPTS, own_engine

PLACEMENTS = [Replicate(), Shard(0), Shard(-1), *(_StridedShard(dim, split_factor=2) for dim in (0, 1, -1))]
PLACEMENTS.append(_StridedShard(0, split_factor=3))
SHAPES = [(16, 8), (7, 5), (1, 3), (5, 12, 4), (13,)]
PACKED = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}


def numbered(shape):
    return 1 + torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device=DEVICE).view(shape)


def holding(whole, mesh, placements):
    return nn.ParameterDict({"weight": distribute_tensor(whole, mesh, placements, src_data_rank=None)})


def reads_back(module, whole):
    stored = Storage(module).of(module)["weight"]
    blocks = [stored.rows(start, min(start + 3, len(whole))) for start in range(0, len(whole), 3)]
    return torch.equal(torch.cat(blocks), whole)


def placements_for(shape):
    return [each for each in PLACEMENTS if getattr(each, "dim", 0) < len(shape)]


def misplaced(mesh_shape):
    """The cases in which a tensor that torch has distributed is not read back."""
    mesh = init_device_mesh(DEVICE.type, mesh_shape)
    return [
        f"{shape} {placements}"
        for shape in SHAPES
        for placements in itertools.product(placements_for(shape), repeat=mesh.ndim)
        if not reads_back(holding(numbered(shape), mesh, placements), numbered(shape))
    ]


def misplaced_under_fsdp2():
    mesh, found = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("dp", "tp")), []
    for shape in SHAPES:
        for placement in placements_for(shape):
            module = fully_shard(holding(numbered(shape), mesh["tp"], [placement]), mesh=mesh["dp"])
            found += [] if reads_back(module, numbered(shape)) else [f"{shape} {placement}"]
    return found


def updated(model, folder):
    engine = own_engine(folder)
    engine.update_weights(model)
    return engine.generate(PROMPTS, fixed(4))


def update_from_transformers(source, folder, **settings):
    return updated(
        AutoModelForCausalLM.from_pretrained(source, distributed_config=DistributedConfig(**settings)), folder
    )


def with_lora_everywhere():
    targets = {"target_modules": ["q_proj", "o_proj"], "target_parameters": ["experts.gate_up_proj"]}
    return lora(lora_alpha=1, **targets)(tiny_model("qwen3_moe", seed=1))


def update_from_strided_lora(folder):
    model, mesh = with_lora_everywhere().to(DEVICE), init_device_mesh(DEVICE.type, (2,))
    for index, (path, parameter) in enumerate(list(model.named_parameters())):
        owner, _, name = path.rpartition(".")
        placement = _StridedShard(index % parameter.ndim, split_factor=2)
        strided = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=None)
        model.get_submodule(owner)._parameters[name] = nn.Parameter(strided)
    return updated(model, folder)


class Mirrored(Shard):
    """It equals a `Shard`, so only a dtype that no other test uses keeps torch's caches from mixing the two up."""


def update_wrongly(how, folder):
    """Returns the error, and what the engine generates after it."""
    model, mesh = lora()(tiny_model(seed=1)).to(DEVICE), init_device_mesh(DEVICE.type, (2,))
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    whole = layer.base_layer.weight.detach()
    half, layout = whole.chunk(2)[dist.get_rank()], {"shape": whole.shape, "stride": whole.stride()}
    if how == "untied":
        model = fsdp2()(tiny_model(seed=1, tie_word_embeddings=False).to(DEVICE))
        if dist.get_rank() == 0:
            model.lm_head.weight.detach().to_local().copy_(model.model.embed_tokens.weight.detach().to_local())
    elif how == "local factor":
        layer.lora_B["default"].weight = nn.Parameter(layer.lora_B["default"].weight.chunk(2)[dist.get_rank()])
    else:
        local, placement = {
            "partial": (whole / 2, Partial()),
            "unknown": (half.double(), Mirrored(0)),
            "lopsided": (whole.split([50, 46])[dist.get_rank()], Shard(0)),
            "local": (half, None),
        }[how]
        weight = DTensor.from_local(local, mesh, [placement], **layout) if placement else local
        layer.base_layer.weight = nn.Parameter(weight)
    try:
        own_engine(folder).update_weights(model, group=dist.group.WORLD)
    except WeightSyncError as error:
        return str(error), own_engine(folder).generate(PROMPTS, fixed(4))


def update_through_the_life_of_fsdp2(source, folder):
    """After each event, the module's weights as torch gathers them, and what the engine made of it just before."""
    model = AutoModelForCausalLM.from_pretrained(source, distributed_config=DistributedConfig(fsdp_size=2))
    ids, seen = torch.tensor(PROMPTS[:1], device=DEVICE), {}

    def record(event, model):
        before = [id(parameter) for parameter in model.parameters()]
        outputs = updated(model, folder)
        assert before == [id(parameter) for parameter in model.parameters()]
        seen[event] = {name: x.full_tensor().cpu() for name, x in get_model_state_dict(model).items()}, outputs

    def assign(model, seed):
        old, new = model.state_dict(), tiny_model(seed=seed).state_dict()
        shards = {name: distribute_tensor(new[name], x.device_mesh, x.placements) for name, x in old.items()}
        model.load_state_dict(shards, assign=True)

    record("loaded", model)
    assert not model._get_fsdp_state()._is_root, "the update made FSDP2 start"
    loss = model(ids, labels=ids).loss
    loss.backward()
    adamw(model).step()
    record("step", model)
    with torch.no_grad():
        model(ids)
    record("forward", model)
    assign(model, seed=2)
    record("assigned", model)

    model = fsdp2()(tiny_model().to("meta")).to_empty(device=DEVICE)
    model.tie_weights()
    assign(model, seed=3)
    record("built on meta", model)

    model = fsdp2()(tiny_model(seed=4).to(DEVICE))
    model.model.norm.weight = nn.Parameter(model.model.norm.weight.detach() * 0.5)
    record("replaced", model)
    return seen
