import gc
import sys
from functools import partial

import pytest
import torch

from rollout import ConfigError, Engine, LoadError, NotReadyError, Shard

from ...models import assert_matches_oracle, fixed, tiny_model, tokens_of
from . import checkpoints
from .checkpoints import DOWN, NORM

generate = partial(checkpoints.generate, device="cpu")


def seeded_loader(context):
    assert (context.tp_rank, context.tp_size, context.dtype, context.device.type) == (0, 1, torch.float32, "cpu")
    return tiny_model(context.config.model_type, seed=context.options["seed"]).state_dict().items()


class SeededLoader:
    def __call__(self, context):
        return dict(seeded_loader(context))


@pytest.fixture
def plugin(tmp_path_factory, monkeypatch):
    """An installed distribution with two loaders, of which one cannot be imported."""
    info = tmp_path_factory.mktemp("site") / "my_loaders-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-loaders\nVersion: 1.0\n")
    points = f"[rollout.loaders]\nseeded = {__name__}:seeded_loader\nbroken = absent_module:load\n"
    (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(info.parent)


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize("loader", [seeded_loader, SeededLoader(), f"{__name__}:seeded_loader", "seeded"])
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
        (lambda items: sys.exit(2), "SystemExit: 2"),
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


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize(
    ("loader", "options", "error", "message"),
    [
        ("seded", None, ConfigError, "unknown loader 'seded'; use auto, dummy, empty, broken, seeded"),
        ("broken", None, LoadError, "cannot import loader 'broken' on rank 0: .*absent_module"),
        (f"{__name__}:absent", None, LoadError, "cannot import loader .*AttributeError"),
        (partial(seeded_loader), None, LoadError, "loader 'seeded_loader' failed on rank 0: KeyError: 'seed'"),
        ("auto", {"pth": "x"}, ConfigError, "unknown loader option 'pth'; did you mean 'path'"),
        ("auto", {"path": 3}, ConfigError, "'path' must be a path"),
        ("auto", {"path": "absent.pt"}, LoadError, "'absent.pt' in loader_options does not exist"),
        ("dummy", {"seed": 1}, ConfigError, "'dummy' takes no options, but got 'seed'"),
    ],
)
def test_a_bad_choice_of_loader_is_named(folder, loader, options, error, message):
    with pytest.raises(error, match=message):
        generate(folder, loader=loader, loader_options=options)


@pytest.mark.gpu
def test_a_failed_load_leaves_the_gpu_usable_though_its_writes_were_still_queued(folder, model):
    norm = model.state_dict()[NORM].cuda()

    def loader(context):
        torch.cuda._sleep(4 * 10**9)  # about two seconds, as on a GPU that others keep busy
        yield NORM, norm
        raise OSError("the disk is gone")

    with pytest.raises(LoadError, match="the disk is gone"):
        generate(folder, device="cuda", loader=loader)
    gc.collect()
    torch.cuda.synchronize()
    assert_matches_oracle(model, generate(folder, device="cuda"))


def test_only_a_long_load_shows_progress(folder, monkeypatch, capsys):
    capsys.readouterr()
    generate(folder)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("rollout.engine.loading.loaders.PROGRESS_SECONDS", 0)
    generate(folder)
    lines = filter(str.strip, capsys.readouterr().err.splitlines())
    percents = [int(line.removeprefix(f"loading {folder}: ").partition("%")[0]) for line in lines]
    assert percents == sorted(percents) and len(set(percents)) > 10 and percents[-1] == 100
