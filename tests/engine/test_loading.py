import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout import Engine, LoadError, NotReadyError, Shard

from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model, tokens_of

NORM, DOWN = "model.norm.weight", "model.layers.1.mlp.down_proj.weight"


def generate(folder, **options):
    with Engine(folder, device="cpu", **options) as engine:
        return engine.generate(random_prompts(20), fixed(6))


def seeded_loader(context):
    assert (context.tp_rank, context.tp_size, context.dtype, context.device.type) == (0, 1, torch.float32, "cpu")
    return tiny_model(context.config.model_type, seed=context.options["seed"]).state_dict().items()


@pytest.mark.parametrize("loader", [seeded_loader, f"{__name__}:seeded_loader"])
def test_a_callable_loader_needs_only_a_config(model, tmp_path, loader):
    model.config.save_pretrained(tmp_path)
    assert_matches_oracle(tiny_model(seed=5), generate(tmp_path, loader=loader, loader_options={"seed": 5}))


def test_a_loader_may_yield_slices_through_one_reused_buffer(model, folder):
    def loader(context):
        buffer = torch.empty(100_000, dtype=torch.float64)
        for name, tensor in model.named_parameters():
            for start in range(0, tensor.shape[-1], 50):
                part = tensor[..., start : start + 50]
                offsets = [0] * (tensor.ndim - 1) + [start]
                yield f"module.{name}", Shard(buffer[: part.numel()].view(part.shape).copy_(part), offsets)

    assert_matches_oracle(model, generate(folder, loader=loader))


def test_a_sharded_checkpoint_loads_and_its_index_decides(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    save_file({NORM: torch.zeros(96)}, tmp_path / "model.safetensors")
    assert_matches_oracle(model, generate(tmp_path))

    shard = sorted(tmp_path.glob("model-*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(LoadError, match=f"cannot read .*{shard.name}"):
        generate(tmp_path)
    shard.unlink()
    with pytest.raises(LoadError, match=f"has no {shard.name}"):
        generate(tmp_path)


def test_a_tied_weight_may_be_stored_under_either_name(model, folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    stored = load_file(folder / "model.safetensors")
    stored["lm_head.weight"] = stored.pop("model.embed_tokens.weight")
    save_file(stored, tmp_path / "model.safetensors")
    assert_matches_oracle(model, generate(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda items: [item for item in items if item[0] != NORM], f"missing {NORM}"),
        (lambda items: [*items, items[3]], "given twice"),
        (lambda items: [*items, ("model.nrom.weight", torch.ones(96))], f"no weight 'model.nrom.weight'.*{NORM}"),
        (lambda items: dict(items) | {DOWN: torch.ones(160, 96)}, rf"{DOWN} has shape \(160, 96\).* \(96, 160\)"),
        (lambda items: dict(items) | {NORM: torch.full((96,), torch.nan)}, f"{NORM} holds nan"),
        (lambda items: dict(items) | {NORM: torch.ones(96, dtype=torch.int8)}, f"{NORM} has dtype torch.int8"),
        (lambda items: dict(items) | {NORM: Shard(torch.ones(90), [0])}, rf"{NORM} \(90 of 96"),
        (lambda items: dict(items) | {NORM: Shard(torch.ones(90), [10])}, f"does not fit in {NORM}"),
        (lambda items: dict(items) | {"lm_head.weight": torch.ones(320, 96)}, "lm_head.weight differs"),
        (lambda items: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_what_a_loader_gets_wrong_is_named(model, folder, change, message):
    with pytest.raises(LoadError, match=f"loader .*lambda.* rank 0: .*{message}"):
        generate(folder, loader=lambda context: change(list(model.state_dict().items())))


def test_dummy_weights_are_the_same_every_time(folder):
    assert tokens_of(generate(folder, loader="dummy")) == tokens_of(generate(folder, loader="dummy"))


def test_an_empty_engine_waits_for_its_first_update(model, folder):
    with Engine(folder, device="cpu", loader="empty") as engine:
        with pytest.raises(NotReadyError, match="no weights yet"):
            engine.generate([[5]])
        engine.update_weights(model)
        assert_matches_oracle(model, engine.generate([[5]], fixed(4)))
