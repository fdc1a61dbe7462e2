"""Checkpoints that two real ranks of DeepSpeed and of FSDP2 wrote."""

import io
import os
import pickle
import shutil
import sys
from contextlib import ExitStack

import pytest
import torch

from rollout import ConfigError, LoadError
from rollout.engine.loading.formats.zero import read_zero

from ...models import assert_matches_oracle, tiny_model
from ...processes import python, run_fresh_python
from .checkpoints import NORM, POINTER, Payload, cut_short, generate

pytestmark = pytest.mark.any_device
AS_FOUND = """
import os, sys, torch
from tests.engine.loading.checkpoints import generate

def state():
    return dict(os.environ), torch.get_rng_state().tolist(), torch.distributed.is_initialized(), sys.stdout

generate(sys.argv[1])
before = state()
generate(sys.argv[1], loader_options={"path": sys.argv[2]})
assert "deepspeed" not in sys.modules and state() == before
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, path = tmp_path_factory.mktemp("saved"), os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            variables = {"RANK": rank, "LOCAL_RANK": "0", "WORLD_SIZE": "2", "NCCL_HOSTID": rank, "PATH": path}
            ranks.append(stack.enter_context(python("-m", "tests.engine.loading.saving_rank", root, rank, **variables)))
        for process in ranks:
            output = process.stdout.read()
            assert process.wait() == 0, output
    return root


def trained(saved, name):
    model = tiny_model()
    assert model.load_state_dict(torch.load(saved / name), strict=False).missing_keys == ["lm_head.weight"]
    return model


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("zero2", "zero2.pt"),
        ("zero3", "zero3.pt"),
        ("zero3/global_step1", "zero3.pt"),
        ("app", "fsdp.pt"),
        ("flat", "fsdp.pt"),
        ("trainer", "fsdp.pt"),
    ],
)
def test_it_loads_as_the_model_or_by_its_path(saved, folder, place, expected):
    model = trained(saved, expected)
    assert_matches_oracle(model, generate(saved / place, config=folder))
    assert_matches_oracle(model, generate(folder, loader_options={"path": saved / place}))
    assert not (saved / "ran").exists()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_gives_what_deepspeed_s_own_reader_does(saved, stage):
    found = {entry.name: entry.read() for entry in read_zero(saved / f"awkward{stage}" / "tag")}
    torch.testing.assert_close(found, torch.load(saved / f"awkward{stage}.pt"), rtol=0, atol=0)


def test_one_rank_of_a_process_group_loads_alone(saved):
    assert_matches_oracle(trained(saved, "fsdp.pt"), torch.load(saved / "outputs_of_rank_0.pt", weights_only=False))


def test_zero2_loads_without_its_optimizer_files(saved, folder, tmp_path):
    shutil.copytree(saved / "zero2", tmp_path / "slim", ignore=shutil.ignore_patterns("*_optim_states.pt"))
    assert_matches_oracle(trained(saved, "zero2.pt"), generate(tmp_path / "slim", config=folder))


def test_a_zero_checkpoint_needs_no_deepspeed_and_leaves_the_process_as_found(saved, folder):
    run_fresh_python("-c", AS_FOUND, folder, saved / "zero3")


def test_a_model_that_zero3_saved_without_gathering_is_named(saved):
    with pytest.raises(LoadError, match="model.safetensors: .* is empty, as ZeRO-3's placeholders are"):
        generate(saved / "ungathered")


@pytest.mark.parametrize(
    ("place", "file", "damage", "message"),
    [
        ("zero2", "*/*rank_1*optim_states.pt", os.remove, "global_step1: Expected 2 .* found 1 .*zero_pp_rank_0"),
        ("zero3", "*/*rank_1*optim_states.pt", cut_short, "rank_1_mp_rank_00_optim_states.pt: it is cut short"),
        ("zero3", "global_step1", shutil.rmtree, "latest names the folder 'global_step1', which is not there"),
        ("app", "__1_0.distcp", os.remove, "has no __1_0.distcp"),
        ("app", "__1_0.distcp", lambda path: os.truncate(path, 5000), "__1_0.distcp: it is cut short"),
        ("app", "__1_0.distcp", lambda path: path.write_text(POINTER), "__1_0.distcp is a Git LFS pointer"),
        ("awkward3", "*/*rank_1*model_states.pt", os.remove, "Expected 2 .*model_states.pt' but found 1"),
        ("app", ".metadata", lambda path: path.write_bytes(pickle.dumps([1])), r"\.metadata: it is damaged"),
        ("app", ".metadata", os.remove, "has no .metadata"),
        ("app", ".metadata", cut_short, r"cannot read .*\.metadata"),
    ],
)
def test_damage_is_named(saved, folder, tmp_path, place, file, damage, message):
    copy = shutil.copytree(saved / place, tmp_path / place)
    damage(next(copy.glob(file)))
    with pytest.raises(LoadError, match=message):
        generate(copy, config=folder)


@pytest.mark.parametrize(
    ("place", "file"),
    [
        ("app", ".metadata"),
        ("zero2", "*/*model_states.pt"),
        ("zero2", "*/*rank_1*optim_states.pt"),
        ("zero3", "*/*rank_1*model_states.pt"),
        ("zero3", "*/*rank_0*optim_states.pt"),
    ],
)
@pytest.mark.parametrize("form", ["pickle", "zip", "legacy"])
def test_no_file_runs_code(saved, folder, tmp_path, place, file, form):
    copy, payload = shutil.copytree(saved / place, tmp_path / place), Payload(tmp_path / "ran")
    path = next(copy.glob(file))
    if form == "pickle":
        path.write_bytes(pickle.dumps(payload, 2))
    else:
        with path.open("wb") as stream:
            torch.save(payload, stream, _use_new_zipfile_serialization=form == "zip")
    with pytest.raises(LoadError) as caught:
        generate(copy, config=folder)
    assert not payload.marker.exists() and path.name in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_program_is_not_taken_for_a_rank_s_file(saved, folder, tmp_path):
    copy = shutil.copytree(saved / "zero3", tmp_path / "copy")
    torch.jit.script(torch.nn.Identity()).save(next(copy.glob("*/*model_states.pt")))
    with pytest.raises(LoadError, match="model_states.pt: it is a TorchScript program"):
        generate(copy, config=folder)


def test_metadata_cannot_alter_torch_s_classes(saved, folder, tmp_path):
    from torch.distributed.checkpoint import Metadata

    copy = shutil.copytree(saved / "app", tmp_path / "copy")
    state = pickle.dumps((None, {"altered": True}), 2)[2:-1]
    (copy / ".metadata").write_bytes(b"ctorch.distributed.checkpoint.metadata\nMetadata\n" + state + b"b.")
    with pytest.raises(LoadError, match=r"\.metadata"):
        generate(copy, config=folder)
    assert not hasattr(Metadata, "altered")


def test_a_chunk_cannot_run_code_or_lie_outside_the_folder(saved, folder, tmp_path):
    copy, payload = shutil.copytree(saved / "flat", tmp_path / "copy"), Payload(tmp_path / "ran")
    torch.save(payload, chunk := io.BytesIO())
    metadata = pickle.loads((copy / ".metadata").read_bytes())
    place = next(place for at, place in metadata.storage_data.items() if at.fqn == NORM)
    for name, message in (("x.distcp", f"{NORM} is no plain tensor"), ("../x.distcp", "no path inside")):
        place.relative_path, place.offset, place.length = name, 0, (copy / name).write_bytes(chunk.getvalue())
        (copy / ".metadata").write_bytes(pickle.dumps(metadata))
        with pytest.raises(LoadError, match=message):
            generate(copy, config=folder)
    assert not payload.marker.exists()


def test_verl_s_per_rank_files_are_named_from_wherever_one_starts(saved, folder, tmp_path):
    actor, advice = shutil.copytree(saved / "verl", tmp_path / "actor"), "FSDP.*verl.model_merger merge"
    (actor / "huggingface").mkdir()
    shutil.copy(folder / "config.json", actor / "huggingface")
    for path in (tmp_path / "data.pt", actor / "extra_state_world_size_2_rank_0.pt"):
        torch.save({}, path)
    for place in (tmp_path, actor, actor / "huggingface"):
        with pytest.raises((ConfigError, LoadError), match=f"model_world_size_2_rank_0.pt .*{advice}"):
            generate(place)
    renamed = shutil.copy(actor / "model_world_size_2_rank_1.pt", tmp_path / "rank1.pt")
    for path in (tmp_path / "actor", actor / "model_world_size_2_rank_1.pt", renamed):
        with pytest.raises(LoadError, match=advice):
            generate(folder, loader_options={"path": path})
