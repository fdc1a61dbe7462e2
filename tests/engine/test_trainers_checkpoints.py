"""Checkpoints that two real ranks of DeepSpeed and of FSDP2 wrote."""

import os
import shutil
import sys
from contextlib import ExitStack

import pytest
import torch

from rollout import LoadError

from ..models import assert_matches_oracle, tiny_model
from ..processes import python, run_python
from .checkpoints import POINTER, cut_short, generate

AS_FOUND = """
import os, sys, torch
from tests.engine.checkpoints import generate

def state():
    return dict(os.environ), torch.get_rng_state().tolist(), torch.distributed.is_initialized(), sys.stdout

generate(sys.argv[1])
assert "deepspeed" not in sys.modules
before = state()
generate(sys.argv[1], loader_options={"path": sys.argv[2]})
assert "deepspeed" in sys.modules and state() == before
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, path = tmp_path_factory.mktemp("saved"), os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            variables = {"RANK": rank, "LOCAL_RANK": "0", "WORLD_SIZE": "2", "NCCL_HOSTID": rank, "PATH": path}
            ranks.append(stack.enter_context(python("-m", "tests.engine.saving_rank", root, rank, **variables)))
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


def test_one_rank_of_a_process_group_loads_alone(saved):
    assert_matches_oracle(trained(saved, "fsdp.pt"), torch.load(saved / "outputs_of_rank_0.pt", weights_only=False))


def test_zero2_loads_without_its_optimizer_files(saved, folder, tmp_path):
    shutil.copytree(saved / "zero2", tmp_path / "slim", ignore=shutil.ignore_patterns("*_optim_states.pt"))
    assert_matches_oracle(trained(saved, "zero2.pt"), generate(tmp_path / "slim", config=folder))


def test_deepspeed_is_imported_only_for_its_checkpoints_and_leaves_the_process_as_found(saved, folder, monkeypatch):
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    run_python("-c", AS_FOUND, folder, saved / "zero3")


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
        ("app", ".metadata", os.remove, "has no .metadata"),
        ("app", ".metadata", cut_short, r"cannot read .*\.metadata"),
    ],
)
def test_damage_is_named(saved, folder, tmp_path, place, file, damage, message):
    copy = shutil.copytree(saved / place, tmp_path / place)
    damage(next(copy.glob(file)))
    with pytest.raises(LoadError, match=message):
        generate(copy, config=folder)
