"""Loaders under tensor parallelism, the Megatron example among them."""

import argparse
import shutil
import sys

import pytest
import torch

from rollout import LoadError, RolloutPool

from ..engine.loading.checkpoints import DEVICE, DOWN, generate
from ..engine.loading.test_adapter_folders import adapt
from ..manual.pages import install_entry_points
from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model
from ..processes import ROOT

pytestmark = pytest.mark.any_device
MEGATRON = "examples.megatron_loader:load"


def generate_on_two_ranks(folder, **options):
    devices, sizes = [0 if DEVICE == "cuda" else "cpu"] * 2, {"max_num_seqs": 2, "kv_cache_bytes": 1 << 24}
    with RolloutPool(
        folder, devices=devices, tensor_parallel_size=2, share_gpus_for_tests=True, **sizes, **options
    ) as pool:
        return pool.generate(random_prompts(20), fixed(6))


def megatron_shards(model, padded_vocabulary=512):
    """Builds each of Megatron's whole tensors, and then cuts it for two ranks."""
    groups, shards = model.config.num_key_value_heads, [{}, {}]

    def put(name, tensor, axis=None):
        for rank, shard in enumerate(shards):
            shard[name] = (tensor if axis is None else tensor.chunk(2, axis)[rank]).detach().clone()

    def interleave(tensors, count):
        return torch.cat([tensor.unflatten(0, (count, -1)) for tensor in tensors], dim=1).flatten(0, 1)

    def pad(matrix):
        return torch.cat([matrix, torch.full((padded_vocabulary - len(matrix), matrix.shape[1]), torch.nan)])

    put("embedding.word_embeddings.weight", pad(model.model.embed_tokens.weight), 0)
    put("decoder.final_layernorm.weight", model.model.norm.weight)
    if not model.config.tie_word_embeddings:
        put("output_layer.weight", pad(model.lm_head.weight), 0)
    for index, layer in enumerate(model.model.layers):
        attention, mlp, at = layer.self_attn, layer.mlp, f"decoder.layers.{index}"
        qkv = (attention.q_proj, attention.k_proj, attention.v_proj)
        put(f"{at}.self_attention.linear_qkv.layer_norm_weight", layer.input_layernorm.weight)
        put(f"{at}.self_attention.linear_qkv.weight", interleave([x.weight for x in qkv], groups), 0)
        if attention.q_proj.bias is not None:
            put(f"{at}.self_attention.linear_qkv.bias", interleave([x.bias for x in qkv], groups), 0)
        if hasattr(attention, "q_norm"):
            put(f"{at}.self_attention.q_layernorm.weight", attention.q_norm.weight)
            put(f"{at}.self_attention.k_layernorm.weight", attention.k_norm.weight)
        put(f"{at}.self_attention.linear_proj.weight", attention.o_proj.weight, 1)
        put(f"{at}.mlp.linear_fc1.layer_norm_weight", layer.post_attention_layernorm.weight)
        put(f"{at}.mlp.linear_fc1.weight", interleave([mlp.gate_proj.weight, mlp.up_proj.weight], 2), 0)
        put(f"{at}.mlp.linear_fc2.weight", mlp.down_proj.weight, 1)
        put(f"{at}.mlp.linear_fc2._extra_state", torch.empty(0, dtype=torch.uint8))
    return shards


def save_as_megatron(family, folder):
    model = tiny_model(family, num_attention_heads=8, num_key_value_heads=4, head_dim=16)
    model.config.save_pretrained(folder)
    for rank, shard in enumerate(megatron_shards(model)):
        (home := folder / f"mp_rank_{rank:02}").mkdir()
        torch.save({"model": shard, "args": argparse.Namespace(), "iteration": 10}, home / "model_optim_rng.pt")
    return model


@pytest.mark.parametrize(("family", "size"), [("qwen2", 1), ("qwen3", 1), ("qwen2", 2)])
def test_the_megatron_example(request, tmp_path, family, size):
    model = save_as_megatron(family, tmp_path)
    if size == 2:
        request.getfixturevalue("local_ray")
    run = generate if size == 1 else generate_on_two_ranks
    assert_matches_oracle(model, run(tmp_path, loader=MEGATRON, loader_options={"path": tmp_path}))


def test_a_package_names_the_megatron_example_as_the_manual_shows(tmp_path, tmp_path_factory, monkeypatch):
    model, site = save_as_megatron("qwen2", tmp_path), tmp_path_factory.mktemp("site")
    (site / "my_package").mkdir()
    shutil.copy(ROOT / "examples/megatron_loader.py", site / "my_package/loading.py")
    install_entry_points("models#writing-a-loader", site)
    monkeypatch.syspath_prepend(site)
    assert_matches_oracle(model, generate(tmp_path, loader="megatron", loader_options={"path": tmp_path}))
    del sys.modules["my_package.loading"], sys.modules["my_package"]


def test_each_rank_merges_its_own_slices_of_an_adapter(local_ray, checkpoint, tmp_path):
    adapted = adapt(checkpoint("mixtral")[1], tmp_path, target_modules="all-linear")
    assert_matches_oracle(adapted, generate_on_two_ranks(tmp_path))


def forgetful_loader(context):
    return {name: tensor for name, tensor in tiny_model().state_dict().items() if (name, context.tp_rank) != (DOWN, 1)}


def test_an_error_names_the_loader_the_rank_and_the_tensor(local_ray, folder):
    with pytest.raises(LoadError, match=f"loader 'forgetful_loader' failed on rank 1: missing {DOWN}"):
        generate_on_two_ranks(folder, loader=forgetful_loader)
