"""A trainer's DTensors arrive as the tensors that they were cut from, or are refused."""

import pytest
import ray

from ..models import assert_matches_oracle, tiny_model
from ..trainers.ranks import Rank
from . import placing

pytestmark = pytest.mark.any_device


@pytest.fixture(scope="module")
def on_four_ranks(local_ray, tmp_path_factory):
    store = str(tmp_path_factory.mktemp("trainer") / "store")
    ranks = [Rank.remote(rank, 4, store) for rank in range(4)]
    yield lambda *call, **named: ray.get([rank.run.remote(*call, **named) for rank in ranks])
    for rank in ranks:
        ray.kill(rank)


@pytest.mark.slow
@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)])
def test_every_combination_of_placements_is_read_back(on_four_ranks, mesh_shape):
    assert on_four_ranks(placing.misplaced, mesh_shape) == [[]] * 4


@pytest.mark.slow
def test_fsdp2_over_every_placement_is_read_back(on_four_ranks):
    assert on_four_ranks(placing.misplaced_under_fsdp2) == [[]] * 4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"tp_plan": placing.PACKED}),
        ("qwen3_moe", {"enable_expert_parallel": True}),
        ("qwen2", {}),
    ],
    ids=["packed", "experts", "tied"],
)
def test_transformers_parallel_plans_give_the_checkpoints_weights(ranks, checkpoint, tmp_path, family, settings):
    model = tiny_model(family, seed=1)
    model.save_pretrained(tmp_path)
    call = (placing.update_from_transformers, tmp_path, checkpoint(family)[1])
    for outputs in ray.get([rank.run.remote(*call, tp_size=2, **settings) for rank in ranks]):
        assert_matches_oracle(model, outputs)


def test_lora_is_merged_over_strided_shards(on_two_ranks, checkpoint):
    for outputs in on_two_ranks(placing.update_from_strided_lora, checkpoint("qwen3_moe")[1]):
        assert_matches_oracle(placing.with_lora_everywhere().eval(), outputs)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("partial", "placed as Partial"),
        ("unknown", "placed as Mirrored"),
        ("lopsided", "should have a local shard of shape (48, 96), but has (50, 96)"),
        ("untied", "lm_head.weight differs"),
        ("local", "(48, 96)"),
        ("local factor", "factors of shapes (3, 96) and (48, 3)"),
    ],
)
def test_shards_that_cannot_be_placed_are_refused_before_any_byte_moves(on_two_ranks, model, folder, how, message):
    on_two_ranks(placing.updated, model, folder)
    for error, outputs in on_two_ranks(placing.update_wrongly, how, folder):
        assert message in error
        assert_matches_oracle(model, outputs)


def test_fsdp2_gives_its_present_weights_before_and_after_its_first_forward_pass(on_two_ranks, folder, tmp_path):
    tiny_model(seed=1).save_pretrained(tmp_path)
    for seen in on_two_ranks(placing.update_through_the_life_of_fsdp2, tmp_path, folder):
        assert_matches_oracle(tiny_model(seed=1), seen["loaded"][1])
        for weights, outputs in seen.values():
            (oracle := tiny_model()).load_state_dict(weights)
            assert_matches_oracle(oracle, outputs)
