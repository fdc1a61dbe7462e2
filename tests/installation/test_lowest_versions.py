"""The main job, at the lowest version of each dependency that pyproject.toml allows."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

from ..byte_tokenizer import byte_tokenizer
from ..models import oracle_logprobs, tiny_model
from ..processes import ROOT
from .conftest import Environment
from .readme import assert_the_snippet_trains

pytestmark = pytest.mark.install
TORCH_STACK = ("torch", "triton", "cuda-bindings")
"""A GPU build of torch dictates the other two, and takes gigabytes. They stay as constraints.txt has them."""


def lowest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras, lowest = project["optional-dependencies"], {}
    for requirement in map(Requirement, [*project["dependencies"], *extras["server"], *extras["grammar"]]):
        if requirement.name not in (project["name"], *TORCH_STACK):
            (lowest[requirement.name],) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    return lowest


@pytest.fixture(scope="module")
def lowest(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lowest")
    environment = Environment(folder)
    pins = [f"{name}=={version}" for name, version in lowest_versions().items()]
    pins += [line for line in (ROOT / "constraints.txt").read_text().splitlines() if line.startswith(TORCH_STACK)]
    (constraints := folder / "constraints.txt").write_text("\n".join(pins))
    environment.install(f"{wheel}[server]", constraints)
    yield environment
    shutil.rmtree(folder)


def test_the_environment_has_exactly_the_declared_versions(lowest, tmp_path):
    expected = lowest_versions()
    program = "import sys, importlib.metadata as metadata; print(*map(metadata.version, sys.argv[1:]))"
    found = lowest.run("python", "-c", program, *expected, cwd=tmp_path).split()
    assert list(map(Version, found)) == list(map(Version, expected.values()))


def test_the_readme_s_snippet_trains_the_engine(lowest, tmp_path):
    assert_the_snippet_trains(lowest, tmp_path)


def test_a_pool_serves_a_grammar_through_a_sleep_and_an_update(lowest, tmp_path):
    models = [tiny_model("qwen3_moe", seed) for seed in (0, 1)]
    for name, model in zip(("first", "second"), models, strict=True):
        model.save_pretrained(tmp_path / name)
    byte_tokenizer().save_pretrained(tmp_path / "first")
    shutil.copy(Path(__file__).with_name("serving.py"), tmp_path)
    output = lowest.run("python", "serving.py", "first", "second", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")

    choices = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    for model, free, constrained in zip(models, choices[::2], choices[1::2], strict=True):
        expected = oracle_logprobs(model, [5, 6, 7, *free["token_ids"]])[2:]
        torch.testing.assert_close(torch.tensor(free["logprobs"]["token_logprobs"]), expected, rtol=0, atol=1e-4)
        assert re.fullmatch("[0-9]{4}", constrained["text"])
