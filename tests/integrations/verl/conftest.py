"""verl needs an older transformers than the other tests, so it has an environment of its own."""

import os
import shutil
import sys
import tomllib
import venv

import pytest

from ...installation.conftest import run
from ...processes import ROOT
from .runs import ON_GPU, Verl

REQUIREMENTS = ["verl==0.9.1", "transformers==5.9.0", "TransferQueue==0.1.11", "cachetools", "fastapi", "uvicorn"]
"""All but the first two are in verl's extra `verl-core`, which also brings packages for images and video."""


@pytest.fixture(scope="session")
def installation(tmp_path_factory):
    """An interpreter and its path. `VERL_PYTHON` may name one that has verl, which then runs this checkout."""
    folder = tmp_path_factory.mktemp("verl")
    if python := os.environ.get("VERL_PYTHON"):
        points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["verl.plugins"]
        (info := folder / "checkout-1.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: checkout\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[verl.plugins]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
        yield python, [folder, ROOT, *os.environ["PYTHONPATH"].split(os.pathsep)]
        return
    venv.create(folder, symlinks=True)
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if line.startswith(("torch", "ray="))]
    pip = [sys.executable, "-m", "pip", "--python", python := folder / "bin" / "python"]
    for_nccl = ["cupy-cuda13x"] if ON_GPU else []  # verl's checkpoint engine needs it
    run(*pip, "install", "--no-compile", ROOT, *REQUIREMENTS, *for_nccl, *pins, cwd=folder)
    yield python, []
    shutil.rmtree(folder)  # pytest would keep these gigabytes for three runs


@pytest.fixture
def verl(installation, tmp_path):
    return Verl(*installation, tmp_path, forks="TESTS_FORK_SERVERS" in os.environ)
